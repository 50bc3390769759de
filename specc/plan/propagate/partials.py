"""Leaving a partial sum unresolved for longer, where it then shrinks or is added to another."""

from collections.abc import Iterable, Mapping, Set

from specc.ir.graph import FLOATS, Graph, Node, Value
from specc.layout.mesh import are_independent
from specc.layout.size import evaluate, product
from specc.plan.propagate.shardings import Shardings
from specc.rules.finite import scales_safely
from specc.source.constant import bits_of
from specc.spec.training import read_training

_Cost = tuple[float, float]  # the bytes that are reduced, and in how many collectives


def delay_reductions(
    graph: Graph, shardings: Shardings, stages: Mapping[Node, tuple[int, ...]], sums: Set[Value]
) -> Shardings:
    """Carries each partial value as far as the rules allow, then takes back what gained nothing.

    Reaching one of `sums` is a gain: the parts of a batch are then reduced once, together.
    """
    shardings, outputs = shardings.copy(), set(graph.outputs)
    least: dict[Value, _Cost] = {}  # for each value that may stay partial, the cheapest way to have it resolved
    gaining: set[Node] = set()
    is_training = graph.source.is_trained or read_training(graph.source) is not None
    for node in graph.nodes:
        if not least.keys().isdisjoint(node.inputs):
            partial = {v for v in node.operands if v in least and stages[v.producer()] == stages[node]}  # type: ignore[index]
            _carry(node, shardings, partial, is_training)
        is_reducing = bool(shardings.rules[node].reduced_axes(shardings.assignments[node]))
        if not is_reducing and node not in shardings.carried:
            continue
        costs = {value: (_bytes(value, shardings), 1.0) for value in node.results}
        if node in shardings.carried:
            after = _total(costs.values())
            before = _total(least[value] for value in {node.input(index) for index in shardings.carried[node]})
            if after < before or not sums.isdisjoint(node.results):
                gaining.add(node)
            elif not is_reducing and "Scatter" not in node.op:  # the updates may fill all of a scatter's result
                share = 1 / len(costs)
                costs = dict.fromkeys(costs, (before[0] * share, before[1] * share))
        least |= {value: cost for value, cost in costs.items() if value not in outputs and value not in shardings.pins}
    for node in reversed(list(shardings.carried)):
        readers = (use for value in node.results for use in value.uses())
        if node not in gaining and not any(index in shardings.carried.get(reader, ()) for reader, index in readers):
            shardings.resolve_before(node)
    return shardings


def _carry(node: Node, shardings: Shardings, partial: set[Value], is_training: bool) -> None:
    """An addend that is not partial itself counts on one rank only."""
    rule = shardings.rules[node]
    for group in [(0,)] if rule.moves else rule.linear:
        own = [index for index in group if node.inputs[index] in partial and _can_carry(node, index, group, shardings)]
        pending = [shardings.made(node.input(index))[1:] for index in own]
        if own and (rule.moves or scales_safely(node, group, is_training)):
            shardings.carry(node, tuple(at for at, its in zip(own, pending, strict=True) if its == pending[0]))
            return


def _can_carry(node: Node, index: int, group: tuple[int, ...], shardings: Shardings) -> bool:
    value = node.input(index)
    rule, assignment, made = shardings.rules[node], shardings.assignments[node], shardings.made(value)
    return (
        (rule.moves or made.reduction == "sum")
        and (not rule.reduced_axes(assignment) or rule.reduction == made.reduction)
        and (value.dtype in FLOATS or shardings.partial_dtype(value) == value.dtype)  # an integer saturates first
        and are_independent(assignment.axes + made.partial)
        and made.resolved == shardings.needed(node, index)
        # With another reader the reduction would have to be done twice.
        and all(use.node is node and use.operand in group for use in value.uses())
    )


def _bytes(value: Value, shardings: Shardings) -> float:
    elements = evaluate(product(shardings.made(value).local_shape(value.dims)))
    return elements * bits_of(shardings.partial_dtype(value)) / 8


def _total(costs: Iterable[_Cost]) -> _Cost:
    sizes, counts = zip(*costs, strict=True)
    return sum(sizes), sum(counts)
