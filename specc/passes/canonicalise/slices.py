"""Rewriting two Slices whose length no formula gives simply, since a Slice clamps its bounds and counts from its end.

Their lengths would otherwise enter those of every later tensor.
"""

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node
from specc.layout.size import at_least
from specc.passes.rewrite import Editor, rewrite

_TO_THE_END = 2**31 - 1
_RANGE_OPSET = 11


def simplify_slices(graph: Graph) -> bool:
    return rewrite(graph, lambda emit, node: None if node.domain else _simpler(emit, node), ops={"Slice"})


def _simpler(emit: Editor, node: Node) -> str | None:
    try:
        starts, ends, axes = node.parameter("starts"), node.parameter("ends"), node.parameter("axes") or [0]
        is_plain = len(starts) == len(ends) == len(axes) == 1 and node.parameter("steps", [1]) == [1]
        if not is_plain or isinstance(starts[0], int):
            return None
        (start,), (end,), x = starts, ends, node.input()
        if start == -x.dims[axes[0]] and isinstance(end, int) and end >= _TO_THE_END:  # `x[-len(x):]`
            return x.name
    except (UnsupportedError, IndexError, TypeError):
        return None
    # Learned positions, `table[past : past + new]`, are added to `new` tokens, which fails beyond the table anyway.
    uses = node.output().uses()
    added = (use.node.input(1 - use.operand).dims[-2:-1] if use.node.op == "Add" else () for use in uses)
    is_table = x.from_weights and x.rank == 2 and axes == [0] and not node.output().is_graph_output()
    if is_table and set(added) == {(end - start,)} and at_least(start, 0) and node.opset >= _RANGE_OPSET:
        return emit.op("Gather", x.name, emit.op("Range", emit.scalar(start), emit.scalar(end), emit.scalar(1)))
    return None
