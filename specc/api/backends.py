"""Choosing how to open a folder, and what to run it on."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from specc.ascend.device.backend import open_ascend
from specc.ascend.package.emulate import ChipRunner
from specc.ascend.package.read import is_package, open_package
from specc.errors import UsageError
from specc.files import PathLike
from specc.runtime.backend import Backend
from specc.runtime.backends.local import LocalCommunicator, LocalJob
from specc.runtime.backends.mpi import MpiJob
from specc.runtime.backends.mpi_communicator import MpiCommunicator
from specc.runtime.backends.ort import CPU, OrtRunner, Settings, provider_named, usable_cores
from specc.runtime.schedule import Program
from specc.runtime.segments import open_bundle


def open_programs(folder: PathLike) -> Sequence[Program]:
    return open_package(folder) if is_package(folder) else [open_bundle(folder)]


def open_backend(
    name: str,
    provider: str | None = None,
    threads: int | None = None,
    optimize: bool = True,
    emulate_float16: bool = False,
    as_chip: bool = False,
) -> Backend[Any]:
    """Opens a backend. With `as_chip`, a CPU runs a package in its chip's precision, and not in the segments' types."""
    if threads is not None and threads < 1:
        raise UsageError(f"the number of threads must be 1 or more, not {threads}")
    runner = partial(ChipRunner, in_float16=emulate_float16) if emulate_float16 or as_chip else OrtRunner
    if name == "local":
        settings = Settings(threads or len(usable_cores()), optimize, provider_named(provider))
        return Backend(LocalJob(), runner(settings), LocalCommunicator(), is_reentrant=True)
    if name == "mpi":
        job = MpiJob()
        job.warn_of_pinning()
        share = max(1, int(job.cores))
        with job.raise_on_all():
            settings = Settings(threads or share, optimize, provider_named(provider), job.local_rank)
        return Backend(job, runner(settings), MpiCommunicator(job, runner is OrtRunner and settings.provider == CPU))
    if name == "ascend":
        if provider is not None or emulate_float16:
            option = "float16 is emulated on" if emulate_float16 else "a provider is for"
            raise UsageError(f"{option} onnxruntime, which the ascend backend does not use")
        return open_ascend()
    raise UsageError(f'there is no backend "{name}"', "choose local, mpi or ascend")
