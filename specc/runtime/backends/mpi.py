"""The processes of an `mpiexec` job, one for each rank."""

import atexit
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import xxhash

from specc.errors import OutsideError, SeveralError, SpeccError, UsageError, internal_error
from specc.ir.constant import Array
from specc.runtime.backend import HostValue
from specc.runtime.backends.launch import INSTALL
from specc.runtime.backends.ort import usable_cores
from specc.runtime.backends.wire import allocate, outline

_SPIN_SECONDS = 0.02
_NAP_SHARE = 0.02  # of the time waited so far
_LONGEST_NAP_SECONDS = 0.01
_LAST_WORDS_SECONDS = 0.1  # for mpiexec to pass on a message before the abort ends it
_LEAVING = -1
_left: list[int] = []  # the ranks that are known to have exited
_ERRORS = {kind.exit_status: kind for kind in (SpeccError, UsageError, OutsideError)}


@cache
def library() -> Any:
    """`mpi4py.MPI`. Importing it joins the job."""
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:
        raise OutsideError("MPI cannot be loaded", str(error).splitlines()[0], INSTALL) from None
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        report(*exception)
        atexit.unregister(_leave)
        run.set_abort_status(1)  # or this process would wait at its exit for the others, which wait for it

    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = report_and_abort
    return MPI


def until(is_done: Callable[[], Any]) -> None:
    """MPI's own waits hold on to a core that another rank may need, and cannot be interrupted."""
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP_SECONDS))


@cache
def _world() -> tuple[Any, Any]:
    """Our own copy of the world, so that the caller's messages never mix with ours, and the part on this host."""
    world = library().COMM_WORLD.Dup()
    atexit.register(_leave)
    return world, world.Split_type(library().COMM_TYPE_SHARED)


def _gather_number(number: int) -> Array:
    """Every call of the job starts with one, which is how the others learn that a process has left."""
    if not _left:
        world = _world()[0]
        own, numbers = np.array([number], np.int64), np.empty(world.size, np.int64)
        until(world.Iallgather(own, numbers).Test)
        _left.extend(np.flatnonzero(numbers == _LEAVING))
    if _left:
        raise OutsideError(f"rank {_left[0]} has exited while the others go on", "all ranks must make the same calls")
    return numbers


def _leave() -> None:
    """MPI would have this process wait at its exit for the others, while they wait for it in their next call."""
    if not library().Is_finalized():
        with suppress(OutsideError):
            _gather_number(_LEAVING)


class MpiJob:
    def __init__(self) -> None:
        self.world, self.host = _world()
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

    def ranks(self, count: int) -> Sequence[int]:
        if count != self.size:
            raise UsageError(
                f"the bundle has {count} rank{'s' * (count != 1)}, but the job has {self.size}",
                f"start it with mpiexec -n {count}",
            )
        return [self.rank]

    def broadcast(self, value: HostValue, rank: int) -> HostValue:
        buffers: list[Array] = []
        text = bytearray(json.dumps(outline(value, buffers)).encode() if rank == self.rank else 0)
        length = np.array([len(text)], np.int64)
        until(self.world.Ibcast(length, rank).Test)
        text = text or bytearray(int(length[0]))
        until(self.world.Ibcast(text, rank).Test)
        if rank != self.rank:
            value = allocate(json.loads(text), buffers)
        for buffer in buffers:
            until(self.world.Ibcast(buffer, rank).Test)
        return value

    def gather(self, value: Any) -> list[Any]:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = _gather_number(len(text))
        texts = np.empty(lengths.sum(), np.uint8)
        until(self.world.Iallgatherv(text, [texts, lengths.tolist()]).Test)
        return [json.loads(part.tobytes()) for part in np.split(texts, lengths.cumsum()[:-1])]

    def start_gather(self, array: Array) -> Callable[[], Array]:
        arrays = np.empty((self.size, *array.shape), array.dtype)
        request = self.world.Iallgather(array, arrays)

        def finish() -> Array:
            until(request.Test)
            return arrays

        return finish

    def agree(self, subject: str, value: object) -> None:
        buffers: list[Array] = []
        digest = xxhash.xxh3_64(repr(outline(value, buffers)).encode())
        for buffer in buffers:
            digest.update(buffer.data)
        hashes = _gather_number(digest.intdigest() >> 1)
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
            if not _gather_number(failure is not None).any():
                return
            own = failure and [[it.exit_status, it.message, it.details, it.place] for it in failure.faults]
            rank, faults = next((rank, faults) for rank, faults in enumerate(self.gather(own)) if faults)
        if failure is not None and rank == self.rank:
            raise failure
        errors = [
            _ERRORS[status](message, *details, place=f"rank {rank}: {place}" if rank and place else place)
            for status, message, details, place in faults
        ]
        raise errors[0] if len(errors) == 1 else SeveralError(errors)

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if self.size == 1:
                raise
            self._abort(error)

    def _abort(self, error: Exception | SystemExit) -> None:
        if isinstance(error, OSError | MemoryError | library().Exception):
            error = OutsideError(str(error) or "out of memory")
        elif isinstance(error, SystemExit):
            error = SpeccError("it exited in the middle of a call")
        fatal = error if isinstance(error, SpeccError) else internal_error(error)
        texts = [str(fault).removeprefix(f"rank {self.rank}: ") for fault in fatal.faults]
        sys.stderr.write("".join(f"error: rank {self.rank}: {text}\n" for text in texts))
        sys.stderr.flush()
        time.sleep(_LAST_WORDS_SECONDS)
        status = fatal.exit_status
        library().COMM_WORLD.Abort(status)
        os._exit(status)  # MPICH's abort can return before the process is ended
