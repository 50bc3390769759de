"""Pieces of text that the reports share."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from specc.errors import printable
from specc.ir.names import layer_pattern
from specc.layout.size import ASSUMED_LENGTH, Shape

Json = dict[str, Any]

_MOST_LISTED = 4


def paragraphs(*blocks: Iterable[str]) -> str:
    """Blocks of lines with a blank line between them, safe for a terminal. Empty blocks are left out."""
    return "\n\n".join(filter(None, ("\n".join(map(printable, block)) for block in blocks)))


def labelled(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Rows with no text are left out."""
    return [f"{label:<12} {text}" for label, text in rows if text]


def columns(rows: Sequence[Sequence[str]], alignment: str, indent: str = "  ") -> list[str]:
    """`alignment` has `<` or `>` for each column. A column with no text takes no room."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = {at: f"{alignment[at]}{width}" for at, width in enumerate(widths) if width}
    return [(indent + "  ".join(format(row[at], form) for at, form in formats.items())).rstrip() for row in rows]


def titled(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *lines] if lines else []


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def times(count: int, text: str) -> str:
    return f"{count} x {text}" if count > 1 else text


def assuming_text(names: Sequence[str]) -> str:
    """Returns the clause that a figure needs where it takes these dimensions at their assumed length."""
    return f", if {' and '.join(names)} {'are' if names[1:] else 'is'} {ASSUMED_LENGTH}" if names else ""


def shape_data(shape: Shape | None) -> list[int | str] | None:
    return None if shape is None else [size if isinstance(size, int) else str(size) for size in shape]


def listed(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    if len(distinct) <= _MOST_LISTED:
        return ", ".join(distinct)
    return f"{', '.join(distinct[: _MOST_LISTED - 1])} and {len(distinct) - _MOST_LISTED + 1} more"


def job_of(module: str, name: str) -> str:
    """What like nodes or tensors of repeated layers have in common. Some exporters only number their names."""
    return layer_pattern(module) or re.sub(r"\d+", "*", name)


def common_name(names: Iterable[str]) -> str:
    """One name for those of repeated layers."""
    first, *others = dict.fromkeys(names)
    if others and all(layer_pattern(name) == layer_pattern(first) for name in others):
        return layer_pattern(first)
    return f"{first} and {len(others)} more" if others else first


def ranks_text(ranks: Sequence[int]) -> str:
    """Ascending ranks, as `0-3, 8` or `0, 4, ..., 60 (16 in all)`."""
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0]))
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    if len(texts) <= _MOST_LISTED:
        return ", ".join(texts)
    return f"{texts[0]}, {texts[1]}, ..., {texts[-1]} ({len(ranks)} in all)"


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def seconds_text(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
