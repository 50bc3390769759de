"""The real MiniLM, from Hugging Face, with a classification head."""

import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import specc
from tests.training.helpers import train_whole


@pytest.fixture(scope="module")
def task(minilm):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_minilm.py"))
    data = example["samples"]()
    rows = np.random.default_rng(0).integers(len(data["labels"]), size=(20, 8))
    return example["classifier"](minilm), [{name: array[each] for name, array in data.items()} for each in rows]


@pytest.mark.parametrize("steps", [3, pytest.param(20, marks=pytest.mark.opt_in)])
def test_fine_tuning_follows_the_unsharded_run(task, steps):
    source, batches, optimizer = task[0], task[1][:steps], specc.AdamW(1e-4)
    expected, _ = train_whole(source, specc.training_step(source, "cross_entropy", optimizer), batches)
    with specc.Trainer(source, "cross_entropy", optimizer, dp=2, tp=2, threads=1) as trainer:
        losses = [trainer.step(batch) for batch in batches]
    print(f"from {losses[0]:.3f} to {losses[-1]:.3f}, within {np.abs(np.subtract(losses, expected)).max():.1e}")
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert steps < 20 or max(losses[-3:]) < losses[0] / 3


@pytest.mark.opt_in
def test_first_gradients_match_pytorchs(task, tmp_path):
    if "SPECC_TORCH_PYTHON" not in os.environ:
        pytest.skip("SPECC_TORCH_PYTHON does not name a Python that has torch and transformers")
    source, (batch, *_) = task
    # After one step of Momentum, the velocity is the gradient.
    with specc.Trainer(source, "cross_entropy", specc.Momentum(), dp=2, tp=2) as trainer:
        weights, loss = trainer.weights(), trainer.step(batch)
        trainer.save(tmp_path / "first")
    ours = load_file(tmp_path / "first")
    np.savez(tmp_path / "in.npz", **batch, **{name: weights[name] for name in ("head.weight", "head.bias")})
    script = Path(__file__).with_name("torch_gradients.py")
    subprocess.run([os.environ["SPECC_TORCH_PYTHON"], script, tmp_path / "in.npz", tmp_path / "out.npz"], check=True)
    theirs = dict(np.load(tmp_path / "out.npz"))
    assert loss == pytest.approx(theirs.pop("loss"), rel=1e-5)

    # The exporter transposed and renamed the matrices, so they are paired by their values.
    by_value = {turn(w).tobytes(): turn(g) for w, g in theirs.values() for turn in (np.asarray, np.transpose)}
    assert len(weights) == len(theirs)
    largest, errors = max(np.abs(gradient).max() for gradient in by_value.values()), {}
    for name, weight in weights.items():
        expected = by_value[weight.tobytes()]
        # A key's bias has no gradient but rounding, as Softmax ignores it.
        errors[name] = np.abs(ours[f"{name}.velocity"] - expected).max() / max(np.abs(expected).max(), largest / 1000)
    print(f"{len(errors)} gradients within {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-4, errors
