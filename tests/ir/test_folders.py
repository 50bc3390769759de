"""MODEL may be a folder, or a repository, that holds one model."""

import huggingface_hub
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
        (["a.onnx", "b/c.onnx"], r"holds 2 ONNX models; name one\n  .*my model/a.onnx\n  .*my model/b/c.onnx"),
        (["model.safetensors"], r"builder -i '[^']*my model' -p fp32 .*\n.*optimum-cli export onnx --model '"),
        (["notes.txt"], "holds no .onnx file"),
    ],
)
def test_other_folders_get_advice(tmp_path, names, message):
    with pytest.raises(specc.SpeccError, match=message):
        specc.check(fill(tmp_path / "my model", *names), tp=2)


def test_a_repository_or_one_of_its_folders(tmp_path, monkeypatch):
    names = ["int4/model.onnx", "int8/model.onnx", "README.md"]
    fill(tmp_path, *names)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: tmp_path / file)
    assert "y" in specc.check("hf://owner/repo/int4/", tp=2).nodes
    with pytest.raises(specc.SpeccError, match=r"name one\n  hf://owner/repo/int4/model.onnx"):
        specc.check("hf://owner/repo", tp=2)
    del names[1]
    assert "y" in specc.check("hf://owner/repo", tp=2).nodes
