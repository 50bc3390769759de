"""The steps that change a tensor's layout, and the traffic of each."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.ir.collectives import COLLECTIVES, Collective
from specc.layout.layout import Layout, compare
from specc.layout.mesh import Axes, Axis, count_of, without
from specc.layout.size import Shape, evaluate, product
from specc.plan.reshard.exchange import Redistribution

RankArray = NDArray[np.float64]

PAD = "Pad"  # fills a piece up with zeros to an overlapping one, or crops it back


class ReshardStep(NamedTuple):
    """A collective, or a local `Slice` or `Pad`. An uneven collective pads each piece to the longest."""

    op: str
    source: Layout
    target: Layout
    transfer: Redistribution | None = None

    @property
    def is_local(self) -> bool:
        return self.op in ("Slice", PAD) or bool(self.transfer and self.transfer.is_local)

    @property
    def axes(self) -> Axes:
        """What the group spans, in the order of its pieces."""
        if self.transfer:
            return self.transfer.axes
        if self.op == Collective.ALL_REDUCE:
            return without(self.source.partial, self.target.partial)
        _, removed, added = compare(self.source, self.target)
        return tuple(axis for _, cut in (removed if self.op == Collective.ALL_GATHER else added) for axis in cut.axes)

    def view(self, shape: Shape) -> Layout:
        """The factors that the step takes the tensor apart into: for an AllToAll, those of both its ends at once."""
        if self.op != Collective.ALL_TO_ALL:
            return self.target
        return Layout.of(len(shape), itertools.chain(*compare(self.source, self.target)))

    def received(self, shape: Shape, devices: int, lengths: Mapping[str, int] | None = None) -> RankArray:
        """The elements that each rank receives, by ring algorithms."""
        if self.is_local:
            return np.zeros(devices)
        if self.transfer:
            return np.array([self.transfer.received(rank, lengths) for rank in range(devices)], float)
        pieces = self.target if self.op == Collective.REDUCE_SCATTER else self.source
        share = COLLECTIVES[self.op].traffic(count_of(self.axes))
        return share * held_elements(pieces, shape, devices, lengths, padded=self.axes)


Route = tuple[ReshardStep, ...]


def held_elements(
    layout: Layout, shape: Shape, devices: int, lengths: Mapping[str, int] | None = None, padded: Axes = ()
) -> RankArray:
    """The elements that each rank holds, with uneven pieces along the `padded` axes counted as the longest."""
    if all(cut.is_even for _, cut in layout.placed()):
        return np.full(devices, float(evaluate(product(layout.local_shape(shape)), lengths)))
    firsts = (rank - sum(axis.coordinate(rank) * axis.stride for axis in padded) for rank in range(devices))
    return np.array([evaluate(product(layout.local_shape(shape, rank)), lengths) for rank in firsts], float)


def in_stage(axis: Axis, stage: int, devices: int) -> RankArray:
    """1 for the ranks of the stage, and 0 for the others."""
    return np.asarray(np.arange(devices) // axis.stride % axis.size == stage, float)


def busiest(route: Iterable[ReshardStep], shape: Shape, devices: int) -> float:
    """The most elements that one rank receives."""
    return float(sum((step.received(shape, devices) for step in route), np.zeros(devices)).max())
