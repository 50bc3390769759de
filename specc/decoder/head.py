"""Computing a decoder's logits for one position of each row, which is all that choosing a token needs."""

from collections.abc import Callable, Sequence

import numpy as np

from specc.ir.batch import depends_on
from specc.ir.graph import Graph, Use, Value
from specc.layout.size import Polynomial, Size, divide, quotient
from specc.passes.fold import infer_shapes
from specc.passes.rewrite import Editor
from specc.rules.registry import rule_of
from specc.rules.rows import by_rows, counts_rows, keeps_rows_apart

# Takes a tensor of [rows, tokens, features], and gives one token of each row, as [rows, 1, features].
Pick = Callable[[Editor, Value], str]


def last_token(emit: Editor, x: Value) -> str:
    return emit.op("Slice", x.name, starts=[-1], ends=[np.iinfo(np.int64).max], axes=[1])


def keep_last_position(graph: Graph, logits: str, pick: Pick = last_token) -> None:
    """Picks the token as early as the rules show that all later nodes treat each position by itself."""
    result = graph.values.get(logits)
    if result is None or not result.is_graph_output() or result.rank != 3 or isinstance(width := result.dims[1], int):
        return
    emit, chain = Editor(graph), _chain(result, width)
    head = next((chain[start:] for start in range(len(chain)) if _is_by_position(chain[start:], width)), [])
    if not head:
        graph.replace_output(result, emit.value(pick(emit, result)))
    for node, operand in head:
        emit.start(node)
        for index, value in enumerate(node.inputs):
            if value and value.known is not None and counts_rows(value, width):
                sizes = [divide(size, width) if depends_on(size, width) else size for size in value.known.flat]
                node.replace_input_with(index, emit.value(emit.sizes(sizes)))
        if node is head[0].node:
            node.replace_input_with(operand, emit.value(pick(emit, node.input(operand))))
    infer_shapes(graph)


def _chain(result: Value, width: Size) -> list[Use]:
    """Returns the nodes that lead to the result, each with its only operand that has the tokens."""
    chain: list[Use] = []
    value = result
    while (node := value.producer()) and len(value.uses()) + value.is_graph_output() == len(node.results) == 1:
        varying = [index for index, it in enumerate(node.reads) if it and any(depends_on(n, width) for n in it.dims)]
        if len(varying) != 1 or node.subgraphs:
            break
        chain.insert(0, Use(node, varying[0]))
        value = node.input(varying[0])
    return chain


def _is_by_position(head: Sequence[Use], width: Size) -> bool:
    first = head[0].node.input(head[0].operand)
    if first.rank != 3 or first.dims[1] != width:
        return False
    layouts = {first: by_rows(first, 1, width)}
    sizes = (size for node, _ in head for it in node.operands if it.known is not None for size in it.known.flat)
    is_scalable = all(
        quotient(size, width) is not None for size in sizes if isinstance(size, Polynomial) and depends_on(size, width)
    )
    return is_scalable and all(keeps_rows_apart(node, rule_of(node), width, layouts) for node, _ in head)
