"""Recognising `mask[arange(batch)[:, None], positions]`, which is how PyTorch's exporters read a mask.

As written, any row may read any other, so a split batch would have to be gathered. With `batch_dims` it is plain that
each row reads itself.
"""

import numpy as np

from specc.ir.graph import FLOATS, Graph, Node, Value, made_by
from specc.layout.size import Size, at_least
from specc.passes.rewrite import Editor, rewrite
from specc.source.constant import Array

_BATCH_DIMS_OPSET = 12


def look_up_masks_by_row(graph: Graph) -> bool:
    return rewrite(
        graph, lambda emit, node: _by_row(emit, node) or _flat_by_row(emit, node), ops={"Gather", "GatherND"}
    )


def _by_row(emit: Editor, node: Node) -> list[str] | None:
    """Rewrites the dynamo exporter's GatherND of pairs of a row and a position, so that it leaves the row out."""
    if node.op != "GatherND" or node.domain or node.attrs.get("batch_dims") or node.opset < _BATCH_DIMS_OPSET:
        return None
    mask, indices = node.operands
    if mask.dtype in FLOATS or min(mask.rank, indices.rank) < 2 or mask.dims[0] != indices.dims[0]:
        return None
    if indices.constant and indices.dims[-1] == 2:
        pairs = indices.constant.array()
        if (pairs[..., 0] == _row_numbers(pairs[..., 0])).all():
            return emit.again(node, mask.name, emit.constant(pairs[..., 1:], indices.dtype), batch_dims=1)
    joined = indices.producer()
    if not joined or joined.op != "Concat" or len(joined.inputs) != 2 or joined.axis() != indices.rank - 1:
        return None
    rows, positions = joined.operands
    if rows.dims[-1:] != (1,) or not _numbers_rows(rows, mask.dims[0]):
        return None
    return emit.again(node, mask.name, positions.name, batch_dims=1)


def _flat_by_row(emit: Editor, node: Node) -> str | None:
    """Rewrites TorchScript's Gather from the flattened mask, at `row * length + position`."""
    flatten = node.input().producer() if node.op == "Gather" and not node.domain and node.axis() == 0 else None
    if not flatten or flatten.op != "Flatten" or (flatten.input().rank, flatten.axis(1)) != (2, 2):
        return None
    mask, indices = flatten.input(), node.input(1)
    if node.opset < _BATCH_DIMS_OPSET or indices.dims[:1] != mask.dims[:1]:
        return None
    if (positions := _positions(emit, indices, *mask.dims)) is None:
        return None
    positions = emit.op("Unsqueeze", emit.op("Expand", positions, shape=indices.dims), axes=[-1])
    return emit.op("Unsqueeze", emit.op("GatherND", mask.name, positions, batch_dims=1), axes=[-1])


def _positions(emit: Editor, indices: Value, count: Size, length: Size) -> str | None:
    """Returns `indices - row * length`, if every row has the same and none is negative.

    A position past the length then fails in both forms, since in the last row it is past the whole mask.
    """
    if indices.constant and isinstance(length, int):
        array = indices.constant.array()
        array = array - _row_numbers(array) * length
        return emit.constant(array, indices.dtype) if (array >= 0).all() and (array == array[:1]).all() else None
    operands = total.operands if (total := made_by(indices, "Add")) else []
    for rows, positions in zip(operands, operands[::-1], strict=True):
        is_shared = positions.rank < indices.rank or positions.dims[0] == 1
        if is_shared and rows.rank == indices.rank and _numbers_rows(rows, count, length) and _is_natural(positions):
            return positions.name
    return None


def _row_numbers(array: Array) -> Array:
    return np.arange(len(array)).reshape(-1, *[1] * (array.ndim - 1))


def _numbers_rows(value: Value, count: Size, step: Size = 1) -> bool:
    """Tells whether the value has `count` rows, and each is filled with its own number times `step`."""
    node = value.producer()
    if value.dims[:1] != (count,):
        return False
    if value.constant and isinstance(step, int):
        return bool((value.constant.array() == _row_numbers(value.constant.array()) * step).all())
    if node is None or node.domain:
        return False
    if node.op == "Range":
        return (_number(node.input(0)), _number(node.input(2))) == (0, step)
    if node.op == "Mul":
        return _number(node.input(1)) == step and node.input().rank == value.rank and _numbers_rows(node.input(), count)
    keeps_rows = (
        node.op in ("Reshape", "Unsqueeze")
        or (node.op == "Expand" and node.input().rank == value.rank)
        or (node.op == "Slice" and (not node.has_input(4) or _number(node.input(4)) == 1))
    )
    return keeps_rows and _numbers_rows(node.input(), count, step)


def _is_natural(value: Value) -> bool:
    """Tells whether no element can be negative."""
    if value.constant:
        return bool((value.constant.array() >= 0).all())
    if value.known is not None:
        return all(at_least(size, 0) for size in value.known.flat)
    if (node := value.producer()) is None or node.domain:
        return False
    if node.op in ("Add", "Range"):
        return all(map(_is_natural, node.operands))
    return node.op in ("Reshape", "Unsqueeze") and _is_natural(node.input())


def _number(value: Value) -> Size | None:
    return value.known.item() if value.known is not None and value.known.size == 1 else None
