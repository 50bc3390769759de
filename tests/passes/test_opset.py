"""A graph in another opset, or with its fused operators decomposed, gives what it gave."""

import numpy as np
import onnx
import onnxruntime
import pytest

import specc
from specc.ir.write import write_model
from specc.passes.decompose import decompose
from specc.passes.load import load_graph
from specc.passes.opset import change_opset
from tests.sharding import model, values

X = {"x": values((2, 3, 4, 4))}
BRANCHES = """m = ReduceMax<keepdims=0>(x)  c = Greater(m, zero)  y = If(c) <
    then_branch = a () => (float[N,3,4,4] p) { p = Softmax<axis=2>(x) },
    else_branch = b () => (float[N,3,4,4] q) { q = Neg(x) }>"""


def graph_of(nodes, opset, **weights):
    return model(f"g (float[N,3,4,4] x) => (float[?,?,?,?] y) {{ {nodes} }}", opset, **weights)


def assert_same(source, graph):
    onnx.checker.check_model(written := write_model(graph))
    want, got = (onnxruntime.InferenceSession(it.SerializeToString()).run(None, X)[0] for it in (source, written))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "opset", "weights"),
    [
        ("y = Softmax<axis=1>(x)", 11, {}),
        ("y = Clip<min=-0.5>(x)", 9, {}),
        ("y = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)", 9, {}),
        ("y = Slice<starts=[1], ends=[3], axes=[2]>(x)", 9, {}),
        ("y, i = TopK<k=2>(x)", 9, {}),
        ("y = Dropout<ratio=0.3>(x)", 10, {}),
        ("a, y = Split<axis=1, split=[1,2]>(x)", 11, {}),
        ("s = ReduceSum<axes=[1], keepdims=0>(x)  y = Unsqueeze<axes=[0]>(s)", 11, {}),
        ("y = Upsample(x, s)", 9, {"s": np.float32([1, 1, 1.5, 2])}),
        ("y = Resize(x, s)", 10, {"s": np.float32([1, 1, 0.75, 0.5])}),
        ('y = Resize<mode="linear">(x, s)', 10, {"s": np.float32([1, 1, 1.5, 0.5])}),
        (BRANCHES, 11, {"zero": np.float32(0)}),
    ],
)
def test_an_old_graph_moves_up(nodes, opset, weights):
    graph = load_graph(source := graph_of(nodes, opset, **weights))
    change_opset(graph, 16)
    assert graph.opsets[""] == 16
    assert_same(source, graph)


def test_what_the_opset_cannot_say_is_refused():
    graph = load_graph(graph_of('y = Pad<mode="wrap">(x, p)', 19, p=[0, 0, 0, 1, 0, 0, 0, 1]))
    with pytest.raises(specc.SpeccError, match="uses wrap, which opset 18 lacks"):
        change_opset(graph, 18)


@pytest.mark.parametrize(
    "nodes", ["y = com.microsoft.BiasGelu(x, w)", "y = SimplifiedLayerNormalization(x, w)", "y = Mish(x)"]
)
def test_a_fused_operator_decomposes_with_a_symbolic_batch(nodes):
    graph = load_graph(source := graph_of(nodes, 18, w=(4,)))
    fused = graph.nodes[0].op
    assert decompose(graph, lambda node: node.op == fused)
    assert fused not in [node.op for node in graph.nodes]
    assert_same(source, graph)
