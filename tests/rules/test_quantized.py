"""Four-bit weights are cut at whole blocks, wherever those have to fall."""

import numpy as np
import onnx
import pytest

import specc
from tests.sharding import feeds_for, model, shard, values

pytestmark = pytest.mark.filterwarnings("ignore:.*would divide them")


def packed(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def layer(x, y, k, n, block=16, zero_points=False, act_order=False, bits=4, more=""):
    blocks = k // block
    weights = {f"{y}w": packed(n, blocks, block * bits // 8), f"{y}s": np.abs(values((n, blocks))) / 2**bits}
    weights |= {f"{y}z": packed(n, -(-blocks * bits // 8))} if zero_points else {}
    weights |= {f"{y}g": np.random.default_rng(0).permutation(k).astype(np.int32) // block} if act_order else {}
    operands = f"{x}, {y}w, {y}s" + (f", {f'{y}z' * zero_points}, {y}g" if act_order else f", {y}z" * zero_points)
    return f"{y} = com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}{more}>({operands})", weights


def mlp(hidden, width=64, **options):
    (up, first), (down, second) = layer("x", "u", width, hidden, **options), layer("a", "y", hidden, width, **options)
    return model(f"g (float[3,{width}] x) => (float[3,{width}] y) {{ {up} a = Tanh(u) {down} }}", **first, **second)


@pytest.mark.parametrize(("blocks", "tp", "bits"), [(7, 2, 4), (6, 2, 4), (9, 3, 4), (6, 2, 2), (3, 3, 8)])
def test_zero_points_are_cut_inside_a_byte(blocks, tp, bits):
    sharded = shard(mlp(16 * blocks, zero_points=True, bits=bits), tp=tp)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share == pytest.approx(-(-blocks // tp) / blocks, abs=0.02)


@pytest.mark.parametrize(("block", "tp", "zero_points"), [(64, 2, False), (64, 4, True), (64, 3, True), (16, 2, False)])
def test_act_order(block, tp, zero_points):
    sharded = shard(mlp(256, block=block, act_order=True, zero_points=zero_points), tp=tp)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share < 0.55


def attention(**options):
    """Two KV heads of three queries each, which are a block and a half."""
    (qkv, first), (out, second) = layer("x", "p", 32, 160, 32), layer("h", "y", 96, 32, 32, **options)
    heads = "h, k, v = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2>(p, , , , , last, total)"
    text = f"g (float[1,3,32] x) => (float[1,3,32] y) {{ {qkv} {heads} {out} }}"
    return model(text, last=np.int32([2]), total=np.int32(3), **first, **second)


@pytest.mark.filterwarnings("error::specc.SpeccWarning")
@pytest.mark.parametrize("zero_points", [False, True])
def test_a_block_that_straddles_two_heads_is_halved(tmp_path, zero_points):
    source = attention(zero_points=zero_points)
    sharded = shard(source, tp=2, emit_spec=tmp_path / "spec.yaml")
    assert sharded.collectives == {"AllReduce": 1}
    assert specc.check(source, spec=tmp_path / "spec.yaml").nodes == sharded.plan.nodes


def test_smaller_blocks_of_8_bit_activations_get_a_warning_and_only_under_tp(recwarn):
    source = attention(more=", accuracy_level=4")
    specc.check(source, tp=1)
    assert not recwarn
    with pytest.warns(specc.SpeccWarning, match="rounded to 8 bits in blocks of 16, not 32"):
        specc.check(source, tp=2)


def test_a_tied_table_is_stored_once():
    head, weights = layer("e", "y", 32, 101)
    lookup = "table = Reshape(yw, flat)  e = com.microsoft.GatherBlockQuantized<bits=4, block_size=16>(table, ids, ys)"
    source = model(f"g (int64[2,3] ids) => (float[2,3,101] y) {{ {lookup} {head} }}", flat=[101, 16], **weights)
    sharded = shard(source, feeds_for(source, ids=[[0, 50, 51], [100, -1, -101]]), tp=2)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 51 / 101)


def test_weights_in_a_gpu_s_own_order_are_never_cut():
    with pytest.warns(specc.SpeccWarning, match="100% of the weights"):
        assert specc.check(mlp(64, more=", weight_prepacked=1"), tp=2).collectives == []


def test_a_flipped_8_bit_rounding_is_no_difference(tmp_path):
    """The sums differ in their last bit, and some of the next layer's activations lie just between two steps."""
    (down, first), (up, second) = layer("x", "d", 256, 256), layer("d", "y", 256, 64, more=", accuracy_level=4")
    source = model(f"g (float[2000,256] x) => (float[2000,64] y) {{ {down} {up} }}", **first, **second)
    spec = {"mesh": {"d": 2}, "tensors": {"x": [None, "d"]}}
    assert specc.verify(specc.compile(source, tmp_path / "bundle", spec=spec), source, feeds_for(source)).error < 1e-5


@pytest.mark.filterwarnings("ignore::specc.SpeccWarning")
def test_smaller_blocks_verify_and_swapped_weights_do_not(tmp_path):
    source = attention(more=", accuracy_level=4")
    bundle = specc.compile(source, tmp_path / "bundle", tp=2)
    assert specc.verify(bundle, source).error < 1e-5
    rank = onnx.load(bundle.path / "rank1.onnx", load_external_data=False)
    (scales,) = (tensor for tensor in rank.graph.initializer if tensor.name == "ys/blocks")
    scales.external_data[0].value = scales.external_data[0].value.replace("-1.", "-0.")
    onnx.save(rank, bundle.path / "rank1.onnx")
    with pytest.raises(specc.SpeccError, match='the first tensor to diverge is "y"'):
        specc.verify(bundle, source)


def test_scales_are_weights_and_stay_out_of_the_graph():
    (rank, _) = shard(mlp(64), tp=2).ranks
    assert all(tensor.external_data for tensor in rank.graph.initializer if len(tensor.dims) > 1)
