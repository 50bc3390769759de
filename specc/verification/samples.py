"""Inputs made from a model's data flow, for when the user gives none."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from specc.bundle.read import DTYPES
from specc.errors import SpeccError
from specc.ir.graph import Graph
from specc.ir.roles import Role, choices_of, role_of
from specc.runtime.backend import HostValue
from specc.schemas.bundle_pb2 import Bundle, Tensor
from specc.source.constant import Array, numpy_type
from specc.verification.equal import is_float
from specc.verification.lengths import candidate_lengths

Feeds = dict[str, HostValue]

_UNKNOWN = Role("index", (2,))  # 0 and 1 pass for token ids, positions and masks
_MOST_SETTINGS = 8
_UNRANKED_SHAPE = (2, 3)
_ELEMENTS_OF_A_SEQUENCE = 3


class Style(NamedTuple):
    """How floats are drawn: normal values, times `scale`, plus `shift`."""

    seed: int = 0
    scale: float = 1
    shift: float = 0
    block: int = 1  # neighbours that are alike, along each of the last two dimensions


# Most models take smaller values more calmly. Larger, one-sided or blocky ones wake what noise leaves at rest.
CALM_STYLES = [Style(seed, 2.0 ** -min(seed, 3)) for seed in range(1, 8)]
BOLD_STYLES = [Style(8, 2, 0, 4), Style(9, 8), Style(10, 1, 4), Style(11, 1, -4), Style(12, 64, 128, 2), Style(13, 64)]
_PLAIN = Style()


class Sampler:
    """Makes inputs for a bundle, the same on every run. `graph` tells what they are for."""

    def __init__(self, graph: Graph | None, manifest: Bundle, chosen: Mapping[str, int]) -> None:
        self._manifest, self._values = manifest, {value.name: value for value in graph.inputs} if graph else {}
        self._roles = {name: role_of(value) for name, value in self._values.items()}
        self.lengths = list(candidate_lengths(graph, manifest, chosen))
        choices = {name: found for name, value in self._values.items() if (found := choices_of(value))}
        combinations = itertools.islice(itertools.product(*choices.values()), _MOST_SETTINGS)
        self.settings = [dict(zip(choices, numbers, strict=True)) for numbers in combinations]

    def feeds(self, lengths: Mapping[str, int], settings: Mapping[str, float], style: Style = _PLAIN) -> Feeds:
        feeds = {tensor.name: self._value(tensor, lengths, style) for tensor in self._manifest.inputs}
        return feeds | {name: np.full(feeds[name].shape, n).astype(feeds[name].dtype) for name, n in settings.items()}

    def __iter__(self) -> Iterator[tuple[Mapping[str, float], Feeds]]:
        """Samples to try in turn, with their settings. The last are tame, for inputs that are scales or sizes."""
        for settings, lengths in itertools.product(self.settings, self.lengths):
            yield settings, self.feeds(lengths, settings)
        for lengths, integer in itertools.product(self.lengths[:1], (1, 0)):
            yield {}, {name: _tame(value, integer) for name, value in self.feeds(lengths, {}).items()}

    def _value(self, tensor: Tensor, lengths: Mapping[str, int], style: Style) -> HostValue:
        random = np.random.default_rng([zlib.crc32(tensor.name.encode()), style.seed])
        if not tensor.dtype:
            kind = self._values[tensor.name].container if tensor.name in self._values else None
            return _container(tensor.name, kind, lengths, random)
        shape = tuple(lengths[it.symbol] if it.symbol else it.size for it in tensor.shape)
        role = self._roles.get(tensor.name, _UNKNOWN)
        array = _array(role, DTYPES[tensor.dtype], _UNRANKED_SHAPE if tensor.unknown_rank else shape, lengths, random)
        if role.kind != "signed" or not is_float(array):
            return array
        for axis in range(array.ndim)[2:][-2:]:
            array = array.take(np.arange(array.shape[axis]) // style.block, axis)
        return np.asarray(array * style.scale + style.shift, array.dtype)


def _tame(value: HostValue, integer: int) -> HostValue:
    """Floats between 0.5 and 1, and integers all alike."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "bO":
        return value
    tamed = 0.75 + np.sin(value.astype(np.float64)) / 5 if is_float(value) else np.full(value.shape, integer)
    return np.asarray(tamed, value.dtype)


def _array(
    role: Role, dtype: np.dtype[Any], shape: tuple[int, ...], lengths: Mapping[str, int], random: np.random.Generator
) -> Array:
    count, is_integer = math.prod(shape), "int" in dtype.name
    elements: Array
    if dtype.kind == "O":
        elements = np.array([str(number) for number in random.integers(0, 10, count)], object)
    elif role.kind == "mask":
        elements = _padding_mask(count // max(shape[-1], 1), shape[-1]) if shape else np.ones(1)
    elif role.kind == "index":  # spread over the whole table, so that every rank's rows are read
        limit = min(role.limit(lengths), np.iinfo(dtype).max) if dtype.kind in "iu" else role.limit(lengths)
        elements = random.permutation(np.linspace(limit - 1, 0, count).round())
    elif is_integer:  # never 0, which may be a divisor
        is_signed = role.kind == "signed" and not dtype.name.startswith("u")
        elements = random.integers(1, 8, count) * (random.choice([-1, 1], count) if is_signed else 1)
    else:
        elements = random.standard_normal(count, np.float32)
        elements = np.abs(elements) + 0.1 if role.kind == "positive" else elements
    return elements.astype(dtype).reshape(shape)


def _padding_mask(rows: int, columns: int) -> Array:
    """Ones and then zeros. Neighbouring rows differ, the first of several is full, and none is all zeros."""
    padding = (np.arange(rows) + (rows == 1)) % max(columns, 1)
    return np.arange(columns) < columns - padding[:, None]


def _container(
    name: str, kind: onnx.TypeProto | None, lengths: Mapping[str, int], random: np.random.Generator
) -> HostValue:
    match kind and kind.WhichOneof("value"), kind:
        case "optional_type", onnx.TypeProto(optional_type=optional):
            return _container(name, optional.elem_type, lengths, random)
        case "sequence_type", onnx.TypeProto(sequence_type=sequence):
            return [_container(name, sequence.elem_type, lengths, random) for _ in range(_ELEMENTS_OF_A_SEQUENCE)]
        case "tensor_type", onnx.TypeProto(tensor_type=tensor):
            shape = tuple(dim.dim_value or lengths.get(dim.dim_param, 2) for dim in tensor.shape.dim)
            shape = shape if tensor.HasField("shape") else _UNRANKED_SHAPE
            return _array(Role("signed"), numpy_type(tensor.elem_type), shape, lengths, random)
    raise SpeccError(f'cannot make up a value for the input "{name}"', "give the inputs yourself")
