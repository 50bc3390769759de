"""How a job starts and ends, as seen from outside. `scripts/test-open-mpi` runs these under Open MPI too."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from specc.runtime.backends.launch import mpiexec
from tests.decoders import plain
from tests.runtime.test_mpi import is_running
from tests.sharding import model

SPECC = [sys.executable, "-m", "specc"]
TRAIN = [*SPECC, "train", "m.onnx", "--dp", "2", "--data", "d.npz", "--steps", "10000000", "-o", "t.onnx"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("g (float[b,4] x) => (float[b,4] y) { y = MatMul(x, w) }", w=(4, 4)), "m.onnx")
    np.savez("d.npz", x=np.ones((8, 4), np.float32), labels=np.arange(8) % 4)


def descendants(pid):
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


@contextmanager
def leaving_nothing(command):
    """Yields a job that has begun to print. Once it has ended, none of its processes or files may be left."""
    (temporary := Path("tmp").absolute()).mkdir()
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temporary)},
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as job:
        try:
            assert os.read(job.stdout.fileno(), 1), job.stderr.read()
            pids = descendants(job.pid)
            mapped = {word for pid in pids for word in Path(f"/proc/{pid}/maps").read_text().split()}
            yield job
        finally:
            job.terminate()
    assert list(filter(is_running, pids)) == []
    assert [path for path in mapped if path.startswith("/dev/shm/") and Path(path).exists()] == []
    assert list(temporary.glob("[!.]*")) == []  # onnxruntime keeps a hidden file there


@pytest.mark.parametrize(("backend", "number"), [("mpi", signal.SIGINT), ("local", signal.SIGTERM)])
def test_a_signal_ends_training_quietly(backend, number):
    with leaving_nothing([*TRAIN, "--backend", backend]) as job:
        assert all(os.sched_getaffinity(int(pid)) == os.sched_getaffinity(0) for pid in descendants(job.pid))
        os.killpg(job.pid, number)
        printed, errors = job.communicate(timeout=60)
        assert (job.returncode, errors) == (128 + number, b"interrupted\n")
        assert printed.rstrip().endswith(b"w [4, 4]")


def test_a_signal_to_one_rank_of_the_user_s_job_ends_all():
    with leaving_nothing([mpiexec(), "-host", "localhost:2", "-n", "2", *TRAIN, "--backend", "mpi"]) as job:
        os.kill(int(descendants(job.pid)[-1]), signal.SIGTERM)
        printed, errors = job.communicate(timeout=60)
        assert job.returncode == 128 + signal.SIGTERM
        assert b"Traceback" not in errors
        assert b"BAD TERMINATION" not in printed


def test_a_closed_pipe_ends_generation_quietly():
    specc.compile(plain(), "bundle", tp=2)
    flags = ["--token-ids", "1,2,3", "--max-new-tokens", "100000", "--backend", "mpi"]
    with leaving_nothing([*SPECC, "generate", "bundle", *flags]) as job:
        job.stdout.close()
        assert (job.wait(60), job.stderr.read()) == (0, b"")


def test_a_launcher_that_fails_is_quoted(monkeypatch, capfd):
    (launcher := Path("mpiexec").absolute()).write_text("#!/bin/sh\necho ------\necho no slots today >&2\nexit 1\n")
    launcher.chmod(0o755)
    monkeypatch.setattr("specc.runtime.backends.launch.mpiexec", lambda: str(launcher))
    assert main(["calibrate", "-o", "profile.yaml"]) == 3
    assert capfd.readouterr() == ("", f"error: {launcher} failed with status 1\n  no slots today\n")


def test_the_launcher_of_another_library_is_named():
    """The variables are those of both launchers, so that some are foreign to either library."""
    environment = os.environ | {"PMI_RANK": "0", "PMI_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "2"}
    ended = subprocess.run([*SPECC, "calibrate", "-o", "profile.yaml"], env=environment, capture_output=True)
    assert (ended.returncode, b"the mpiexec of another MPI" in ended.stderr) == (3, True)
