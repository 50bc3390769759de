"""Which part of a tensor each rank holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.layout.cut import Cut, Cuts, factors, fit, held_indices, local_length, tidy
from specc.layout.mesh import Axes, Axis, Mesh, are_independent, count_of, unordered
from specc.layout.size import Shape, evaluate

Placed = tuple[int, Cut]  # a cut, and the dimension that it is on


class Layout(NamedTuple):
    """The cuts of each dimension. Ranks that differ only along unused axes hold the same elements.

    The tensor is the `reduction` of what the ranks along the `partial` axes hold.
    """

    dims: tuple[Cuts, ...]
    partial: Axes = ()
    reduction: str = ""

    @staticmethod
    def replicated(rank: int) -> "Layout":
        return Layout(((),) * rank)

    @staticmethod
    def of(rank: int, placed: Iterable[Placed]) -> "Layout":
        dims: list[list[Cut]] = [[] for _ in range(rank)]
        for dim, cut in placed:
            dims[dim].append(cut)
        return Layout(tuple(tidy(cuts) if cuts else () for cuts in dims))

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not any(self.dims)

    @property
    def overlaps(self) -> bool:
        return any(cut.overlaps for _, cut in self.placed())

    @property
    def axes(self) -> Axes:
        """All the axes in use."""
        return tuple(axis for _, cut in self.placed() for axis in cut.axes) + self.partial

    @property
    def pieces(self) -> tuple[int, ...]:
        """How many pieces each dimension is in: a MindSpore strategy's tuple."""
        return tuple(count_of(axis for cut in cuts for axis in cut.axes) for cuts in self.dims)

    @property
    def resolved(self) -> "Layout":
        return Layout(self.dims) if self.partial else self

    def pending(self, reduction: str, axes: Iterable[Axis]) -> "Layout":
        """This layout with a reduction still to come over `axes` too."""
        partial = unordered([*self.partial, *axes])
        return Layout(self.dims, partial, reduction) if partial else self

    def placed(self) -> Iterator[Placed]:
        return ((dim, cut) for dim, cuts in enumerate(self.dims) for cut in cuts)

    def with_cut(self, placed: Placed, shape: Shape) -> "Layout | None":
        """This layout with one more cut, if its axes and its factor are both free."""
        dim, cut = placed
        cuts = (*self.dims[dim], cut)
        if not are_independent(self.axes + cut.axes) or not fit(cuts, shape[dim]):
            return None
        return self._replace(dims=(*self.dims[:dim], tidy(cuts), *self.dims[dim + 1 :]))

    def extended(self, other: "Layout", shape: Shape, accept: Callable[[Placed], bool] | None = None) -> "Layout":
        """This layout with every cut of `other` that there is room for and that `accept` agrees to."""
        layout = self
        for placed in compare(self, other).added:
            if (grown := layout.with_cut(placed, shape)) and (accept is None or accept(placed)):
                layout = grown
        return layout

    def covers(self, other: "Layout") -> bool:
        """Whether this layout has every cut of `other`, and so is a local slice of it."""
        return not compare(self, other).added

    def common(self, other: "Layout") -> "Layout":
        """The cuts that both have: each of the two is a local slice of the result."""
        return Layout.of(len(self.dims), compare(self, other).kept)

    def local_shape(self, shape: Shape, rank: int = 0) -> Shape:
        """What `rank` holds. Rank 0 holds the most."""
        return tuple(local_length(cuts, length, rank) for cuts, length in zip(self.dims, shape, strict=True))

    def bound(self, lengths: Mapping[str, int] | None = None) -> "Layout":
        """This layout with its symbols evaluated."""
        dims = tuple(tuple(cut._replace(outer=evaluate(cut.outer, lengths)) for cut in cuts) for cuts in self.dims)
        return self._replace(dims=dims)

    def text(self, shape: Shape, mesh: Mesh) -> str:
        """The notation of errors and reports: `[batch/dp, 3 x 768/tp] partial sum over ep`."""
        dims = (
            " x ".join(f"{size}/{mesh.label(axes)}" if axes else str(size) for size, axes in factors(cuts, length))
            + " overlapping" * any(cut.overlaps for cut in cuts)
            if cuts
            else str(length)
            for cuts, length in zip(self.dims, shape, strict=True)
        )
        partial = f" partial {self.reduction} over {mesh.label(self.partial)}" if self.partial else ""
        return f"[{', '.join(dims)}]{partial}"


class Comparison(NamedTuple):
    """The cuts of two layouts, divided until none is a part of another."""

    kept: tuple[Placed, ...]
    removed: tuple[Placed, ...]
    added: tuple[Placed, ...]


@lru_cache(maxsize=16384)
def compare(source: Layout, target: Layout) -> Comparison:
    before, after = list(source.placed()), list(target.placed())
    while True:
        everything = before + after
        axes = [*source.partial, *(axis for _, cut in everything for axis in cut.axes)]
        strides = sorted({stride for axis in axes for stride in (axis.stride, axis.span)})
        before, after = _divided(before, everything, strides), _divided(after, everything, strides)
        if len(before) + len(after) == len(everything):
            break
    return Comparison(
        kept=tuple(placed for placed in before if placed in after),
        removed=tuple(placed for placed in before if placed not in after),
        added=tuple(placed for placed in after if placed not in before),
    )


def is_repadding(source: Layout, target: Layout) -> bool:
    """Tells whether all that changes is an overlapping cut to a finer one within its pieces, or the reverse."""
    match compare(source, target):
        case (_, [(dim, old)], [(on, new)]):
            return (dim, old.outer, old.axes) == (on, new.outer, new.axes) and old.overlaps != new.overlaps
    return False


def _divided(cuts: list[Placed], others: list[Placed], strides: list[int]) -> list[Placed]:
    return [
        (dim, part)
        for dim, cut in cuts
        for part in cut.divided_at(
            (at for on, other in others if on == dim for at in (other.outer, other.end)), strides
        )
    ]


def slice_of(
    block: NDArray[Any], layout: Layout, shape: tuple[int, ...], rank: int, first_row: int = 0
) -> NDArray[Any]:
    """What `rank` holds of a block of a tensor's rows."""
    for dim, cuts in enumerate(layout.dims):
        if cuts:
            indices = held_indices(cuts, shape[dim], rank)
            if dim == 0:
                indices = indices[slice(*np.searchsorted(indices, [first_row, first_row + len(block)]))] - first_row
            if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
                block = block[(slice(None),) * dim + (slice(indices[0], indices[-1] + 1),)]
            else:
                block = block.take(indices, dim)
    return block
