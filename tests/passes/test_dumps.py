"""`--dump-passes`, against the dumps in golden/. After a change that is meant, run this with SPECC_UPDATE=1."""

import os
from pathlib import Path

import pytest

import specc
from specc.cli import main
from tests.decoders import plain
from tests.sharding import model

GOLDEN = Path(__file__).with_name("golden")
BLOCK = """
block (float[B,4,8] x) => (float[B,4,8] y) {
    packed = MatMul(x, qkv)  q, k, v = Split<axis=-1>(packed, widths)
    kv = Concat<axis=-1>(k, v)
    heads = local.Gate(q, q)
    shape = Shape(heads)  same = Reshape(heads, shape)
    chosen = If(yes) <then_branch = t () => (float[B,4,8] a) { a = Relu(same) },
                      else_branch = e () => (float[B,4,8] b) { b = Add(same, kv) }>
    y = MatMul(chosen, out)
}
<domain: "local", opset_import: ["": 18]>
Gate(a, b) => (c) { s = Sigmoid(a)  c = Mul(s, b) }
"""
CASES = {
    "loading": (model(BLOCK, qkv=(8, 16), out=(8, 8), widths=[8, 4, 4], yes=True), {"tp": 2, "dp": 2}),
    "planning": (
        model(
            """g (float[4,8] x) => (float[4,8] y, float[4,8] z) {
                a = MatMul(x, u)  b = MatMul(x, v)  z = MatMul(x, w)  sum = Add(a, b)  y = Softmax(sum) }""",
            u=(8, 8),
            v=(8, 8),
            w=(8, 8),
        ),
        {"spec": {"mesh": {"d": 2}, "tensors": {"x": [None, "d"]}}},
    ),
}


def changes(folder):
    """Each dump that differs from the one before, under its file's name."""
    texts = {path.name: path.read_text() for path in sorted(folder.iterdir())}
    pairs = zip(texts.items(), ["", *texts.values()], strict=False)
    return "".join(f"== {name}\n{'' if text == before else text}" for (name, text), before in pairs)


@pytest.mark.parametrize("name", CASES)
def test_the_dumps_are_the_golden_ones(tmp_path, name):
    source, options = CASES[name]
    specc.check(source, dump_passes=tmp_path / "dumps", **options)
    if os.environ.get("SPECC_UPDATE"):
        (GOLDEN / f"{name}.txt").write_text(changes(tmp_path / "dumps"))
    assert changes(tmp_path / "dumps") == (GOLDEN / f"{name}.txt").read_text()


def test_a_failing_plan_leaves_the_dumps_before_it(tmp_path):
    with pytest.raises(specc.SpeccError, match="no tensor matches"):
        specc.check(CASES["planning"][0], spec={"devices": 2, "tensors": {"absent": []}}, dump_passes=tmp_path)
    assert (tmp_path / "00-read_model.txt").read_text().startswith("input x: float32 [4,8]")
    assert not any("propagate" in path.name for path in tmp_path.iterdir())


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "model.onnx").write_bytes(CASES["planning"][0].SerializeToString())
    assert main(["check", str(tmp_path / "model.onnx"), "--dp", "2", "--dump-passes", str(tmp_path)]) == 1
    assert "left alone" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_generating_exporting_and_training_dump_their_passes(tmp_path):
    def names(folder):
        return {path.stem.partition("-")[2] for path in (tmp_path / folder).iterdir()}

    bundle = str(specc.compile(plain(), tmp_path / "bundle", tp=2).path)
    assert (
        main(["generate", bundle, "--token-ids", "1", "--max-new-tokens", "1", "--dump-passes", f"{tmp_path}/a"]) == 0
    )
    assert {"rank0_fuse_norms", "rank1_fuse_attention", "rank1_keep_last_position"} < names("a")
    specc.export(bundle, tmp_path / "p", soc="Ascend910B3", max_length=9, build=False, dump_passes=tmp_path / "b")
    assert {"rank0_fuse_attention", "rank0_static_read_caches_only", "rank1_legal_rewrite_for_atc"} < names("b")
    layer = model("g (float[N,4] x) => (float[N,2] y) { y = MatMul(x, w) }", w=(4, 2))
    specc.training_step(layer, "squared_error", specc.SGD(0.1), dp=2, dump_passes=tmp_path / "c")
    assert {"propagate", "step_add_gradients", "step_add_update"} < names("c")
