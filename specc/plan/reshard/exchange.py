"""Who sends which elements to whom, when no named collective does the job: one AllToAllV."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specc.layout.cut import Cuts, Indices, held_indices, local_length
from specc.layout.layout import Layout, compare
from specc.layout.mesh import Axes
from specc.layout.size import Shape, Size, divide, evaluate, product
from specc.rules.rule import Window


class Moved(NamedTuple):
    """A dimension whose pieces change. Of a symbolic one, `length` is a static leading factor."""

    dim: int
    length: int
    axes: Axes  # along which the senders differ
    have: Cuts
    want: Cuts
    window: Window | None = None  # for a halo: `want` then cuts `positions` outputs, and the rank needs their reach
    positions: int = 0

    def held(self, rank: int) -> Indices:
        return held_indices(self.have, self.length, rank)

    def reach(self, rank: int) -> range:
        assert self.window is not None
        outputs = held_indices(self.want, self.positions, rank)
        return self.window.reach(range(int(outputs[0]), int(outputs[-1]) + 1))

    def wanted(self, rank: int) -> Indices:
        if self.window is None:
            return held_indices(self.want, self.length, rank)
        return np.arange(max(self.reach(rank).start, 0), min(self.reach(rank).stop, self.length))

    def sent(self, sender: int, receiver: int) -> Indices:
        return np.intersect1d(self.held(sender), self.wanted(receiver), assume_unique=True)


@dataclass(frozen=True)
class Redistribution:
    """A change of layout in which each rank gets what it lacks, from the replica that shares its other coordinates."""

    shape: Shape
    source: Layout
    moved: tuple[Moved, ...]

    @property
    def axes(self) -> Axes:
        return tuple(axis for moved in self.moved for axis in moved.axes)

    @cached_property
    def is_local(self) -> bool:
        """Whether every rank already holds what it wants."""
        axes = [axis for moved in self.moved for cut in moved.have + moved.want for axis in cut.axes]
        return not any(self.rows_lacking(rank) for rank in range(math.lcm(*(axis.span for axis in axes))))

    def carried(self, rank: int) -> list[Size]:
        """For each dimension, the local length of what travels with every element of the moved factors."""
        rest = [local_length(cuts, length, rank) for cuts, length in zip(self.source.dims, self.shape, strict=True)]
        for moved in self.moved:
            rest[moved.dim] = divide(self.shape[moved.dim], moved.length)
        return rest

    def rows(self, sender: int, receiver: int) -> int:
        return math.prod(len(moved.sent(sender, receiver)) for moved in self.moved)

    def rows_lacking(self, rank: int) -> int:
        return math.prod(len(moved.wanted(rank)) for moved in self.moved) - self.rows(rank, rank)

    def received(self, rank: int, lengths: Mapping[str, int] | None) -> int:
        """In elements."""
        return self.rows_lacking(rank) * evaluate(product(self.carried(rank)), lengths)


def transfer_between(shape: Shape, source: Layout, target: Layout) -> Redistribution | None:
    """`None` where a symbolic dimension would need row counts that are not constants."""
    _, removed, added = compare(source, target)
    moved = []
    for dim in sorted({dim for dim, _ in removed + added}):
        length, ends = shape[dim], [cut.end for cut in source.dims[dim] + target.dims[dim]]
        if not isinstance(length, int):
            static = [end for end in ends if isinstance(end, int)]
            length = math.lcm(*static)
            if len(static) < len(ends) or length not in static:
                return None
        axes = tuple(axis for on, cut in removed if on == dim for axis in cut.axes)
        moved.append(Moved(dim, length, axes, source.dims[dim], target.dims[dim]))
    return Redistribution(shape, source, tuple(moved))
