"""Reading any assignment back in MindSpore's terms."""

import math

from specc.layout.layout import Layout
from specc.layout.mesh import Axes, Axis, count_of, merged, unordered, without
from specc.plan.constraints.strategy import device_axes
from specc.rules.rule import Rule


def device_matrix(rule: Rule, assignment: Layout, devices: int) -> Axes:
    """MindSpore's matrix where a strategy could give the assignment; otherwise its axes in rank order."""
    counts = [count_of(rule.axes(assignment, [loop])) for loop in rule.matrix]
    used = assignment.axes
    repeats = without((Axis(1, devices),), used) if devices > 1 else ()
    axes = device_axes(counts, devices)
    if math.prod(counts) == count_of(used) and all(
        merged(rule.axes(assignment, [loop])) == merged([axis]) for loop, axis in zip(rule.matrix, axes, strict=True)
    ):
        return *axes, *unordered(repeats)
    return tuple(sorted([*used, *repeats], reverse=True))


def tensor_map(layout: Layout, matrix: Axes) -> tuple[int | tuple[int, ...], ...]:
    """For each dimension its matrix axis, counted from the right: -1 for none, and a tuple for several."""

    def entry(axes: list[Axis]) -> int | tuple[int, ...]:
        found = [
            len(matrix) - 1 - i
            for axis in axes
            for i, part in enumerate(matrix)
            if part.size > 1 and axis.contains(part)
        ]
        return tuple(found) if len(found) > 1 else found[0] if found else -1

    return tuple(entry([axis for cut in cuts for axis in cut.axes]) for cuts in layout.dims)
