"""The plan: everything that was decided, ready to be costed, explained or lowered."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from specc.cost.hardware import Hardware
from specc.cost.lengths import assumed_lengths
from specc.cost.profiles import DEFAULT
from specc.decoder.caches import decoder_of
from specc.ir.collectives import EVERY_COLLECTIVE
from specc.ir.graph import Graph, Node, Value
from specc.ir.phases import Phase
from specc.layout.cut import Cuts, digits
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, Mesh
from specc.layout.padding import cut_of, rounded_up
from specc.layout.size import Size, Symbol, terms
from specc.plan.propagate.shardings import Shardings
from specc.plan.propagate.spread import Reason
from specc.plan.reshard.steps import RankArray, held_elements, in_stage
from specc.plan.schedule.actions import Action, Communication, Compute, Reshard, ShardedValue
from specc.plan.schedule.padding import tolerates_padding
from specc.schemas.spec_pb2 import Spec
from specc.source.constant import bits_of


@dataclass(frozen=True, eq=False)
class Plan:
    """How each node of a graph is split, which stage runs it, and the collectives between the nodes."""

    graph: Graph
    spec: Spec  # with what presets and the search added
    mesh: Mesh
    shardings: Shardings
    stage_axis: Axis
    stages: Mapping[Node, tuple[int, ...]] = field(default_factory=dict)
    reasons: Mapping[Node | Value, list[Reason]] = field(default_factory=dict)
    actions: Sequence[Action] = ()
    inputs: Mapping[Value, Layout] = field(default_factory=dict)
    outputs: Sequence[ShardedValue] = ()
    collectives: frozenset[str] = EVERY_COLLECTIVE  # that the target offers
    hardware: Hardware = DEFAULT  # that it is priced for
    phases: Mapping[Node, Phase] = field(default_factory=dict)  # of a training step
    sums: Sequence[Value] = ()  # that the parts of its batch add up
    marks_phases: bool = False  # in the ranks' graphs
    gap: float | None = None  # after a search: the share of its cost that a better plan might save

    def holdings(self) -> Sequence[ShardedValue]:
        """Every value in every layout that it has, in the order of the program."""
        return self._holdings

    @cached_property
    def _holdings(self) -> list[ShardedValue]:
        found = (held for action in self.actions for held in (*action.operands, *action.results))
        return list(dict.fromkeys(filter(None, (*found, *self.outputs))))

    @cached_property
    def communications(self) -> list[Communication]:
        return [communication for action in self.actions for communication in action.communications()]

    @cached_property
    def requires(self) -> dict[str, int]:
        return self._multiples(self.padded)

    @cached_property
    def padded(self) -> Symbol | None:
        """A decoder's new tokens, if the ranks can round them up with rows that nothing sees."""
        atom = decoder_of(self.graph).token_symbol
        ports = [*self.inputs.items(), *(held[:2] for held in self.outputs)]
        if atom is None or any(rounded_up(atom, layout, value.dims) != value.dims for value, layout in ports):
            return None
        counts = {cut.size for cuts, length in self._dimensions if (cut := cut_of(atom, cuts, length))}
        is_apart = len(counts) == 1 and all(tolerates_padding(action, atom) for action in self.actions)
        return atom if is_apart and atom.name not in self._multiples(atom) else None

    def _multiples(self, rounded: Symbol | None) -> dict[str, int]:
        dimensions = (
            (cuts[:-1], cuts[-1].outer) if rounded and cut_of(rounded, cuts, length) else (cuts, length)
            for cuts, length in self._dimensions
        )
        return multiples(dimensions, decoder_of(self.graph).token_symbol)

    @cached_property
    def _dimensions(self) -> set[tuple[Cuts, Size]]:
        """All that are cut."""
        layouts = {(held.layout, held.value.dims) for held in self.holdings()}
        layouts.update((layout, value.dims) for value, layout in self.inputs.items())
        layouts.update((each.step.target, each.shape) for each in self.communications)
        layouts.update((each.assignment, each.rule.sizes) for each in self.actions if isinstance(each, Compute))
        routes = {(each.route, each.source.value.dims) for each in self.actions if isinstance(each, Reshard)}
        layouts.update((step.view(shape), shape) for route, shape in routes for step in route)
        return {dim for layout, shape in layouts for dim in zip(layout.dims, shape, strict=True) if dim[0]}

    @cached_property
    def assumed(self) -> dict[str, int]:
        """The lengths that costs take the symbolic dimensions to have, unless they are given others."""
        return assumed_lengths(self.graph)

    def received(self, communication: Communication, lengths: Mapping[str, int] | None = None) -> RankArray:
        return communication.received(self.stage_axis, self.mesh.devices, lengths or self.assumed)

    def weight_bytes(self) -> RankArray:
        """What each rank stores."""
        devices, total = self.mesh.devices, np.zeros(self.mesh.devices)
        made = {each.target for each in self.actions if isinstance(each, Reshard)}
        stored = (it for it in self.holdings() if it.value.constant and it.value.known is None and it not in made)
        alike = Counter((value.dims, value.dtype, layout, stage) for value, layout, stage in stored)
        for (shape, dtype, layout, stage), count in alike.items():
            share = count * held_elements(layout, shape, devices) * bits_of(dtype) / 8
            total += share * in_stage(self.stage_axis, stage, devices)
        return total

    def traffic(self, lengths: Mapping[str, int] | None = None) -> int:
        """The bytes that the busiest rank receives, for these lengths of the symbolic dimensions."""
        lengths = assumed_lengths(self.graph, lengths) if lengths else self.assumed
        return round(float(sum((self.received(each, lengths) for each in self.communications), np.zeros(1)).max()))


def multiples(dimensions: Iterable[tuple[Cuts, Size]], spared: Symbol | None = None) -> dict[str, int]:
    """For each symbolic dimension that needs one, the number that it must be a multiple of.

    Of a product it is asked of the first symbol, and of `spared` only where there is no other.
    """
    fractions = {
        (
            tuple(atom.name for atom in sorted(monomial, key=lambda it: it == spared) if atom.kind == "input"),
            coefficient.denominator,
        )
        for cuts, length in set(dimensions)
        for factor in digits(cuts, length)
        for monomial, coefficient in terms(factor.size)
        if coefficient.denominator > 1
    }
    required: dict[str, int] = {}
    # Single symbols first: what they ask usually settles the products that they are in.
    for names, denominator in sorted(fractions, key=lambda fraction: (len(fraction[0]), fraction)):
        lacking = denominator // math.gcd(denominator, math.prod(required.get(name, 1) for name in names))
        if lacking > 1:
            required[names[0]] = required.get(names[0], 1) * lacking
    return dict(sorted(required.items()))
