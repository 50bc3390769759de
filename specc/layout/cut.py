"""How one dimension is split.

A dimension is a product of factors, major first, each whole or split. Only the split ones are stored, as cuts that
say where in the product they stand: fused QKV, `3 x 768/tp`, is one cut with `outer=3`. So a cut keeps its meaning
when a reshape merges or divides the factors around it, and layouts that hold the same elements are equal.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.layout.mesh import Axes, Axis, count_of, merged, position
from specc.layout.size import Size, can_divide, divide, quotient, terms

Indices = NDArray[np.int64]


class Cut(NamedTuple):
    """One split of a dimension: viewed as `[outer, size, rest]`, its middle is dealt out over `axes`.

    An even cut has one axis and one index for each rank on it. Any other cut is uneven. One that `overlaps` has
    one index more than a multiple of its pieces. They are equally long, and neighbours have an index in common.
    """

    outer: Size
    size: int
    axes: Axes
    overlaps: bool = False

    @property
    def pieces(self) -> int:
        return count_of(self.axes)

    @property
    def is_even(self) -> bool:
        return self.size == self.pieces

    @property
    def end(self) -> Size:
        """The `outer` of whatever comes next."""
        return self.outer * self.size

    def held(self, rank: int) -> range:
        return piece_range(self.size, self.pieces, position(self.axes, rank), self.overlaps)

    def divided(self, major: int) -> tuple["Cut", "Cut"]:
        """This even cut as two, the first into `major` pieces."""
        first, second = self.axes[0].divided(major)
        return Cut(self.outer, major, (first,)), Cut(self.outer * major, second.size, (second,))

    def divided_at(self, boundaries: Iterable[Size], strides: Iterable[int] = ()) -> tuple["Cut", ...]:
        """This cut in parts that straddle none of the given factor boundaries and rank strides, where it can be."""
        if not self.is_even:
            return (self,)
        boundaries, strides = tuple(boundaries), tuple(strides)
        majors = [quotient(at, self.outer) for at in boundaries] + [quotient(self.axes[0].span, at) for at in strides]
        for major in majors:
            if isinstance(major, int) and 1 < major < self.size and self.size % major == 0:
                return tuple(part for half in self.divided(major) for part in half.divided_at(boundaries, strides))
        return (self,)


Cuts = tuple[Cut, ...]


class Factor(NamedTuple):
    """A factor of a dimension as users write it. With no axes it is whole."""

    size: Size
    axes: Axes = ()


def piece_range(size: int, pieces: int, index: int, overlaps: bool = False) -> range:
    short, longer = divmod(size, pieces)
    if overlaps:
        return range(index * short, (index + 1) * short + longer)
    start = index * short + min(index, longer)
    return range(start, start + short + (index < longer))


def blocks(length: Size, axes: Iterable[Axis], outer: Size = 1) -> Cuts:
    """The cuts that split a factor of `length` into contiguous blocks. A symbolic one is cut evenly."""
    axes = merged(axes)
    if isinstance(length, int) and length % count_of(axes):
        return (Cut(outer, length, axes),)
    return tuple(Cut(outer * count_of(axes[:index]), axis.size, (axis,)) for index, axis in enumerate(axes))


def block_axes(cuts: Cuts, length: Size) -> Axes | None:
    """The axes, if `cuts` are plain contiguous blocks of `length`."""
    axes = tuple(axis for cut in cuts for axis in cut.axes)
    return axes if cuts == blocks(length, axes) else None


def from_factors(parts: Iterable[Factor]) -> Cuts:
    cuts: list[Cut] = []
    outer: Size = 1
    for factor in parts:
        cuts += blocks(factor.size, factor.axes, outer)
        outer = outer * factor.size
    return tidy(cuts)


def factors(cuts: Cuts, length: Size) -> list[Factor]:
    """The shortest list of factors that `from_factors` turns into `cuts`."""
    parts: list[Factor] = []
    for factor in digits(cuts, length):
        last = parts[-1] if parts else None
        is_even = not factor.axes or factor.size == count_of(factor.axes)
        if last and last.axes and last.size == count_of(last.axes) and is_even:
            parts[-1] = Factor(last.size * factor.size, last.axes + factor.axes)
        else:
            parts.append(factor)
    return parts


def digits(cuts: Cuts, length: Size) -> list[Factor]:
    """One factor for each cut, and one for each whole stretch between them."""
    parts: list[Factor] = []
    reached: Size = 1
    for cut in cuts:
        parts += [Factor(divide(cut.outer, reached)), Factor(cut.size, cut.axes)]
        reached = cut.end
    return [part for part in [*parts, Factor(divide(length, reached))] if part != Factor(1)]


def in_order(cuts: Iterable[Cut]) -> Cuts:
    """Major first."""

    def key(cut: Cut) -> tuple[int, float, int, Axes]:
        monomial, coefficient = terms(cut.outer)[0]
        return len(monomial), float(coefficient), cut.size, cut.axes  # cuts of a factor of 1 share a place

    return tuple(sorted(cuts, key=key))


def tidy(cuts: Iterable[Cut]) -> Cuts:
    """The one form of a set of cuts: major first, with even neighbours on neighbouring axes joined."""
    result: list[Cut] = []
    for cut in in_order(cuts):
        last = result[-1] if result else None
        if last and last.is_even and cut.is_even and last.end == cut.outer and last.axes[0].stride == cut.axes[0].span:
            result[-1] = Cut(last.outer, last.size * cut.size, merged(last.axes + cut.axes))
        else:
            result.append(cut)
    return tuple(result)


def fit(cuts: Iterable[Cut], length: Size) -> bool:
    """Whether the cuts fall on separate factors of `length`."""
    reached: Size = 1
    for cut in in_order(cuts):
        if not can_divide(reached, cut.outer) or not _is_monomial_of_inputs(cut.outer):
            return False
        reached = cut.end
    return can_divide(reached, length)


def local_length(cuts: Cuts, length: Size, rank: int) -> Size:
    if not cuts:
        return length
    return divide(length, math.prod(cut.size for cut in cuts)) * math.prod(len(cut.held(rank)) for cut in cuts)


def shortest_length(cuts: Cuts, length: int) -> int:
    """The least that any rank holds."""
    return length // math.prod(cut.size for cut in cuts) * math.prod(cut.size // cut.pieces for cut in cuts)


def held_indices(cuts: Cuts, length: int, rank: int) -> Indices:
    """The indices that `rank` holds, ascending. The cuts must be static."""
    return _held_indices(cuts, length, tuple(cut.held(rank) for cut in cuts))


@lru_cache(maxsize=1024)
def _held_indices(cuts: Cuts, length: int, ranges: tuple[range, ...]) -> Indices:
    indices, remaining = np.zeros(1, np.int64), iter(ranges)
    for size, axes in digits(cuts, length):
        assert isinstance(size, int)
        held = next(remaining) if axes else range(size)
        indices = np.add.outer(indices * size, np.arange(held.start, held.stop)).ravel()
    indices.flags.writeable = False
    return indices


def _is_monomial_of_inputs(size: Size) -> bool:
    """Stored layouts can name nothing else as a factor."""
    return len(terms(size)) == 1 and all(atom.kind == "input" for atom in terms(size)[0][0])
