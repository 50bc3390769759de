"""Which function gives each operator's rule."""

from collections.abc import Callable
from contextlib import suppress

from specc.errors import UnsupportedError, working_on
from specc.ir.graph import Node, Value
from specc.ir.schema import OLDEST_OPSET
from specc.rules.rule import Indexing, Rule

MakeRule = Callable[[Node], Rule]

RULES: dict[tuple[str, str], MakeRule] = {}


def rule_for(operators: str, domain: str = "") -> Callable[[MakeRule], MakeRule]:
    """Registers a function for the space-separated operators. It raises `UnsupportedError` where it does not apply."""

    def register(make: MakeRule) -> MakeRule:
        RULES.update(((domain, operator), make) for operator in operators.split())
        return make

    return register


def rule_of(node: Node) -> Rule:
    """The node's rule. Where there is none, one with no loops, under which the node runs replicated."""
    if (make := RULES.get((node.domain, node.op))) and (node.domain or node.opset >= OLDEST_OPSET) and _has_axes(node):
        with working_on(node), suppress(UnsupportedError):
            return make(node)
    return Rule((), (None,) * len(node.reads), (None,) * len(node.writes), is_fallback=True)


def _has_axes(node: Node) -> bool:
    """Whether the first operand has the dimensions that the node's axes would count."""
    first = node.inputs[0] if node.inputs else None
    if first is None or first.container is not None:
        return True
    return first.sizes is not None and (first.rank > 0 or not node.op.startswith("Reduce"))


def slots(node: Node, rule: Rule) -> list[tuple[int, Value, Indexing]]:
    """The node's data operands and results, numbered along `reads + writes`."""
    values = node.reads + node.writes
    return [(slot, value, tensor) for slot, tensor in enumerate(rule.tensors) if tensor and (value := values[slot])]
