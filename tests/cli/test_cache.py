"""`generate` and `serve` compile a model into a cache, which serves while nothing that it depends on changes."""

import json

import onnx
import pytest

from specc.api.cache import compiled
from specc.cli import main
from tests.decoders import assert_greedy, grouped, save_with_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_generate_takes_a_model_and_compiles_it_once(tmp_path, cache, capsys):
    file, written = save_with_tokenizer(source := grouped(), tmp_path / "model"), set()
    for _ in range(2):
        assert main(["generate", str(file), "--tp=2", "--prompt=w1 w2", "--max-new-tokens=4", "--json"]) == 0
        assert_greedy(source, [[1, 2]], json.loads(capsys.readouterr().out)["tokens"])
        written |= {(it, it.stat().st_ino, it.stat().st_mtime_ns) for it in cache.glob("*/rank1.onnx")}
    ((rank, *_),) = written
    assert main(["generate", str(rank.parent), "--tp=2", "--prompt=w1"]) == 2
    assert main(["generate", str(file), "--backend=ascend", "--prompt=w1"]) == 2


@pytest.mark.filterwarnings("ignore:the annotations split nothing")
def test_whatever_a_bundle_depends_on_makes_another(tmp_path):
    file, spec = save_with_tokenizer(source := grouped(layers=1), tmp_path / "model"), tmp_path / "spec.yaml"
    onnx.save(source, file, save_as_external_data=True, location="weights")
    spec.write_text("mesh: {tp: 1}")

    def annotate():
        onnx.helper.set_model_props(changed := onnx.load(file, load_external_data=False), {"specc.devices": "2"})
        onnx.save(changed, file)

    seen, weights = {compiled(str(file), {}), compiled(str(file), {"spec": str(spec)})}, file.with_name("weights")
    for change in (
        lambda: spec.write_text("mesh: {tp: 2}"),
        lambda: weights.write_bytes(b"\0" * 8 + weights.read_bytes()[8:]),
        lambda: file.with_name("generation_config.json").write_text("{}"),
        annotate,
    ):
        change()
        seen.add(compiled(str(file), {"spec": str(spec)}))
    assert len(seen) == 6


def test_a_damaged_bundle_is_made_again(tmp_path):
    file = str(save_with_tokenizer(grouped(layers=1), tmp_path / "model"))
    weights = next(compiled(file, {}).glob("weights*"))
    whole = weights.read_bytes()
    weights.write_bytes(whole[::-1])
    assert compiled(file, {}) == weights.parent and weights.read_bytes() == whole
