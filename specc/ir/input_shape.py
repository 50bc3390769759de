"""`--input-shape`, which binds the dimensions of a model's or a bundle's input by position."""

from collections.abc import Mapping, Sequence

import numpy as np

from specc.errors import SpeccError, UsageError, nearest
from specc.layout.size import shape_text


def dims_of_shapes(
    shapes: Mapping[str, Sequence[int]], inputs: Mapping[str, Sequence[int | str] | None], dims: Mapping[str, int]
) -> dict[str, int]:
    """`dims`, with what `--input-shape` binds. `inputs` has each dimension's length or name, and -1 leaves one open."""
    bound = dict(dims)
    for name, given in shapes.items():
        if name not in inputs:
            raise SpeccError(f'--input-shape names "{name}", which is no input', nearest(name, inputs))
        least = -1 if inputs[name] is not None else 0
        if not all(isinstance(length, int | np.integer) and least <= length < 2**31 for length in given):
            raise UsageError(f'the lengths of "{name}" must be whole numbers from {least} up, not {list(given)}')
        declared = [f"{name}.{dim}" for dim in range(len(given))] if (own := inputs[name]) is None else own
        if len(given) != len(declared) or any(
            isinstance(a, int) and b not in (a, -1) for a, b in zip(declared, given, strict=True)
        ):
            raise SpeccError(f'input "{name}" is [{",".join(map(str, declared))}], so it cannot be {shape_text(given)}')
        for dim, length in zip(declared, given, strict=True):
            if isinstance(dim, str) and length >= 0 and bound.setdefault(dim, int(length)) != length:
                raise UsageError(f'"{dim}" is given as {bound[dim]}, and as {length} by the shape of "{name}"')
    return bound
