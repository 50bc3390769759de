"""Spreading the annotated cuts through the graph, in both directions, until nothing changes.

A value offers its layout to the nodes that touch it; a node takes the cuts that it can and passes them on to its other
values. Cuts are only ever added, so this ends. Offers are taken in Shardy's order, the least doubtful first.
"""

import heapq
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from specc.ir.graph import Graph, Node, Value
from specc.layout.layout import Layout, Placed, compare
from specc.layout.mesh import Axes
from specc.plan.constraints.read import Constraints
from specc.plan.constraints.regions import is_regrouped
from specc.plan.propagate.shardings import Shardings
from specc.rules import slots
from specc.rules.rule import FREE_ONLY, Indexing, Kind, Rule

_ELEMENTWISE, _PASS_THROUGH, _COMMUNICATING, _BROADCAST, _REGROUPED = range(5)


class Reason(NamedTuple):
    """Where a value or node got some of its cuts: from a neighbour, and in the end from an annotation."""

    place: str
    axes: Axes  # those that the annotation names
    neighbour: Node | Value | None = None


@dataclass
class Decisions:
    assignments: dict[Node, Layout]
    hints: dict[Value, Layout] = field(default_factory=dict)  # what propagation gave each value, if anything
    reasons: dict[Node | Value, list[Reason]] = field(default_factory=dict)


def propagate(graph: Graph, start: Shardings, constraints: Constraints, kinds: frozenset[Kind]) -> Decisions:
    """Splits only loops of the given `kinds`, unless an annotation says otherwise."""
    return _Propagation(graph, start, constraints, kinds).run()


class _Propagation:
    def __init__(self, graph: Graph, start: Shardings, constraints: Constraints, kinds: frozenset[Kind]) -> None:
        self.graph, self.rules, self.kinds = graph, start.rules, kinds
        self.pins, self.node_constraints = constraints.pins, constraints.node_constraints
        self.found = Decisions(dict(start.assignments))
        self.offers: list[tuple[int, int, int, int]] = []
        self.welcomed: set[tuple[Value, Layout]] = set()

    def run(self) -> Decisions:
        for value, pin in self.pins.items():
            if not pin.layout.is_replicated:
                self.set_hint(value, pin.layout, [Reason(pin.place, pin.layout.axes)])
        for node, constraint in self.node_constraints.items():
            self.found.reasons[node] = [Reason(constraint.place, constraint.assignment.axes)]
        for node in self.node_constraints:
            self.spread(node)
        while self.offers:
            turn, position, _, slot = heapq.heappop(self.offers)
            self.consider(self.graph.nodes[position], slot, turn)
        return self.found

    def set_hint(self, value: Value, layout: Layout, reasons: list[Reason], sender: Node | None = None) -> None:
        self.found.hints[value] = layout
        self.note(value, reasons)
        last = (_REGROUPED,) if is_regrouped(value) else ()
        for node, slot in value.slots():
            rule = self.rules.get(node)
            if rule and node is not sender and (tensor := rule.tensors[slot]):
                # Of two offers to one node, the larger tensor's is taken first.
                position, size = self.graph.position[node], value.nbytes
                for turn in last or _turns(rule, tensor, slot < len(rule.operands)):
                    heapq.heappush(self.offers, (turn, position, -size, slot))

    def note(self, subject: Node | Value, reasons: list[Reason]) -> None:
        if known := self.found.reasons.get(subject):
            known += [reason for reason in reasons if all(reason[:2] != other[:2] for other in known)]
        else:
            self.found.reasons[subject] = reasons

    def passed_on(self, neighbour: Node | Value, before: Layout, after: Layout) -> list[Reason]:
        """The neighbour's reasons for the cuts that were just added."""
        reasons = self.found.reasons[neighbour]
        return [Reason(place, axes, neighbour) for place, axes, _ in reasons if _adds_cut_over(axes, before, after)]

    def consider(self, node: Node, slot: int, turn: int) -> None:
        value = (node.reads + node.writes)[slot]
        assert value
        grown = self.taking(node, slot, self.found.hints[value], self.kinds if turn >= _COMMUNICATING else FREE_ONLY)
        if grown != self.found.assignments[node]:
            self.note(node, self.passed_on(value, self.found.assignments[node], grown))
            self.found.assignments[node] = grown
            self.spread(node)

    def taking(self, node: Node, slot: int, layout: Layout, kinds: frozenset[Kind]) -> Layout:
        closed = constraint.closed if (constraint := self.node_constraints.get(node)) else frozenset()
        return self.rules[node].taking(self.found.assignments[node], slot, layout, kinds, closed)

    def spread(self, node: Node) -> None:
        rule, assignment = self.rules[node], self.found.assignments[node]
        for slot, value, tensor in slots(node, rule):
            pin = self.pins.get(value)
            if pin is None and value.is_fixed:
                continue
            wanted = rule.layout(tensor, assignment)
            hint = self.found.hints.get(value) or Layout.replicated(value.rank)
            if wanted == hint:
                continue

            def accept(placed: Placed, value: Value = value, is_result: bool = slot >= len(rule.operands)) -> bool:
                is_open = value not in self.pins or placed[0] in self.pins[value].open
                return is_open and (is_result or self.is_welcome(value, Layout.of(value.rank, [placed])))

            is_plain = slot >= len(rule.operands) and pin is None and hint.is_replicated
            grown = wanted if is_plain else hint.extended(wanted, value.dims, accept)
            if grown != hint:
                sender = node if node.reads.count(value) < 2 else None
                self.set_hint(value, grown, self.passed_on(node, hint, grown), sender)

    def is_welcome(self, start: Value, cut: Layout) -> bool:
        """Whether all that follows can take the cut without communicating.

        Slicing a whole value is free and gathering it is not, so one reader's wish must not cost the others.
        """
        queue, seen = [(start, cut)], {(start, cut)}
        for value, layout in queue:
            for node, operand in value.uses() if (value, layout) not in self.welcomed else ():
                results = self.passes(node, operand, layout)
                if results is None:
                    return False
                queue += [result for result in results if result not in seen]
                seen.update(results)
        self.welcomed |= seen
        return True

    def passes(self, node: Node, operand: int, layout: Layout) -> list[tuple[Value, Layout]] | None:
        """The results that would newly get the operand's cut, or `None` if it would have to be gathered."""
        rule = self.rules[node]
        if (tensor := rule.operands[operand]) is None:
            return None
        if rule.layout(tensor, self.found.assignments[node]).covers(layout):
            return []
        offer = rule.lift(tensor, layout)
        if rule.exchanges and any(rule.exchange_axes(exchange, offer) for exchange in rule.exchanges):
            return None
        if not rule.layout(tensor, self.taking(node, operand, layout, FREE_ONLY)).covers(layout):
            return None
        results = [
            (value, rule.layout(made, offer))
            for value, made in zip(node.writes, rule.results, strict=True)
            if value and made
        ]
        for value, made in results:
            if (pin := self.pins.get(value)) and any(dim not in pin.open for dim, _ in compare(pin.layout, made).added):
                return None
        return [(value, made) for value, made in results if not made.is_replicated]


@lru_cache(maxsize=4096)
def _adds_cut_over(axes: Axes, before: Layout, after: Layout) -> bool:
    added = [axis for _, cut in compare(before, after).added for axis in cut.axes]
    return not all(axis.is_independent_of(other) for axis in axes for other in added)


@lru_cache(maxsize=4096)
def _turns(rule: Rule, tensor: Indexing, is_operand: bool) -> tuple[int, ...]:
    is_heavy = any(loop.kind in (Kind.REDUCED, Kind.WINDOWED) for loop in rule.loops)
    spans_all = all(
        loop.size == 1 or loop.kind is Kind.WHOLE or index in tensor.loops for index, loop in enumerate(rule.loops)
    )
    if not is_heavy and not spans_all:
        return (_BROADCAST,)
    may_communicate = is_operand and any(rule.loops[loop].kind not in (Kind.FREE, Kind.WHOLE) for loop in tensor.loops)
    return (_PASS_THROUGH if is_heavy else _ELEMENTWISE, *([_COMMUNICATING] if may_communicate else []))
