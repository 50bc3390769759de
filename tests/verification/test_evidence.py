"""verify does not pass on evidence that could not have failed, nor fail a right bundle."""

import copy
import json

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from specc.source.walk import all_nodes
from specc.verification.compare import DifferenceError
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


RARE = "m = ReduceMax<keepdims=0>(x)  c = Greater(m, k)"
NESTED = f"""g (float[N,4] x) => (float[N,4] y) {{ {RARE}  y = If(c) <
    then_branch = a () => (float[N,4] p) {{ p = If(c) <
        then_branch = d () => (float[N,4] r) {{ r = Relu(x) }},
        else_branch = e () => (float[N,4] s) {{ s = Neg(x) }}> }},
    else_branch = b () => (float[N,4] q) {{ q = Abs(x) }}> }}"""


def unproved(*arguments, **options):
    with pytest.raises(specc.UnprovedError) as caught:
        specc.verify(*arguments, **options)
    return caught.value.verification


@pytest.mark.parametrize("inputs", [None, {"x": values((2, 4))}])
@pytest.mark.parametrize(("text", "samples"), [(branching(RARE), 2), (NESTED, 3)])
def test_a_branch_that_no_sample_takes_is_forced(tmp_path, text, samples, inputs):
    source = model(text, k=np.float32(1e6))
    bundle = compiled(tmp_path, source, x=["d", None])
    assert specc.verify(bundle, source, inputs).samples == samples
    with pytest.raises(
        specc.SpeccError, match=r'(?s)differs.*no sample takes.*"y" \(If\) was given the condition True'
    ):
        specc.verify(without_negation(bundle), source, inputs)


@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend310P3"])
def test_a_package_s_branch_is_forced(tmp_path, soc):
    source = model(branching(RARE), k=np.float32(6e4))
    package = specc.export(compiled(tmp_path, source), tmp_path / "package", soc=soc, dim={"N": 2}, build=False).path
    assert specc.verify(package, source).samples == 2
    other = model(branching(RARE).replace("Neg", "Relu"), k=np.float32(6e4))
    edit_manifest(package, lambda manifest: manifest["variants"][0]["bundle"].pop("fingerprint"))
    with pytest.raises(specc.SpeccError, match=r"(?s)differs.*no sample takes"):
        specc.verify(package, other)


def test_a_branch_that_cannot_run_on_the_samples_is_unproved(tmp_path):
    source = model(branching(RARE).replace("Neg(x)", "Gather(x, far)"), k=np.float32(1e6), far=[999])
    assert unproved(compiled(tmp_path, source), source).unproved == ['the then_branch of node "y" (If) never ran']


def test_what_is_unproved_has_a_status_of_its_own(tmp_path, capsys):
    source = model("g (float[4] x) => (float[4] y) { s = Sub(x, k)  y = Relu(s) }", k=np.float32(1e6))
    onnx.save(source, path := tmp_path / "model.onnx")
    assert main(["compile", str(path), "--dp", "2", "-o", str(tmp_path / "bundle"), "--verify"]) == 4
    assert main(["verify", str(tmp_path / "bundle"), "--model", str(path), "--json"]) == 4
    printed = capsys.readouterr()
    assert 'output "y" is constant' in printed.err
    assert "--inputs" in printed.err
    assert (json.loads(printed.out)["equal"], len(json.loads(printed.out)["unproved"])) == (None, 1)
    assert specc.verify(tmp_path / "bundle", source, {"x": np.float32([0, 2e6, 0, 3e6])}).error == 0


@pytest.mark.parametrize("options", [{"inputs": {"x": values((0, 4))}}, {"dim": {"N": 0}}])
@pytest.mark.parametrize("body", ["y = Neg(x)", "s = ReduceSum(x, axes)  y = Add(s, bias)"])
def test_inputs_without_rows_prove_nothing(tmp_path, body, options):
    source = model(f"g (float[N,4] x) => (float[?,4] y) {{ {body} }}", axes=[0], bias=(4,))
    assert unproved(compiled(tmp_path, source), source, **options).unproved == ["the inputs have no rows"]


def test_given_inputs_that_show_nothing_are_joined_by_made_ones(tmp_path):
    source = model("g (float[4] x) => (float[4] y) { r = Relu(x)  y = Neg(r) }")
    bundle, inputs = compiled(tmp_path, source), {"x": -np.ones(4, "f")}
    assert specc.verify(bundle, source, inputs).samples == 2
    with pytest.raises(specc.SpeccError, match="differs"):
        specc.verify(without_negation(bundle), source, inputs)


@pytest.mark.parametrize("body", ["y = ConstantOfShape(s)", "m = ReduceMean(x)  y = Expand(m, s)"])
def test_an_output_that_is_uniform_by_nature_is_proved(tmp_path, body):
    source = model(f"g (float[N,4] x) => (float[N,4] y) {{ s = Shape(x)  {body} }}")
    assert specc.verify(compiled(tmp_path, source, x=["d", None]), source).error < 1e-5


def test_an_output_near_zero_on_noise_gets_inputs_that_raise_it(tmp_path):
    text = "g (float[8,64] x) => (float[8,8] y) { p = MatMul(x, w)  s = Sub(p, k)  y = Sigmoid(s) }"
    source = model(text, w=(64, 8), k=np.float32(25))
    assert specc.verify(compiled(tmp_path, source, x=[None, "d"]), source).error < 1e-5


def test_rounding_in_an_output_near_zero_is_neither_a_difference_nor_a_proof(tmp_path):
    source = model("g (float[64] x) => (float[1] y) { m = ReduceMean(x)  c = Sub(x, m)  y = ReduceMean(c) }")
    bundle, inputs = compiled(tmp_path, source, x=["d"]), {"x": values(64)}
    assert "so near zero" in unproved(bundle, source, inputs).unproved[0]
    with pytest.raises(DifferenceError):
        specc.verify(bundle, source, inputs, tolerance=1e-4)


def test_an_output_that_magnifies_rounding_is_unproved(tmp_path):
    text = """g (float[9,64] x) => (float[9,8] y) { p = MatMul(x, w)  n = Neg(p)
        a = Mul(n, k)  b = Sin(a)  c = Mul(b, k)  d = Sin(c)  e = Mul(d, k)  f = Sin(e)  t = Mul(f, k)  y = Sin(t) }"""
    source = model(text, w=(64, 8), k=np.float32(20))
    bundle = compiled(tmp_path, source, x=[None, "d"])
    assert unproved(bundle, source).error > 1e-4
    for options in ({"inputs": {"x": values((9, 64))}}, {"tolerance": 1e-4}):
        with pytest.raises(DifferenceError, match="this may be rounding"):
            specc.verify(bundle, source, **options)
    with pytest.raises(specc.SpeccError, match='diverge is "n"'):
        specc.verify(without_negation(bundle), source)


def test_products_that_may_round_to_8_bits_are_compared_without(tmp_path):
    product = "com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=16, accuracy_level=4>"
    source = model(
        f"g (float[32,64] x) => (float[32,64] y) {{ a = {product}(x, w, s)  b = Softmax(a)  y = {product}(b, w, s) }}",
        w=np.random.default_rng(0).integers(0, 256, (64, 4, 8), np.uint8),
        s=np.full((64, 4), 0.1, "f"),
    )
    bundle = compiled(tmp_path, source, x=[None, "d"])
    exact = copy.deepcopy(source)
    for attribute in (it for node in exact.graph.node for it in node.attribute if it.name == "accuracy_level"):
        attribute.i = 0
    edit_manifest(bundle, lambda manifest: manifest.pop("fingerprint"))
    assert max(specc.verify(bundle, each).error for each in (source, exact)) < 1e-5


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
    assert unproved(bundle, source, {"x": values((4,))}).error == 0
