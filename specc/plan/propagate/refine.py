"""Settling conflicts by cost. Where a node's tensors disagree, propagation's order chose; traffic chooses better."""

from collections.abc import Iterator, Mapping

from specc.ir.graph import Graph, Node
from specc.layout.layout import Layout
from specc.plan.constraints.read import NodeConstraint
from specc.plan.propagate.shardings import Shardings
from specc.plan.reshard.planner import Resharder
from specc.rules import slots
from specc.rules.rule import Kind
from specc.source.constant import bits_of


def refine(
    graph: Graph,
    shardings: Shardings,
    node_constraints: Mapping[Node, NodeConstraint],
    resharder: Resharder,
    kinds: frozenset[Kind],
) -> Shardings:
    """Gives each node the cheapest of the assignments that favour one of its tensors."""
    shardings = shardings.copy()
    for node in graph.nodes:
        if not _has_conflict(node, shardings):
            continue
        candidates = list(
            dict.fromkeys(
                [shardings.assignments[node], *_candidates(node, shardings, node_constraints.get(node), kinds)]
            )
        )
        if len(candidates) > 1:
            costs = []
            for shardings.assignments[node] in candidates:
                costs.append(_traffic(node, shardings, resharder))
            shardings.assignments[node] = candidates[costs.index(min(costs))]
    return shardings


def _has_conflict(node: Node, shardings: Shardings) -> bool:
    layouts = shardings.rules[node].layouts(shardings.assignments[node])
    for layout, hint in zip(layouts, map(shardings.hints.get, node.reads + node.writes), strict=True):  # type: ignore[arg-type]
        if layout and hint and layout != hint and not layout.resolved.covers(hint):
            return True
    return False


def _candidates(
    node: Node, shardings: Shardings, constraint: NodeConstraint | None, kinds: frozenset[Kind]
) -> Iterator[Layout]:
    rule = shardings.rules[node]
    offers = [(slot, shardings.hints[value]) for slot, value, _ in slots(node, rule) if value in shardings.hints]
    for first in offers:
        assignment, closed = constraint[:2] if constraint else (rule.unsplit, frozenset())
        for slot, layout in (first, *offers):
            assignment = rule.taking(assignment, slot, layout, kinds, closed)
        yield assignment


def _traffic(node: Node, shardings: Shardings, resharder: Resharder) -> float:
    changes = (change for change in shardings.changes(node) if change[1] != change[2])
    return sum(
        resharder.cost(value.dims, source, target)
        * bits_of(shardings.partial_dtype(value) if source.partial else value.dtype)
        for value, source, target in changes
    )
