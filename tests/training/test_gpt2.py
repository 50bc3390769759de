"""A fresh GPT-2, whose exporters merge its equal weights and untie its tied ones, against PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import specc
from specc.runtime.backends.launch import mpiexec
from specc.train.optimizers import warm_up

pytestmark = [pytest.mark.opt_in, pytest.mark.filterwarnings("ignore::specc.SpeccWarning")]


def train(folder, name, until, **options):
    """Resumes if it can, and holds each loss to PyTorch's."""
    run, checkpoint = np.load(folder / "run.npz"), folder / f"{name}.safetensors"
    optimizer = specc.AdamW(warm_up(0.01, 4, 20, "cosine"))
    if name == "script":  # which does not record that the head is the embeddings
        stored = onnx.load(folder / "script.onnx").graph.initializer
        options["tie"] = {
            it.name: "model.transformer.wte.weight" for it in stored if it.name.startswith("onnx::MatMul")
        }
    with specc.Trainer(folder / f"{name}.onnx", "cross_entropy", optimizer, clip_norm=0.5, **options) as trainer:
        assert len(trainer.shapes) == run["parameters"]
        if checkpoint.exists():
            trainer.load(checkpoint)
        steps = range(trainer.steps, until)
        losses = [trainer.step({"input_ids": run["ids"][at], "labels": run["labels"][at]}) for at in steps]
        print(name, steps, "largest difference", np.abs(losses - run["losses"][steps]).max())
        np.testing.assert_allclose(losses, run["losses"][steps], atol=1e-4, rtol=0)
        trainer.save(checkpoint)
    return steps


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if "SPECC_TORCH_PYTHON" not in os.environ:
        pytest.skip("SPECC_TORCH_PYTHON does not name a Python that has torch and transformers 5")
    folder = tmp_path_factory.mktemp("gpt2")
    subprocess.run([os.environ["SPECC_TORCH_PYTHON"], Path(__file__).with_name("torch_gpt2.py"), folder], check=True)
    return folder


@pytest.mark.parametrize("name", ["dynamo", "unoptimised", "script"])
def test_the_loss_follows_pytorchs_across_a_resume(folder, name):
    subprocess.run([mpiexec(), "-n", "8", sys.executable, __file__, folder, name], check=True)
    assert train(folder, name, 20, tp=4, dp=2, shard_parameters=True) == range(10, 20)


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], 10, pp=2, dp=2, tp=2, accumulate=4, recompute=True, backend="mpi")
