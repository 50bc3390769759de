"""Cutting whole tensors into the pieces that a manifest's ports describe, and joining them again."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from specc.errors import SpeccError
from specc.ir.graph import Value
from specc.layout.cut import piece_range
from specc.layout.size import shape_text
from specc.schemas.bundle_pb2 import Bundle, Port, Tensor
from specc.source.constant import Array

Lengths = tuple[int, ...]


class Share(NamedTuple):
    """One factor of a dimension, and the piece of it that a rank holds. With no size it takes what remains."""

    size: int
    pieces: int
    piece: int
    overlaps: bool = False


# The factors of each dimension. A tensor that is whole has no entries at all.
Part = tuple[tuple[Share, ...], ...]


class _Window(NamedTuple):
    """A piece as a plain slice of the whole tensor, once that is reshaped to its factors."""

    factors: Lengths
    slices: tuple[slice, ...]
    held: Lengths  # of each factor
    shape: Lengths


def tensor_named(tensors: Iterable[Tensor], name: str) -> Tensor:
    return next(tensor for tensor in tensors if tensor.name == name)


def unit_of(manifest: Bundle, dim: str) -> int:
    """The number that a symbolic dimension must be a multiple of."""
    return math.lcm(*(need.multiple_of for need in manifest.requires if need.dim == dim))


def part_of(port: Port) -> Part:
    dims = (tuple(map(_share, dim.factors)) for dim in port.dims)
    part = tuple(shares if any(share.pieces > 1 for share in shares) else () for shares in dims)
    return part if any(part) else ()


def _share(factor: Port.Factor) -> Share:
    if factor.HasField("overlap"):
        return Share(factor.size, factor.overlap.count or 1, factor.overlap.index, overlaps=True)
    return Share(factor.size, factor.count or 1, factor.index)


def check_port(port: Port, tensor: Tensor | None) -> str:
    """What is wrong with the port, if anything."""
    part = part_of(port)
    if part and tensor is not None and (not tensor.dtype or len(part) != len(tensor.shape)):
        return f"has {len(part)} dimensions, not {len(tensor.shape)}"
    for shares in part:
        if sum(not share.size for share in shares) > 1:
            return "leaves out the size of more than one factor of a dimension"
        for share in shares:
            if share.piece >= share.pieces:
                return f"holds piece {share.piece} of {share.pieces}; they count from 0"
    return ""


def take(name: str, whole: Array, part: Part) -> Array:
    if not part:
        return whole
    window = _window(name, whole.shape, part)
    return whole.reshape(window.factors)[window.slices].reshape(window.shape)


def piece_shape(name: str, shape: Lengths, part: Part) -> Lengths:
    return _window(name, shape, part).shape if part else shape


def join(name: str, pieces: Sequence[tuple[Part, Array]]) -> Array:
    """The whole tensor, from one piece for each distinct part."""
    if not pieces[0][0]:
        return pieces[0][1]
    shape = whole_shape(name, [(part, piece.shape) for part, piece in pieces])
    whole = np.empty(shape, pieces[0][1].dtype)
    for part, piece in pieces:
        window = _window(name, shape, part)
        whole.reshape(window.factors)[window.slices] = piece.reshape(window.held)
    return whole


def whole_shape(name: str, pieces: Sequence[tuple[Part, Lengths]]) -> Lengths:
    """The shape of the tensor that pieces of these shapes fill."""
    return _whole_shape(name, tuple(dict.fromkeys(pieces)))


def whole_length(pieces: Iterable[tuple[tuple[Share, ...], int]]) -> int:
    """The length of a dimension, from the factors and the length of each rank's piece."""
    remainders: dict[tuple[int, int], dict[int, int]] = {}
    for shares, length in pieces:
        if not shares:
            return length
        sized = [share for share in shares if share.size]
        total, held = math.prod(share.size for share in sized), math.prod(len(piece_range(*s)) for s in sized)
        if len(sized) == len(shares):
            return total
        if held:
            rest = next(share for share in shares if not share.size)
            remainders.setdefault((total, rest.pieces), {})[rest.piece] = length // held
    return max((total * sum(lengths.values()) for (total, _), lengths in remainders.items()), default=0)


@lru_cache(maxsize=1024)
def _whole_shape(name: str, pieces: tuple[tuple[Part, Lengths], ...]) -> Lengths:
    for part, shape in pieces:
        if not part:
            return shape
    rank = len(pieces[0][0])
    if all(len(part) == len(shape) == rank for part, shape in pieces):
        whole = tuple(whole_length((part[dim], shape[dim]) for part, shape in pieces) for dim in range(rank))
        windows = [_window(name, whole, part) for part, _ in pieces]
        if [window.shape for window in windows] == [shape for _, shape in pieces] and _cover(whole, pieces, windows):
            return whole
    shapes = ", ".join(shape_text(shape) for _, shape in pieces[:8])
    raise SpeccError(f'the ranks\' pieces of "{name}" do not make a whole tensor', f"their shapes are {shapes}")


def _cover(shape: Lengths, pieces: Sequence[tuple[Part, Lengths]], windows: Sequence[_Window]) -> bool:
    cuts = {tuple(tuple((share.size, share.pieces) for share in shares) for shares in part) for part, _ in pieces}
    if len(cuts) == 1 and not any(share.overlaps for shares in pieces[0][0] for share in shares):
        return sum(math.prod(window.shape) for window in windows) == math.prod(shape)
    covered = np.zeros(shape, bool)
    for window in windows:
        covered.reshape(window.factors)[window.slices] = True
    return bool(covered.all())


@lru_cache(maxsize=4096)
def _window(name: str, shape: Lengths, part: Part) -> _Window:
    if len(part) != len(shape):
        raise SpeccError(f'"{name}" is {shape_text(shape)}, but the manifest gives it {len(part)} dimensions')
    factors: list[int] = []
    held: list[range] = []
    local = []
    for dim, (length, shares) in enumerate(zip(shape, part, strict=True)):
        shares = shares or (Share(0, 1, 0),)
        rest = length // math.prod(share.size or 1 for share in shares)
        sizes = [share.size or rest for share in shares]
        if math.prod(sizes) != length:
            raise SpeccError(f'dimension {dim} of "{name}" {shape_text(shape)} lacks the factors in the manifest')
        ranges = [piece_range(size, *share[1:]) for size, share in zip(sizes, shares, strict=True)]
        factors += sizes
        held += ranges
        local.append(math.prod(map(len, ranges)))
    return _Window(tuple(factors), tuple(slice(r.start, r.stop) for r in held), tuple(map(len, held)), tuple(local))


def declared_tensor(value: Value) -> Tensor:
    """Returns an input's or an output's entry for the manifest."""
    shape = [Tensor.Length(size=n) if isinstance(n, int) else Tensor.Length(symbol=str(n)) for n in value.dims]
    is_optional = value.container is not None and value.container.HasField("optional_type")
    return Tensor(
        name=value.name, dtype=value.type_name, shape=shape, unknown_rank=value.sizes is None, is_optional=is_optional
    )
