"""`--tp` and `--pp` on the layers that published models have beside plain attention and MLPs."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import specc
from tests.sharding import feeds_for, model, shard
from tests.transformers import feeds, gpt2, llama

X = "(float[4,32] x) => (float[4,32] y)"


def mlp(middle, hidden=64, **weights):
    text = f"g {X} {{ u = MatMul(x, up)  {middle}  d = MatMul(a, down)  e = Add(x, d)  y = Softmax(e) }}"
    return model(text, up=(32, 64), down=(hidden, 32), **weights)


@pytest.mark.parametrize(
    "norm",
    [
        "s = Mul(u, u)  m = ReduceMean(s, last)  r = Sqrt(m)  n = Div(u, r)  a = Mul(n, scale)",
        "a = SimplifiedLayerNormalization(u, scale)",
    ],
)
def test_a_norm_inside_a_block_exchanges_its_statistic(norm):
    source = mlp(norm, scale=(64,), last=[-1])
    plan = specc.check(source, tp=4)
    assert plan.traffic() == (4 + 4 * 32) * 4 * 1.5
    if "Simplified" not in norm:  # ONNX's checker does not know that operator
        assert shard(source, tp=4).weight_share == 0.25


@pytest.mark.parametrize(
    "halves",
    [
        "g = Slice(u, zero, end, one, two)  v = Slice(u, one, end, one, two)",
        "q = SplitToSequence<axis=1>(u, half)  g = SequenceAt(q, first)  v = SequenceAt(q, second)",
    ],
)
@pytest.mark.parametrize("tp", [2, 3])
@pytest.mark.filterwarnings("ignore:.*would divide them")
def test_other_spellings_of_gate_and_up(halves, tp):
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [2**63 - 1], "half": 32, "first": 0, "second": 1}
    sharded = shard(mlp(f"{halves}  s = Sigmoid(g)  a = Mul(s, v)", 32, **numbers), tp=tp)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, -(-32 // tp) / 32)


def test_unmerged_adapters_follow_their_layers():
    layer = "{y}w = MatMul({x}, {y}W)  {y}a = MatMul({x}, {y}A)  {y}b = MatMul({y}a, {y}B)  {y} = Add({y}w, {y}b)"
    steps = [("x", "u", 32, 128), ("r", "h", 128, 32), ("h", "v", 32, 128), ("s", "y", 128, 32)]
    lines = [layer.format(x=x, y=y) for x, y, _, _ in steps]
    weights = {y + name: shape for _, y, k, n in steps for name, shape in (("W", (k, n)), ("A", (k, 2)), ("B", (2, n)))}
    text = f"g {X} {{ {lines[0]} r = Tanh(u) {lines[1]} {lines[2]} s = Tanh(v) {lines[3]} }}"
    sharded = shard(model(text, **weights), tp=4)
    assert sharded.collectives == {"AllReduce": 2}
    assert sharded.weight_share < 0.27


def test_group_norm_as_pytorch_exports_it():
    text = """g (float[N,2,H,W] x) => (float[N,2,H,W] y) { u = Conv(x, up)  shape = Shape(u)  g = Reshape(u, groups)
        n = InstanceNormalization(g, ones, zeros)  b = Reshape(n, shape)  a = Mul(b, scale)  y = Conv(a, down) }"""
    constants = {"groups": [0, 4, -1], "ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32)}
    source = model(text, up=(16, 2, 1, 1), down=(2, 16, 1, 1), scale=(16, 1, 1), **constants)
    sharded = shard(source, feeds_for(source, {"N": 2, "H": 3, "W": 5}), tp=4)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 0.25)


def test_weights_that_are_inputs():
    source = gpt2()
    given, weights = feeds(source)[1], [tensor for tensor in source.graph.initializer if len(tensor.dims) > 1]
    for tensor in weights:
        given[tensor.name] = numpy_helper.to_array(tensor)
        source.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        source.graph.initializer.remove(tensor)
    sharded = shard(source, given, tp=2)
    assert sharded.collectives == {"AllReduce": 5}
    assert sum("/tp" in layout for layout in sharded.plan.as_dict()["inputs"].values()) >= 2 * 4 + 1


def test_every_large_table_is_split_and_their_sums_share_a_bucket():
    rows = (4000, 900, 500, 10)
    lookups = " ".join(f"e{n} = Gather(table{n}, ids)  r{n} = Relu(e{n})" for n in range(4))
    text = f"g (int64[N] ids) => (float[N,32] y) {{ {lookups}  y = Concat<axis=1>(r0, r1, r2, r3) }}"
    for opset in (11, 18):
        source = model(text, opset, **{f"table{n}": (count, 8) for n, count in enumerate(rows)})
        sharded = shard(source, {"ids": np.array([0, 9, -1])}, tp=2)
        assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, (5400 / 2 + 10) / 5410)


def test_parallel_blocks_with_biases_and_a_residual_are_reduced_once():
    block = "u{0} = MatMul(x, up{0})  a{0} = Tanh(u{0})  d{0} = MatMul(a{0}, down{0})  b{0} = Add(d{0}, bias{0})"
    text = f"g {X} {{ {block.format(0)}  {block.format(1)}  r = Add(x, b0)  y = Add(r, b1) }}"
    weights = {
        f"{name}{n}": shape for n in (0, 1) for name, shape in (("up", (32, 64)), ("down", (64, 32)), ("bias", (32,)))
    }
    assert shard(model(text, **weights), tp=4).plan.traffic() == 4 * 32 * 4 * 1.5


def test_kv_heads_are_shared_where_that_evens_out_the_queries():
    source = llama(layers=1, kv_heads=6, shared=32)
    with pytest.warns(specc.SpeccWarning, match="6 heads or groups are each held by 2 ranks"):
        plan = specc.check(source, tp=4, dim={"batch": 1})
    assert plan.as_dict()["inputs"]["past_k0"] == "[1, 6/tp:major2, past, 4]"
    with pytest.warns(specc.SpeccWarning, match="split unevenly"):  # long caches outweigh the queries' weights
        plan = specc.check(source, tp=4, dim={"batch": 1, "past": 100_000})
    assert plan.as_dict()["inputs"]["past_k0"] == "[1, 2/tp:major2 x 3/tp:minor2 overlapping, 100000, 4]"


def test_a_whole_cache_gets_a_warning():
    with pytest.warns(specc.SpeccWarning, match=r"whole cache past_k0 .* and 3 more, 256.0 KiB, .* single head"):
        specc.check(llama(kv_heads=1, shared=4), tp=4)


@pytest.mark.parametrize("options", [{"tp": 3}, {"tp": 3, "dp": 2}, {"tp": 3, "pp": 2}])
def test_a_sequence_parallel_decoder_takes_any_number_of_tokens(options):
    source = llama()
    lengths = [{"batch": 2, "seq": seq, "past": past, "total": seq + past} for seq, past in ((1, 4), (4, 0), (6, 1))]
    given = [
        feeds_for(source, own, ids=np.ones((2, own["seq"])) * 7, mask=np.ones((2, own["total"]))) for own in lengths
    ]
    sharded = shard(source, given, sequence_parallel=True, **options)
    assert sharded.collectives["ReduceScatter"] >= 2
    assert "seq" not in sharded.plan.requires


def test_every_stage_gets_weights_beside_a_table_that_dwarfs_them():
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n})  r{n} = Relu(m{n})  h{n + 1} = Neg(r{n})" for n in range(6))
    text = f"g (int64[4] ids) => (float[4,16] h6) {{ h0 = Gather(table, ids) {layers} }}"
    source = model(text, table=(4000, 16), **{f"w{n}": (16, 16) for n in range(6)})
    ranks = shard(source, {"ids": np.arange(4)}, pp=7).ranks
    assert [sum(len(tensor.dims) == 2 for tensor in rank.graph.initializer) for rank in ranks] == [1] * 7


def test_bfloat16_verifies_through_float32(tmp_path):
    source = gpt2()
    for tensor in (tensor for tensor in source.graph.initializer if tensor.data_type == TensorProto.FLOAT):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16), tensor.name))
    for info in source.graph.output:
        info.type.tensor_type.elem_type = TensorProto.BFLOAT16
    bundle = specc.compile(source, tmp_path / "bundle", tp=2)
    proof = specc.verify(bundle, source)
    assert proof.error < 1e-2
    assert not proof.unproved
    given = feeds(source)[1]
    (want,) = specc.Session(specc.compile(gpt2(), tmp_path / "wide", tp=1)).run(["logits"], given)
    (got,) = specc.Session(bundle).run(["logits"], given)
    assert got.dtype == ml_dtypes.bfloat16
    assert np.abs(got.astype(np.float32) - want).max() < 0.1 * np.abs(want).max()


def test_blocks_that_share_a_tensor_still_go_before_a_norm():
    """As in DeepSeek's attention, where one tensor of zeros serves every layer."""
    layer = """c{0} = MatMul(x{0}, wc{0})  n{0} = LayerNormalization(c{0}, scale{0})  q{0} = MatMul(n{0}, wq{0})
        a{0} = Add(q{0}, zeros)  o{0} = MatMul(a{0}, wo{0})  x{1} = Softmax(o{0})"""
    text = f"""g (float[4,32] x0) => (float[4,32] x2) {{
        zeros = ConstantOfShape(shape)  {layer.format(0, 1)}  {layer.format(1, 2)} }}"""
    shapes = {"wc": (32, 16), "scale": (16,), "wq": (16, 128), "wo": (128, 32)}
    source = model(text, shape=[4, 128], **{f"{name}{n}": shape for n in (0, 1) for name, shape in shapes.items()})
    assert shard(source, tp=2).collectives == {"AllReduce": 2}
