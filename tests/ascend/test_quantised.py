"""Quantised operators and experts become plain ones with static shapes, and their weights stay small."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import specc
from tests.ascend.helpers import assert_legal_and_equal, compiled, model, normal, ops, segments

pytestmark = pytest.mark.filterwarnings("ignore:.*no AI Core kernel")


def codes(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.float32(0.01 + np.abs(normal(*shape)) / 50)


def stored_bytes(package):
    return sum(path.stat().st_size for path in package.glob("segments/**/*") if path.is_file())


S8, S4 = {"dtype": np.int8, "low": -64, "high": 64}, {"dtype": ml_dtypes.int4, "low": -8, "high": 8}
PAIR = {"s": np.float32(0.05), "z": np.uint8(120)}
N_BITS = "y = com.microsoft.MatMulNBits<K={}, N=256, bits={}, block_size=32>(x, w, s{})"
WEIGHTS = {
    "int8": ("v = DequantizeLinear<axis=1>(w, s) y = MatMul(x, v)", {"w": codes(256, 256, **S8), "s": scales(256)}),
    "int4 in blocks": (
        "v = DequantizeLinear<axis=0, block_size=32>(w, s, z) y = MatMul(x, v)",
        {"w": codes(256, 256, **S4), "s": scales(8, 256), "z": codes(8, 256, **S4)},
    ),
    "uneven blocks": (
        "v = DequantizeLinear<axis=1, block_size=96>(w, s) y = MatMul(x, v)",
        {"w": codes(256, 256, **S8), "s": scales(256, 3)},
    ),
    "a Cast": ("f = Cast<to=1>(w) v = Mul(f, s) y = MatMul(x, v)", {"w": codes(256, 256, **S8), "s": scales(256)}),
    "4 bits": (N_BITS.format(256, 4, ""), {"w": codes(256, 8, 16), "s": scales(256, 8)}),
    "8 bits": (N_BITS.format(256, 8, ", z"), {"w": codes(256, 8, 32), "s": scales(256, 8), "z": codes(256, 8)}),
    "2 bits": (N_BITS.format(256, 2, ""), {"w": codes(256, 8, 8), "s": scales(2048)}),
    "a short block": (
        "t = Slice(x, zero, end, one) " + N_BITS.format(210, 4, ', z, "", b').replace("(x", "(t"),
        {"w": codes(256, 7, 16), "s": scales(256, 7), "z": codes(256, 4), "b": normal(256)}
        | {"zero": np.array([0]), "end": np.array([210]), "one": np.array([1])},
    ),
    "dynamic": (
        "q, a, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to=1>(i) y = Mul(f, a)",
        {"w": codes(256, 256, **S8)},
    ),
    "fused dynamic": (
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)",
        {"w": codes(256, 256, **S8), "s": scales(256)},
    ),
    "to float": (
        "q, a, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, w, a, s, z)",
        {"w": codes(256, 256, **S8), "s": scales(256)},
    ),
    "QLinear": (
        "q = QuantizeLinear(x, s, z) p = QLinearMatMul(q, s, z, w, t, o, u, z) y = DequantizeLinear(p, u, z)",
        {"w": codes(256, 256, **S8), "t": np.float32(0.01), "o": np.int8(0), "u": np.float32(0.2)} | PAIR,
    ),
}


@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend310P3"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_quantised_weight_is_a_small_input(tmp_path, name, soc):
    text, weights = WEIGHTS[name]
    source = model(f"g (float[3,256] x) => (float[3,256] y) {{ {text} }}", 21, **weights)
    in_float16 = 2e-2 if name == "QLinear" else 2e-3  # a result's code may round the other way
    package = assert_legal_and_equal(tmp_path, source, tolerance=in_float16 if "310" in soc else 1e-5, soc=soc)
    assert stored_bytes(package) < 1.15 * source.ByteSize()
    (segment,) = package.glob("segments/*.onnx")
    assert max(np.prod(it.dims) for it in onnx.load(segment).graph.initializer or [onnx.TensorProto()]) < 4096


@pytest.mark.parametrize("kind", ["packed", "int4"])
def test_a_quantised_table_is_looked_up_before_it_is_unpacked(tmp_path, kind):
    text = "g (int64[2,3] i) => (float[2,3,64] y) { y = com.microsoft.GatherBlockQuantized<block_size=32>(w, i, s, z) }"
    weights = (
        {"w": codes(50, 32), "z": codes(50, 1)}
        if kind == "packed"
        else {"w": codes(50, 64, **S4), "z": codes(50, 2, **S4)}
    )
    assert_legal_and_equal(
        tmp_path, model(text, 21, s=scales(50, 2), **weights), {"i": np.array([[0, 49, -1], [7, 7, 20]])}
    )


def test_a_weight_is_dequantised_in_the_segment_that_uses_it(tmp_path):
    text = """g (float[2,64] x) => (float[2,64] y) { a = DequantizeLinear(w0, s) b = DequantizeLinear(w1, s)
        c = DequantizeLinear(w2, s) d = DequantizeLinear(w3, s)
        t = MatMul(x, a) r = Relu(t) u = MatMul(r, b) v = MatMul(u, c) e = Relu(v) y = MatMul(e, d) }"""
    shapes = [(64, 128), (128, 64), (64, 256), (256, 64)]
    source = model(text, s=np.float32(0.01), **{f"w{n}": codes(*shape, **S8) for n, shape in enumerate(shapes)})
    package = compiled(tmp_path, source, {"tp": 2}).path
    assert {
        tuple(dim.dim_value for dim in it.type.tensor_type.shape.dim)
        for each in segments(package)
        for it in each.graph.output
    } == {(2, 64)}
    assert specc.verify(package, source).error < 1e-5


@pytest.mark.parametrize(
    "text",
    [
        "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear<axis=0>(w, t) "
        "y = Conv<pads=[1,1,1,1]>(d, v)",
        "q = QuantizeLinear(x, s, z) i = ConvInteger<pads=[1,1,1,1]>(q, u, z, z) y = Cast<to=1>(i)",
        "q = QuantizeLinear(x, s, z) p = QLinearConv<pads=[1,1,1,1]>(q, s, z, w, t, o, s, z, b) "
        "y = DequantizeLinear(p, s, z)",
    ],
    ids=["QDQ", "integer", "QLinear"],
)
def test_a_quantised_convolution_has_a_constant_kernel(tmp_path, text):
    weights = {"w": codes(4, 3, 3, 3, **S8), "u": codes(4, 3, 3, 3), "t": scales(4) / 9, "o": np.zeros(4, np.int8)}
    source = model(
        f"g (float[1,3,6,6] x) => (float[1,4,6,6] y) {{ {text} }}", b=codes(4, dtype=np.int32), **weights | PAIR
    )
    (segment,) = segments(assert_legal_and_equal(tmp_path, source))
    (conv,) = (node for node in segment.graph.node if node.op_type == "Conv")
    assert conv.input[1] in {tensor.name for tensor in segment.graph.initializer}


def experts(tokens, op, attributes, fusion=1):
    text = f"""g (float[{tokens},32] x) => (float[{tokens},32] y) {{ r = MatMul(x, router)
        y = com.microsoft.{op}<k=2, {attributes}>"""
    shapes = {"1": (8, 64 * fusion, 32), "2": (8, 32, 64)}
    weights = {"router": normal(32, 8), **{f"b{n}": normal(*shape[:2]) for n, shape in shapes.items()}}
    if op == "MoE":
        return model(
            text + "(x, r, w1, b1, w2, b2) }", **weights, **{f"w{n}": normal(*it) / 4 for n, it in shapes.items()}
        )
    for n, (*outer, length) in shapes.items():
        weights |= {
            f"w{n}": codes(*outer, length // 2),
            f"s{n}": scales(*outer, *[length // 16] * ("block" in attributes)),
        }
    return model(text + "(x, r, w1, s1, b1, w2, s2, b2) }", **weights)


SWIGLU = 'activation_type="swiglu", swiglu_fusion=1, swiglu_limit=2.0, activation_alpha=1.7, activation_beta=1.0'


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "arguments",
    [
        *(("MoE", f'activation_type="{name}"') for name in ("relu", "gelu", "silu", "identity")),
        ("MoE", f"{SWIGLU}, normalize_routing_weights=1", 2),
        ("QMoE", SWIGLU, 2),
        ("QMoE", f"{SWIGLU}, block_size=16, normalize_routing_weights=1", 2),
    ],
    ids=str,
)
def test_fused_experts(tmp_path, tokens, arguments):
    assert_legal_and_equal(tmp_path, experts(tokens, *arguments), {"x": normal(tokens, 32)})


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
def test_experts_that_are_dealt_to_ranks(tmp_path, op):
    source = experts(5, op, f"{SWIGLU}, normalize_routing_weights=1", 2)
    exported = compiled(tmp_path, source, {"spec": {"mesh": {"ep": 2}, "tensors": {"w1": ["ep", None, None]}}})
    assert (exported.on_host, exported.collectives) == (0, 1)
    assert specc.verify(exported.path, source).error < 1e-5


LOOPED = """g (float[6,8] x) => (float[6,8] y) { first = Gather<axis=1>(x, origin) own = Greater(first, nothing)
    found = NonZero(own) rows = Transpose(found) taken = GatherND(x, rows) h = MatMul(taken, w) t = {}
    y = ScatterND(x, rows, t) }"""


@pytest.mark.parametrize(
    ("work", "is_static"), [("Tanh(h)", True), ("Softmax<axis=0>(h)", False), ("CumSum(h, origin)", False)]
)
@pytest.mark.filterwarnings("ignore:.*host")
def test_found_rows_are_made_static_only_if_they_are_independent(tmp_path, work, is_static):
    source = model(LOOPED.replace("{}", work), w=normal(8, 8), origin=np.array(0), nothing=np.float32(0))
    exported = compiled(tmp_path, source)
    assert ("MatMul" in ops(exported.path), exported.on_host) == (is_static, not is_static)
    assert specc.verify(exported.path, source, {"x": normal(6, 8)}).error < 1e-6


def test_a_float16_matrix_stays_small_where_its_product_is_summed_in_float32(tmp_path):
    source = model("g (float16[2,256] x) => (float16[2,64] y) { y = MatMul(x, w) }", w=np.float16(normal(256, 64)))
    package = compiled(tmp_path, source, {"spec": {"mesh": {"d": 2}, "tensors": {"x": [None, "d"]}}}).path
    assert stored_bytes(package) < 1.2 * 256 * 64 * 2
    assert specc.verify(package, source).outputs
