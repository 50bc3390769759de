"""Each rule is tested by splitting every dimension of every input in turn, evenly, unevenly and into empty pieces."""

import numpy as np
import pytest

import specc
from specc.passes.load import load_graph
from specc.rules import rule_of
from tests.sharding import feeds_for, model, shard, split, values

POSITIVE = np.abs(values((6,))) + 0.5

# The graph, its weights, inputs that are not to be made up, and the (input, dimension) pairs that need no collective.
CASES = {
    "matmul": ("(float[2,3,4] x, float[4,6] w) => (float[2,3,6] y) { y = MatMul(x, w) }", {}, {}, "x0 x1 w1"),
    "vector": ("(float[4] x, float[2,4,6] w) => (float[2,6] y) { y = MatMul(x, w) }", {}, {}, "w0 w2"),
    "gemm": (
        "(float[4,2] x, float[6,4] w, float[6] b) => (float[2,6] y) "
        "{ y = Gemm<transA=1, transB=1, alpha=2., beta=3.>(x, w, b) }",
        {},
        {},
        "x1 w0 b0",
    ),
    "diagonal": ('(float[3,3,4] x) => (float[3,4] y) { y = Einsum<equation="iij->ij">(x) }', {}, {}, "x2"),
    "where": (
        "(bool[4,1] c, float[1,6] x, float[2,1,1] z) => (float[2,4,6] y) { y = Where(c, x, z) }",
        {},
        {},
        "c0 x1 z0",
    ),
    "regroup": ("(float[4,6] x) => (float[6,4] y) { y = Reshape(x, s) }", {"s": [6, -1]}, {}, ""),
    "squeeze": ("(float[2,1,3] x) => (float[2,3] y) { y = Squeeze(x) }", {}, {}, "x0 x2"),
    "tile": ("(float[2,3] x) => (float[4,3] y) { y = Tile(x, r) }", {"r": [2, 1]}, {}, "x0 x1"),
    "pad": ("(float[2,3] x) => (float[2,6] y) { y = Pad(x, p) }", {"p": [0, 1, 0, 2]}, {}, "x0"),
    "triangle": ("(float[5,6] x) => (float[5,6] y) { y = Trilu(x, k) }", {"k": -1}, {}, "x0 x1"),
    "argmin": (
        "(int32[2,7] x) => (int64[2] y) { y = ArgMin<axis=1, keepdims=0, select_last_index=1>(x) }",
        {},
        {},
        "x0",
    ),
    "topk": ("(int32[2,12] x) => (int32[2,3] y, int64[2,3] i) { y, i = TopK(x, k) }", {"k": [3]}, {}, "x0"),
    "product": ("(float[2,3] x) => (float[2,1] y) { y = ReduceProd(x, a) }", {"a": [1]}, {}, "x0"),
    "integer mean": ("(int32[2,5] x) => (int32[2,1] y) { y = ReduceMean(x, a) }", {"a": [1]}, {}, "x0"),
    "layer norm": (
        "(float[2,3,5] x) => (float[2,3,5] y) { y = LayerNormalization<axis=1>(x, g, g) }",
        {"g": (3, 5)},
        {},
        "x0",
    ),
    "lookup": ("(float[5,2] x, int32[3] i) => (float[3,2] y) { y = Gather(x, i) }", {}, {"i": [-5, 4, 2]}, "x1 i0"),
    "boolean lookup": ("(bool[5] x, int64[3] i) => (bool[3] y) { y = Gather(x, i) }", {}, {"i": [-5, 4, 2]}, "i0"),
    "scatter": (
        '(float[5,2] x, int64[3,1] i, float[3,2] u) => (float[5,2] y) { y = ScatterND<reduction="add">(x, i, u) }',
        {},
        {"i": [[4], [-1], [0]]},
        "x0 x1 u1",
    ),
    "conv": (
        "(float[2,3,7,6] x, float[4,3,3,2] w) => (float[2,4,4,4] y) "
        "{ y = Conv<strides=[2,1], dilations=[1,2], pads=[1,0,2,0]>(x, w, b) }",
        {"b": (4,)},
        {},
        "x0 w0",
    ),
    "grouped conv": (
        "(float[1,6,3] x, float[6,1,2] w) => (float[1,6,2] y) { y = Conv<group=6>(x, w) }",
        {},
        {},
        "x1 w0",
    ),
    "deconv": (
        "(float[2,3,2] x, float[3,4,2] w) => (float[2,4,3] y) { y = ConvTranspose(x, w, b) }",
        {"b": (4,)},
        {},
        "x0 w1",
    ),
    "pool": (
        "(float[2,2,9] x) => (float[2,2,5] y) "
        '{ y = AveragePool<kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER">(x) }',
        {},
        {},
        "x0 x1",
    ),
    "resize": (
        '(float[2,3,2,2] x) => (float[2,3,3,4] y) { y = Resize<mode="linear">(x, , , s) }',
        {"s": [2, 3, 3, 4]},
        {},
        "x0 x1",
    ),
    "per-axis scales": (
        "(int8[2,6] x) => (float[2,6] y) { y = DequantizeLinear(x, s, z) }",
        {"s": POSITIVE, "z": values((6,), np.int8)},
        {},
        "x0 x1",
    ),
    "loss": (
        "(float[5,6] x, int64[5] i) => (float y) { y = SoftmaxCrossEntropyLoss<ignore_index=2>(x, i, w) }",
        {"w": POSITIVE},
        {"i": [0, 2, 5, 5, 1]},
        "",
    ),
    "skip norm": (
        "(float[2,3,4] x, float[2,3,4] s) => (float[2,3,4] y) "
        "{ y = com.microsoft.SkipLayerNormalization(x, s, g, g, g) }",
        {"g": (4,)},
        {},
        "x0 x1 s0 s1",
    ),
    "gelus": (
        "(float[2,6] x) => (float[2,6] y) { h = com.microsoft.BiasGelu(x, b) y = com.microsoft.FastGelu(h, b) }",
        {"b": (6,)},
        {},
        "x0 x1",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_split_of_every_input(name):
    text, weights, given, free = CASES[name]
    source = model(f"g {text}", **weights)
    feeds = feeds_for(source, **given)
    for input_name, feed in feeds.items():
        for dim in range(feed.ndim):
            layout = ["d" if other == dim else None for other in range(feed.ndim)]
            for ranks in (2, 4):
                sharded = split(source, ranks, feeds, **{input_name: layout})
                assert f"{input_name}{dim}" not in free.split() or sharded.collectives == {}


def test_a_rule_prints_as_it_is_written():
    (node,) = load_graph(model("g (float[2,3,4] x) => (float[2,3,6] y) { y = MatMul(x, w) }", w=(4, 6))).nodes
    assert str(rule_of(node)) == "d0 m k, k n -> d0 m n; k reduced"


def test_a_halo_moves_only_the_rim():
    source = model("g (float[1,1,8,8] x) => (float[1,1,8,8] y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=(1, 1, 3, 3))
    sharded = split(source, {"a": 2, "b": 2}, x=[None, None, "a", "b"])
    assert (sharded.collectives, sharded.plan.traffic()) == ({"AllToAllV": 1}, (4 + 4 + 1) * 4)


@pytest.mark.parametrize(
    ("node", "length", "traffic"),
    [("Slice(x, one, end)", 15, 4), ("Slice(x, one, end, zero, three)", 5, 4), ("Pad(x, both)", 20, 8)],
)
def test_slicing_and_padding_move_only_what_changes_hands(node, length, traffic):
    constants = {"zero": [0], "one": [1], "three": [3], "end": [16], "both": [3, 1]}
    source = model(f"g (float[16] x) => (float[{length}] y) {{ y = {node} }}", **constants)
    assert split(source, 4, x=["d"], y=["d"]).plan.traffic() == traffic


def test_masks_keep_their_infinities():
    source = model("g (float[4,3] x) => (float[2,3] y) { y = Gather(x, i) }", i=[3, 0])
    feeds = feeds_for(source, x=[[-np.inf, 1, 2], [np.inf] * 3, [np.nan] * 3, [3, -3.4e38, 4]])
    assert split(source, 2, feeds, x=["d", None]).collectives == {"AllReduce": 1}


def test_softmax_before_opset_13_flattens():
    source = model("g (float[2,4,6] x) => (float[2,4,6] y) { y = Softmax(x) }", 9)
    assert split(source, 2, x=[None, None, "d"]).collectives == {"AllReduce": 2}


def test_a_half_precision_softmax_adds_up_in_full_precision():
    source = model("g (float16[1,2] x) => (float16[1] y) { all = LogSoftmax(x) y = Gather<axis=1>(all, i) }", i=0)
    sharded = split(source, 2, feeds_for(source, x=[[9, 0]]), x=[None, "d"], all=[None, "d"])  # y is -0.00012
    assert sharded.collectives == {"AllReduce": 3}


def test_a_range_may_end_at_a_folded_vector_of_one_element():
    nodes = "n = Shape<start=1>(x) r = Range(zero, n, one) y = Add(x, r)"
    source = model(f"g (int64[4,n] x) => (int64[4,n] y) {{ {nodes} }}", zero=0, one=1)
    spec = {"mesh": {"d": 2}, "dims": {"n": 3}, "tensors": {"x": ["d", None]}}
    assert shard(source, feeds_for(source, {"n": 3}), spec=spec).collectives == {}


def test_an_old_opset_is_split_where_its_operators_have_not_changed():
    source = model("g (bool[4,3] x) => (bool[4,3] y) { y = Not(x) }", 1)
    assert split(source, 2, x=["d", None]).collectives == {}


def test_an_old_opset_with_a_changed_operator_runs_replicated():
    source = model("g (float[4,3] x, float[3,2] w) => (float[4,2] y) { y = MatMul(x, w) }", 8)
    with pytest.warns(specc.SpeccWarning, match="opset 8|no rule"):
        assert split(source, 2, x=["d", None]).collectives == {"AllGather": 1}


@pytest.mark.parametrize("opset", [9, 10, 12, 13])
def test_nodes_are_written_in_the_models_opset(opset):
    source = model("g (float[5,6] x, int64[4] i) => (float[4,6] y) { y = Gather(x, i) }", opset)
    sharded = split(
        source, 2, feeds_for(source, i=[4, 0, 1, 3]), x=["d", None], y=[None, {"factors": [[2, None], [3, "d"]]}]
    )
    assert sharded.ranks[0].opset_import[0].version == opset


def test_a_running_sum_of_large_integers_is_exact():
    source = model("g (int64[4] x) => (int64[4] y) { y = CumSum(x, axis) }", axis=0)
    assert split(source, 2, feeds_for(source, x=[2**60 + 1, 3, 2**53 + 1, -5]), x=["d"]).collectives == {"AllGather": 1}


def test_a_half_precision_norm_does_not_overflow_on_the_way():
    source = model("g (float16[4] x) => (float16[1] y) { y = ReduceL2(x) }")
    assert split(source, 2, feeds_for(source, x=[300] * 4), x=["d"]).collectives == {"AllReduce": 1}


def test_resize_with_a_matrix_of_scales_runs_replicated():
    scales = np.float32([[1, 1, 2, 2]])
    source = model("g (float[2,1,2,2] x) => (float[2,1,4,4] y) { y = Resize(x, , s) }", s=scales)
    with pytest.warns(specc.SpeccWarning, match="runs replicated"):
        assert split(source, 2, x=["d", None, None, None]).collectives == {"AllGather": 1}
