"""MODEL may be a folder that holds one model."""

import pytest

import specc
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
