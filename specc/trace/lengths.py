"""Symbolic lengths in a trace. NumPy still checks shapes and works them out, with a prime in place of each symbol."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specc.layout.size import Polynomial, Shape, Size, as_size, evaluate, symbols
from specc.trace.places import error_here
from specc.trace.trees import leaves, mapped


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
