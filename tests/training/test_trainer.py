"""The trainer, its checkpoints, and `specc train`."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import specc
from specc.cli import main
from tests.autodiff.helpers import runner
from tests.training.helpers import mlp, samples

DATA = samples(20)
KEPT = Path(__file__).with_name("format1.safetensors")

# Dies as a kill would leave it: with half of the second checkpoint written, and no handler run.
KILLED = """
import os, signal, specc
from specc.train import checkpoint
from tests.training.test_trainer import DATA, trainer

written = []

def dying(array, to_bytes=checkpoint.to_bytes):
    written.append(array)
    if len(written) == 20:  # each checkpoint has 13 tensors
        os.kill(os.getpid(), signal.SIGKILL)
    return to_bytes(array)

checkpoint.to_bytes = dying
trainer(dp=2, tp=2, shard_optimizer=True).fit(DATA, 9, batch_size=4, checkpoint={path!r}, save_every=3)
"""


def trainer(model=None, optimizer=None, **options):
    return specc.Trainer(model or mlp(), "cross_entropy", optimizer or specc.AdamW(0.05), threads=1, **options)


@pytest.fixture(scope="module")
def uninterrupted():
    with trainer() as whole:
        return whole.fit(DATA, 9, batch_size=4)


def test_a_run_killed_while_saving_resumes_on_another_mesh(tmp_path, uninterrupted):
    path = tmp_path / "run.safetensors"
    killed = subprocess.run([sys.executable, "-c", KILLED.format(path=str(path))], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    with trainer(tp=4) as resumed:
        losses = resumed.fit(DATA, 9, batch_size=4, checkpoint=path, save_every=3)
    np.testing.assert_allclose(losses, uninterrupted[3:], rtol=1e-5)
    assert list(tmp_path.iterdir()) == [path]
    assert load_file(path)["optimizer.steps"] == 9


def test_a_checkpoint_of_format_1_resumes(uninterrupted):
    with trainer(dp=2) as resumed:
        resumed.load(KEPT)
        np.testing.assert_allclose(resumed.fit(DATA, 9, batch_size=4), uninterrupted[3:], rtol=1e-4)


def test_state_stays_on_the_ranks(monkeypatch):
    with trainer(dp=2, tp=2, shard_optimizer=True) as sharded:
        sharded.step(samples())
        loaded, scattered = sharded._run()._loaded, []
        scatter = loaded.scatter
        monkeypatch.setattr(loaded, "scatter", lambda feeds: scattered.extend(feeds) or scatter(feeds))
        sharded.step(samples())
    assert scattered == ["x", "labels"]


def rewritten(path, **fields):
    with safe_open(KEPT, "numpy") as file:
        save_file(load_file(KEPT), path, file.metadata() | {f"specc.{key}": value for key, value in fields.items()})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: None, "cannot read the checkpoint"),
        (lambda path: path.write_bytes(b""), "not a checkpoint, or it is cut short"),
        (lambda path: path.write_bytes(KEPT.read_bytes()[:-9]), "not a checkpoint, or it is cut short"),
        (lambda path: path.write_bytes(KEPT.read_bytes()[:-4] + b"oops"), "checksum does not match"),
        (lambda path: save_file(load_file(KEPT), path), "not a checkpoint of specc"),
        (lambda path: rewritten(path, format="2"), "has format 2, and this specc reads 1"),
        (lambda path: rewritten(path, steps="4"), "checksum does not match"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(tmp_path, damage, message, uninterrupted):
    damage(tmp_path / "bad")
    with trainer() as whole:
        with pytest.raises(specc.SpeccError, match=message):
            whole.load(tmp_path / "bad")
        assert whole.fit(DATA, 1, batch_size=4) == uninterrupted[:1]


def test_a_checkpoint_of_another_run_is_refused():
    with trainer(optimizer=specc.SGD()) as other, pytest.raises(specc.SpeccError, match="with adamw, not sgd"):
        other.load(KEPT)
    with trainer(freeze=["b1"]) as other, pytest.raises(specc.SpeccError, match=r'"b1" is float32 \[16\] in the check'):
        other.load(KEPT)


def test_a_bad_batch_loses_nothing(tmp_path, uninterrupted):
    with trainer(dp=2) as sharded:
        sharded.fit(DATA, 2, batch_size=4, checkpoint=tmp_path / "run")
        for batch, message in (
            ({"x": DATA["x"]}, "labels"),
            (samples(3), "multiple of 2"),
            (samples() | {"labels": np.full(8, 6)}, "(?i)out of range"),
            (samples() | {"w1": np.zeros((8, 16), np.float32)}, "part of the state"),
        ):
            with pytest.raises(specc.SpeccError, match=message):
                sharded.step(batch)
        with pytest.raises(specc.SpeccError, match="x has 20, labels has 19"):
            sharded.fit(DATA | {"labels": DATA["labels"][1:]}, 3, batch_size=4)
        np.testing.assert_allclose(sharded.fit(DATA, 3, batch_size=4), uninterrupted[2:3], rtol=1e-5)
        with pytest.raises(specc.SpeccError, match="the loss is nan at step 3"):
            sharded.fit(DATA | {"x": DATA["x"] * np.nan}, 3, checkpoint=tmp_path / "run")
    assert load_file(tmp_path / "run")["optimizer.steps"] == 2


@pytest.mark.parametrize("is_external", [False, True])
def test_trained_weights_go_back_into_the_model(tmp_path, is_external):
    source, output = tmp_path / "mlp.onnx", tmp_path / "trained.onnx"
    onnx.save(mlp(), source, save_as_external_data=is_external, location="mlp.data", size_threshold=0)
    with trainer(source, tp=2, freeze=["w1"]) as sharded:
        first, *_ = sharded.fit(DATA, 10)
        sharded.save_model(output)
        loss = sharded.step(DATA)
        with pytest.raises(specc.UsageError, match="destroy the model"):
            sharded.save(source)
    trained = onnx.load(output)
    scores = runner(trained)({"x": DATA["x"]})["y"]
    assert np.mean(np.log(np.exp(scores).sum(1)) - scores[range(20), DATA["labels"]]) == pytest.approx(loss, rel=1e-5)
    assert loss < first and trained.graph.node == mlp().graph.node
    assert [tensor.raw_data for tensor in onnx.load(source).graph.initializer] == [
        tensor.raw_data for tensor in mlp().graph.initializer
    ]


def test_the_command_trains_over_mpi_and_resumes_locally(tmp_path, monkeypatch, capfd, uninterrupted):
    pytest.importorskip("mpi4py")
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "mlp.onnx")
    np.savez("data.npz", **DATA)
    command = "train mlp.onnx --data data.npz --batch-size 4 --learning-rate 0.05 --checkpoint run -o out.onnx"
    losses = []
    for flags in ("--steps 4 --dp 2 --shard-optimizer --backend mpi", "--steps 9 --tp 2"):
        assert main(f"{command} {flags} --json".split()) == 0
        losses += json.loads(capfd.readouterr().out)["losses"]
    np.testing.assert_allclose(losses, uninterrupted, rtol=1e-5)
    assert main(f"{command} --steps 10".split()) == 0
    assert re.match(r"training +4 parameters.*\nstep 10      loss ", capfd.readouterr().out, re.DOTALL)
    assert main(f"{command} --steps 10 -o data.npz".split()) == 2
