"""Axes, which are digits of the rank number, and the meshes that name them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple


class Axis(NamedTuple):
    """A mesh axis, a part of one, or an axis of a MindSpore device matrix."""

    stride: int
    size: int

    @property
    def span(self) -> int:
        """The stride of the next digit up."""
        return self.stride * self.size

    def coordinate(self, rank: int) -> int:
        return rank // self.stride % self.size

    def divided(self, major: int) -> tuple["Axis", "Axis"]:
        """This digit as two, the first of size `major`."""
        minor = self.size // major
        return Axis(self.stride * minor, major), Axis(self.stride, minor)

    def contains(self, part: "Axis") -> bool:
        return part.stride % self.stride == 0 and self.span % part.span == 0

    def around(self, part: "Axis") -> tuple["Axis", ...]:
        """The digits above and below `part`, or this whole digit if it does not contain it."""
        if not self.contains(part):
            return (self,)
        return Axis(part.span, self.span // part.span), Axis(self.stride, part.stride // self.stride)

    def is_independent_of(self, other: "Axis") -> bool:
        """Whether both are digits of one numbering, so that every pair of coordinates occurs."""
        return self.stride % other.span == 0 or other.stride % self.span == 0


Axes = tuple[Axis, ...]


def merged(axes: Iterable[Axis]) -> Axes:
    """The same digits in the same order, with neighbours joined and those of size 1 dropped."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].stride == axis.span:
            result[-1] = Axis(axis.stride, result[-1].size * axis.size)
        elif axis.size > 1:
            result.append(axis)
    return tuple(result)


def unordered(axes: Iterable[Axis]) -> Axes:
    """The one form of a set of axes whose order does not matter."""
    return merged(sorted(axes, reverse=True))


def without(axes: Axes, parts: Iterable[Axis]) -> Axes:
    """What remains of `axes` once the `parts` that they contain are taken out."""
    for part in parts:
        axes = merged(rest for axis in axes for rest in axis.around(part))
    return axes


def are_independent(axes: Iterable[Axis]) -> bool:
    return all(first.is_independent_of(second) for first, second in itertools.combinations(axes, 2))


def count_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def position(axes: Iterable[Axis], rank: int) -> int:
    """The number that `rank`'s coordinates make, major first."""
    index = 0
    for axis in axes:
        index = index * axis.size + axis.coordinate(rank)
    return index


def group(axes: Axes, rank: int) -> tuple[int, ...]:
    """The ranks that differ from `rank` only along `axes`, by `position`."""
    return _group_from(axes, rank - sum(axis.coordinate(rank) * axis.stride for axis in axes))


@lru_cache(maxsize=4096)
def _group_from(axes: Axes, first: int) -> tuple[int, ...]:
    return tuple(first + sum(steps) for steps in itertools.product(*(range(0, a.span, a.stride) for a in axes)))


def row_major(sizes: Sequence[int]) -> Axes:
    """The axes of a matrix that ranks fill in row-major order."""
    return tuple(Axis(math.prod(sizes[index + 1 :]), size) for index, size in enumerate(sizes))


@dataclass(frozen=True)
class Mesh:
    """The devices, and the user's names for their axes. A bare device count has no names."""

    devices: int
    sizes: tuple[tuple[str, int], ...] = ()

    @cached_property
    def axes(self) -> dict[str, Axis]:
        return dict(zip((name for name, _ in self.sizes), row_major([size for _, size in self.sizes]), strict=True))

    def parts(self, axis: Axis) -> Axes:
        """`axis`, divided wherever it crosses from one named axis to the next."""
        for named in self.axes.values():
            if axis.stride < named.stride < axis.span and named.stride % axis.stride == axis.span % named.stride == 0:
                major, minor = axis.divided(axis.span // named.stride)
                return major, *self.parts(minor)
        return (axis,)

    def label(self, axes: Iterable[Axis]) -> str:
        """Axes as reports show them: `dp*tp`, `tp:major2`, or the size and stride `4@2`."""
        return "*".join(self._label(part) for axis in axes for part in self.parts(axis))

    def name_of(self, axis: Axis) -> tuple[str, str]:
        """The named axis that `axis` is, with "major" or "minor" if it is that part of it. Empty if there is none."""
        for name, named in self.axes.items():
            if named.size % axis.size == 0 and (axis.span == named.span or axis.stride == named.stride):
                return name, "" if axis == named else "major" if axis.span == named.span else "minor"
        return "", ""

    def _label(self, axis: Axis) -> str:
        name, part = self.name_of(axis)
        return f"{name}:{part}{axis.size}" if part else name or f"{axis.size}@{axis.stride}"

    def __str__(self) -> str:
        named = " x ".join(f"{name}={size}" for name, size in self.sizes)
        return named or f"{self.devices} device{'s' * (self.devices != 1)}"


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
