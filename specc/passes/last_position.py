"""Computing a decoder's logits for the last position alone, which is all that choosing a token needs."""

from collections.abc import Callable

from specc.ir.graph import Graph, Value
from specc.ir.schema import BROADCASTING, UNARY
from specc.passes.fold import infer_shapes
from specc.passes.rewrite import Editor

_PRODUCTS = frozenset(["MatMul", "MatMulNBits"])
_END = 2**63 - 1


def _sliced(emit: Editor, x: Value) -> str:
    return emit.op("Slice", x.name, starts=[-1], ends=[_END], axes=[1])


def keep_last_position(graph: Graph, logits: str, pick: Callable[[Editor, Value], str] = _sliced) -> None:
    """Picks from the head's operand. A head that is spelled in another way still gives every position."""
    value = graph.values.get(logits)
    while value and value.rank == 3 and (node := value.owner) and len(value.readers) == (value.name != logits):
        varying = [index for index, each in enumerate(node.inputs) if each and not each.from_weights]
        if node.op in _PRODUCTS and varying == [0] and node.input().rank == 3 and node.input(1).rank != 1:
            emit = Editor(graph)
            emit.start(node)
            node.replace_input_with(0, emit.value(pick(emit, node.input())))
            graph.refresh()
            infer_shapes(graph)
            return
        is_by_position = all(each.rank < 2 for each in node.operands if each.from_weights)
        if node.op not in UNARY | BROADCASTING or len(varying) != 1 or not is_by_position:
            return
        value = node.input(varying[0])
