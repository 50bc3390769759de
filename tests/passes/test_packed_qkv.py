"""A packed projection with grouped queries splits by head, however the exporter spells it."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import specc
from specc.ir.derived import ConstantPart
from specc.source.constant import Constant
from tests.sharding import feeds_for, model, shard, values

PRODUCTS = {
    "plain": ("p = MatMul(x, w)", {"w": (32, 64)}),
    "biased": ("m = MatMul(x, w)  p = Add(b, m)", {"w": (32, 64), "b": (64,)}),
    "unsqueezed": (
        "m = MatMul(x, w)  u = Unsqueeze(m, one)  p = Squeeze(u, one)",
        {"w": (32, 64), "one": [1]},
    ),
    "transposed": ("t = Transpose(w)  p = MatMul(x, t)", {"w": (64, 32)}),
    "gemm": (
        "f = Reshape(x, rows)  m = Gemm<transB=1>(f, w, b)  p = Reshape(m, back)",
        {"w": (64, 32), "b": (64,), "rows": [-1, 32], "back": [1, 3, 64]},
    ),
    "int8 by column": (
        "d = DequantizeLinear<axis=1>(w, s)  p = MatMul(x, d)",
        {"w": values((32, 64), np.int8), "s": np.abs(values((64,))) / 9},
    ),
    "int4 in blocks": (
        "d = DequantizeLinear<axis=1, block_size=16>(w, s)  t = Transpose(d)  p = MatMul(x, t)",
        {"w": values((64, 32), np.int8).clip(-8, 7).astype(ml_dtypes.int4), "s": np.abs(values((64, 2))) / 9},
    ),
    "integers": (
        "i, s, z = DynamicQuantizeLinear(x)  m = MatMulInteger(i, w, z, wz)  f = Cast<to=1>(m)  p = Mul(f, s)",
        {"w": values((32, 64), np.uint8), "wz": np.full(64, 7, np.uint8)},
    ),
    "int4": (
        "p = com.microsoft.MatMulNBits<K=32, N=64, bits=4, block_size=16>(x, w, s, z)",
        {"w": values((64, 2, 8), np.uint8), "s": (128,), "z": values((64,), np.uint8)},
    ),
}
HEADS = """q4 = Reshape(q, heads)  k4 = Reshape(k, groups)  v4 = Reshape(v, groups)
    e = Einsum<equation="bsgrd,btgd->bgrst">(q4, k4)  a = Softmax(e)
    o = Einsum<equation="bgrst,btgd->bsgrd">(a, v4)  h = Reshape(o, flat)"""
SHAPES = {"heads": [1, 3, 2, 2, 8], "groups": [1, 3, 2, 8], "flat": [1, 3, 32]}
READERS = {
    "fused": (
        "h, pk, pv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(p, , , , , last, total)",
        {"last": np.int32([2]), "total": np.int32(3)},
    ),
    "split": (f"q, k, v = Split<axis=-1>(p, widths) {HEADS}", {"widths": [32, 16, 16], **SHAPES}),
    "slices": (
        f"q = Slice(p, n0, n32, two)  k = Slice(p, n32, n48, two)  v = Slice(p, n48, n99, two) {HEADS}",
        {"two": [2], **{f"n{n}": [n] for n in (0, 32, 48, 99)}, **SHAPES},
    ),
}


def attention(product="plain", reader="fused", outputs=""):
    (first, weights), (second, more) = PRODUCTS[product], READERS[reader]
    text = f"g (float[1,3,32] x) => (float[1,3,32] y{outputs}) {{ {first}  {second}  y = MatMul(h, out) }}"
    return model(text, 21, out=(32, 32), **weights, **more)


@pytest.mark.filterwarnings("error::specc.SpeccWarning")
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_attention_costs_one_all_reduce(product, reader):
    sharded = shard(attention(product, reader), tp=2)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share == pytest.approx(0.5, abs=0.02)


def test_column_and_stage_name_the_source_s_nodes():
    nodes = {"p": {"column": "tp", "stage": 0}, "h": {"stage": 1}, "y": {"row": "tp"}}
    assert shard(attention(), spec={"mesh": {"pp": 2, "tp": 2}, "nodes": nodes}).collectives == {
        "Recv": 3,
        "AllReduce": 1,
    }


@pytest.mark.parametrize(
    "annotation",
    [
        {"tensors": {"w": ["d", None]}},
        {"nodes": {"p": {"strategy": [[1, 1, 2], [2, 1]]}}},
        {"nodes": {"p": {"row": "d"}}},
    ],
)
def test_what_a_spec_says_of_the_packed_product_keeps_it_packed(annotation):
    sharded = shard(attention(), spec={"mesh": {"d": 2}, **annotation})
    assert [node.op_type for node in sharded.ranks[0].graph.node].count("MatMul") == 2


@pytest.mark.filterwarnings("ignore::specc.SpeccWarning")
def test_a_product_that_is_needed_whole_is_not_computed_twice():
    sharded = shard(attention(outputs=", float[1,3,64] p"), tp=2)
    assert [node.op_type for node in sharded.ranks[0].graph.node].count("MatMul") == 2


@pytest.mark.filterwarnings("ignore::specc.SpeccWarning")
@pytest.mark.parametrize("options", [{"tp": 2}, {"auto": True, "devices": 2, "memory": "9KiB"}])
def test_an_emitted_spec_gives_the_same_plan(tmp_path, options):
    source = attention()
    first = specc.check(source, emit_spec=tmp_path / "spec.yaml", **options)
    assert shard(source, feeds_for(source), spec=tmp_path / "spec.yaml").plan.collectives == first.collectives


@pytest.mark.parametrize(("axis", "part"), [(0, range(3, 11)), (0, range(1, 12, 3)), (1, range(1, 5, 2))])
def test_a_part_of_an_external_weight_is_read_in_blocks(tmp_path, monkeypatch, axis, part):
    monkeypatch.setattr("specc.source.constant._BLOCK_BYTES", 40)
    whole = values((12, 5))
    whole.tofile(tmp_path / "data")
    stored = onnx.TensorProto(data_type=1, dims=whole.shape, data_location=onnx.TensorProto.EXTERNAL)
    stored.external_data.add(key="location", value="data")
    taken, wanted = ConstantPart(Constant(stored, tmp_path), axis, part), whole.take(part, axis)
    np.testing.assert_array_equal(taken.array(), wanted)
    for row, block in taken.blocks():
        assert len(block) <= 2
        np.testing.assert_array_equal(block, wanted[row : row + len(block)])
