"""Reading the sizes that an export is asked for, and binding a bundle's symbolic dimensions to a variant's."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from specc.errors import Faults, SpeccError, UsageError, flag_text, nearest
from specc.runtime.feeds import too_long
from specc.schemas.bundle_pb2 import Bundle, Default
from specc.source.limits import LONGEST_DIMENSION

Dims = Mapping[str, int | str | Sequence[int]]  # a text is a range, as `1~512`
Shapes = Mapping[str, Sequence[int | str]]
Bounds = dict[str, tuple[int, int]]  # the least and the most of each dimension
# Gives what `--dim` and `--input-shape` bind, by the dimensions' own names.
Naming = Callable[[Mapping[str, int], Mapping[str, Sequence[int]]], dict[str, int]]

LONGEST_RANGE = 1 << 24  # float32 counts exactly up to here


def bounds_of_sizes(dims: Dims, shapes: Shapes, named: Naming) -> list[Bounds]:
    """Returns the bounds of every dimension, once for each position in the lists of exact sizes."""
    ranges = {name: _ends(name, text) for name, text in dims.items() if isinstance(text, str)}
    ends = {
        name: [_ends(name, it) if isinstance(it, str) else (it, it) for it in shape] for name, shape in shapes.items()
    }

    def at(end: int, exact: Mapping[str, int]) -> dict[str, int]:
        shapes = {name: [pair[end] for pair in shape] for name, shape in ends.items()}
        return named({name: exact[name] if name in exact else ranges[name][end] for name in dims}, shapes)

    lists = pair_up({name: sizes for name, sizes in dims.items() if not isinstance(sizes, str)})
    pairs = ((at(0, exact), at(1, exact)) for exact in lists)
    return [{name: (low, highs[name]) for name, low in lows.items()} for lows, highs in pairs]


def _ends(name: str, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,10})\s*~\s*(\d{1,10})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= LONGEST_RANGE:
        form = f"LOW~HIGH, with whole numbers from 1 to {LONGEST_RANGE} and the lower first"
        raise UsageError(f'a range of "{name}" must be {form}, not {text!r:.40}')
    return int(found[1]), int(found[2])


def pair_up(dims: Mapping[str, int | Sequence[int]]) -> list[dict[str, int]]:
    """One binding for each position in the lists. A single size serves them all."""
    lists = {name: np.atleast_1d(sizes).tolist() for name, sizes in dims.items()}
    count = max(map(len, lists.values()), default=1)
    for name, sizes in lists.items():
        if not sizes or not all(type(size) is int and 0 <= size <= LONGEST_DIMENSION for size in sizes):
            raise UsageError(f'the sizes of "{name}" must be whole numbers from 0 to {LONGEST_DIMENSION}, not {sizes}')
        if len(sizes) not in (1, count):
            raise UsageError(
                f'"{name}" has {len(sizes)} sizes, but another dimension has {count}',
                "sizes pair up by position, so give each dimension one size, or one for each variant",
            )
    rows = dict.fromkeys(tuple(sizes[index % len(sizes)] for sizes in lists.values()) for index in range(count))
    return [dict(zip(lists, row, strict=True)) for row in rows]


def bind(manifest: Bundle, dims: Mapping[str, int], faults: Faults) -> Bundle:
    """A copy of the manifest with these lengths for its inputs. What is left unbound is a fault."""
    bound = Bundle(ranks=manifest.ranks, mesh=manifest.mesh, fixed=manifest.fixed, fingerprint=manifest.fingerprint)
    bound.dtype = manifest.dtype
    bound.text_files.extend(manifest.text_files)
    if manifest.HasField("decoder"):
        bound.decoder.CopyFrom(manifest.decoder)
    bound.inputs.extend(manifest.inputs)
    bound.outputs.extend(manifest.outputs)
    bound.defaults.extend(
        Default(tensor=each.tensor, is_compiled_in=True, value=each.value) for each in manifest.defaults
    )
    for rank in bound.ranks:
        rank.ClearField("defaults")
    places = {length.symbol: tensor.name for tensor in bound.inputs[::-1] for length in tensor.shape if length.symbol}
    for name in sorted(dims.keys() - places.keys()):
        advice = nearest(name, places), "leave it out if `compile` has bound it already"
        faults.add(SpeccError(f'no input of the bundle has a symbolic dimension "{name}"', *advice))
    for name in sorted(places.keys() - dims.keys()):
        message = f'the dimension "{name}" of input "{places[name]}" is not bound, and ATC needs static shapes'
        faults.add(SpeccError(message, "add " + flag_text("--dim", f"{name}=SIZE"), "SIZE may be a range, as 1~512"))
    indivisible = {need.dim: need.multiple_of for need in manifest.requires if dims.get(need.dim, 0) % need.multiple_of}
    for name, multiple in indivisible.items():
        faults.add(
            SpeccError(f'"{name}" is {dims[name]}, but must be a multiple of {multiple}', "the ranks split it evenly")
        )
    for need in (need for need in manifest.requires if 0 < need.at_most < dims.get(need.dim, 0)):
        faults.add(too_long(need, dims[need.dim]))
    for length in (length for tensor in bound.inputs for length in tensor.shape):
        if length.symbol in dims.keys() - indivisible.keys():
            length.size = dims[length.symbol]
    return bound
