"""Telling which values are a layer's weights, though they may be dequantised, transposed or fed as inputs."""

from collections.abc import Iterable

from specc.ir.graph import FLOATS, Graph, Node, Value, producers
from specc.ir.schema import REARRANGING
from specc.layout.size import is_static

_KEEPING = REARRANGING | {"Cast", "DequantizeLinear"}  # a weight is still one after these
_WEIGHT_OPERAND = {"Conv": 1, "ConvTranspose": 1, "Gather": 0, "Gemm": 1, "MatMul": 1}


def keeps_weight(node: Node) -> bool:
    """Whether the node rearranges or scales a weight, or picks matrices from a stack of them."""
    if node.op in ("Mul", "Sub"):
        return all(value.is_weight for value in node.operands)
    first = node.inputs[0] if node.inputs else None
    return bool(first and first.is_weight and (node.op in _KEEPING or picks_experts(node)))


def picks_experts(node: Node) -> bool:
    return is_row_lookup(node) and node.input().rank > 2 and not node.input(1).is_fixed


def is_row_lookup(node: Node) -> bool:
    """Whether the node indexes the first dimension of its first operand, and no other."""
    if node.op == "GatherND":
        return not node.attrs.get("batch_dims") and node.input(1).dims[-1:] == (1,)
    return node.op == "Gather" and node.input().rank > 0 and node.axis() == 0


def mark_weight_inputs(graph: Graph) -> None:
    """A model that was exported without its parameters takes them as inputs, after its data."""
    for value in graph.inputs[1:]:
        value.is_weight = value.dtype in FLOATS and value.rank > 1 and is_static(value.dims) and _is_used_so(value)


def _is_used_so(value: Value) -> bool:
    return bool(value.uses()) and all(
        _WEIGHT_OPERAND.get(node.op) == index or (node.op in _KEEPING and index == 0 and _is_used_so(node.output()))
        for node, index in value.uses()
    )


def is_stored_weight(value: Value) -> bool:
    """As against experts that were picked for some tokens."""
    return value.from_weights or (value.is_weight and not value.producer())


def weights_behind(nodes: Iterable[Node]) -> list[Value]:
    """The nodes' weights, and all that they are made from, as by a Transpose or a DequantizeLinear."""
    found = [value for node in nodes for value in node.operands if value.is_weight]
    for value in found:
        found += [operand for node in producers([value]) for operand in node.operands if operand.is_weight]
    return found


def weights_of(nodes: Iterable[Node]) -> set[Value]:
    """As the nodes read them, which may be larger than they are stored. Picked experts count as their stack."""
    found: set[Value] = set()
    for value in [value for node in nodes for value in node.reads if value and value.is_weight]:
        maker = None if value.from_weights else value.producer()
        found |= weights_of([maker]) if maker else {value}
    return found
