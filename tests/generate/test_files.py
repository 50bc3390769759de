"""A bundle takes the text files of the model's own folder or repository, and no others."""

import json

import numpy as np
import pytest

import specc
from tests.generate.lookup import save_lookup

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

MODEL, SECRET = {"model_type": "llama"}, {"password": "secret"}
SNAPSHOT = "models--me--tiny/snapshots/0a1b"


def taken(root, model, files, **options):
    """Lays out the files, and gives the paths of those that the bundle copies."""
    for path, fields in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(json.dumps(fields | {"path": path}))
    bundle = specc.compile(save_lookup(root / model, np.eye(4)), root / "bundle", devices=1, **options).path
    return {json.loads(file.read_text()).get("path") for file in bundle.glob("*.json")} - {None}


@pytest.mark.parametrize(
    ("model", "own", "foreign"),
    [
        ("onnx", {"onnx/tokenizer.json": {}}, {"config.json": MODEL, "generation_config.json": {}}),
        ("onnx", {"onnx/genai_config.json": {}}, {"config.json": MODEL, "tokenizer.json": {}}),
        ("onnx", {}, {"config.json": SECRET, "generation_config.json": {}}),
        ("onnx", {"tokenizer.json": {}}, {"config.json": SECRET}),
        ("onnx", {"tokenizer.json": {}, "generation_config.json": {}, "onnx/config.json": {}}, {"config.json": MODEL}),
        ("onnx", {"config.json": MODEL, "generation_config.json": {}}, {}),
        ("other", {}, {"config.json": MODEL, "tokenizer.json": {}}),
        (f"{SNAPSHOT}/a/b", {f"{SNAPSHOT}/a/b/tokenizer.json": {}, f"{SNAPSHOT}/config.json": {}}, {"config.json": {}}),
    ],
)
def test_which_files_are_the_model_s(tmp_path, model, own, foreign):
    assert taken(tmp_path, model, own | foreign) == set(own)


def test_a_tokenizer_brings_settings_only_to_a_model_without_any(tmp_path):
    files = {"tokenizer.json": {}, "config.json": SECRET, "generation_config.json": {}}
    given = tmp_path / "tokenizer.json"
    assert taken(tmp_path, "m", files, tokenizer=given) == {"tokenizer.json", "generation_config.json"}
    assert taken(tmp_path, "m", {"m/config.json": MODEL}, tokenizer=given) == {"tokenizer.json", "m/config.json"}


@pytest.mark.parametrize("model", ["repository", SNAPSHOT])
def test_a_link_out_of_the_folder_is_refused(tmp_path, model):
    (tmp_path / model).mkdir(parents=True)
    (tmp_path / model / "config.json").symlink_to(tmp_path / "private.json")
    with pytest.raises(specc.SpeccError, match=r"config\.json: this link leads outside"):
        taken(tmp_path, model, {"private.json": SECRET})
    assert not (tmp_path / "bundle").exists()


def test_the_hub_s_links_are_followed(tmp_path):
    (tmp_path / SNAPSHOT).mkdir(parents=True)
    (tmp_path / SNAPSHOT / "config.json").symlink_to("../../blobs/c0ffee")
    assert taken(tmp_path, f"{SNAPSHOT}/onnx", {"models--me--tiny/blobs/c0ffee": {}}) == {
        "models--me--tiny/blobs/c0ffee"
    }
