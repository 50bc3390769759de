"""Layout changes without AllToAllV: the cheapest chain of slices, AllToAlls and AllGathers.

As in Rink et al. (arXiv 2112.01075), no step's shard is larger than the larger of source and target, wherever such a
chain exists.
"""

import heapq
import itertools
import math
from collections.abc import Iterator

from specc.ir.collectives import Collective
from specc.layout.cut import Cut, fit
from specc.layout.layout import Layout, Placed, compare
from specc.layout.mesh import Axis
from specc.layout.size import Shape, evaluate, product
from specc.plan.reshard.steps import ReshardStep, Route, busiest


def cheapest_chain(shape: Shape, source: Layout, target: Layout, devices: int, has_all_to_all: bool) -> Route:
    bound = max(_shard(shape, source), _shard(shape, target))
    for limit in (bound, math.inf):
        if (route := _search(shape, source, target, devices, has_all_to_all, limit)) is not None:
            return _fused(route)
    raise AssertionError("gathering everything and slicing always arrives")


def _shard(shape: Shape, layout: Layout) -> int:
    return evaluate(product(layout.local_shape(shape)))


def _search(
    shape: Shape, source: Layout, target: Layout, devices: int, has_all_to_all: bool, limit: float
) -> Route | None:
    """Dijkstra's algorithm over layouts."""
    order = itertools.count()
    frontier: list[tuple[float, int, int, Layout, Route]] = [(0, 0, next(order), source, ())]
    done: set[Layout] = set()
    while frontier:
        cost, _, _, layout, route = heapq.heappop(frontier)
        if layout == target:
            return route
        if layout not in done:
            done.add(layout)
            for step in _moves(shape, layout, target, has_all_to_all):
                if step.target not in done and _shard(shape, step.target) <= limit:
                    total = cost + busiest([step], shape, devices)
                    heapq.heappush(frontier, (total, len(route), next(order), step.target, (*route, step)))
    return None


def _moves(shape: Shape, layout: Layout, target: Layout, has_all_to_all: bool) -> Iterator[ReshardStep]:
    kept, misplaced, missing = compare(layout, target)
    for placed in missing:
        spots = _spots(shape, placed[1].axes[0]) if placed[1].is_even and has_all_to_all else []
        for spot in (placed, *spots):
            if sliced := layout.with_cut(spot, shape):
                yield ReshardStep("Slice", layout, sliced)
    for placed in misplaced:
        rest = Layout.of(len(shape), (other for other in kept + misplaced if other != placed))
        gathered = layout._replace(dims=rest.dims)
        yield ReshardStep(Collective.ALL_GATHER, layout, gathered)
        if has_all_to_all and placed[1].is_even:
            homes = [other for other in missing if other[1].is_even and other[1].axes == placed[1].axes]
            for dim, cut in (*homes, *_spots(shape, placed[1].axes[0])):
                # The new place must be free before the old one is given up.
                is_free = fit((*layout.dims[dim], cut), shape[dim])
                if is_free and (moved := gathered.with_cut((dim, cut), shape)):
                    yield ReshardStep(Collective.ALL_TO_ALL, layout, moved)


def _spots(shape: Shape, axis: Axis) -> list[Placed]:
    """Where an axis can wait, out of the way: as the last factor of a static dimension."""
    return [
        (dim, Cut(n // axis.size, axis.size, (axis,)))
        for dim, n in enumerate(shape)
        if isinstance(n, int) and n % axis.size == 0
    ]


def _fused(route: Route) -> Route:
    """Neighbouring slices, or even gathers, as one step."""
    steps: list[ReshardStep] = []
    for step in route:
        both = (
            ReshardStep(step.op, steps[-1].source, step.target)
            if steps and steps[-1].op == step.op != Collective.ALL_TO_ALL
            else None
        )
        if both and all(cut.is_even for _, cut in compare(both.source, both.target).removed):
            steps[-1] = both
        else:
            steps.append(step)
    return tuple(steps)
