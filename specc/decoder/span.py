"""The *span*: the step's input that tells each row's lengths, in place of a mask and positions."""

from enum import IntEnum

from specc.layout.size import Size
from specc.passes.decompose.grouped import INDEX
from specc.passes.rewrite import Editor


class Column(IntEnum):
    """The span's columns."""

    CACHED = 0
    NEW = 1
    TEXT = 2  # all tokens of the text so far, with those of its prompt that later steps will read
    ENCODED = 3  # the true length of the encodings


def column(emit: Editor, span: str, which: Column) -> str:
    """Returns one count for each row, as [rows, 1]."""
    return emit.op("Gather", span, emit.sizes([int(which)]), axis=1)


def positions_of(emit: Editor, span: str, offsets: str) -> str:
    """Padding repeats its row's last position, so that it looks up nothing beyond a table."""
    last = last_offsets(emit, span)
    offsets = emit.op("Where", emit.op("Less", offsets, last), offsets, last)
    return emit.op("Add", column(emit, span, Column.CACHED), offsets)


def last_offsets(emit: Editor, span: str) -> str:
    """Returns the place of each row's last new token among the new ones, or 0 if it has none."""
    new = column(emit, span, Column.NEW)
    return emit.op("Sub", new, emit.op("Cast", emit.op("Greater", new, emit.constant(0, INDEX)), to=INDEX))


def indices(emit: Editor, count: Size) -> str:
    return emit.op("Cast", emit.op("Range", emit.scalar(0), emit.scalar(count), emit.scalar(1)), to=INDEX)
