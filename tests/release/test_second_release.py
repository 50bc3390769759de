"""Files that the second release wrote, with what it added to each format. Never make them again."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import specc
from tests.decoders import assert_greedy
from tests.release.test_format1 import BATCH

KEPT = Path(__file__).with_name("second")
DECODER, PROMPT = KEPT / "decoder.onnx", [3, 1, 4, 1, 5]
OPTIONS = {"clip_norm": 0.5, "accumulate": 2, "mixed_precision": "float16"}


@pytest.mark.parametrize("name", ["bundle", "package"])
def test_a_decoder_s_bundle_and_its_package_of_format_2_generate(name):
    with specc.Generator(KEPT / name) as generator:
        assert_greedy(onnx.load(DECODER), [PROMPT], generator.generate([PROMPT], max_new_tokens=4).tokens)
    assert specc.explain(KEPT / name).as_dict()["devices"] == 2


def test_the_annotations_compile(tmp_path):
    for spec in (None, KEPT / "spec.yaml"):
        compiled = specc.compile(DECODER, tmp_path / "bundle", spec=spec)
        assert compiled.plan.traffic() == specc.explain(KEPT / "bundle").as_dict()["traffic"]


def test_a_step_with_stages_compiles(tmp_path):
    compiled = specc.compile(KEPT / "step.onnx", tmp_path / "bundle")
    assert specc.verify(compiled, KEPT / "step.onnx").ranks == 4


def test_training_resumes_from_a_checkpoint_with_a_loss_scale():
    """The losses are those of the run that saved it."""
    model = onnx.load(KEPT.with_name("format1") / "annotated.onnx")
    del model.metadata_props[:]
    with specc.Trainer(model, "cross_entropy", specc.AdamW(0.01), tp=2, **OPTIONS) as trainer:
        trainer.load(KEPT / "checkpoint.safetensors")
        np.testing.assert_allclose([trainer.step(BATCH) for _ in range(2)], [1.48311, 1.32818], rtol=2e-3)
