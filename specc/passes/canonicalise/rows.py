"""Rewriting two idioms of PyTorch's exporter that seem to mix the rows of a batch, and do not.

`x[:, :, :, :n] = y` becomes a ScatterND that numbers every row, even where it assigns all of `x`. And
`x.repeat(batch, 1)` becomes a Tile, even where `x` has a single row.
"""

import numpy as np

from specc.ir.graph import Graph, Node, Value, made_by
from specc.ir.schema import RESHAPING
from specc.layout.size import Size, is_static, product
from specc.passes.rewrite import Editor, rewrite


def free_rows(graph: Graph) -> bool:
    return rewrite(
        graph, lambda emit, node: _whole_assignment(node) or _repeated_row(emit, node), ops={"ScatterND", "Tile"}
    )


def _repeated_row(emit: Editor, node: Node) -> str | None:
    if (node.domain, node.op) != ("", "Tile") or len(node.inputs) != 2 or (repeats := node.input(1).known) is None:
        return None
    if is_static(repeats.flat) or node.input().sizes is None or repeats.size != node.input().rank:
        return None
    is_broadcast = all(1 in pair for pair in zip(repeats.flat, node.input().dims, strict=True))
    return emit.op("Expand", node.input().name, node.input(1).name) if is_broadcast else None


def _whole_assignment(node: Node) -> str | None:
    if (node.domain, node.op) != ("", "ScatterND") or node.attrs.get("reduction", "none") != "none":
        return None
    data, indices, updates = node.operands
    joined = made_by(indices, "Concat")
    if not joined or not data.rank or updates.dims != data.dims or indices.dims != (*data.dims, data.rank):
        return None
    columns = [made_by(column, "Unsqueeze") for column in joined.operands]
    if joined.axis() != data.rank or len(columns) != data.rank:
        return None
    for axis, column in enumerate(columns):
        if not (
            column and column.input().dims == data.dims and _counts(column.input(), axis - data.rank, data.dims[axis])
        ):
            return None
    return updates.name


def _counts(value: Value, axis: int, length: Size) -> bool:
    """Tells whether each element is its own index along that axis from the end, which has this length."""
    while expand := made_by(value, "Expand"):
        value = expand.input()
    if value.sizes is None or product(value.dims) != length or (length != 1 and value.dims[axis:][:1] != (length,)):
        return False
    if length != 1 and value.rank < -axis:
        return False
    while (node := made_by(value, *RESHAPING, "Slice")) and product(node.input().dims) == length:
        if node.op == "Slice" and node.has_input(4) and not _is_all(node.input(4), 1):
            return False
        value = node.input()
    if value.constant:
        return bool((value.constant.array().ravel() == np.arange(value.constant.array().size)).all())
    counter = made_by(value, "Range")
    return counter is not None and _is_all(counter.input(0), 0) and _is_all(counter.input(2), 1)


def _is_all(value: Value, number: int) -> bool:
    return value.known is not None and all(element == number for element in value.known.flat)
