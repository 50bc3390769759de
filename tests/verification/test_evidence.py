"""verify does not pass on evidence that could not have failed, nor fail a right bundle."""

import numpy as np
import onnx
import pytest

import specc
from specc.ir.source.walk import all_nodes
from tests.published.mutants import collectives
from tests.runtime.bundles import edit_manifest
from tests.sharding import model, values


def compiled(folder, source, **tensors):
    return specc.compile(source, folder / "bundle", spec={"mesh": {"d": 2}, "tensors": tensors}).path


def without_negation(bundle):
    for path in bundle.glob("rank*.onnx"):
        rank = onnx.load(path, load_external_data=False)
        for node in (node for node in all_nodes(rank.graph.node) if node.op_type == "Neg"):
            node.op_type = "Identity"
        onnx.save(rank, path)
    edit_manifest(bundle, lambda manifest: manifest.pop("graphs"))
    return bundle


def branching(condition, inputs=""):
    return f"""g (float[N,4] x{inputs}) => (float[N,4] y) {{ {condition}  y = If(c) <
        then_branch = a () => (float[N,4] p) {{ p = Neg(x) }},
        else_branch = b () => (float[N,4] q) {{ q = Abs(x) }}> }}"""


MASKED = "g (float[N,4] x, bool[N,4] m) => (float[N,4] y) { n = Neg(x)  y = Where(m, n, k) }"


@pytest.mark.parametrize(
    ("text", "k"),
    [
        *((MASKED, np.float32(mask)) for mask in (-1e4, -65504, -1e9)),
        (branching("c = Not(flag)", ", bool flag"), 0),
        (branching("c = Equal(rate, k)", ", int64 rate"), 16000),
        ("g (float[4] x) => (float[4] y) { s = Sub(x, k)  r = Relu(s)  y = Neg(r) }", np.float32(10)),
        ("g (float[4] x) => (float[4] y) { n = Neg(x)  s = Sub(n, k)  y = Relu(s) }", np.float32(1e6)),
        ("g (float[4] x) => (bool[4] y) { n = Neg(x)  y = Greater(n, k) }", np.float32(1e6)),
    ],
)
def test_a_fault_is_found_where_plain_noise_hides_it(tmp_path, text, k):
    source = model(text, k=k)
    with pytest.raises(specc.SpeccError, match="differs"):
        specc.verify(without_negation(compiled(tmp_path, source)), source)


@pytest.mark.parametrize(
    ("text", "unproved"),
    [
        (branching("m = ReduceMax<keepdims=0>(x)  c = Greater(m, k)"), 'the then_branch of node "y" .If. never ran'),
        ("g (float[4] x) => (float[4] y) { s = Sub(x, k)  y = Relu(s) }", 'output "y" is constant'),
    ],
)
def test_what_is_left_unproved_is_said(tmp_path, text, unproved):
    source = model(text, k=np.float32(1e6))
    with pytest.warns(specc.SpeccWarning, match=unproved):
        proof = specc.verify(compiled(tmp_path, source), source)
    assert len(proof.unproved) == 1
    assert str(proof).endswith("but not all is proved")


def test_rounding_in_an_output_near_zero_is_no_difference(tmp_path):
    source = model("g (float[64] x) => (float[1] y) { m = ReduceMean(x)  c = Sub(x, m)  y = ReduceMean(c) }")
    with pytest.warns(specc.SpeccWarning, match="so near zero"):
        assert specc.verify(compiled(tmp_path, source, x=["d"]), source, {"x": values(64)}).unproved


def test_an_output_that_magnifies_rounding_rests_on_the_inner_tensors(tmp_path):
    text = """g (float[9,64] x) => (float[9,8] y) { p = MatMul(x, w)  n = Neg(p)
        a = Mul(n, k)  b = Sin(a)  c = Mul(b, k)  d = Sin(c)  e = Mul(d, k)  f = Sin(e)  t = Mul(f, k)  y = Sin(t) }"""
    source = model(text, w=(64, 8), k=np.float32(20))
    bundle = compiled(tmp_path, source, x=[None, "d"])
    with pytest.warns(specc.SpeccWarning, match="only inner tensors count"):
        assert specc.verify(bundle, source).error > 1e-4
    with pytest.raises(specc.SpeccError, match="this may be rounding"):
        specc.verify(bundle, source, {"x": values((9, 64))})
    with pytest.raises(specc.SpeccError, match='diverge is "n"'):
        specc.verify(without_negation(bundle), source)


def test_a_signal_gets_the_least_length_that_the_model_takes(tmp_path):
    source = model("g (float[N,1,T] x) => (float[N,2,?] y) { y = Conv<strides=[160]>(x, k) }", k=(2, 1, 400))
    assert specc.verify(specc.compile(source, tmp_path / "bundle", dp=2), source).dims["T"] >= 400


ATTENTION = """g (float[B,S,64] x, int64[B,T] mask, float[B,2,P,D] past_k, float[B,2,P,D] past_v)
    => (float[B,S,32] y, float[B,2,T,D] keys, float[B,2,T,D] values) <int64[1] last = {1}, int64 one = {1}> {
    count = ReduceSum(mask, last)  less = Sub(count, last)  ends = Cast<to=6>(less)
    shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
        x, , , past_k, past_v, ends, total) }"""


def test_a_cache_gets_the_size_of_a_head_and_unwritten_slots_do_not_count(tmp_path):
    source = model(ATTENTION)
    bundle = specc.compile(source, tmp_path / "bundle", dp=2)
    dims = specc.verify(bundle, source).dims
    assert (dims["D"], dims["T"]) == (8, dims["P"] + dims["S"])

    cache, mask = values((2, 2, 9, 8)), np.arange(10) < np.array([[10], [4]])
    feeds = {"x": values((2, 1, 64)), "mask": mask.astype(int), "past_k": cache, "past_v": cache}
    assert specc.verify(bundle, source, feeds).error < 1e-5


@pytest.mark.parametrize(
    ("text", "weights", "tensors"),
    [
        # Rank 0 holds the maximum of every row.
        ("s = Add(x, k)  y = Softmax(s)", {"k": np.float32([30, 0, 0, 0])}, {"s": [None, "d"]}),
        # Rank 1's terms are a millionth of the sum.
        ("y = MatMul(x, k)", {"k": np.float32([[1], [2], [1e-5], [1e-5]]).repeat(4, 1)}, {"k": ["d", None]}),
    ],
)
def test_a_collective_is_tested_where_noise_leaves_it_idle(tmp_path, text, weights, tensors):
    source = model(f"g (float[8,4] x) => (float[8,4] y) {{ {text} }}", **weights)
    bundle = compiled(tmp_path, source, y=[None, None], **tensors)
    assert not specc.verify(bundle, source).unproved
    rank = onnx.load(bundle / "rank0.onnx", load_external_data=False)
    next(collectives(rank.graph, None))[2](next(node for node in rank.graph.node if node.op_type == "AllReduce"))
    onnx.save(rank, bundle / "rank0.onnx")
    edit_manifest(bundle, lambda manifest: manifest.pop("graphs"))
    with pytest.raises(specc.SpeccError, match="inner tensor differs"):
        specc.verify(bundle, source)


def test_two_nodes_in_a_row_that_exchange_statistics_are_no_difference(tmp_path):
    text = "g (float[4] x) => (float[4] y) { a = CumSum(x, axis)  b = Softmax(a)  y = Sub(b, b) }"
    source = model(text, axis=0)
    bundle = specc.compile(source, tmp_path / "bundle", spec={"mesh": {"d": 2}, "tensors": {"x": ["d"]}})
    with pytest.warns(specc.SpeccWarning, match="not proved"):
        assert specc.verify(bundle, source, {"x": values((4,))}).unproved
