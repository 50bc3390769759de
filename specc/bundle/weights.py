"""Streaming weights from the source model into a bundle's files, a batch of rows at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from specc.layout.layout import slice_of
from specc.lower.weights import WeightGroup, WeightGroups, WeightSlot
from specc.progress import progress
from specc.schemas.bundle_pb2 import WeightFile
from specc.source.constant import Array, to_bytes

_WRITERS = 2
_WRITE_BYTES = 256 << 10  # that are worth opening a file for
_LARGEST_BATCH = 16 << 20


class _Block(NamedTuple):
    """Some rows of a weight, before they are sliced."""

    slot: WeightSlot
    first_row: int
    rows: Array


class _File:
    """Written from front to back, so that its checksum comes for free. Not kept open: there can be thousands."""

    def __init__(self, path: Path, rank: int) -> None:
        self.path, self.rank, self.size, self.digest = path, rank, 0, xxhash.xxh3_128()

    def append(self, batch: Sequence[_Block]) -> None:
        """Writes this rank's slice of each block."""
        with self.path.open("ab") as file:
            for (constant, layout, offset), first_row, rows in batch:
                if self.size < offset:
                    self._write(file, bytes(offset - self.size))
                piece = slice_of(rows, layout, constant.shape, self.rank, first_row)
                self._write(file, to_bytes(constant.packed(piece)))
            _start_flushing(file)

    def _write(self, file: BinaryIO, data: bytes | memoryview) -> None:
        file.write(data)
        self.digest.update(data)
        self.size += len(data)


def _start_flushing(file: BinaryIO) -> None:
    """The folder is flushed before it is put in place. Starting now lets the disk work while the rest is sliced.

    It also frees the pages that are on the disk already, so that the next writes can reuse them.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_weights(weight_groups: WeightGroups, folder: Path) -> list[WeightFile]:
    total = sum(slot.constant.nbytes for group in weight_groups for slot in group.slots)
    with progress("Writing weights", total) as advance, ThreadPoolExecutor(_WRITERS) as pool:
        files = [file for group in weight_groups for file in _write_group(group, folder, pool, advance)]
    return [WeightFile(path=file.path.name, bytes=file.size, checksum=file.digest.hexdigest()) for file in files]


def _write_group(group: WeightGroup, folder: Path, pool: Executor, advance: Callable[[float], None]) -> list[_File]:
    files = [_File(folder / group.file(rank), rank) for rank in group.holders()]
    writes: Iterable[None] = ()
    batch_bytes = min(_WRITE_BYTES * len(files), _LARGEST_BATCH)
    for batch in _batches(group.slots, batch_bytes):  # each is read while the one before is written
        list(writes)
        writes = pool.map(partial(_File.append, batch=batch), files)
        advance(sum(block.rows.nbytes for block in batch))
    list(writes)
    return files


def _batches(slots: Iterable[WeightSlot], batch_bytes: int) -> Iterator[list[_Block]]:
    """Groups the weights' blocks, since a small one takes less time to write than to hand to a thread."""
    batch: list[_Block] = []
    size = 0
    for slot in slots:
        for first_row, rows in slot.constant.blocks():
            batch.append(_Block(slot, first_row, rows))
            size += rows.nbytes
            if size >= batch_bytes:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
