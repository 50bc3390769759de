"""Symbolic lengths in a trace. NumPy still checks shapes and works them out, with a prime in place of each symbol."""

import sys
from collections.abc import Callable
from numbers import Integral
from types import FrameType
from typing import Any

import numpy as np

from specc.layout.size import Polynomial, Shape, Size, as_size, at_least, evaluate, symbols
from specc.trace.graph import Failure, active, current
from specc.trace.places import error_here, package_of, place
from specc.trace.trees import leaves, mapped


class Length(Polynomial):
    """A symbolic length as the user's code sees it: an int whose value is not known.

    The compiler takes two different polynomials to be unequal, and may. The user's code would branch on that answer, so
    it gets an error unless the answer is the same for all lengths.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if not _is_user_asking():
            return super().__eq__(other)
        if isinstance(other, Polynomial | Integral) or (isinstance(other, float | np.floating) and other % 1 == 0):
            size: Size = other if isinstance(other, Polynomial) else int(other)
            if isinstance(difference := self - size, int):
                return difference == 0
            if not at_least(difference, 1) and not at_least(-difference, 1):
                raise self._unknown(f"whether {self} equals {size}")
        return NotImplemented

    def __bool__(self) -> bool:
        if _is_user_asking() and not at_least(self, 1):
            raise self._unknown(f"whether {self} is 0")
        return True

    def __hash__(self) -> int:
        if _is_user_asking():
            raise self._unknown(f"which key {self} equals")
        return super().__hash__()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it takes without a trace."""
        return int if _is_user_asking() else Length

    def __add__(self, other: Size) -> Any:
        return as_length(super().__add__(other))

    def __mul__(self, other: Size) -> Any:
        return as_length(super().__mul__(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def _unknown(self, question: str) -> Exception:
        return error_here(
            f"Python cannot tell {question}, since one compilation serves every length",
            "give lengths that are always equal one name in `dims`, or leave that dimension out of it",
        )


def as_length(size: Any) -> Any:
    return Length(size.terms) if type(size) is Polynomial else size


def _is_user_asking() -> bool:
    """Whether the method that calls this works for traced code, directly or through NumPy or Python's library."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (package := package_of(frame)) != "specc":
        if package != "numpy" and package not in sys.stdlib_module_names:
            return active() is not None
        frame = frame.f_back
    return False


def refuse_zero(size: Any, message: str) -> None:
    """Makes a call fail if its lengths make `size` 0, where the graph would not give NumPy's result."""
    if isinstance(size, Polynomial):
        current().length_checks.setdefault(size, Failure(ValueError, f"{place()}: {message}"))


def shape_by(function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """The shape that `function` gives. Its arguments may have symbolic lengths anywhere, and it is told none."""
    sizes = [leaf for _, leaf in leaves(args) if isinstance(leaf, Polynomial)]
    if not sizes:
        return tuple(function(*args))
    atoms = list(dict.fromkeys(atom for size in sizes for atom in symbols(size)))
    static = [leaf for _, leaf in leaves(args) if isinstance(leaf, int | np.integer) and leaf]
    primes = (n for n in range(1009, 9999) if all(n % d for d in range(2, 100)) and all(it % n for it in static))
    lengths = {atom.name: prime for atom, prime in zip(atoms, primes, strict=False)}
    try:
        found = function(*mapped(lambda it: evaluate(it, lengths) if isinstance(it, Polynomial) else it, args))
    except ValueError as error:
        raise error_here(f"this does not hold for every length; with {lengths}: {error}") from None

    def symbolic(number: int) -> Size:
        """A multiple of the given lengths, or else of the symbols."""
        size: Size = 1
        for factor in (*sorted(sizes, key=lambda it: -len(it.terms)), *map(as_size, atoms)):
            while number and (value := evaluate(factor, lengths)) > 1 and number % value == 0:
                size, number = size * factor, number // value
        return size * number

    return tuple(map(symbolic, found))


def broadcast_shapes(*shapes: Shape) -> tuple[Any, ...]:
    return shape_by(np.broadcast_shapes, *shapes)


def fixed(length: Any, what: str) -> int:
    if isinstance(length, Polynomial):
        raise error_here(f"{what} needs a fixed length, not {length}", "leave that dimension out of `dims`")
    return int(length)
