"""This process's part in an MPI job: joining it, waiting for the other ranks, and leaving it.

MPI itself tells a waiting rank nothing of one that has gone. So ranks send each other notices, apart from all other
traffic. A rank that leaves says how many of the job's calls it has made, and one that waits in a later call gives up.
"""

import atexit
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from specc.errors import OutsideError, SpeccWarning
from specc.runtime.backends.launch import INSTALL, is_watched, unlink_shared_memory
from specc.signals import Interrupt

_SPIN_SECONDS = 0.02
_NAP_SHARE = 0.02  # of the time waited so far
_LONGEST_NAP_SECONDS = 0.01
_LAST_WORDS_SECONDS = 0.1  # for mpiexec to pass on a message before the abort ends it
_GRACE_SECONDS = 5.0  # for the others to follow a rank that has left in the middle of a call
_OTHER_LIBRARY = "to use an MPI that is installed elsewhere, set MPI4PY_LIBMPI to the path of its libmpi.so"


@cache
def library() -> Any:
    """Joins the job, and returns `mpi4py.MPI`."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)  # unless the program has loaded MPI itself
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise OutsideError("MPI cannot be loaded", str(error).splitlines()[0], INSTALL, _OTHER_LIBRARY) from None
    vendor = MPI.get_vendor()[0]
    mismatch = f"mpi4py has loaded {vendor}, but the mpiexec of another MPI started this process"
    if vendor == "MPICH" and "OMPI_COMM_WORLD_SIZE" in os.environ:  # MPICH would abort as it starts
        raise OutsideError(mismatch, _OTHER_LIBRARY)
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.size == 1 and os.environ.get("PMI_SIZE", "1") != "1":  # each process would be a job of its own
        raise OutsideError(mismatch, _OTHER_LIBRARY)
    return MPI


@cache
def world() -> "World":
    return World()


class World:
    """A process has one, which `world` gives."""

    def __init__(self) -> None:
        mpi = library()
        self.everyone = mpi.COMM_WORLD.Dup()  # a copy, so that the caller's messages never mix with specc's
        self.host = self.everyone.Split_type(mpi.COMM_TYPE_SHARED)
        self._notices = mpi.COMM_WORLD.Dup()
        self._others = [rank for rank in range(self.everyone.size) if rank != self.everyone.rank]
        self._sent: list[Any] = []
        self._calls = 0
        self._gone: dict[int, tuple[int, int | None]] = {}  # each one's calls, and the status that it gave
        self._warned: set[str] = set()
        # What ended a call halfway. Its traceback keeps alive the buffers that MPI may still write to.
        self.interruption: BaseException | None = None
        self.exit_status: int | None = None  # if it is set, ranks that wait for this one exit with it, silently
        if self.host.rank == 0:
            unlink_shared_memory(os.getpid())  # all ranks have it mapped by now
        if self._others:
            self._report_exception, sys.excepthook = sys.excepthook, self._report_and_abort
            self._show_warning, warnings.showwarning = warnings.showwarning, self._show_once
            atexit.register(self._leave)

    def begin_call(self) -> None:
        """Counts a call that every rank of the job makes."""
        self._calls += 1
        self._check_others()

    def until(self, is_done: Callable[[], Any]) -> None:
        """Waits for the other ranks. MPI's own waits hold on to a core that one may need, and cannot be interrupted."""
        start = time.perf_counter()
        try:
            while not is_done():
                if (waited := time.perf_counter() - start) < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    self._read_notices()
                    self._check_others()
                    time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP_SECONDS))
        except BaseException as error:
            self.interruption = error
            raise

    def abort(self, status: int) -> NoReturn:
        """Ends every process of the job at once."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        if not is_watched():
            time.sleep(_LAST_WORDS_SECONDS)
            library().COMM_WORLD.Abort(status)
        os._exit(status)  # MPICH's abort can return before the process is ended

    def _check_others(self) -> None:
        for rank, (calls, status) in self._gone.items():
            if calls < self._calls and status is not None:
                raise Interrupt(status)
            if calls < self._calls:
                raise OutsideError(
                    f"rank {rank} has exited while the others go on", "all ranks must make the same calls"
                )

    def _send_notice(self, rank: int, *notice: object) -> None:
        self._sent.append(self._notices.Isend(json.dumps(notice).encode(), rank))

    def _read_notices(self) -> None:
        status = library().Status()
        while self._notices.Iprobe(status=status):
            self._notices.Recv(text := bytearray(status.count), status.source)
            match json.loads(text):
                case ["leaving", calls, exit_status]:
                    self._gone[status.source] = calls, exit_status
                case ["warning", message, file, line]:
                    self._show_once(message, SpeccWarning, file, line)

    def _show_once(
        self, message: Any, category: type[Warning], filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        """Stands for `warnings.showwarning`. Rank 0 shows each of specc's warnings once, whichever ranks give it."""
        if issubclass(category, SpeccWarning):
            if str(message) in self._warned:
                return
            self._warned.add(str(message))
            if self.everyone.rank != 0:
                self._send_notice(0, "warning", str(message), filename, lineno)
                return
        self._show_warning(message, category, filename, lineno, file, line)

    def _report_and_abort(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        """Stands for `sys.excepthook`. The abort comes at the exit, when Python has cleaned up."""
        from mpi4py import run

        self._report_exception(kind, error, traceback)
        atexit.unregister(self._leave)
        run.set_abort_status(error if isinstance(error, KeyboardInterrupt) else 1)

    def _leave(self) -> None:
        """Tells the others that this process is exiting, and waits until they all are."""
        mpi = library()
        if mpi.Is_finalized():
            return
        is_halfway = self.interruption is not None
        for rank in self._others:
            self._send_notice(rank, "leaving", -1 if is_halfway else self._calls, self.exit_status)
        deadline = time.monotonic() + (_GRACE_SECONDS if is_halfway else math.inf)
        while not (mpi.Request.Testall(self._sent) and len(self._gone) == len(self._others)):
            if time.monotonic() > deadline:
                self.abort(self.exit_status or OutsideError.exit_status)
            time.sleep(_LONGEST_NAP_SECONDS / 10)
            self._read_notices()
        if is_halfway:
            mpi.Finalize()  # while the buffers of unfinished transfers still exist
