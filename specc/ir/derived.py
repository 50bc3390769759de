"""Constants that a pass derives from others. Their elements are read only when the originals' would be."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from onnx import TensorProto, numpy_helper

from specc.source.constant import Array, Constant

_Blocks = Iterator[tuple[int, Array]]


class _Derived(Constant):
    def __init__(self, dtype: int, shape: Sequence[int]) -> None:
        super().__init__(TensorProto(data_type=dtype, dims=shape))

    def embedded(self) -> TensorProto:
        return numpy_helper.from_array(np.concatenate([block for _, block in self.blocks()]))

    stored = embedded


class ConstantPart(_Derived):
    """Some indices along one axis of another constant."""

    def __init__(self, whole: Constant, axis: int, indices: range) -> None:
        super().__init__(whole.dtype, [*whole.shape[:axis], len(indices), *whole.shape[axis + 1 :]])
        self._whole, self._axis, self._indices = whole, axis, indices

    def blocks(self, first: int = 0, stop: int | None = None) -> _Blocks:
        if self._axis:
            part = (slice(None),) * self._axis + (slice(self._indices.start, self._indices.stop, self._indices.step),)
            yield from ((row, block[part]) for row, block in self._whole.blocks(first, stop))
            return
        rows = self._indices[first:stop]
        for row, block in self._whole.blocks(rows.start, rows[-1] + 1):
            skipped = (rows.start - row) % rows.step
            yield first + (row + skipped - rows.start) // rows.step, block[skipped :: rows.step]


class ConstantStack(_Derived):
    """Constants of one shape, as the rows of another."""

    def __init__(self, rows: Sequence[Constant]) -> None:
        super().__init__(rows[0].dtype, [len(rows), *rows[0].shape])
        self._rows = rows

    def blocks(self, first: int = 0, stop: int | None = None) -> _Blocks:
        return ((row, self._rows[row].array()[None]) for row in range(len(self._rows))[first:stop])


class MappedRows(_Derived):
    """A function of each row of another constant, which may be stored flat."""

    def __init__(self, source: Constant, shape: Sequence[int], function: Callable[[Array], Array]) -> None:
        super().__init__(source.dtype, shape)
        self._source, self._function = source, function

    def blocks(self, first: int = 0, stop: int | None = None) -> _Blocks:
        if self._source.shape[0] == self.shape[0]:
            blocks = self._source.blocks(first, stop)
        else:
            blocks = iter([(first, self._source.array().reshape(self.shape[0], -1)[first:stop])])
        for row, block in blocks:
            yield row, self._function(block.reshape(len(block), -1)).reshape(len(block), *self.shape[1:])


class BitFields(MappedRows):
    """Numbers of a few bits, a byte for each so that a layout can cut between any two. Each rank packs its own."""

    def __init__(self, source: Constant, shape: Sequence[int], bits: int, repeats: int) -> None:
        self._shifts = np.arange(0, 8, bits, dtype=np.uint8)

        def unpacked(rows: Array) -> Array:
            fields = (rows[..., None] >> self._shifts) & (2**bits - 1)
            return np.asarray(fields.reshape(len(rows), -1).repeat(repeats, 1)[:, : shape[1]])

        super().__init__(source, shape, unpacked)

    def packed(self, rows: Array) -> Array:
        full = np.pad(rows, [(0, 0), (0, -rows.shape[1] % len(self._shifts))])
        fields = full.reshape(*self.packed_shape(rows.shape), len(self._shifts))
        return np.asarray((fields << self._shifts).sum(-1, np.uint8))

    def packed_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[0], -(-shape[1] // len(self._shifts))
