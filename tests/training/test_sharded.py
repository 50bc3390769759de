"""Sharded steps: the numbers of unsharded training, and each gradient reduced once over the right ranks."""

import numpy as np
import pytest

import specc
from specc.api.planning import make_plan
from tests.sharding import model, shard, values
from tests.training.helpers import assert_trains_as_whole, first_state, mlp, reductions, samples

# A warning would be of state that changes its layout, say. Small layers may stay whole.
pytestmark = pytest.mark.filterwarnings("error::specc.SpeccWarning", "ignore:--tp found no free split")

REFERENCE = """g (float[256,128] x, int64[256] label) => (float[256] losses)
    <int64 depth = {256}, float[2] off_on = {0, 1}> {
    matmul = MatMul(x, weight)
    transpose = Transpose(matmul)
    onehot = OneHot(label, depth, off_on)
    losses = local.CrossEntropy(transpose, onehot) }
<domain: "local", opset_import: ["": 18]> CrossEntropy (logits, hot) => (result) {
    logs = LogSoftmax(logits) picked = Mul(logs, hot) classes = Constant<value_ints = [1]>()
    total = ReduceSum<keepdims = 0>(picked, classes) result = Neg(total) }"""

STRATEGIES = {
    "matmul": ((1, 1), (1, 8)),
    "transpose": ((8, 1),),
    "onehot": ((8, 1), (), ()),
    "losses": ((8, 1), (8, 1)),
}


def strategies(devices, **given):
    return {"devices": devices, "nodes": {name: {"strategy": str(strategy)} for name, strategy in given.items()}}


def collectives(step, feeds):
    """Those of the files, as the operator and rank 0's group, once every replica of every output is found equal."""
    nodes = (node for node in shard(step, feeds).ranks[0].graph.node if node.domain == "ai.specc")
    return [(node.op_type, sorted(next(a.ints for a in node.attribute if a.name == "group"))) for node in nodes]


def test_mindspores_reference_network_trains_on_8_ranks():
    source, optimizer, spec = model(REFERENCE, weight=(128, 256)), specc.Momentum(0.1, 0.9), strategies(8, **STRATEGIES)
    batch = {"x": values((256, 128)) / 4, "label": np.random.default_rng(0).permutation(256)}
    losses = assert_trains_as_whole(source, "output", optimizer, [batch] * 10, spec=spec)
    assert losses == sorted(losses, reverse=True)

    step = specc.training_step(source, "output", optimizer, spec=spec)
    nodes = specc.check(step).nodes
    found = {name: nodes[name].strategy for name in ("matmul", "transpose", "onehot")}
    found["losses"] = nodes["losses/logits/Identity"].out_strategy + nodes["losses/hot/Identity"].out_strategy
    assert found == STRATEGIES
    assert reductions(step) == {"weight": []}  # each rank has its own columns, and all the rows of x
    everyone = list(range(8))
    expected = ["AllToAll", "AllToAll", "AllReduce", "AllToAll", "AllToAll"]  # there, the loss, and back
    expected += ["AllReduce"]  # the gradient's norm, which tells every rank whether it is finite
    assert collectives(step, batch | first_state(source, step)) == [(op, everyone) for op in expected]


def test_dp_and_tp_reduce_every_gradient_over_dp_alone_and_in_one_bucket():
    step = specc.training_step(mlp(), "squared_error", specc.SGD(0.1), dp=2, tp=2)
    # b2 is a broadcast bias that all four ranks hold; the two of a tp group have the same gradient already.
    assert reductions(step) == {name: [("AllReduce", [0, 2])] for name in ("w1", "b1", "w2", "b2")}
    feeds = first_state(mlp(), step) | {"x": values((4, 8)), "labels": values((4, 6))}
    # The row-split layer, the loss, the bucket, and the gradient's norm.
    assert collectives(step, feeds) == [("AllReduce", group) for group in ([0, 1], [0, 2], [0, 2], [0, 1])]


def test_tp_alone_reduces_no_gradient():
    step = specc.training_step(mlp(), "cross_entropy", specc.SGD(0.1), tp=2)
    assert reductions(step) == {name: [] for name in ("w1", "b1", "w2", "b2")}
    # The row-split layer, and the gradient's norm.
    assert collectives(step, samples() | first_state(mlp(), step)) == [("AllReduce", [0, 1])] * 2


@pytest.mark.parametrize(
    ("matmul", "add", "of_weight", "of_bias"),
    [
        (((2, 1), (1, 1)), ((2, 1), (1,)), [0, 4], [0, 4]),  # ranks 0 to 3 repeat one calculation
        (((2, 1), (1, 2)), ((2, 2), (2,)), [0, 4], [0, 4]),
        (((2, 2), (2, 1)), ((8, 1), (1,)), [0, 4], list(range(8))),
        (((1, 1), (1, 1)), ((4, 1), (1,)), None, [0, 2, 4, 6]),
        (((8, 1), (1, 1)), ((1, 8), (8,)), list(range(8)), None),
        (((1, 2), (2, 2)), ((1, 1), (1,)), None, None),
    ],
)
def test_a_strategy_gives_each_parameter_its_own_group(matmul, add, of_weight, of_bias):
    source = model("g (float[16,4] x) => (float[16,8] y) { h = MatMul(x, w) y = Add(h, b) }", w=(4, 8), b=(8,))
    spec, batch = strategies(8, h=matmul, y=add), {"x": values((16, 4)), "labels": values((16, 8), seed=1)}
    step = specc.training_step(source, "squared_error", specc.Momentum(0.1), spec=spec)
    groups = {"w": of_weight, "b": of_bias}
    assert reductions(step) == {name: [("AllReduce", group)] if group else [] for name, group in groups.items()}
    assert_trains_as_whole(source, "squared_error", specc.Momentum(0.1), [batch] * 2, spec=spec)


@pytest.mark.parametrize("options", [{"dp": 4}, {"dp": 3}, {"dp": 2, "tp": 2}])
def test_the_optimisers_state_can_be_sharded_over_dp(options):
    step = specc.training_step(mlp(), "cross_entropy", specc.AdamW(0.01), shard_optimizer=True, **options)
    group = list(range(0, options["dp"] * options.get("tp", 1), options.get("tp", 1)))
    expected = {
        name: [("ReduceScatter" if name[0] == "w" else "AllReduce", group)] for name in ("w1", "b1", "w2", "b2")
    }
    assert reductions(step) == expected
    gathers = [("AllGather", group), ("AllToAllV", group)]  # the second for uneven pieces
    assert sum(each in gathers for each in collectives(step, samples(12) | first_state(mlp(), step))) == 2
    layouts = specc.check(step).as_dict()["inputs"]
    assert "/dp" in layouts["w1.variance"] and "/dp" not in layouts["w1"]
    batches = [samples(12, seed) for seed in range(3)]
    assert_trains_as_whole(mlp(), "cross_entropy", specc.AdamW(0.01), batches, shard_optimizer=True, **options)


def test_cross_entropy_over_split_classes_gathers_nothing():
    spec = {"mesh": {"dp": 2, "tp": 4}, "tensors": {"x": ["dp", None], "w2": [None, "tp"], "y": ["dp", "tp"]}}
    batch = samples() | {"labels": np.array([5, -100, 0, 3, -100, -100, -100, 1])}
    assert_trains_as_whole(mlp(), "cross_entropy", specc.SGD(0.5), [batch] * 2, spec=spec)
    report = specc.check(specc.training_step(mlp(), "cross_entropy", specc.SGD(0.5), spec=spec))
    assert {each.op for each in report.collectives} == {"AllReduce"}


TRANSFORMER = """g (int64[N,S] ids) => (float[N,S,12] logits)
    <int64[4] heads = {0, 0, 4, 2}, int64[3] merged = {0, 0, 8}> {
    x = Gather(table, ids) n = LayerNormalization(x, scale, bias)
    qkv = MatMul(n, w_qkv) q, k, v = Split<axis = 2, num_outputs = 3>(qkv)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qh = Transpose<perm = [0, 2, 1, 3]>(q4) kh = Transpose<perm = [0, 2, 3, 1]>(k4)
    vh = Transpose<perm = [0, 2, 1, 3]>(v4)
    scores = MatMul(qh, kh) attention = Softmax(scores) mixed = MatMul(attention, vh)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, merged) out = MatMul(joined, w_out)
    h = Add(x, out) m = LayerNormalization(h, scale2) up = MatMul(m, w_up) gate = MatMul(m, w_gate) s = Sigmoid(gate)
    gated = Mul(up, s) down = MatMul(gated, w_down) last = Add(h, down)
    tied = Transpose(table) logits = MatMul(last, tied) }"""


@pytest.mark.parametrize("extra", [{}, {"shard_optimizer": True}, {"sequence_parallel": True}])
def test_a_transformer_with_fused_qkv_and_a_tied_table(extra):
    shapes = {
        "table": (12, 8),
        "w_qkv": (8, 24),
        "w_out": (8, 8),
        "w_up": (8, 16),
        "w_gate": (8, 16),
        "w_down": (16, 8),
    }
    source = model(TRANSFORMER, **shapes, scale=(8,), bias=(8,), scale2=(8,))
    random = np.random.default_rng(0)
    batches = [{name: random.integers(0, 12, size) for name in ("ids", "labels")} for size in ((4, 6), (2, 4))]
    assert_trains_as_whole(source, "cross_entropy", specc.Momentum(0.1), batches, dp=2, tp=2, **extra)
    step = specc.training_step(source, "cross_entropy", specc.Momentum(0.1), dp=2, tp=2, **extra)
    found = reductions(step)
    op = "ReduceScatter" if "shard_optimizer" in extra else "AllReduce"
    assert {name: found[name] for name in shapes} == {name: [(op, [0, 2])] for name in shapes}
    # With the sequence split over tp, so is the work of a norm.
    assert found["scale2"] == [("AllReduce", [0, 1, 2, 3] if "sequence_parallel" in extra else [0, 2])]
    # The table and two blocks forwards; the head and two blocks backwards.
    assert sum(each.source == "[N/dp, S, 8] partial sum over tp" for each in specc.check(step).collectives) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"dp": 2, "shard_optimizer": True},
        {"dp": 2, "tp": 2},
        {"spec": {"mesh": {"d": 2}, "tensors": {"x": [None, None, "d", None]}}},
    ],
)
def test_a_convolutional_network(options):
    source = model(
        """g (float[N,2,8,8] x) => (float[N,4] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, k1, b1) r = Relu(a) c = Conv(r, k2)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c) d = Conv<group = 4>(p, k3)
            e = GlobalAveragePool(d) f = Flatten(e) y = Gemm<transB = 1>(f, w) }""",
        k1=(4, 2, 3, 3),
        b1=(4,),
        k2=(4, 4, 1, 1),
        k3=(4, 1, 3, 3),
        w=(4, 4),
    )
    batch = {"x": values((4, 2, 8, 8)), "labels": np.arange(4)}
    assert_trains_as_whole(source, "cross_entropy", specc.Momentum(0.01), [batch] * 2, **options)
    if "dp" in options:
        found = reductions(specc.training_step(source, "cross_entropy", specc.Momentum(0.01), **options))
        op = "ReduceScatter" if "shard_optimizer" in options else "AllReduce"
        assert all(found[name] == [(op, [0, options.get("tp", 1)])] for name in ("k1", "k2", "k3", "w"))


def test_a_step_made_for_one_rank_takes_dp_later():
    step = specc.training_step(mlp(), "cross_entropy", specc.AdamW())
    assert shard(step, samples() | first_state(mlp(), step), dp=2).collectives.keys() == {"AllReduce"}


def test_bound_dimensions_and_fixed_inputs_are_settled_in_the_step():
    source = model(
        "g (float[N,1,L] x, float scale) => (float[N,1,M] y) { h = Conv(x, w) y = Mul(h, scale) }", w=(1, 1, 2)
    )
    step = specc.training_step(source, "squared_error", specc.SGD(), dp=2, dim={"L": 5}, fix={"scale": 3})
    feeds = first_state(source, step) | {"x": values((4, 1, 5)), "labels": values((4, 1, 4))}
    assert [info.name for info in step.graph.input] == ["x", "labels", "w"]
    assert {op for op, _ in collectives(step, feeds)} == {"AllReduce"}


def test_the_models_own_annotations_count(tmp_path):
    specc.convert(mlp(), tmp_path / "annotated.onnx", dp=2, tp=2)
    steps = [specc.training_step(tmp_path / "annotated.onnx", "cross_entropy", specc.SGD())]
    steps.append(specc.training_step(mlp(), "cross_entropy", specc.SGD(), dp=2, tp=2))
    assert reductions(steps[0]) == reductions(steps[1])


def test_small_reductions_share_a_bucket_only_with_their_own_group_and_what_is_ready():
    source = model(
        """g (float[4,6] x, float[4,20000] big)
            => (float[1,6] a, float[1,6] b, float[1,6] c, float[4,1] d, float[1,20000] e) {
            rows = Constant<value_ints = [0]>() columns = Constant<value_ints = [1]>() squares = Mul(x, x)
            a = ReduceSum(x, rows) b = ReduceSum(squares, rows) c = ReduceMax(x, rows) d = ReduceSum(x, columns)
            e = ReduceSum(big, rows) }"""
    )
    done = shard(source, spec={"mesh": {"p": 2, "q": 4}, "tensors": {"x": ["p", "q"], "big": ["p", None]}})
    assert [(each.tensor, each.joins) for each in done.plan.collectives] == [(name, name == "b") for name in "abcde"]
    assert done.collectives == {"AllReduce": 4}


@pytest.mark.parametrize("plan", [{"pp": 2}, {"pp": 3, "dp": 2}], ids=str)
def test_a_table_by_position_that_every_stage_looks_up(plan):
    source = model(
        """g (float[N,S,8] x) => (float[N,S,8] y) {
            shape = Shape(x)  count = Gather(shape, one)  places = Range(zero, count, one)  bias = Gather(table, places)
            a = MatMul(x, w1)  b = Add(a, bias)  c = MatMul(b, w2)  d = Mul(c, bias)
            e = MatMul(d, w3)  y = Add(e, bias) }""",
        **dict.fromkeys(["w1", "w2", "w3", "table"], (8, 8)),
        zero=0,
        one=1,
    )
    batches = [{"x": values((4, length, 8)), "labels": values((4, length, 8), seed=1)} for length in (5, 7)]
    assert len(specc.check(source, pp=plan["pp"]).collectives) == plan["pp"] - 1
    assert_trains_as_whole(source, "squared_error", specc.Momentum(0.001), batches, **plan)


def test_a_large_table_does_not_take_layers_from_the_first_stage():
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(6))
    weights = {f"w{n}": (256, 256) for n in range(6)}
    text = f"g (int64[N,S] ids) => (float[N,S,256] h6) {{ h0 = Gather(table, ids) {layers} }}"
    plan = make_plan(specc.training_step(model(text, table=(2000, 256), **weights), "output", specc.SGD(), pp=2))
    assert [plan.stages[plan.graph.values[f"h{n + 1}"].producer()] for n in range(6)] == [(0,)] * 3 + [(1,)] * 3
