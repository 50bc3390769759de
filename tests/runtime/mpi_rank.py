"""One rank of a job that `test_mpi.py` starts: `python -m tests.runtime.mpi_rank SCENARIO FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import specc
from tests.runtime.bundles import numbers
from tests.runtime.test_session import check_cache

RANK = MPI.COMM_WORLD.rank
assert ml_dtypes  # importing it teaches NumPy the name bfloat16


def collectives(folder):
    for bundle in sorted(folder.glob("bundle_*")):
        sessions = [specc.Session(bundle, backend=backend, threads=1) for backend in ("mpi", "local")]
        for columns in (0, 6, 3003):
            x = np.random.default_rng(0).normal(0, 2, (18, columns)).astype(bundle.name.removeprefix("bundle_"))
            for got, want in zip(*(session.run(None, {"x": x}) for session in sessions), strict=True):
                assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
        (folder / f"{bundle.name}.{RANK}").touch()


def state_and_errors(folder):
    session = specc.Session(folder / "cache", backend="mpi", carry={"present": "past"})
    check_cache(session)
    with pytest.raises(specc.SpeccError, match='input "x" is missing'):
        session.run(None, {} if RANK else {"x": numbers(1, 4)})
    with pytest.raises(specc.SpeccError, match="ranks 0 and 1 differ in their inputs"):
        session.run(None, {"x": numbers(1 + RANK, 4)})
    with pytest.raises(specc.SpeccError, match="ranks 0 and 1 differ in their inputs"):
        session.run(None, {"x": numbers(1, 4) + RANK})
    with pytest.raises(specc.SpeccError, match="deadlock"):
        specc.Session(folder / "deadlock", backend="mpi")
    text, both = specc.Session(folder / "odd", backend="mpi").run(None, {"x": numbers(2), "words": ["a", "é"]})
    assert text.tolist() == ["a", "é"] * 2
    np.testing.assert_array_equal(both, [numbers(2)] * 2)
    (folder / f"done.{RANK}").touch()


def ending(end):
    def scenario(folder):
        session = specc.Session(folder / "bundle", backend="mpi")
        (folder / f"pid.{os.getpid()}").touch()
        session.run(None, {"x": numbers(1, 8)})
        if RANK == 1:
            end()
        session.run(None, {"x": numbers(1, 8)})

    return scenario


killed = ending(lambda: os.kill(os.getpid(), signal.SIGKILL))
raising = ending(lambda: 1 / 0)
exiting = ending(sys.exit)

if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
