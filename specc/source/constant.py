"""Stored tensors, read only when and as far as they are needed."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from specc.errors import SpeccError
from specc.files import inside, real_path
from specc.source import limits

Array = NDArray[Any]
DataFiles = dict[str, tuple[Path, int]]  # the path and size for each location of external data

DTYPES = frozenset(helper.get_all_tensor_dtypes())

_BLOCK_BYTES = 8 << 20
_MOST_DIGITS = 20  # of an offset


@lru_cache
def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


@lru_cache
def onnx_type(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@lru_cache
def bits_of(dtype: int) -> int:
    """The stored width of an element. Types narrower than a byte are packed."""
    kind = numpy_type(dtype)
    if kind.itemsize > 1 or kind.kind == "b":
        return 8 * kind.itemsize
    return int(limits_of(kind).bits)


def limits_of(kind: np.dtype[Any]) -> Any:
    """Returns what `np.iinfo` or `np.finfo` gives, also for the types that NumPy lacks."""
    info: Any = ml_dtypes.iinfo if "int" in kind.name else ml_dtypes.finfo
    return info(kind)


def stored_bytes(dtype: int, elements: int) -> int:
    return -(-elements * bits_of(dtype) // 8)


def to_bytes(array: Array) -> memoryview:
    """The elements as ONNX stores them."""
    if bits_of(onnx_type(array.dtype)) < 8:
        return memoryview(numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def check_lengths(name: str, shape: Sequence[object]) -> None:
    """Refuses a shape that no tensor can have. Symbolic lengths pass."""
    if len(shape) > limits.MOST_DIMENSIONS:
        raise SpeccError(f'"{name}" has {len(shape)} dimensions; the limit is {limits.MOST_DIMENSIONS}')
    lengths = [length for length in shape if isinstance(length, int)]
    for length in lengths:
        if not 0 <= length <= limits.LONGEST_DIMENSION:
            raise SpeccError(f'"{name}" has a dimension of {length}, outside 0 to {limits.LONGEST_DIMENSION:,}')
    if math.prod(filter(None, lengths)) > limits.MOST_ELEMENTS:
        raise SpeccError(f'the dimensions {lengths} of "{name}" make over {limits.MOST_ELEMENTS:,} elements')


def check_tensor(proto: TensorProto) -> None:
    if proto.data_type not in DTYPES:
        raise SpeccError(f'tensor "{proto.name}" has the unknown element type {proto.data_type}')
    check_lengths(proto.name, proto.dims[:])
    if proto.data_location == TensorProto.EXTERNAL:
        return
    elements = math.prod(proto.dims)
    if proto.HasField("raw_data"):
        is_full = proto.data_type != TensorProto.STRING and len(proto.raw_data) == stored_bytes(
            proto.data_type, elements
        )
    else:
        entries = len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type)))
        is_packed = bits_of(proto.data_type) < 8 and entries == stored_bytes(proto.data_type, elements)
        is_full = is_packed or entries == elements * (2 if numpy_type(proto.data_type).kind == "c" else 1)
    if not is_full:
        raise SpeccError(f'the data of tensor "{proto.name}" does not fill {list(proto.dims)} exactly')


class Constant:
    """A weight or other stored tensor, inside the model or in an external file.

    Tensors that are given the same `files` look for each file only once.
    """

    def __init__(self, proto: TensorProto, folder: Path | None = None, files: DataFiles | None = None) -> None:
        self.proto, self.folder = proto, folder
        self.dtype: int = proto.data_type
        self.shape: tuple[int, ...] = tuple(proto.dims[:])
        if self.dtype not in DTYPES or min(self.shape, default=0) < 0:
            raise SpeccError(f'tensor "{proto.name}" has an unknown type or a negative dimension')
        is_external = proto.data_location == TensorProto.EXTERNAL
        self._file = self._locate({} if files is None else files) if is_external else None

    @staticmethod
    def of(array: Array) -> "Constant":
        return Constant(numpy_helper.from_array(array))

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, math.prod(self.shape))

    def array(self) -> Array:
        try:
            return numpy_helper.to_array(self.embedded())
        except ValueError:
            raise SpeccError(f'the data of tensor "{self.proto.name}" does not fill {list(self.shape)}') from None

    def stored(self) -> TensorProto:
        """The tensor as a model may hold it, which leaves external data where it is."""
        return self.proto

    def embedded(self) -> TensorProto:
        """The tensor with its data inside it."""
        if self._file is None:
            return self.proto
        data = self._read(0, self.nbytes).tobytes()
        return TensorProto(name=self.proto.name, data_type=self.dtype, dims=self.shape, raw_data=data)

    def packed(self, rows: Array) -> Array:
        """Rows of a rank's slice, as its graph takes them."""
        return rows

    def packed_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape

    def blocks(self, first: int = 0, stop: int | None = None) -> Iterator[tuple[int, Array]]:
        """The rows in bounded blocks, each with the index of its first row."""
        if self._file is None or not self.shape or bits_of(self.dtype) < 8 or not self.nbytes:
            yield first, self.array()[first:stop] if self.shape else self.array()
            return
        stop = self.shape[0] if stop is None else stop
        row_bytes = self.nbytes // self.shape[0]
        step = max(1, _BLOCK_BYTES // row_bytes)
        for row in range(first, stop, step):
            data = self._read(row * row_bytes, min(step, stop - row) * row_bytes)
            yield row, data.view(numpy_type(self.dtype)).reshape(-1, *self.shape[1:])

    def _read(self, start: int, count: int) -> Array:
        assert self._file is not None
        path, offset = self._file
        data, filled = np.empty(count, np.uint8), 0
        handle = os.open(path, os.O_RDONLY)  # a file object would take longer to make than a small tensor to read
        try:
            while filled < count and (
                more := os.preadv(handle, [data[filled:][:_BLOCK_BYTES].data], offset + start + filled)
            ):
                filled += more
        finally:
            os.close(handle)
        return data[:filled]

    def _locate(self, files: DataFiles) -> tuple[Path, int]:
        entries = {entry.key: entry.value for entry in self.proto.external_data[:]}
        location, offset, subject = entries.get("location", ""), entries.get("offset", "0"), f'"{self.proto.name}"'
        if self.folder is None:
            raise SpeccError(f"tensor {subject} is external, and a ModelProto has no folder", "pass the model's path")
        if location not in files:
            path = self.folder / location if _is_hub_link(self.folder, location) else inside(self.folder, location)
            if not path.is_file():
                raise SpeccError(f"the external data of tensor {subject} is missing", place=str(path))
            files[location] = path, path.stat().st_size
        path, size = files[location]
        if self.dtype == TensorProto.STRING:
            raise SpeccError(f"tensor {subject} holds strings, which cannot be external data")
        if not offset.isdecimal() or len(offset) > _MOST_DIGITS or size < int(offset) + self.nbytes:
            raise SpeccError(f"the file is too short to hold tensor {subject}", place=str(path))
        return path, int(offset)


def _is_hub_link(folder: Path, location: str) -> bool:
    """The Hugging Face cache links `snapshots/<commit>/<file>` to the same repository's `blobs/`."""
    if (
        "\0" in location
        or Path(location).is_absolute()
        or ".." in Path(location).parts
        or not os.path.islink(folder / location)  # noqa: PTH114 - this one takes a name that is too long
    ):
        return False
    path = folder.resolve() / location
    blobs = (parent.parent / "blobs" for parent in path.parents if parent.name == "snapshots")
    return real_path(path).parent in blobs


def densified(sparse: onnx.SparseTensorProto, folder: Path | None) -> Constant:
    values, indices = Constant(sparse.values, folder).array(), Constant(sparse.indices, folder).array()
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    try:
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        if flat.shape != values.shape or (flat < 0).any():
            raise ValueError
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError):
        raise SpeccError(
            f'the indices of sparse tensor "{sparse.values.name}" do not suit its shape or values'
        ) from None
    return Constant.of(dense)
