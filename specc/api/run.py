"""`specc run`: from one `.npz` file to another."""

from typing import Any

from specc.api.backends import open_programs
from specc.bundle.arrays import write_arrays
from specc.files import PathLike
from specc.runtime.backend import Backend
from specc.runtime.engine import Engine
from specc.runtime.inputs import given_inputs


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
