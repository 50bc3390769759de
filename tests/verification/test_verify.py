"""Faults planted in compiled bundles, which verify must catch and locate."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import specc
from specc.cli import main
from tests.runtime.bundles import edit_manifest, linear, numbers, with_weights

MLP = """g (float[batch, 16] x) => (float[batch, 16] y) {
    [up] h = MatMul(x, w1)  [act] a = Relu(h)  [down] d = MatMul(a, w2)  [bias] b = Add(d, b2)  [out] y = Tanh(b) }"""
SPEC = {
    "mesh": {"dp": 2, "tp": 2},
    "tensors": {"x": ["dp", None]},
    "nodes": {"up": {"column": "tp"}, "down": {"row": "tp"}},
}


def mlp(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"w1": (16, 256), "w2": (256, 16), "b2": (16,)}
    return with_weights(MLP, **{name: random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()})


@pytest.fixture
def bundle(tmp_path):
    specc.compile(mlp(), tmp_path / "bundle", spec=SPEC)
    return tmp_path / "bundle"


def plant(bundle, edit, ranks=range(4)):
    listed = json.loads((bundle / "manifest.json").read_text())["ranks"]
    graphs = [onnx.load(bundle / rank["model"], load_external_data=False) for rank in listed]
    originals = [onnx.GraphProto.FromString(model.graph.SerializeToString()) for model in graphs]
    for rank in ranks:
        edit(graphs[rank].graph, rank, originals)
        (bundle / listed[rank]["model"]).write_bytes(graphs[rank].SerializeToString())


def node(graph, op):
    return next(node for node in graph.node if node.op_type == op)


def weight(graph, shape):
    return next(tensor for tensor in graph.initializer if tuple(tensor.dims) == shape)


def swap_shard(graph, rank, originals):
    weight(graph, (128, 16)).CopyFrom(weight(originals[rank ^ 1], (128, 16)))


def drop_all_reduce(graph, *_):
    dropped = node(graph, "AllReduce")
    dropped.CopyFrom(helper.make_node("Identity", dropped.input, dropped.output))


def add_bias_twice(graph, *_):
    add = node(graph, "Add")
    position, result = list(graph.node).index(add), add.output[0]
    add.output[0] = "once"
    graph.node.insert(position + 1, helper.make_node("Add", ["once", add.input[1]], [result]))


def negate_a_partial_sum(graph, *_):
    product = [node for node in graph.node if node.op_type == "MatMul"][1]
    position, result = list(graph.node).index(product), product.output[0]
    product.output[0] = "right"
    graph.node.insert(position + 1, helper.make_node("Neg", ["right"], [result]))


def failure(bundle, model=None):
    with pytest.raises(specc.SpeccError) as caught:
        specc.verify(bundle, model or mlp())
    return caught.value


def test_a_sound_bundle(bundle):
    result = specc.verify(bundle, mlp())
    assert (result.ranks, result.dims, result.tolerance) == (4, {"batch": 4}, 1e-4)
    assert 0 < result.error < 1e-5
    assert specc.verify(bundle, mlp(), {"x": numbers(6, 16)}).dims == {"batch": 6}
    with pytest.raises(specc.SpeccError, match=r"(?s)tolerance 0.*this may be rounding"):
        specc.verify(bundle, mlp(), tolerance=0)


@pytest.mark.parametrize(
    ("fault", "ranks", "first"),
    [
        (swap_shard, (2, 3), ("w2", "", 2, "[256/tp, 16]")),
        (drop_all_reduce, range(4), ("d", "down", 0, "[4/dp, 16]")),
        (add_bias_twice, range(4), ("b", "bias", 0, "[4/dp, 16]")),
        (add_bias_twice, (3,), ("b", "bias", 3, "[4/dp, 16]")),  # a replica that `run` would never read
        (negate_a_partial_sum, (3,), ("d", "down", 2, "[4/dp, 16] partial sum over tp")),
    ],
)
def test_faults_are_located(bundle, fault, ranks, first):
    plant(bundle, fault, ranks)
    error = failure(bundle)
    found = error.first
    assert "rounding" not in str(error)
    assert (found.tensor, found.node, found.rank, found.layout) == first


def test_an_all_reduce_dropped_on_one_rank(bundle):
    plant(bundle, drop_all_reduce, [1])
    error = failure(bundle)
    assert "deadlock" in str(error)
    assert (error.first.tensor, error.first.rank) == ("d", 1)


def test_damaged_weights_are_reported_and_located(bundle, tmp_path, capsys):
    entries = {
        it.key: it.value
        for it in weight(onnx.load(bundle / "rank1.onnx", load_external_data=False).graph, (16, 128)).external_data
    }
    with (bundle / entries["location"]).open("r+b") as file:
        file.seek(int(entries.get("offset", 0)))
        file.write(np.float32(50).tobytes())
    onnx.save(mlp(), tmp_path / "model.onnx")
    assert main(["verify", str(bundle), "--model", str(tmp_path / "model.onnx"), "--json"]) == 1
    printed = capsys.readouterr()
    assert "the checksum differs" in printed.err
    assert 'the first tensor to diverge is "w1", an input or a weight, on rank 1' in printed.err
    report = json.loads(printed.out)
    assert (report["equal"], len(report["errors"]), report["first"]["tensor"]) == (False, 2, "w1")


def test_a_wrong_checksum_alone_fails(bundle):
    edit_manifest(bundle, lambda manifest: manifest["weights"][0].update(checksum="0"))
    assert "the checksum differs" in str(failure(bundle))


def test_a_wrong_model(bundle):
    assert "not the model that the bundle was compiled from" in str(failure(bundle, mlp(seed=1)))


def test_an_output_that_no_rank_gives_in_full(bundle):
    edit_manifest(bundle, lambda manifest: [rank.pop("outputs") for rank in manifest["ranks"][2:]])
    assert '"y"' in str(failure(bundle))


def test_a_difference_without_a_plan(tmp_path):
    bundle, source, w = linear(tmp_path)
    source.graph.initializer[0].CopyFrom(numpy_helper.from_array(-w, "w"))
    text = str(failure(bundle, source))
    assert 'output "y" differs from the source model\'s on 2 of its 2 ranks' in text
    assert "keeps no record of its plan" in text


@pytest.mark.filterwarnings("ignore:.*runs replicated")
def test_fixed_inputs_and_random_operators(tmp_path):
    source = with_weights(
        """g (float[4, 6] x, bool flag) => (float[4, 6] y) {
        noise = RandomNormalLike(x)  noisy = Add(x, noise)  y = Where(flag, noisy, x) }"""
    )
    spec = {"mesh": {"dp": 2}, "tensors": {"x": ["dp", None]}, "fix": {"flag": True}}
    specc.compile(source, tmp_path / "bundle", spec=spec)
    assert specc.verify(tmp_path / "bundle", source).error == 0
    assert not source.graph.node[0].attribute
