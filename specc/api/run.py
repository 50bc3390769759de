"""`specc run`: from one `.npz` file to another."""

from collections.abc import Mapping, Sequence
from typing import Any

from specc.api.backends import open_programs
from specc.bundle.arrays import read_arrays, write_arrays
from specc.errors import UsageError
from specc.files import PathLike
from specc.runtime.backend import Backend
from specc.runtime.engine import Engine
from specc.runtime.feeds import accepted
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle

Inputs = PathLike | Mapping[str, Any]


def check_input_choice(inputs: Inputs | None, dim: Mapping[str, object]) -> None:
    if inputs is not None and dim:
        raise UsageError("--dim and --input-shape are for inputs that specc makes; those given have their own lengths")


def given_inputs(programs: Sequence[Program], inputs: Inputs) -> tuple[int, dict[str, Any]]:
    """The position of the program that takes the inputs, and their values."""
    manifests = [program.manifest for program in programs]
    return accepted(manifests, read_inputs(manifests[0], inputs))


def read_inputs(manifest: Bundle, inputs: Inputs) -> Mapping[str, Any]:
    tensors = [*manifest.inputs, *(default.tensor for default in manifest.defaults)]
    return inputs if isinstance(inputs, Mapping) else read_arrays(inputs, tensors)


def run_files(bundle: PathLike, backend: Backend[Any], inputs: PathLike, output: PathLike, microbatches: int) -> None:
    """Only process 0 opens the two files, so the hosts need no shared storage."""
    job = backend.job
    with job.raise_on_all():
        programs = open_programs(bundle)
        job.ranks(len(programs[0].manifest.ranks))
        # Before the weights are loaded, so that a mistake is told at once.
        given = list(given_inputs(programs, inputs)) if job.rank == 0 else None
    with job.abort_on_error():
        index, feeds = job.broadcast(given, 0)
    engine = Engine(programs[index : index + 1], backend)
    results = engine.run(None, feeds, microbatches)
    with job.raise_on_all():
        if job.rank == 0:
            write_arrays(output, dict(zip(engine.output_names, results, strict=True)))
