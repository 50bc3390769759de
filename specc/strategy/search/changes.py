"""The times that the search charges for nodes and layout changes. What a target cannot run takes for ever."""

import math
from collections.abc import Hashable, Sequence

from specc.errors import SpeccError
from specc.ir.collectives import Collective
from specc.ir.graph import Value
from specc.layout.cut import Cut
from specc.layout.layout import Layout, compare
from specc.layout.mesh import Axes, Axis, are_independent, count_of, without
from specc.layout.size import Shape
from specc.plan.cost import CostModel
from specc.plan.schedule.actions import inner_steps
from specc.rules import Rules, partial_dtype
from specc.strategy.search.groups import NodeGroup


class Changes:
    """Prices the nodes and layout changes of one mesh."""

    def __init__(self, cost_model: CostModel, rules: Rules) -> None:
        self.cost_model, self._rules = cost_model, rules
        self._least: dict[Hashable, tuple[float, bool]] = {}

    def node(self, group: NodeGroup, assignment: Layout) -> float:
        node, rule, cost_model = group.node, group.rule, self.cost_model
        seconds = cost_model.compute(node, rule, assignment)
        for shape, dtype, step in inner_steps(node, rule, assignment):
            seconds += cost_model.step(step, shape, dtype) if step.op in cost_model.resharder.collectives else math.inf
        return seconds

    def exact(self, value: Value, source: Layout, target: Layout) -> float:
        try:
            return self.cost_model.reshard(value, source, target, partial_dtype(self._rules, value))
        except SpeccError:
            return math.inf

    def least(self, value: Value, source: Layout, target: Layout) -> tuple[float, bool]:
        """A lower bound that needs no route, and whether it is exact."""
        key = (value.dims, value.dtype, partial_dtype(self._rules, value), source, target)
        if (found := self._least.get(key)) is None:
            is_simple = not compare(source, target).removed
            seconds = self.exact(value, source, target) if is_simple else self._bound(value, source, target)
            found = self._least[key] = seconds, is_simple
        return found

    def _bound(self, value: Value, source: Layout, target: Layout) -> float:
        """Resolving a sum, and fetching what the worst placed rank lacks."""
        _, removed, added = compare(source, target)
        rivals = [(old, new) for dim, old in removed for on, new in added if dim == on]
        if not all(old.is_even and new.is_even for old, new in rivals):
            return 0  # uneven blocks may happen to lie inside one another
        hardware, moved = self.cost_model.hardware, self.cost_model.moved_bytes

        def receiving(axes: Axes, size: float) -> float:
            # Without AllToAllV a change is a chain of steps, which may leave most of the bytes to the faster link.
            is_direct = Collective.ALL_TO_ALL_V in self.cost_model.resharder.collectives
            link = hardware.link(axes, self.cost_model.devices) if is_direct else hardware.inside_host
            return hardware.transfer_seconds(Collective.ALL_GATHER, count_of(axes), size, link) if axes else 0

        # Of what it wants, a rank holds one part in as many as the source is cut in, or nothing if axes change places.
        lost = tuple(axis for _, cut in removed for axis in cut.axes)
        held = 0 if any(old[:2] == new[:2] for old, new in rivals) else 1 / count_of(lost)
        seconds = receiving(lost, moved(value, target) * (1 - held))
        spare = math.prod(cut.pieces for _, cut in added if are_independent(source.axes + cut.axes))
        return seconds + receiving(source.partial, moved(value, source) / spare * (1 - 1 / count_of(source.partial)))


def spread(layout: Layout, shape: Shape, axes: Sequence[Axis]) -> Layout:
    """The layout with each axis that it leaves unused on the first dimension that it divides."""
    for axis in [part for whole in axes for part in without((whole,), layout.axes)]:
        cuts = ((dim, Cut(own[-1].end if own else 1, axis.size, (axis,))) for dim, own in enumerate(layout.dims))
        layout = next(filter(None, [layout.with_cut(placed, shape) for placed in cuts]), layout)
    return layout
