"""Recognising `mask[arange(batch)[:, None], positions]`, which is how PyTorch's dynamo exporter reads a mask.

As written, any row may read any other, so a split batch would have to be gathered. With `batch_dims` it is plain that
each row reads itself.
"""

from specc.ir.graph import FLOATS, Graph, Node, Value
from specc.layout.size import Size
from specc.passes.rewrite import Editor, rewrite

_BATCH_DIMS_OPSET = 12


def look_up_masks_by_row(graph: Graph) -> bool:
    return rewrite(graph, _by_row)


def _by_row(emit: Editor, node: Node) -> list[str] | None:
    """An equal GatherND that leaves the row's own number out of its indices."""
    if node.op != "GatherND" or node.domain or node.attrs.get("batch_dims"):
        return None
    mask, indices = node.operands
    joined = indices.owner
    if not joined or joined.op != "Concat" or joined.opset < _BATCH_DIMS_OPSET or len(joined.inputs) != 2:
        return None
    rows, positions = joined.operands
    is_pair = indices.rank > 1 and joined.axis() == indices.rank - 1 and rows.dims[-1:] == (1,)
    is_mask = mask.dtype not in FLOATS and mask.rank > 1 and mask.dims[:1] == positions.dims[:1]
    if not (is_pair and is_mask and _numbers_rows(rows, mask.dims[0])):
        return None
    return emit.again(node, mask.name, positions.name, batch_dims=1)


def _numbers_rows(value: Value, count: Size) -> bool:
    """Whether the value has `count` rows, and each is filled with its own number."""
    node = value.owner
    if node is None or node.domain or value.dims[:1] != (count,):
        return False
    if node.op == "Range":
        start, _, step = (operand.known for operand in node.operands)
        return start is not None and step is not None and (start.item(), step.item()) == (0, 1)
    keeps_rows = node.op in ("Reshape", "Unsqueeze") or (node.op == "Expand" and node.input().rank == value.rank)
    return keeps_rows and _numbers_rows(node.input(), count)
