"""Running a list of passes, and `--dump-passes`, which writes the graph as text after each."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypeVar

from specc.files import PathLike, whole_folder
from specc.ir.graph import Graph
from specc.ir.text import graph_text

Pass = Callable[[Graph], object]

_Subject = TypeVar("_Subject")
_dumps: ContextVar[dict[str, str] | None] = ContextVar("dumps", default=None)
_scope = ContextVar("scope", default="")
_OWN_FILE = re.compile(r"\d\d+-\w+\.txt")


def run_passes(graph: Graph, passes: Iterable[Pass]) -> bool:
    """Runs the passes in their order, and returns whether any said that it changed the graph.

    A pass may be a `partial`, which goes by the name of its function.
    """
    is_changed = False
    for run in passes:
        is_changed |= bool(run(graph))
        if graph.parent is None:
            dump((run.func if isinstance(run, partial) else run).__name__.lstrip("_"), graph_text, graph)
    return is_changed


def dump(name: str, text: Callable[[_Subject], str], subject: _Subject) -> None:
    """Records the text if dumps are wanted. Of a pass that runs several times in one scope, the last run counts."""
    if (dumps := _dumps.get()) is not None:
        dumps[_scope.get() + name] = text(subject)


@contextmanager
def dump_scope(name: str) -> Iterator[None]:
    """Starts the names of the dumps inside it with `name`, such as that of a rank."""
    token = _scope.set(f"{name}_")
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def dumping(folder: PathLike | None) -> Iterator[None]:
    """Writes one numbered file for each dump inside it, even if a pass fails. Only the outermost one writes."""
    if folder is None or _dumps.get() is not None:
        yield
        return
    token = _dumps.set(dumps := dict[str, str]())
    try:
        yield
    finally:
        _dumps.reset(token)
        if dumps:
            with whole_folder(folder, "a dump of passes", _is_dump) as draft:
                for number, (name, text) in enumerate(dumps.items()):
                    (draft / f"{number:02}-{name}.txt").write_text(text, encoding="utf-8")


def _is_dump(folder: Path) -> bool:
    return all(_OWN_FILE.fullmatch(entry.name) for entry in folder.iterdir())
