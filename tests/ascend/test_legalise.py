"""Each graph is exported, checked against ATC's rules, and run from its segments against the source model."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.ascend.helpers import assert_legal_and_equal, export, model, nodes, normal, segments

pytestmark = pytest.mark.filterwarnings("ignore:.*no AI Core kernel")

NORM = {"g": normal(8), "b": normal(8, seed=1)}
QKV = {"w": normal(8, 24), "b": normal(24)}
TABLES = {"c": normal(16, 2), "s": normal(16, 2, seed=1)}
MASK = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
POSITIONS = np.array([[0, 1, 2], [7, 5, 9]])
PACKED = np.random.default_rng(0).integers(0, 256, (6, 3, 8), np.uint8)
X = "g (float[2,3,8] x) => (float[?,?,?] y)"
IMAGE = "g (float[1,2,5,6] x) => (float[?,?,?,?] y)"
MATRIX = "g (float[2,3,8] x) => (float[?,?] y)"


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


CASES = {
    "gelu": (20, X + "{ y = Gelu(x) }", {}),
    "gelu tanh": (20, X + '{ y = Gelu<approximate="tanh">(x) }', {}),
    "rms norm": (23, X + "{ y = RMSNormalization(x, g) }", NORM),
    "group norm": (21, IMAGE + "{ t = GroupNormalization<num_groups=2>(x, g, g) y = Relu(t) }", {"g": normal(2)}),
    "attention": (23, X + "{ y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, x, x) }", {}),
    "rotary": (23, X + "{ y = RotaryEmbedding<num_heads=2>(x, c, s, p) }", TABLES | {"p": POSITIONS}),
    "swish": (24, X + "{ y = Swish(x) }", {}),
    "layer norm without bias": (17, X + "{ y = LayerNormalization(x, g) }", NORM),
    "layer norm's statistics": (17, X + "{ t, m = LayerNormalization(x, g, b) y = Add(t, m) }", NORM),
    "old softmax flattens": (11, X + "{ y = Softmax<axis=1>(x) }", {}),
    "new softmax does not": (13, X + "{ y = Softmax<axis=1>(x) }", {}),
    "old slice, clip, pad": (
        9,
        X
        + """{ s = Slice<starts=[1], ends=[7], axes=[2]>(x) c = Clip<min=-0.5>(s)
                 y = Pad<pads=[0,1,0,0,0,2], value=3.0>(c) }""",
        {},
    ),
    "old top k": (9, X + "{ y, i = TopK<k=2>(x) }", {}),
    "pad with axes": (18, X + '{ y = Pad(x, p, "", a) }', {"p": ints(1, 2), "a": ints(-1)}),
    "uneven split": (18, X + "{ a, b, y = Split<axis=2, num_outputs=3>(x) }", {}),
    "transpose without perm": (17, X + "{ y = Transpose(x) }", {}),
    "clip without bounds": (17, X + "{ y = Clip(x) }", {}),
    "reduce all": (17, X + "{ y = ReduceSum(x) }", {}),
    "reduce nothing": (18, X + "{ y = ReduceL1<noop_with_empty_axes=1>(x) }", {}),
    "reduce booleans": (20, X + "{ p = Less(x, g) m = ReduceMin(p, a) y = Cast<to=1>(m) }", NORM | {"a": ints(0)}),
    "last of equal maxima": (
        17,
        X + "{ s = Sign(x) i = ArgMax<axis=2, select_last_index=1>(s) y = Cast<to=1>(i) }",
        {},
    ),
    "gemm alpha": (17, "g (float[3,8] x) => (float[?,?] y) { y = Gemm<alpha=0.5>(x, w) }", QKV),
    "batched gather": (17, MATRIX + "{ y = GatherND<batch_dims=1>(x, i) }", {"i": np.array([[2], [0]])}),
    "dropout": (17, X + "{ y = Dropout(x) }", {}),
    "conv defaults": (17, IMAGE + "{ y = Conv(x, w) }", {"w": normal(3, 2, 2, 3)}),
    "conv same": (17, IMAGE + '{ y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w) }', {"w": normal(3, 2, 2, 3)}),
    "conv transpose": (17, IMAGE + "{ y = ConvTranspose(x, w) }", {"w": normal(2, 3, 2, 3)}),
    "overhanging pool": (
        17,
        IMAGE + "{ y = MaxPool<kernel_shape=[4,4], strides=[3,3], pads=[1,0,0,0], ceil_mode=1>(x) }",
        {},
    ),
    "unused indices": (17, IMAGE + "{ y, i = MaxPool<kernel_shape=[2,2], storage_order=1>(x) }", {}),
    "nearest, doubled": (17, IMAGE + '{ y = Resize(x, "", s) }', {"s": floats(1, 1, 2, 2)}),
    "nearest, ceil": (17, IMAGE + '{ y = Resize<nearest_mode="ceil">(x, "", "", s) }', {"s": ints(1, 2, 7, 4)}),
    "linear with axes": (18, IMAGE + '{ y = Resize<mode="linear", axes=[3,2]>(x, "", s) }', {"s": floats(1.7, 2)}),
    "upsample": (9, IMAGE + '{ y = Upsample<mode="linear">(x, s) }', {"s": floats(1, 1, 2, 3)}),
    "dequantised weight": (
        21,
        X + "{ w = DequantizeLinear(q, s) y = MatMul(x, w) }",
        {"q": (normal(8, 300) * 3).clip(-7, 7).astype(ml_dtypes.int4), "s": np.array(0.1, np.float32)},
    ),
    "if": (
        20,
        X
        + """{ total = ReduceSum<keepdims=0>(x) c = Greater(total, z)
                 y = If<then_branch = a () => (float[2,3,8] t) { t = Gelu(x) },
                        else_branch = b () => (float[2,3,8] t) { u = Gelu(x) t = Add(u, w) }>(c) }""",
        {"z": np.array(0, np.float32), "w": normal(3, 8)},
    ),
    "fused gelus": (
        11,
        X
        + """{ t = com.microsoft.BiasGelu(x, b) u = com.microsoft.FastGelu(t, g) v = com.microsoft.Gelu(u)
                 y = com.microsoft.QuickGelu(v) }""",
        NORM,
    ),
    "fused skip": (
        11,
        X + '{ r = Relu(x) n, "", "", t = com.microsoft.SkipLayerNormalization(x, r, g, b, g) y = Add(n, t) }',
        NORM,
    ),
    "fused rms": (
        14,
        X + "{ n = SimplifiedLayerNormalization(x, g) y = com.microsoft.SkipSimplifiedLayerNormalization(x, n, b) }",
        NORM,
    ),
    "fused matmul": (17, X + "{ y = com.microsoft.FusedMatMul<transB=1, alpha=0.3>(x, x) }", {}),
    "fused gemm": (
        17,
        """g (float[8,3] x) => (float[?,?] y) {
           y = com.microsoft.FusedGemm<transA=1, alpha=0.5, beta=2.0, activation="LeakyRelu", activation_alpha=0.3>(
               x, w, b) }""",
        QKV,
    ),
    "fused conv": (
        17,
        IMAGE
        + """{ t = com.microsoft.FusedConv<activation="Clip", activation_params=[-1.0, 2.0], pads=[1,1,1,1]>(x, w, b, x)
               y = com.microsoft.FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(t, w) }""",
        {"w": normal(2, 2, 3, 3), "b": normal(2)},
    ),
    "fused embedding": (
        11,
        """g (int32[2,3] x) => (float[?,?,?] y) {
           e, n = com.microsoft.EmbedLayerNormalization(x, m, words, places, kinds, g, b, m)
           y = com.microsoft.Attention<num_heads=2>(e, w, bias, n) }""",
        NORM
        | {"words": normal(9, 8), "places": normal(5, 8), "kinds": normal(2, 8), "m": MASK}
        | {"w": QKV["w"], "bias": QKV["b"]},
    ),
    "fused attention": (
        11,
        X + "{ y = com.microsoft.Attention<num_heads=2, unidirectional=1, scale=0.2>(x, w, b, m) }",
        QKV | {"m": MASK},
    ),
    "fused multi-head": (
        17,
        X
        + """{ r = Relu(x)
               y, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, r, x, b, "", "", p, p) }""",
        QKV | {"p": normal(2, 2, 4, 4)},
    ),
    "fused rotary": (17, X + "{ y = com.microsoft.RotaryEmbedding(x, p, c, s) }", TABLES | {"p": POSITIONS}),
    "fused rotary, partial": (
        17,
        X + "{ y = com.microsoft.RotaryEmbedding<interleaved=1, num_heads=1, rotary_embedding_dim=4>(x, p, c, s) }",
        TABLES | {"p": ints(5)},
    ),
    "four-bit weights": (
        17,
        """g (float[2,40] x) => (float[?,?] y) {
           y = com.microsoft.MatMulNBits<K=40, N=6, bits=4, block_size=16>(x, q, s, z) }""",
        {"q": PACKED, "s": normal(18), "z": PACKED[:, 0, :2].ravel()},
    ),
}


@pytest.mark.parametrize(
    ("name", "opset"),
    [(name, opset) for name in CASES for opset in (11, 17)] + [(name, 18) for name in CASES if "reduce" in name],
)
def test_a_graph_keeps_its_results(tmp_path, name, opset):
    source_opset, text, weights = CASES[name]
    package = assert_legal_and_equal(tmp_path, model(text, source_opset, **weights), opset=opset)
    assert {segment.opset_import[0].version for segment in segments(package)} == {opset}


def test_shapes_and_masks_are_folded(tmp_path):
    text = """g (float[N,N] x) => (float[N,N] y) {
        shape = Shape(x)
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        mask = Trilu(ones)
        y = Mul(x, mask) }"""
    package = assert_legal_and_equal(tmp_path, model(text), dim={"N": 40})
    assert [node.op_type for node in nodes(package)] == ["Mul"]


def test_a_huge_constant_is_left_to_be_computed(tmp_path):
    text = "g (float[1] x) => (float[5000,5000] y) { big = Expand(one, shape) y = Add(big, x) }"
    package = export(tmp_path, [model(text, one=floats(1), shape=ints(5000, 5000))])
    assert [node.op_type for node in nodes(package)] == ["Expand", "Add"]


def test_empty_tensors_and_constant_outputs_stay_out_of_segments(tmp_path):
    text = """g (float[2,P] past, float[2,3] x) => (float[2,?] y, float[2,P] none, float[8] c, float[2,3] x) {
        none = Relu(past)
        c = Neg(g)
        joined = Concat<axis=1>(none, x)
        y = Exp(joined) }"""
    package = assert_legal_and_equal(tmp_path, model(text, **NORM), dim={"P": 0})
    assert [[info.name for info in segment.graph.input] for segment in segments(package)] == [["input0"]]


def test_names_that_would_break_atc_are_replaced(tmp_path):
    source = model('g (float[4] "a:b;c") => (float[4] y) { t = Relu("a:b;c") y = Neg(t) }')
    for node in source.graph.node:
        node.name = "a:b;c"
    source.graph.node[0].name = "$(reboot)"
    package = assert_legal_and_equal(tmp_path, source)
    assert "reboot" not in (package / "build.sh").read_text()


def test_each_large_weight_has_a_file_of_its_own(tmp_path):
    source = model(X + "{ t = MatMul(x, v) y = MatMul(t, w) }", v=normal(8, 200), w=normal(200, 9))
    package = assert_legal_and_equal(tmp_path, source)
    (path,) = package.glob("segments/*.onnx")
    stored = [tensor.external_data[0].value for tensor in onnx.load(path, load_external_data=False).graph.initializer]
    assert sorted((path.parent / location).stat().st_size for location in stored) == [8 * 200 * 4, 200 * 9 * 4]
