"""The trainer on the stand-in NPUs."""

import json

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from tests.training.helpers import mlp, samples


def expected(**options):
    with specc.Trainer(mlp(), "cross_entropy", specc.AdamW(0.05), **options) as trainer:
        return trainer.fit(samples(), 4)


def test_a_run_resumes_on_an_npu(npus, tmp_path):
    losses = []
    for backend, steps in (("local", 1), ("ascend", 3), ("local", 4)):
        with specc.Trainer(mlp(), "cross_entropy", specc.AdamW(0.05), backend=backend) as trainer:
            losses += trainer.fit(samples(), steps, checkpoint=tmp_path / "run")
            if backend == "ascend":
                with pytest.raises(specc.SpeccError, match="4"):
                    trainer.step(samples(4))
    np.testing.assert_allclose(losses, expected(), rtol=1e-4)


@pytest.mark.parametrize("flags", ["--dp 2 --shard-optimizer", "--pp 2 --accumulate 2 --recompute"])
def test_the_command_trains_on_two_npus(npus, tmp_path, monkeypatch, capfd, flags):
    pytest.importorskip("mpi4py")
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "mlp.onnx")
    np.savez("data.npz", **samples())
    command = "train mlp.onnx --data data.npz --steps 4 --learning-rate 0.05 --clip-norm 1 -o out.onnx --json"
    assert main(f"{command} --backend ascend {flags}".split()) == 0
    np.testing.assert_allclose(json.loads(capfd.readouterr().out)["losses"], expected(clip_norm=1), rtol=1e-4)
