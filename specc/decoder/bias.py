"""A bias on attention's scores that depends only on how far each key lies behind its query, as T5's does.

The step's attention holds it as a table of [heads, distances], whose last column stands for all further distances.
"""

from specc.ir.graph import Node, Value
from specc.passes.decompose.grouped import BIAS, INDEX
from specc.passes.rewrite import Editor, lengths


def bias_table(node: Node) -> Value | None:
    """Returns the table of a GroupQueryAttention. A bias that the model itself gives it has four dimensions."""
    return node.input(BIAS) if node.has_input(BIAS) and node.input(BIAS).rank == 2 else None


def bias_at(emit: Editor, table: Value, queries: str, keys: str) -> str:
    """Returns the bias as [rows, heads, queries, keys], for positions of [rows, queries] and of [rows or 1, keys]."""
    distances = emit.op("Sub", emit.op("Unsqueeze", queries, axes=[2]), emit.op("Unsqueeze", keys, axes=[1]))
    zero, last = emit.constant(0, INDEX), emit.constant(lengths(table)[1] - 1, INDEX)
    distances = emit.op("Where", emit.op("Less", distances, zero), zero, distances)  # those keys are hidden
    distances = emit.op("Where", emit.op("Less", distances, last), distances, last)
    return emit.transpose(emit.op("Gather", table.name, distances, axis=1), (1, 0, 2, 3))
