"""Starting one process for each rank on this host, and seeing them to their end.

Launchers differ in the status that they return, and print banners of their own among the results. So the ranks' output
and statuses go around mpiexec, through a temporary folder, and what mpiexec says is shown only if it fails.
"""

import ctypes
import importlib.util
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from specc.errors import OutsideError

INSTALL = "install it: pip install mpi4py mpich"
# The command. -P keeps the working folder, which may be a bundle from anywhere, off the import path.
SPECC = (sys.executable, "-P", "-m", "specc")
STOP = signal.SIGUSR1  # every mpiexec passes it on to the ranks, where Ctrl-C would make some kill them

# Set by MPICH's and Intel's mpiexec and by Slurm, by PMIx, and by Open MPI.
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_FOLDER_VARIABLE = "SPECC_JOB_FOLDER"
_OPEN_MPI_DEFAULTS = {
    # Open MPI 4 and 5 would refuse more ranks than a scheduler allots, and would pin each of two ranks to one core.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # The ranks of one host need only shared memory.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}
# glibc then asks for huge pages, from which a rank reads its weights about 5% faster.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# The shell around each rank. A rank ignores STOP until it has joined the job, and can leave it in good order.
_WATCHER = f"""
at=${_FOLDER_VARIABLE}
trap '' USR1
"$@" >"$at/1" 2>"$at/2" &
trap 'kill -9 $!' TERM
echo $! >>"$at/pids"
wait $!
echo $? >>"$at/statuses"
"""
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0  # for ranks to end by themselves
_MOST_LINES = 12


def is_launched() -> bool:
    return any(name in os.environ for name in _RANK_VARIABLES)


def is_watched() -> bool:
    """Whether `launch` started this process, and so ends the job when it fails."""
    return _FOLDER_VARIABLE in os.environ


def mpiexec() -> str:
    """Finds the launcher of the library that mpi4py will load: by default, the one beside this Python."""
    own = None if "MPI4PY_LIBMPI" in os.environ else shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    found = own or shutil.which("mpiexec")
    if found is None:
        raise OutsideError("mpiexec is not installed", INSTALL)
    if importlib.util.find_spec("mpi4py") is None:
        raise OutsideError("mpi4py is not installed", "install it: pip install mpi4py")
    return found


def launch(ranks: int, arguments: Sequence[str]) -> int:
    """Runs `specc` with the arguments on each rank. Returns the status of the first rank that fails, or 0.

    After an interrupt, the ranks get a moment to clean up. A second one ends them at once.
    """
    rank = [*SPECC, *arguments]
    command = [mpiexec(), "-host", f"localhost:{ranks}", "-n", str(ranks), "/bin/sh", "-c", _WATCHER, "sh", *rank]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specc-ranks-")))
        relay = stack.enter_context(closing(_Relay(folder)))
        job = stack.enter_context(_started(command, folder))
        try:
            _wait(job, relay, until=lambda: any(_numbers(folder / "statuses")))
        except KeyboardInterrupt:
            _stop(job, relay)
            raise
        has_ended = _wait(job, relay, _GRACE_SECONDS)
        statuses = _numbers(folder / "statuses")
        failure = next(filter(None, statuses), 0)
        if not has_ended:  # mpiexec overlooks a rank that dies before MPI_Init, where the others then wait for ever
            raise OutsideError(f"a rank ended with status {failure} and left the others waiting; they were stopped")
        if not failure and len(statuses) < ranks:
            raise OutsideError(f"{command[0]} failed with status {job.returncode}", *_complaint(folder))
        return failure


def unlink_shared_memory(pid: int) -> None:
    """Removes the names of the shared memory that MPICH has mapped in a rank, which a killed job would leave."""
    with suppress(OSError):  # only Linux has the list
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        for path in set(re.findall(r" (/dev/shm/mpich_\w+)$", maps, re.MULTILINE)):
            Path(path).unlink()


class _Relay:
    """Named pipes for the ranks' standard output and error, which this process copies to its own."""

    def __init__(self, folder: Path) -> None:
        self._targets: dict[int, int] = {}
        for target in (1, 2):
            os.mkfifo(folder / str(target))
            # Opened for writing too, a pipe has no end before the first rank opens it or after the last closes it.
            self._targets[os.open(folder / str(target), os.O_RDWR)] = target

    def copy(self, seconds: float) -> bool:
        """Waits that long for output, and returns whether there was any."""
        ready, _, _ = select.select(self._targets, [], [], seconds)
        for pipe in ready:
            data = os.read(pipe, 1 << 16)
            try:
                while data:
                    data = data[os.write(self._targets[pipe], data) :]
            except BrokenPipeError:  # as after `| head`; the rank learns of it at its next write
                del self._targets[pipe]
                os.close(pipe)
        return bool(ready)

    def close(self) -> None:
        while self._targets:
            os.close(self._targets.popitem()[0])


@contextmanager
def _started(command: Sequence[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Runs mpiexec in a session of its own, out of the terminal's reach. The job's temporary files go to `folder`."""
    environment = _OPEN_MPI_DEFAULTS | _HUGE_PAGES | os.environ | {_FOLDER_VARIABLE: str(folder), "TMPDIR": str(folder)}
    with (folder / "log").open("wb") as log:
        job = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            preexec_fn=_preparation(),
            start_new_session=True,
        )
    try:
        yield job
    finally:
        for pid in _numbers(folder / "pids") if job.poll() is None else ():
            unlink_shared_memory(pid)
        job.terminate()
        with suppress(subprocess.TimeoutExpired):
            job.wait(_GRACE_SECONDS)
        job.kill()


def _preparation() -> Callable[[], None]:
    """Returns what mpiexec's process does first. On Linux, that makes it end its ranks however this process dies."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def prepare() -> None:
        signal.signal(STOP, signal.SIG_IGN)  # until mpiexec is ready to pass it on
        if prctl:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))

    return prepare


def _wait(
    job: subprocess.Popen[bytes], relay: _Relay, seconds: float = math.inf, until: Callable[[], object] = bool
) -> bool:
    """Relays output until the job ends, the time is up or `until` holds. Returns whether the job has ended."""
    deadline = time.monotonic() + seconds
    while job.poll() is None:
        if until() or time.monotonic() > deadline:
            return False
        relay.copy(_POLL_SECONDS)
    while relay.copy(0):
        pass
    return True


def _stop(job: subprocess.Popen[bytes], relay: _Relay) -> None:
    """Asks the ranks to stop, again and again since one that is still starting does not listen."""
    for _ in range(round(_GRACE_SECONDS / _POLL_SECONDS)):
        job.send_signal(STOP)
        if _wait(job, relay, _POLL_SECONDS):
            return


def _numbers(file: Path) -> list[int]:
    return [int(line) for line in file.read_text().split()] if file.exists() else []


def _complaint(folder: Path) -> list[str]:
    """Returns the start of what mpiexec printed, without its rules and blank lines."""
    lines = (line.strip() for line in (folder / "log").read_text(errors="replace").splitlines())
    return [line for line in lines if line.strip("-=")][:_MOST_LINES]
