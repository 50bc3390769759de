"""MindSpore's Layout API, gathered weights, and the entries that its layers need."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import specc
from tests.converters.helpers import with_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*no place for:specc.errors.SpeccWarning")


def product():
    return with_weights("g (float[128,32] x) => (float[128,64] y) { [m] y = MatMul(x, w) }", w=(32, 64))


def layers():
    """Its LayerNorm is written out, and one weight is in a Constant node."""
    source = with_weights(
        """g (float[8,16] x) => (float[8,16] y) {
            axes = Constant<value_ints = [1]>()
            mean = ReduceMean(x, axes) centred = Sub(x, mean) squares = Mul(centred, centred)
            variance = ReduceMean(squares, axes) deviation = Sqrt(variance) normal = Div(centred, deviation)
            scaled = Mul(normal, gamma) shifted = Add(scaled, beta)
            [up] h = Gemm<transB = 1>(shifted, w1, b1) r = Relu(h) [down] d = MatMul(r, w2) y = Add(d, bias) }""",
        **dict.fromkeys(["gamma", "beta", "bias"], (16,)),
        w1=(32, 16),
        b1=(32,),
        w2=(32, 16),
    )
    source.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w2"], value=source.graph.initializer.pop()))
    return source


def stored(source, spec, folder):
    """Each rank's weights."""
    specc.compile(source, folder / "bundle", spec=spec)
    graphs = (onnx.load(folder / f"bundle/rank{rank}.onnx").graph for rank in range(8))
    return [{it.name: onnx.numpy_helper.to_array(it) for it in graph.initializer} for graph in graphs]


SPEC = {"devices": 8, "nodes": {"up": {"strategy": [[2, 1], [4, 1], [4]]}, "down": {"strategy": [[2, 4], [4, 1]]}}}


@pytest.mark.parametrize(
    ("shape", "tensor_map", "strategies", "local"),
    [
        ([32, 64], [1, 0], {"MatMul_w": []}, 16 * 32),
        ([2, 16, 64], [1, 0, -1], {"MatMul_w": []}, 8 * 64),
        ([32, 2, 32], [2, 1, 0], {"MatMul_w": []}, 16 * 16),
    ],
)
def test_files_of_the_layout_api(tmp_path, shape, tensor_map, strategies, local):
    content = {
        "parallel_layout_item": {"w": {"dev_matrix": [2, 2, 2], "tensor_map": tensor_map, "tensor_shape": shape}},
        "parallel_strategy_item": {key: {"stage": 0, "parallel_strategy": it} for key, it in strategies.items()},
    }
    (path := tmp_path / "s.json").write_text(json.dumps(content))
    assert {own["w"].size for own in stored(product(), path, tmp_path)} == {local}


def test_a_weight_is_gathered_only_where_mindspore_does_it(tmp_path):
    spec = {"devices": 8, "nodes": {"m": {"strategy": "((8,1),(8,1))"}}}
    assert {own["w"].shape for own in stored(product(), spec, tmp_path)} == {(4, 64)}
    assert [each.op for each in specc.check(product(), spec=spec).collectives] == ["AllGather"]
    assert specc.verify(tmp_path / "bundle", product()).error < 1e-5
    with pytest.raises(specc.SpeccError, match="must be cut alike"):
        specc.check(product(), spec={"devices": 8, "nodes": {"m": {"strategy": "((4,1),(4,1))"}}})


def test_none_among_axes():
    plans = (
        specc.check(product(), spec={"mesh": {"a": 2}, "tensors": {"w": [rows, "None"]}})
        for rows in ("a", ("a", "None"))
    )
    assert str(next(plans)) == str(next(plans))


def test_biases_and_layer_norms_get_their_entries(tmp_path):
    specc.convert(layers(), path := tmp_path / "s.json", spec=SPEC)
    written = {
        key: it["parallel_strategy"] for key, it in json.loads(path.read_text())["parallel_strategy_item"].items()
    }
    assert written["BiasAdd_b1"] == [[2, 4], [4]] and written["MatMul_w2"] == [[2, 4], [4, 1]]
    assert written["LayerNorm_gamma"][1:] == [[1], [1]] and "BiasAdd_bias" in written
    np.testing.assert_equal(stored(layers(), path, tmp_path), stored(layers(), SPEC, tmp_path))


@pytest.mark.opt_in
@pytest.mark.parametrize("form", ["json", "ckpt"])
def test_mindspores_loader_cuts_weights_as_specc_does(tmp_path, form):
    if "SPECC_MINDSPORE_PYTHON" not in os.environ:
        pytest.skip("SPECC_MINDSPORE_PYTHON does not name a Python that has MindSpore")
    specc.convert(source := layers(), path := tmp_path / f"s.{form}", spec=SPEC)
    whole = {it.name: onnx.numpy_helper.to_array(it) for it in source.graph.initializer}
    np.savez(tmp_path / "whole.npz", **whole)
    script = Path(__file__).with_name("mindspore_slices.py")
    subprocess.run([os.environ["SPECC_MINDSPORE_PYTHON"], script, path, tmp_path], check=True)
    for rank, ours in enumerate(stored(source, SPEC, tmp_path)):
        theirs = np.load(tmp_path / f"rank{rank}.npz")
        np.testing.assert_equal({name: ours[name] for name in whole}, dict(theirs))
