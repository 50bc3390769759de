"""Letting idle ranks sleep. A process that waits in MPI has to poll, and one that waits on a pipe does not."""

import os
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

from specc.runtime.backend import Job


class Doorbell:
    """A named pipe from process 0 to each other process on its host. Those on other hosts poll.

    All processes of the job make one at the same point.
    """

    def __init__(self, job: Job) -> None:
        self._pipe: int | None = None
        count = len(job.gather(None))
        with tempfile.TemporaryDirectory(prefix="specc-bell-") if job.rank == 0 else nullcontext() as own:
            pipes = {rank: _make(Path(own, str(rank))) for rank in range(1, count)} if own else {}
            host, folder = job.broadcast([os.uname().nodename, own], 0)
            if job.rank and host == os.uname().nodename:
                with suppress(OSError):  # it may have another /tmp, as in a container
                    self._pipe = os.open(Path(folder, str(job.rank)), os.O_RDONLY)
            is_listening = job.gather(self._pipe is not None)
        self._listeners = [pipe for rank, pipe in pipes.items() if is_listening[rank]]

    def ring(self) -> None:
        for pipe in self._listeners:
            os.write(pipe, b"\0")

    def wait(self) -> None:
        """Returns when process 0 rings or ends."""
        if self._pipe is not None:
            os.read(self._pipe, 1)


def _make(path: Path) -> int:
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)  # which does not wait for a reader
