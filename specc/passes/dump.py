"""`--dump-passes`: the graph as text after each pass, one numbered file a pass."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from specc.files import PathLike, whole_folder

_Subject = TypeVar("_Subject")
_dumps: ContextVar[dict[str, str] | None] = ContextVar("dumps", default=None)
_OWN_FILE = re.compile(r"\d\d-\w+\.txt")


def dump(name: str, text: Callable[[_Subject], str], subject: _Subject) -> None:
    """Of a pass that runs several times, as in a search, the last run counts."""
    if (dumps := _dumps.get()) is not None:
        dumps[name] = text(subject)


@contextmanager
def dumping(folder: PathLike | None) -> Iterator[None]:
    """Writes the dumps even if a pass fails: they show what it was given."""
    dumps: dict[str, str] = {}
    token = _dumps.set(None if folder is None else dumps)
    try:
        yield
    finally:
        _dumps.reset(token)
        if folder is not None and dumps:
            with whole_folder(folder, "a dump of passes", _is_dump) as draft:
                for number, (name, text) in enumerate(dumps.items()):
                    (draft / f"{number:02}-{name}.txt").write_text(text, encoding="utf-8")


def _is_dump(folder: Path) -> bool:
    return all(_OWN_FILE.fullmatch(entry.name) for entry in folder.iterdir())
