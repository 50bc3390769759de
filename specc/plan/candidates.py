"""The ways to split one node over a mesh's axes, which come from its rule, and what each would cost."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from specc.errors import SpeccError
from specc.ir.graph import Node
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, count_of, row_major, without
from specc.layout.size import Size, divide
from specc.plan.constraints.regions import free_factors
from specc.plan.cost import CostModel, PlanCost
from specc.plan.plan import Plan
from specc.plan.propagate.shardings import Shardings
from specc.rules import Rules
from specc.rules.rule import Kind, Rule

_MOST_AXES = 3  # that an unnamed mesh is taken to have


class LoopFactor(NamedTuple):
    """A factor of a loop, which axes can cut into blocks."""

    loop: int
    outer: Size
    size: Size


class Candidate(NamedTuple):
    """One way to split a node, with its neighbours left as they are. Figures are those of the busiest rank."""

    assignment: Layout
    operands: tuple[Layout | None, ...]  # one for each of `node.reads`
    results: tuple[Layout | None, ...]
    compute_seconds: float
    transfer_seconds: float  # its own exchanges, and changing the layouts of its operands and results
    weight_bytes: float
    is_chosen: bool

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.transfer_seconds


def whole_loops(rule: Rule) -> list[LoopFactor]:
    return [
        LoopFactor(index, 1, loop.size)
        for index, loop in enumerate(rule.loops)
        if loop.kind is not Kind.WHOLE and loop.size != 1
    ]


def inner_factors(node: Node, rules: Rules) -> Iterator[tuple[Node, LoopFactor]]:
    """The factors of a linear layer's features that split for free, such as heads, at every node that has them."""
    for loop in rules[node].features or ():
        for region in itertools.islice(free_factors(node, loop, rules), 1):
            yield from ((at, LoopFactor(on, outer, region.size)) for at, (on, outer) in region.places.items())


def assignments(rule: Rule, axes: Sequence[Axis], factors: Iterable[LoopFactor]) -> list[Layout]:
    """Each axis cuts one of the factors, or none. No rank is left with an empty piece."""
    found: dict[Layout | None, None] = {}
    for chosen in itertools.product([None, *dict.fromkeys(factors)], repeat=len(axes)):
        assignment: Layout | None = rule.unsplit
        for factor in filter(None, dict.fromkeys(chosen)):
            own = [axis for axis, choice in zip(axes, chosen, strict=True) if choice == factor]
            assignment = assignment and _with_blocks(rule, assignment, factor, own)
        found[assignment] = None
    return [assignment for assignment in found if assignment is not None]


def _with_blocks(rule: Rule, assignment: Layout, factor: LoopFactor, axes: Sequence[Axis]) -> Layout | None:
    if isinstance(factor.size, int) and count_of(axes) > factor.size:
        return None
    grown: Layout | None = assignment
    for cut in blocks(factor.size, axes, factor.outer):
        grown = grown and rule.with_cut(grown, (factor.loop, cut))
    return grown


def candidates(price: PlanCost, node: Node) -> list[Candidate]:
    """Cheapest first. The plan's own choice is among them."""
    plan = price.plan
    rules, chosen = plan.shardings.rules, plan.shardings.assignments[node]
    factors = [*whole_loops(rules[node]), *(factor for at, factor in inner_factors(node, rules) if at is node)]
    factors += [
        LoopFactor(loop, cut.outer, divide(rules[node].sizes[loop], cut.outer) if cut.is_even else cut.size)
        for loop, cut in chosen.placed()
    ]
    shardings = Shardings(rules, dict(plan.shardings.assignments), plan.shardings.pins, plan.shardings.hints)
    found = []
    for assignment in dict.fromkeys([chosen, *assignments(rules[node], _axes(plan), factors)]):
        shardings.assignments[node] = assignment
        try:
            found.append(_candidate(node, shardings, price.cost_model, assignment == chosen))
        except SpeccError:  # the target lacks a collective that it needs
            continue
    return sorted(found, key=lambda candidate: (candidate.seconds, not candidate.is_chosen))


def _axes(plan: Plan) -> list[Axis]:
    """The mesh's axes, or the prime factors of a bare device count, without that of the stages."""
    sizes: list[int] = []
    rest = plan.mesh.devices // plan.stage_axis.size
    while rest > 1:
        sizes.append(rest if len(sizes) == _MOST_AXES - 1 else next(n for n in range(2, rest + 1) if rest % n == 0))
        rest //= sizes[-1]
    axes = plan.mesh.axes.values() or row_major(sizes)
    return [part for axis in axes for part in without((axis,), [plan.stage_axis])]


def _candidate(node: Node, shardings: Shardings, cost_model: CostModel, is_chosen: bool) -> Candidate:
    rule, assignment = shardings.rules[node], shardings.assignments[node]
    operands = tuple(shardings.needed(node, index) if value else None for index, value in enumerate(node.reads))
    results = tuple(shardings.made(value) if value else None for value in node.writes)
    transfers = cost_model.exchanges(node, rule, assignment) + sum(
        cost_model.reshard(value, source, target, shardings.partial_dtype(value))
        for value, source, target in shardings.changes(node)
    )
    weights = sum(
        cost_model.counter.bytes(value, shardings.pinned(value) or layout)
        for value, layout in dict.fromkeys(zip(node.reads, operands, strict=True))
        if value and layout and value.from_weights and value.known is None
    )
    return Candidate(
        assignment, operands, results, cost_model.compute(node, rule, assignment), transfers, weights, is_chosen
    )
