"""One rank of a job that `test_mpi.py` starts: `python -m tests.runtime.mpi_rank SCENARIO FOLDER`."""

import itertools
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import specc
from specc.api.backends import open_backend
from specc.errors import InternalError, warn
from specc.runtime.backend import Posted
from specc.runtime.backends import wire
from specc.runtime.backends.mpi import ERRORS, MpiJob
from specc.runtime.backends.shared import kernel
from specc.runtime.schedule import Segment, Transfer
from tests.runtime.bundles import numbers
from tests.runtime.test_session import check_cache

RANK = MPI.COMM_WORLD.rank
assert ml_dtypes  # importing it teaches NumPy the name bfloat16


def collectives(folder):
    wire.MESSAGE_BYTES = 12012  # so that large tensors are cut, and some into whole messages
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
    job = MpiJob()
    for kind in (InternalError, *ERRORS.values()):
        with pytest.raises(kind) as raised, job.raise_on_all():
            if RANK == 0:
                raise kind("only here")
        assert raised.value.exit_status == kind.exit_status
    warn("from every rank")
    warn(f"from rank {RANK}")
    wire.MESSAGE_BYTES = 7  # so that text is cut too
    text, both = specc.Session(folder / "odd", backend="mpi").run(None, {"x": numbers(2), "words": ["a", "é"]})
    assert text.tolist() == ["a", "é"] * 2
    np.testing.assert_array_equal(both, [numbers(2)] * 2)
    wire.MESSAGE_BYTES = 12012
    fragile = specc.Session(folder / "fragile", backend="mpi")
    for size, indices in itertools.product((2, 9000), ([7, 0], [0, 7], [7, 7])):
        feeds = {"x": numbers(size), "words": ["a", "b"]}
        with pytest.raises(specc.SpeccError, match=f"rank {indices.index(7)}: onnxruntime cannot run"):
            fragile.run(None, feeds | {"i": indices})
        y, text = fragile.run(None, feeds | {"i": [1, 0]})
        np.testing.assert_allclose(y, 4 * feeds["x"], rtol=1e-6)
        assert text.tolist() == ["a", "b"] * 2
    (folder / f"done.{RANK}").touch()


def large_tensors(folder):
    """Each kind of transfer moves more than 2 GiB from one rank to the other."""
    size, backend = 2**31 + 8, open_backend("mpi")
    places = np.array([0, 2**30 - 1, 2**30, 2**31, size - 1])

    def marked(*marks):
        array = np.zeros((len(marks), size), np.uint8)  # which takes memory only where it is written
        array[:, places] = np.array(marks)[:, None] + np.arange(len(places))
        return array

    def marks_after(op, operand, *fields, **named):
        transfer = Transfer(op, "it", ("x",), ("y",), (0, 1), *fields, **named)
        result = backend.communicator.exchange({RANK: Posted(transfer, operand)})[RANK]
        return result if result is None else result[:, places].tolist()

    def expected(*marks, terms=1):
        return [[mark + terms * step for step in range(len(places))] for mark in marks]

    own, counts = marked(10 + RANK, 20 + RANK), (RANK, 1 - RANK)
    assert backend.job.broadcast(own[0], 1)[places].tolist() == expected(11)[0]
    assert marks_after("Recv" if RANK else "Send", own[:1]) == (expected(10) if RANK else None)
    assert marks_after("AllGather", own[:1]) == expected(10, 11)
    assert marks_after("AllReduce", own, "sum") == expected(21, 41, terms=2)
    assert marks_after("ReduceScatter", own, "sum") == expected(21 + 20 * RANK, terms=2)
    assert marks_after("AllToAll", own) == expected(10 + 10 * RANK, 11 + 10 * RANK)
    assert marks_after("AllToAllV", own[:1], send_counts=counts, recv_counts=counts) == expected(11 - RANK)
    (folder / f"done.{RANK}").touch()


def leaving_a_stream(folder):
    with specc.Generator(folder / "bundle", backend="mpi") as generator:
        for count, _ in enumerate(generator.stream([1, 2, 3], max_new_tokens=50)):
            if count == 5 and RANK == 1:
                sys.exit()


def inlined_sums(folder):
    """The bundle's sums stay inside one segment if `SEGMENTS` is 1, and are the local backend's in any case."""
    sessions = [specc.Session(folder / "sums", backend=backend, threads=1) for backend in ("mpi", "local")]
    (schedule,) = sessions[0]._engine.programs[0].executor.schedules.values()
    assert sum(isinstance(step, Segment) for step in schedule.steps) == int(os.environ["SEGMENTS"])
    for size in (0, 1, 2**15 - 1, 2**15, 2**15 + 1, 3 * 2**15 + 5, *[7] * 200):  # a round takes 2**15 elements
        feeds = {"x": np.random.default_rng(size).normal(size=(3, size)).astype(np.float32), "i": [0, 1, 0]}
        if size == 1:
            time.sleep(0.1 * RANK)
            for failing in range(3):
                with pytest.raises(specc.SpeccError, match=f"rank {failing}: onnxruntime cannot run"):
                    sessions[0].run(None, feeds | {"i": 7 * np.eye(3, dtype=int)[failing]})
        for got, want in zip(*(session.run(None, feeds) for session in sessions), strict=True):
            assert (got.shape, got.tobytes()) == (want.shape, want.tobytes())
    (folder / f"done.{RANK}").touch()


def inlined_sums_without_a_compiler(folder):
    kernel.IS_BUILT = RANK != 1
    inlined_sums(folder)


def odd_sums(folder):
    session = specc.Session(folder / "sizes", backend="mpi")
    for x, size in (([1, 1, 1, 0], None), ([1, 0, 0, 2], 3)):
        with nullcontext() if size else pytest.raises(specc.SpeccError, match="differ in size from rank to rank"):
            assert session.run(None, {"x": np.float32(x)})[0].tolist() == [size]
    with pytest.raises(specc.SpeccError, match="disagree on the type of node"):
        specc.Session(folder / "types", backend="mpi")
    (folder / f"done.{RANK}").touch()


def in_a_sum(end):
    """Rank 0 is waiting inside its segment when rank 1 ends."""

    def scenario(folder):
        session = specc.Session(folder / "bundle", backend="mpi")
        (folder / f"pid.{os.getpid()}").touch()
        maps = Path("/proc/self/maps").read_text().splitlines()
        (folder / f"shared.{RANK}").write_text("\n".join(line.split()[5] for line in maps if " /dev/shm/" in line))
        if RANK == 1:
            time.sleep(0.5)
            end()
        with session._engine.backend.job.abort_on_error():
            session._engine.programs[0].run({"x": numbers(1, 8)})

    return scenario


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
killed_in_a_sum = in_a_sum(lambda: os.kill(os.getpid(), signal.SIGKILL))
exiting_in_a_sum = in_a_sum(sys.exit)

if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
