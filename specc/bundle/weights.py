"""Streaming weights from the source model into a bundle's files, a block of rows at a time."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import xxhash

from specc.layout.layout import slice_of
from specc.lower.weights import WeightGroup, WeightGroups, WeightSlot
from specc.progress import progress
from specc.schemas.bundle_pb2 import WeightFile
from specc.source.constant import Array, to_bytes

_WRITERS = 2


class _File:
    """Written from front to back, so that its checksum comes for free. Not kept open: there can be thousands."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.digest = path, 0, xxhash.xxh3_128()
        path.touch()

    def append(self, data: bytes | memoryview) -> None:
        if len(data):
            with self.path.open("ab") as file:
                file.write(data)
                _start_flushing(file)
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
    files = {rank: _File(folder / group.file(rank)) for rank in group.holders()}

    def write(slot: WeightSlot, row: int, block: Array, rank: int) -> None:
        piece = slice_of(block, slot.layout, slot.constant.shape, rank, row)
        files[rank].append(to_bytes(slot.constant.packed(piece)))

    for slot in group.slots:
        for file in files.values():
            file.append(bytes(slot.offset - file.size))
        writes: Iterable[None] = ()
        for row, block in slot.constant.blocks():  # each is read while the one before is written
            list(writes)
            writes = pool.map(partial(write, slot, row, block), files)
            advance(block.nbytes)
        list(writes)
    return list(files.values())
