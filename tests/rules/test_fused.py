"""Quantized layers and fused attention, under --tp and --dp."""

import ml_dtypes
import numpy as np
import pytest

import specc
from tests.sharding import feeds_for, model, shard, values

pytestmark = pytest.mark.filterwarnings("ignore:.*would divide them")

X = "float[2,3,16] x"
PROJECTIONS = {"wq": (16, 64), "wk": (16, 32), "wv": (16, 32), "wo": (64, 16)}
QKV = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"


def scales(*shape):
    return np.abs(values(shape)) / 20


def test_dynamic_quantization_is_exact(tmp_path):
    layer = """q{0}, s{0}, z{0} = DynamicQuantizeLinear({1}) i{0} = MatMulInteger(q{0}, w{0}, z{0}, wz{0})
        f{0} = Cast<to=1>(i{0}) {2} = Mul(f{0}, s{0})"""
    weights = {"w1": (16, 12), "wz1": (12,), "w2": (12, 16), "wz2": (16,)}
    source = model(
        f"g ({X}) => (float[2,3,16] y) {{ {layer.format(1, 'x', 'h')} {layer.format(2, 'h', 'y')} }}",
        **{name: values(shape, np.int8) for name, shape in weights.items()},
    )
    for options, reductions in (({"tp": 3}, 2), ({"dp": 2}, 2), ({"dp": 2, "tp": 2}, 3)):
        bundle = specc.compile(source, tmp_path / "bundle", **options)
        specc.verify(bundle, source, feeds_for(source), tolerance=0)
        assert len(bundle.plan.collectives) == reductions


@pytest.mark.parametrize(("dtype", "block"), [(np.int8, 0), (ml_dtypes.int4, 0), (ml_dtypes.int4, 4)])
def test_quantized_weights_are_sliced_while_compiling(dtype, block):
    attributes = [f"axis=0, block_size={block}"] * 2 if block else ["axis=1"] * 2
    source = model(
        f"""g ({X}) => (float[2,3,16] y) {{
            up = DequantizeLinear<{attributes[0]}>(w1, s1) down = DequantizeLinear<{attributes[1]}>(w2, s2)
            h = MatMul(x, up) q = QuantizeLinear(h, s) d = DequantizeLinear(q, s) y = MatMul(d, down)
        }}""",
        21,
        w1=values((16, 24), np.int8).clip(-8, 7).astype(dtype),
        w2=values((24, 16), np.int8).clip(-8, 7).astype(dtype),
        s1=scales(4, 24) if block else scales(24),
        s2=scales(6, 16) if block else scales(16),
        s=np.float32(0.25),
    )
    sharded = shard(source, tp=3)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 1 / 3)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("tp", [2, 3])
def test_matmul_n_bits_is_cut_at_whole_blocks(zero_points, tp):
    def layer(number, x, y, k, n):
        operands = f"{x}, w{number}, s{number}, {f'z{number}' * zero_points}, , b{number}"
        packed = np.random.default_rng(number).integers(0, 256, (n, k // 16, 8), np.uint8)
        weights = {
            "w": packed,
            "s": scales(n * k // 16),
            "b": (n,),
            **({"z": packed[:, ::2, 0].ravel()} if zero_points else {}),
        }
        text = f"{y} = com.microsoft.MatMulNBits<K={k}, N={n}, bits=4, block_size=16>({operands})"
        return text, {f"{name}{number}": weight for name, weight in weights.items()}

    (up, first), (down, second) = layer(1, "x", "h", 16, 128), layer(2, "h", "y", 128, 16)
    sharded = shard(model(f"g ({X}) => (float[2,3,16] y) {{ {up} {down} }}", **first, **second), tp=tp)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share <= 0.5 + zero_points / 16  # the source stores those flat, and so uncounted


def test_bfloat16_weights():
    weights = {name: values(shape).astype(ml_dtypes.bfloat16) for name, shape in {"a": (16, 8), "b": (8, 16)}.items()}
    text = f"g ({X}) => (float[2,3,16] y) {{ u = Cast<to=1>(a) d = Cast<to=1>(b) h = MatMul(x, u) y = MatMul(h, d) }}"
    sharded = shard(model(text, **weights), tp=4)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 0.25)


CACHE = "float[2,2,4,16] pk, float[2,2,4,16] pv"
PRESENT = "float[2,2,7,16] keys, float[2,2,7,16] values"
ROTARY = {"cos": (8, 8), "sin": (8, 8), "at": [[4, 5, 6], [2, 3, 4]]}

ATTENTION = {
    "standard": (
        f"({X}, {CACHE}) => (float[2,3,16] y, {PRESENT})",
        f"""{QKV} qr = RotaryEmbedding<num_heads=4>(q, cos, sin, at) kr = RotaryEmbedding<num_heads=2>(k, cos, sin, at)
        c, keys, values = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(qr, kr, v, bias, pk, pv)""",
        PROJECTIONS | ROTARY | {"bias": (1, 4, 3, 7)},
    ),
    "grouped": (
        f"({X}, {CACHE}) => (float[2,3,16] y, {PRESENT})",
        f"""{QKV} qr = com.microsoft.RotaryEmbedding(q, at, cos, sin)
        c, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            qr, k, v, pk, pv, last, total)""",
        PROJECTIONS | ROTARY | {"last": np.int32([2, 2]), "total": np.int32(3)},
    ),
    "multi-head": (
        f"({X}) => (float[2,3,16] y)",
        f"{QKV} c = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v, b, mask)",
        PROJECTIONS | {"wk": (16, 64), "wv": (16, 64), "b": (192,), "mask": np.int32([[1, 1, 1], [1, 1, 0]])},
    ),
    "packed": (
        f"({X}) => (float[2,3,16] y)",
        "c = com.microsoft.Attention<num_heads=4, qkv_hidden_sizes=[64,64,64]>(x, w, b, lengths)",
        {"w": (16, 192), "b": (192,), "wo": (64, 16), "lengths": np.int32([3, 2])},
    ),
}


@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 3}, {"tp": 4}, {"tp": 2, "dp": 2}])
@pytest.mark.parametrize("name", ATTENTION)
def test_fused_attention_is_split_by_heads(name, options):
    ports, body, weights = ATTENTION[name]
    sharded = shard(model(f"g {ports} {{ {body} y = MatMul(c, wo) }}", 23, **weights), **options)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share < 0.56


@pytest.mark.parametrize("options", [{"tp": 3}, {"tp": 2, "dp": 2}])
def test_fused_embeddings_are_split_by_vocabulary(options):
    source = model(
        """g (int32[b,s] ids, int32[b,s] kinds) => (float[b,s,8] y) {
            y, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, types, g, g)
        }""",
        words=(100, 8),
        places=(4, 8),
        types=(2, 8),
        g=(8,),
    )
    sharded = shard(source, feeds_for(source, ids=[[0, 99, 34], [33, 50, 49]], kinds=[[0, 1, 1], [1, 0, 0]]), **options)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share < 0.55
