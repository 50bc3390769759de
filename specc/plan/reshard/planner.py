"""The one planner of layout changes. Costing and lowering both use its routes.

The floor for a change is the most that any rank needs and does not hold. A named collective is used where it reaches
the floor, and otherwise one AllToAllV does.
"""

from collections.abc import Iterator

from specc.errors import SpeccError
from specc.ir.collectives import EVERY_COLLECTIVE, Collective
from specc.layout.cut import Cut, fit
from specc.layout.layout import Layout, Placed, compare, is_repadding
from specc.layout.mesh import count_of, unordered, without
from specc.layout.size import Shape
from specc.plan.reshard.chain import cheapest_chain
from specc.plan.reshard.exchange import transfer_between
from specc.plan.reshard.steps import PAD, ReshardStep, Route, busiest


class Resharder:
    """Finds and remembers the cheapest route from one layout to another, with the collectives that a target has."""

    def __init__(self, devices: int, collectives: frozenset[str] = EVERY_COLLECTIVE) -> None:
        self.devices, self.collectives = devices, collectives
        self._routes: dict[tuple[Shape, Layout, Layout], Route] = {}
        self._costs: dict[tuple[Shape, Layout, Layout], float] = {}

    def route(self, shape: Shape, source: Layout, target: Layout) -> Route:
        """The steps from `source` to `target`, which is partial only where `source` is partial in the same way."""
        key = (shape, source, target)
        if key not in self._routes:
            self._routes[key] = self._plan(shape, source, target)
        return self._routes[key]

    def cost(self, shape: Shape, source: Layout, target: Layout) -> float:
        """The elements that the busiest rank receives."""
        key = (shape, source, target)
        if key not in self._costs:
            self._costs[key] = busiest(self.route(*key), shape, self.devices)
        return self._costs[key]

    def require(self, collective: str) -> None:
        if collective not in self.collectives:
            offered = ", ".join(sorted(self.collectives)) or "no collectives"
            raise SpeccError(f"this plan needs {collective}, but the target has {offered} on {self.devices} devices")

    def _plan(self, shape: Shape, source: Layout, target: Layout) -> Route:
        if source == target:
            return ()
        if 0 in shape:
            return (ReshardStep("Slice", source, target),)
        if is_repadding(source, target):
            return (ReshardStep(PAD, source, target),)
        # What the target cuts off on free axes need not travel.
        sliced = source.extended(target, shape)
        if sliced != source:
            return ReshardStep("Slice", source, sliced), *self.route(shape, sliced, target)
        if source.partial != target.partial:
            return min(self._reductions(shape, source, target), key=lambda route: busiest(route, shape, self.devices))
        if (named := _named(shape, source, target)) in self.collectives:
            return (ReshardStep(named, source, target),)
        if Collective.ALL_TO_ALL_V in self.collectives and (transfer := transfer_between(shape, source, target)):
            return (ReshardStep(Collective.ALL_TO_ALL_V, source, target, transfer),)
        self.require(Collective.ALL_GATHER)
        return cheapest_chain(shape, source, target, self.devices, Collective.ALL_TO_ALL in self.collectives)

    def _reductions(self, shape: Shape, source: Layout, target: Layout) -> Iterator[Route]:
        """The ways to resolve a partial value, simplest first."""
        self.require(Collective.ALL_REDUCE)
        yield ReshardStep(Collective.ALL_REDUCE, source, source.resolved), *self.route(shape, source.resolved, target)
        if Collective.REDUCE_SCATTER not in self.collectives:
            return
        wanted = [
            placed
            for placed in compare(source, target).added
            if all(any(partial.contains(axis) for partial in source.partial) for axis in placed[1].axes)
        ]
        choices = [[placed for placed in wanted if placed[1].is_even], *([p] for p in wanted if not p[1].is_even)]
        # Where the target's own cuts are in the way, scattering anywhere still leaves less to move afterwards.
        if compare(source, target).removed:
            choices += [[placed] for placed in _spare_places(shape, source)]
        for choice in choices:
            if (scattered := _scattered(shape, source, choice)) != source:
                yield ReshardStep(Collective.REDUCE_SCATTER, source, scattered), *self.route(shape, scattered, target)


def _named(shape: Shape, source: Layout, target: Layout) -> str:
    """The named collective that makes this change by itself, if there is one."""
    kept, removed, added = compare(source, target)
    if not all(cut.is_even for _, cut in removed + added):
        return ""
    if not added:
        return Collective.ALL_GATHER
    lost, gained = (sorted(cut.axes for _, cut in cuts) for cuts in (removed, added))
    are_apart = all(fit([cut for on, cut in kept + removed + added if on == dim], n) for dim, n in enumerate(shape))
    return Collective.ALL_TO_ALL if lost == gained and are_apart else ""


def _scattered(shape: Shape, layout: Layout, cuts: list[Placed]) -> Layout:
    """The layout once each partial axis that has room has become the given cut."""
    for placed in cuts:
        rest = without(layout.partial, placed[1].axes)
        layout = layout.resolved.pending(layout.reduction, rest).with_cut(placed, shape) or layout
    return layout


def _spare_places(shape: Shape, source: Layout) -> Iterator[Placed]:
    for dim, cuts in enumerate(source.dims):
        if isinstance(shape[dim], int):  # a symbolic one would gain a requirement
            for axis in unordered(source.partial):
                yield dim, Cut(cuts[-1].end if cuts else 1, count_of([axis]), (axis,))
