"""The processes of an `mpiexec` job, one for each rank."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from specc.errors import (
    InternalError,
    OutsideError,
    SeveralError,
    SpeccError,
    UnprovedError,
    UsageError,
    internal_error,
    warn,
)
from specc.runtime.backend import HostValue
from specc.runtime.backends.mpi_world import library, world
from specc.runtime.backends.ort import usable_cores
from specc.runtime.backends.wire import allocate, messages, outline
from specc.source.constant import Array

# The class that stands for each exit status.
ERRORS = {kind.exit_status: kind for kind in (SpeccError, UsageError, OutsideError, UnprovedError, InternalError)}


class MpiJob:
    """A job with one MPI process for each rank."""

    def __init__(self) -> None:
        self._process = world()
        self.world, self.host, self.until = self._process.everyone, self._process.host, self._process.until
        self.rank: int = self.world.rank
        self.size: int = self.world.size
        self.local_rank: int = self.host.rank

    @cached_property
    def cores(self) -> float:
        """How many of the cores that this process may use fall to it. mpiexec may have bound each rank to its own."""
        cores = usable_cores()
        host = self.host.group.Translate_ranks([0], self.world.group)[0]
        everyone = self.gather([host, list(cores)])
        rivals = sum(other == host and not set(cores).isdisjoint(theirs) for other, theirs in everyone)
        return len(cores) / rivals

    def warn_of_pinning(self) -> None:
        """Warns if Open MPI's mpiexec has bound each rank to a single core while others are idle, as it does by
        default.
        """
        if library().get_vendor()[0] == "Open MPI" and sys.platform == "linux":
            used, offered = len(usable_cores()) * self.host.size, len(os.sched_getaffinity(os.getppid()))
            if 2 * used <= offered:
                warn(f"mpiexec has bound the ranks to {used} of {offered} cores; give it --bind-to none to use all")

    def ranks(self, count: int) -> Sequence[int]:
        if count != self.size:
            raise UsageError(
                f"the bundle has {count} rank{'s' * (count != 1)}, but the job has {self.size}",
                f"start it with mpiexec -n {count}",
            )
        return [self.rank]

    def broadcast(self, value: HostValue, rank: int) -> HostValue:
        self._process.begin_call()
        buffers: list[Array] = []
        text = bytearray(json.dumps(outline(value, buffers)).encode() if rank == self.rank else 0)
        length = np.array([len(text)], np.int64)
        self.until(self.world.Ibcast(length, rank).Test)
        text = text or bytearray(int(length[0]))
        for message in messages(np.frombuffer(text, np.uint8)):
            self.until(self.world.Ibcast(message, rank).Test)
        if rank != self.rank:
            value = allocate(json.loads(text), buffers)
        for buffer in buffers:
            self.until(self.world.Ibcast(buffer, rank).Test)
        return value

    def gather(self, value: Any) -> list[Any]:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = self._gather_number(len(text))
        texts = np.empty(lengths.sum(), np.uint8)
        self.until(self.world.Iallgatherv(text, [texts, lengths.tolist()]).Test)
        return [json.loads(part.tobytes()) for part in np.split(texts, lengths.cumsum()[:-1])]

    def start_gather(self, array: Array) -> Callable[[], Array]:
        self._process.begin_call()
        arrays = np.empty((self.size, *array.shape), array.dtype)
        request = self.world.Iallgather(array, arrays)

        def finish() -> Array:
            self.until(request.Test)
            return arrays

        return finish

    def agree(self, subject: str, value: object) -> None:
        buffers: list[Array] = []
        digest = xxhash.xxh3_64(repr(outline(value, buffers)).encode())
        for buffer in buffers:
            digest.update(buffer.data)
        hashes = self._gather_number(digest.intdigest() >> 1)
        if (hashes != hashes[0]).any():
            raise SpeccError(f"ranks 0 and {np.argmax(hashes != hashes[0])} differ in {subject}")

    @contextmanager
    def raise_on_all(self) -> Iterator[None]:
        failure: SpeccError | None = None
        with self.abort_on_error():
            try:
                yield
            except SpeccError as error:
                failure = error
        if not self._gather_number(failure is not None).any():
            return
        own = failure and [[it.exit_status, it.message, it.details, it.place] for it in failure.faults]
        rank, faults = next((rank, faults) for rank, faults in enumerate(self.gather(own)) if faults)
        if failure is not None and rank == self.rank:
            raise failure
        errors = [
            ERRORS[status](message, *details, place=_on_rank(place, rank)) for status, message, details, place in faults
        ]
        raise errors[0] if len(errors) == 1 else SeveralError(errors)

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        self._process.begin_call()
        try:
            yield
        except KeyboardInterrupt as error:
            self._process.interruption = error
            raise
        except (Exception, SystemExit) as error:
            if self.size == 1:
                raise
            self._abort(error)

    def _gather_number(self, number: int) -> Array:
        self._process.begin_call()
        own, numbers = np.array([number], np.int64), np.empty(self.size, np.int64)
        self.until(self.world.Iallgather(own, numbers).Test)
        return numbers

    def _abort(self, error: Exception | SystemExit) -> None:
        if isinstance(error, OSError | MemoryError | library().Exception):
            error = OutsideError(str(error) or "out of memory")
        elif isinstance(error, SystemExit):
            error = SpeccError("it exited in the middle of a call")
        fatal = error if isinstance(error, SpeccError) else internal_error(error)
        texts = [str(fault).removeprefix(f"rank {self.rank}: ") for fault in fatal.faults]
        sys.stderr.write("".join(f"error: rank {self.rank}: {text}\n" for text in texts))
        self._process.abort(fatal.exit_status)


def _on_rank(place: str, rank: int) -> str:
    """Says on which rank's host an error's place is, unless that is the first or the place is the rank."""
    return f"rank {rank}: {place}" if rank and place not in ("", f"rank {rank}") else place
