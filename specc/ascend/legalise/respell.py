"""Pairs of nodes that are better written another way for a chip. They are rewritten before weights are folded."""

from collections.abc import Callable

import numpy as np

from specc.ir.graph import FLOATS, Graph, Node, Value, made_by
from specc.passes.decompose.quantised import by_transposed
from specc.passes.fold import remove_dead_nodes
from specc.passes.rewrite import Editor, has_static_shape, rewrite, scalar_of

_OLDEST_OPSET = 11  # in which Gemm needs no bias


def respell(graph: Graph) -> bool:
    def rule(emit: Editor, node: Node) -> str | list[str] | None:
        known = not node.domain and node.op in _RULES and graph.opsets[""] >= _OLDEST_OPSET
        return _RULES[node.op](emit, node) if known else None

    if is_changed := rewrite(graph, rule):
        remove_dead_nodes(graph)
    return is_changed


def _tied_table(value: Value) -> Value | None:
    """The matrix that the value is the transpose of, if others read it too. Folding that would store it twice."""
    turn = made_by(value, "Transpose")
    if turn and (table := turn.input()).constant and table.dtype in FLOATS and len(table.uses()) > 1:
        return table if table.rank == 2 and turn.attrs.get("perm", [1, 0]) == [1, 0] else None
    return None


def _tied_product(emit: Editor, node: Node) -> str | None:
    table = _tied_table(node.input(1)) if has_static_shape(node.output()) else None
    return by_transposed(emit, node.input(), table.name, node.output()) if table else None


def _tied_lookup(emit: Editor, node: Node) -> str | None:
    if (table := _tied_table(node.input())) is None or node.axis() or node.input(1).sizes is None:
        return None
    columns = emit.op("Gather", table.name, node.input(1).name, axis=1)
    return emit.transpose(columns, [*range(1, node.output().rank), 0])


def _idle_choice(emit: Editor, node: Node) -> str | None:
    """`1 if length == 1 else length` is how a rank broadcasts a length against one that has now become 1."""
    test, (_, chosen, length) = made_by(node.input(), "Equal"), node.operands
    if not test or test.input(0) is not length or length.known is None or length.dims != node.output().dims:
        return None
    compared = test.input(1).known
    return (
        length.name
        if compared is not None and chosen.known is not None and np.array_equal(compared, chosen.known)
        else None
    )


def _scaled_query(emit: Editor, node: Node) -> list[str] | None:
    """Attention's scores overflow float16 before they are scaled down, so the query is scaled instead."""
    for scores, by in [node.operands, *[node.operands[::-1]] * (node.op == "Mul")]:
        factor, matmul = scalar_of(by), made_by(scores, "MatMul")
        if factor and matmul and len(scores.uses()) == 1 and scores.dims == node.output().dims:
            factor = factor if node.op == "Mul" else 1 / factor
            if abs(factor) < 1 and not any(value.from_weights for value in matmul.operands):
                return emit.again(matmul, emit.times(matmul.input().name, scores, factor))
    return None


_RULES: dict[str, Callable[[Editor, Node], str | list[str] | None]] = {
    "Div": _scaled_query,
    "Gather": _tied_lookup,
    "MatMul": _tied_product,
    "Mul": _scaled_query,
    "Where": _idle_choice,
}
