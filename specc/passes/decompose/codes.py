"""Quantised weights that stay small: they are stored as codes, and made floats by nodes of the graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from specc.errors import UndecidableError
from specc.ir.graph import Value
from specc.layout.size import Size
from specc.passes.rewrite import Editor
from specc.source.constant import Array, Constant, bits_of, onnx_type

_INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4)
_FEWEST_CODES = 64


def are_codes(dtype: int, shape: Sequence[int]) -> bool:
    return dtype in _INTEGERS and math.prod(shape) >= _FEWEST_CODES


def array_of(value: Value) -> Array:
    if value.constant is None:
        raise UndecidableError
    return value.constant.array()


def codes_of(value: Value, bits: int) -> Array:
    """One byte for each code, counted from the lowest that the type has. uint8 may hold several, lowest bits first."""
    array = array_of(value)
    if value.dtype != TensorProto.UINT8:
        return (array.astype(np.int16) - lowest_of(value.dtype)).astype(np.uint8)
    codes = (array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return codes.reshape(*array.shape[:-1], -1)


def lowest_of(dtype: int) -> int:
    return -(1 << (bits_of(dtype) - 1)) if TensorProto.DataType.Name(dtype).startswith("INT") else 0


class QuantisedRows(NamedTuple):
    """Indices into a weight's first dimension."""

    name: str
    shape: Sequence[Size]


def stored(emit: Editor, array: Array, rows: QuantisedRows | None = None) -> str:
    weight = emit.weight(f"{emit.scope}/weight", Constant.of(np.ascontiguousarray(array)))
    return emit.op("Gather", weight, rows.name, axis=0) if rows else weight


def unpacked(emit: Editor, codes: Array, bits: int, dtype: int, rows: QuantisedRows | None = None) -> str:
    """The codes as floats. A byte holds codes that lie far apart, so that its parts are joined and not interleaved."""
    count = 8 // bits if 8 % bits == 0 and codes.shape[-1] % (8 // bits) == 0 else 1
    packed = np.bitwise_or.reduce([part << np.uint8(bits * n) for n, part in enumerate(np.split(codes, count, -1))])
    rest, parts = emit.op("Cast", stored(emit, packed, rows), to=dtype), []
    for _ in range(count - 1):
        higher = emit.op("Floor", emit.op("Mul", rest, emit.constant(0.5**bits, dtype)))
        parts.append(emit.op("Sub", rest, emit.op("Mul", higher, emit.constant(2**bits, dtype))))
        rest = higher
    return emit.op("Concat", *parts, rest, axis=-1) if parts else rest


class QuantisedBlocks(NamedTuple):
    """A weight whose last dimension is in blocks, each with a scale and a zero point."""

    codes: Array
    bits: int
    block: int
    scales: Array
    zeros: Array | int

    def floats(self, emit: Editor, dtype: int, rows: QuantisedRows | None = None) -> str:
        *outer, length = self.codes.shape
        leading, count = [*rows.shape, *outer[1:]] if rows else outer, self.scales.shape[-1]
        whole = count * self.block
        codes = np.pad(self.codes, [(0, 0)] * len(outer) + [(0, whole - length)]) if whole > length else self.codes

        def per_block(array: Array) -> str:
            tensor = stored(emit, array[..., :count, None], rows)
            return emit.cast(tensor, onnx_type(array.dtype), dtype)

        zeros = emit.constant(self.zeros, dtype) if isinstance(self.zeros, int) else per_block(self.zeros)
        blocked = emit.reshape(unpacked(emit, codes, self.bits, dtype, rows), [*leading, count, self.block])
        weight = emit.reshape(emit.op("Mul", emit.op("Sub", blocked, zeros), per_block(self.scales)), [*leading, whole])
        return emit.op("Slice", weight, starts=[0], ends=[length], axes=[len(leading)]) if whole > length else weight
