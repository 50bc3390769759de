"""From the bytes of a YAML or JSON file to `Item`s. Nothing is constructed, so nothing can be executed."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from specc.errors import Faults, SpeccError, warn
from specc.files import PathLike
from specc.spec.limits import DEEPEST, MOST_BYTES
from specc.spec.text.item import Item, check_extent, quoted, storable

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# Between braces, YAML would end a bare `((1,1),(1,8))` at its first comma. Quoted text is passed over.
_BARE_TUPLE = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|(?<=strategy:) +(\([-\d(), ]*\))')
_PLAIN_TAGS = [f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "null", "seq", "map", "python/tuple")]
_QUOTE_THE_PATTERN = 'put quotes round a pattern that starts with * or [, as in "*.query": {column: tp}'
_HINTS = (
    (r"^\s*\t", "indent with spaces: YAML allows no tabs there"),
    (r"(^|[{,])\s*\*|^\s*\[.*:", _QUOTE_THE_PATTERN),
    (r"[\[,]\s*\?\s*[],]", 'put quotes round the question mark: "?"'),
    (r"[\u2018\u2019\u201c\u201d]", "use straight quotes, not curly ones"),
    (r"[\xa0\u2000-\u200b\u3000\uff0c\uff1a]", "use ASCII spaces, commas and colons"),
    (r"\s/[/*](\s|$)", "a comment starts with #"),
)
# YAML would take these for the start of a key, and fail somewhere further on.
_FOREIGN_LINE = re.compile(r"^ *(```|/[/*](?:\s|$))", re.MULTILINE)


def read_file(path: PathLike) -> bytes:
    """Never reads past the size limit."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SpeccError(f"cannot read the spec: {getattr(error, 'strerror', error)}", place=str(path)) from None
    _check_size(len(data), str(path))
    return data


def parse(content: bytes | str, name: str, faults: Faults | None = None) -> Item:
    """Returns the one document in a file called `name`. With `faults`, a bad key goes there and is left out."""
    _check_size(len(content), name)
    name = name.encode(errors="backslashreplace").decode()  # it goes into each annotation's `place`
    text = _decode(content, name) if isinstance(content, bytes) else content
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if foreign := _FOREIGN_LINE.search(text):
        cause = "remove the Markdown fence" if foreign[1] == "```" else "a comment starts with #"
        line = text.count("\n", 0, foreign.start()) + 1
        raise SpeccError("this line is not YAML or JSON", cause, place=f"{name}:{line}")
    own = Faults()
    try:
        spelt = _BARE_TUPLE.sub(lambda found: f' "{found[1]}"' if found[1] else found[0], text)
        document = _document(spelt, name, faults or own)
    except (yaml.YAMLError, UnicodeError) as error:
        with suppress(ValueError, RecursionError):  # PyYAML refuses some JSON: surrogate pairs and long keys
            return Item.of(json.loads(text), name)
        if "nesting depth" in str(error):  # the scanner looks ahead, and may meet its own limit first
            check_extent(DEEPEST + 1, 0, name)
        raise _syntax_error(error, text, name) from None
    own.raise_any()
    return document


def _check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise SpeccError(f"the spec is larger than {MOST_BYTES >> 20} MiB, which is the limit", place=name)


def _decode(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpeccError("this is not UTF-8 or UTF-16 text", "save it as UTF-8", place=f"{name}:{line}") from None


def _syntax_error(error: Exception, text: str, name: str) -> SpeccError:
    if not isinstance(error, yaml.MarkedYAMLError):
        return SpeccError("this is not YAML or JSON: it holds control characters", place=name)
    lines = text.split("\n")
    numbers = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark] or [0]
    suspects = [*numbers, max(numbers[0] - 1, 0)]  # a damaged key shows only on the next line
    hints = ((number, hint) for number in suspects for sign, hint in _HINTS if re.search(sign, lines[number][:1000]))
    number, hint = next(hints, (numbers[0], f"{error.context}, from line {numbers[-1] + 1}" if error.context else ""))
    details = [f"the line reads {quoted(lines[number].strip())}" if lines[number].strip() else "", hint]
    return SpeccError(
        f"this is not YAML or JSON: {error.problem}", *filter(None, details), place=f"{name}:{number + 1}"
    )


def _document(text: str, name: str, faults: Faults) -> Item:
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):  # libyaml composes by recursion, with no limit
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        check_extent(depth - 1, count // 2, f"{name}:{event.start_mark.line + 1}" if event.start_mark else name)
    count = 0

    def item(node: yaml.Node, depth: int) -> Item:
        nonlocal count
        place, count = f"{name}:{node.start_mark.line + 1}", count + 1
        check_extent(depth, count, place)
        if node.tag not in _PLAIN_TAGS:
            raise SpeccError(f"a spec takes no YAML tags, such as {quoted(node.tag)}", place=place)
        if isinstance(node, yaml.ScalarNode):
            return Item(storable(node.value, place), place, bool(node.style))
        if isinstance(node, yaml.SequenceNode):
            return Item([item(member, depth + 1) for member in node.value], place)
        return Item(_mapping([(item(key, depth + 1), item(it, depth + 1)) for key, it in node.value], faults), place)

    documents = [found for node in yaml.compose_all(text, _LOADER) if not (found := item(node, 0)).is_null]
    if len(documents) > 1:
        raise SpeccError("a second document starts here", "a spec is one document", place=documents[1].place)
    if not documents:
        warn(f"{name}: the spec is empty")
    return documents[0] if documents else Item({}, name)


def _mapping(pairs: Sequence[tuple[Item, Item]], faults: Faults) -> dict[str, Item]:
    """Each value takes the line of its key."""
    entries: dict[str, Item] = {}
    inherited: dict[str, Item] = {}
    for key, item in pairs:
        if not isinstance(key.value, str):
            faults.add(key.unexpected("a key", "text", _QUOTE_THE_PATTERN))
        elif key.value == "<<" and not key.is_quoted:
            for base in item.one_or_more():
                inherited = base.entries("what << merges", "*anchor") | inherited
        elif key.value in entries:
            first = f"it is first given at {entries[key.value].place}; join the two"
            faults.add(SpeccError(f"the key {quoted(key.value)} is given twice", first, place=key.place))
        else:
            entries[key.value] = Item(item.value, key.place, item.is_quoted)
    return inherited | entries
