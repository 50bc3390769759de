import errno
import json
import os
import subprocess
import sys

import onnx
import pytest

import specc
from specc.lower import rank
from tests.sharding import feeds_for, model
from tests.transformers import feeds, gpt2, llama

pytestmark = pytest.mark.filterwarnings("ignore:.*would divide them")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_run_writes_the_same_bytes(tmp_path):
    onnx.save(llama(), tmp_path / "model.onnx")
    for seed in "12":
        command = [sys.executable, "-m", "specc", "compile", "model.onnx", "--pp=2", "--dp=2", "--tp=2", "-o", seed]
        subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}, check=True, capture_output=True
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_a_bundle_can_be_moved(tmp_path):
    specc.compile(gpt2(), tmp_path / "here", tp=2).path.rename(tmp_path / "there")
    assert specc.verify(tmp_path / "there", gpt2(), feeds(gpt2())[0])


def test_the_manifest_follows_the_contract(tmp_path):
    source = model("g (float[batch,24] x) => (float[batch,24] y) { y = Neg(x) }")
    spec = {
        "mesh": {"dp": 2, "tp": 4},
        "tensors": {"x": ["dp", None], "y": [None, {"factors": [[3, None], [8, "tp"]]}]},
    }
    manifest = json.loads((specc.compile(source, tmp_path / "out", spec=spec).path / "manifest.json").read_text())
    assert (manifest["format"], manifest["requires"]) == (1, [{"dim": "batch", "multiple_of": 2}])
    assert manifest["ranks"][1]["inputs"] == [{"name": "x", "dims": [{"factors": [{"count": 2, "index": 0}]}, {}]}]
    factors = [{"size": 3, "count": 1}, {"size": 8, "count": 4, "index": 1}]
    assert manifest["ranks"][1]["outputs"] == [{"name": "y", "dims": [{}, {"factors": factors}]}]


def test_ranks_that_hold_the_same_slice_share_its_file(tmp_path):
    sizes = [
        sum(path.stat().st_size for path in specc.compile(gpt2(), tmp_path / "out", tp=2, dp=dp).path.glob("*.bin"))
        for dp in (1, 4)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(("tp", "kinds"), [(2, 2), (4, 2), (3, 2)])
def test_each_kind_of_rank_is_lowered_once(tmp_path, monkeypatch, tp, kinds):
    lowered, kind = [], rank._Kind
    monkeypatch.setattr(rank, "_Kind", lambda *arguments: lowered.append(arguments[-1]) or kind(*arguments))
    specc.compile(gpt2(), tmp_path / "out", tp=tp, dp=8)
    assert len(lowered) == kinds  # 51 words divide by 3 only, and 4 heads by all but 3


def test_an_empty_piece_reaches_no_kernel(tmp_path):
    source = model("g (float[2,4] x) => (float[2,4] y) { h = MatMul(x, w1) y = MatMul(h, w2) }", w1=(4, 2), w2=(2, 4))
    bundle = specc.compile(source, tmp_path / "out", tp=3)
    assert [node.op_type for node in onnx.load(bundle.path / "rank2.onnx").graph.node] == ["Expand", "AllReduce"]
    assert specc.verify(bundle, source, feeds_for(source))


@pytest.mark.parametrize("files", [["notes.txt"], ["manifest.json"]])
def test_a_folder_that_is_no_bundle_is_left_alone(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(specc.SpeccError, match="is not a bundle"):
        specc.compile(gpt2(), tmp_path, tp=2)
    assert contents(tmp_path) == dict.fromkeys(files, b"{}")


def test_a_bundle_is_replaced_unless_it_holds_other_files(tmp_path):
    specc.compile(gpt2(), tmp_path / "out", tp=4)
    specc.compile(gpt2(), tmp_path / "out", tp=2)
    assert not (tmp_path / "out" / "rank3.onnx").exists()
    (tmp_path / "out" / "results.npz").touch()
    with pytest.raises(specc.SpeccError, match="holds other files"):
        specc.compile(gpt2(), tmp_path / "out", tp=4)


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), specc.OutsideError)]
)
def test_a_failed_write_leaves_the_earlier_bundle(tmp_path, monkeypatch, fault, raised):
    before = contents(specc.compile(gpt2(), tmp_path / "out", tp=2).path)

    def fail(*_):
        raise fault

    monkeypatch.setattr("specc.bundle.weights.to_bytes", fail)
    with pytest.raises(raised):
        specc.compile(gpt2(), tmp_path / "out", tp=4)
    assert contents(tmp_path / "out") == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_what_a_killed_run_left_is_cleared(tmp_path):
    (tmp_path / ".out.partial" / "new").mkdir(parents=True)
    (tmp_path / ".out.partial" / "new" / "rank9.onnx").touch()
    specc.compile(gpt2(), tmp_path / "out", tp=2)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert not (tmp_path / "out" / "rank9.onnx").exists()


@pytest.mark.filterwarnings("ignore:.*split unevenly")
def test_the_size_of_a_batch_does_not_change_the_weights_files(tmp_path, monkeypatch):
    source = model("g (float[2,5] x) => (float[2,3] y) { h = MatMul(x, u) y = MatMul(h, v) }", u=(5, 7), v=(7, 3))
    onnx.save(source, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    together = specc.compile(path, tmp_path / "together", tp=3, verify=True)
    monkeypatch.setattr("specc.source.constant._BLOCK_BYTES", 8)
    monkeypatch.setattr("specc.bundle.weights._LARGEST_BATCH", 40)
    assert contents(specc.compile(path, tmp_path / "apart", tp=3).path) == contents(together.path)
