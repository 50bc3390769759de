"""Starting one process for each rank on this host."""

import ctypes
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from specc.errors import OutsideError

INSTALL = "install it: pip install mpi4py mpich"
STOP = signal.SIGUSR1  # every mpiexec passes it on to the ranks, and says nothing of it

# Set by MPICH's and Intel's mpiexec and by Slurm, by PMIx, and by Open MPI.
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_PR_SET_PDEATHSIG = 1

# mpiexec overlooks a rank that dies before MPI_Init, where the others then wait for ever. So a shell around each rank
# notes its failure in the file $0.
_WATCHER = 'trap : USR1; "$@" || { status=$?; echo $status >>"$0"; exit $status; }'
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0  # for the other ranks to end by themselves


def is_launched() -> bool:
    return any(name in os.environ for name in _RANK_VARIABLES)


def mpiexec() -> str:
    """The one that pip installed beside this Python comes first: it matches the library that mpi4py will load."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None or importlib.util.find_spec("mpi4py") is None:
        raise OutsideError(f"{'mpi4py' if found else 'mpiexec'} is not installed", INSTALL)
    return found


def launch(ranks: int, arguments: Sequence[str], can_stop: bool = False) -> int:
    """Runs `specc` with the arguments on each rank, and returns mpiexec's exit status.

    Ranks that `can_stop` get `STOP` in place of Ctrl-C, and a moment to finish.
    """
    # -P keeps the working folder, which may be a bundle from anywhere, off the import path.
    rank = [sys.executable, "-P", "-m", "specc", *arguments]
    with tempfile.NamedTemporaryFile(prefix="specc-ranks-") as failures:
        command = [mpiexec(), "-n", str(ranks), "/bin/sh", "-c", _WATCHER, failures.name, *rank]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, preexec_fn=_ending_with_parent(), start_new_session=can_stop
        ) as job:
            try:
                return _wait(job, Path(failures.name))
            except KeyboardInterrupt:
                if can_stop:
                    job.send_signal(STOP)
                    with suppress(subprocess.TimeoutExpired):
                        job.wait(_GRACE_SECONDS)
                raise
            finally:
                job.terminate()


def _wait(job: subprocess.Popen[bytes], failures: Path) -> int:
    while job.poll() is None and not failures.stat().st_size:
        time.sleep(_POLL_SECONDS)
    try:
        return job.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        status = failures.read_text().split()[0]
        raise OutsideError(
            f"a rank ended with status {status} and left the others waiting; they were stopped"
        ) from None


def _ending_with_parent() -> Callable[[], object] | None:
    """On Linux, makes mpiexec end its ranks however this process dies."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))
