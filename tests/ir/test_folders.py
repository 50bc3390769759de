"""MODEL may be a folder that holds one model."""

import json

import onnx
import pytest

import specc
from specc.source.folder import choose_graphs
from tests.sharding import model

SOURCE = model("g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }", w=(4, 4))


def fill(folder, *names):
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(SOURCE.SerializeToString())
    return folder


def test_the_only_model_is_taken(tmp_path):
    folder = fill(tmp_path / "files", "onnx/model.onnx", "onnx/._model.onnx", "config.json", "model.safetensors")
    assert specc.verify(specc.compile(folder, tmp_path / "bundle", tp=2), folder).error < 1e-6


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.onnx", "b/c.onnx"], r"holds 2 ONNX models; name one\n  '.*my model/a.onnx'\n  '.*my model/b/c.onnx'"),
        (["model.safetensors"], r"builder -i '[^']*my model' -p fp32 .*\n.*optimum-cli export onnx --model '"),
        (["notes.txt"], "holds no .onnx file"),
    ],
)
def test_other_folders_get_advice(tmp_path, names, message):
    with pytest.raises(specc.SpeccError, match=message):
        specc.check(fill(tmp_path / "my model", *names), tp=2)


HUB = [
    f"onnx/{stem}{suffix}.onnx" for stem in ("encoder_model", "decoder_model_merged") for suffix in ("", "_quantized")
]
VISION = ["decoder/model.onnx", "embedding/model.onnx"]
SPLIT = ["encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"]


@pytest.mark.parametrize(
    ("files", "dtype", "chosen"),
    [
        ([*HUB, "onnx/decoder_model.onnx", "onnx/decoder_with_past_model.onnx"], None, HUB[::2]),
        (HUB, "q8", HUB[1::2]),
        (SPLIT, None, SPLIT),
        (["model.onnx", "model_q4.onnx", "model_q4f16.onnx", "model_O2.onnx"], None, ["model.onnx"]),
        (["model.onnx", "model_q4.onnx", "model_q4f16.onnx"], "q4f16", ["model_q4f16.onnx"]),
        (["model_fp16.onnx"], None, ["model_fp16.onnx"]),
        (["decoder/model.onnx", "encoder/model.onnx"], None, ["decoder/model.onnx", "encoder/model.onnx"]),
        ([*VISION, "vision_encoder/model.onnx"], None, VISION),
        (["a.onnx", "b.onnx", "c.onnx"], None, ["a.onnx", "b.onnx"]),
    ],
)
def test_the_graphs_of_one_type_are_chosen(files, dtype, chosen):
    named = {"model": {"encoder": {"filename": "a.onnx"}, "decoder": {"filename": "b.onnx"}}}
    assert sorted(choose_graphs(files, dtype, lambda _: named, "here", "here").values()) == sorted(chosen)


@pytest.mark.parametrize(
    ("files", "dtype", "message"),
    [
        (HUB, "q4", "no whole model in q4\n  it has --dtype fp32, --dtype q8"),
        (HUB[:3], "q8", "no whole model in q8"),
        (HUB[1::2], None, "it has --dtype q8"),
        (HUB, "fp61", 'nearest: "fp16"'),
        (["text_encoder.onnx", "decoder_model_merged.onnx"], None, "name one"),
    ],
)
def test_a_type_that_is_not_whole_is_refused(files, dtype, message):
    with pytest.raises(specc.SpeccError, match=message):
        choose_graphs(files, dtype, lambda _: {}, "here", "here")


def test_verify_takes_the_type_that_was_compiled(tmp_path):
    folder = fill(tmp_path / "files", "model.onnx")
    onnx.save(model("g (float[2,4] x) => (float[2,4] z) { z = MatMul(x, w) }", w=(4, 4)), folder / "model_q4.onnx")
    assert list(specc.verify(specc.compile(folder, tmp_path / "bundle", tp=2, dtype="q4"), folder).outputs) == ["z"]
    with pytest.raises(specc.UsageError, match="this is one model"):
        specc.check(folder / "model.onnx", tp=2, dtype="q4")


@pytest.mark.parametrize(
    ("config", "command"),
    [
        ({"architectures": ["T5WithLMHeadModel"], "is_encoder_decoder": True}, "--task text2text-generation-with-past"),
        ({"architectures": ["WhisperForConditionalGeneration"], "is_encoder_decoder": True}, "recognition-with-past"),
        ({"architectures": ["BertForSequenceClassification"]}, "--task text-classification onnx$"),
        ({"architectures": ["LlamaForCausalLM"]}, "first\n  pip install onnxruntime-genai .* -i "),
    ],
)
def test_safetensors_get_the_command_for_their_architecture(tmp_path, config, command):
    (fill(tmp_path, "model.safetensors") / "config.json").write_text(json.dumps(config))
    with pytest.raises(specc.SpeccError, match=command):
        specc.check(tmp_path, tp=2)
