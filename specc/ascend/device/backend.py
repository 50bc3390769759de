"""The `ascend` backend: one process and one NPU for each rank."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from specc.ascend.device.communicator import HcclCommunicator
from specc.ascend.device.memory import Buffer, Device
from specc.ascend.device.runner import AclRunner
from specc.errors import SpeccError, UsageError
from specc.runtime.backend import Backend
from specc.runtime.backends.launch import is_launched
from specc.runtime.backends.local import LocalJob
from specc.runtime.backends.mpi import MpiJob

_RELEASE_SECONDS = 10


class _SoloJob(LocalJob):
    """One NPU needs no MPI."""

    def ranks(self, count: int) -> Sequence[int]:
        if count > 1:
            raise UsageError(f"the package has {count} ranks, each a process", f"start it with mpiexec -n {count}")
        return [0]


class _ReleasingJob(MpiJob):
    """An error while communicating aborts the job, which would skip all cleaning up."""

    device: Device | None = None

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        with super().abort_on_error():
            try:
                yield
            except Exception:
                if self.size > 1:  # a stream that waits for the other ranks must not hold back the error
                    thread = threading.Thread(target=self.release, daemon=True)
                    thread.start()
                    thread.join(_RELEASE_SECONDS)
                raise

    def release(self) -> None:
        with suppress(SpeccError):  # the first error is the one to tell
            if self.device:
                self.device.close()


def open_ascend() -> Backend[Buffer]:
    if not is_launched():
        device, solo = Device(0), _SoloJob()
        return Backend(solo, AclRunner(device), HcclCommunicator(device, solo))
    job = _ReleasingJob()
    try:
        with job.raise_on_all():
            device = job.device = Device(job.local_rank)
    except SpeccError:
        job.release()  # it may be another rank that has no NPU
        raise
    return Backend(job, AclRunner(device), HcclCommunicator(device, job))
