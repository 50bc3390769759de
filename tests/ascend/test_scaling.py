"""A float32 model gives its results on a chip whose products take only float16, with no flag."""

import re

import numpy as np
import onnxruntime as ort
import pytest

import specc
from specc.ascend.legalise.magnitudes import Magnitudes
from specc.passes.load import load_graph
from specc.source.model import Source
from specc.verification.equal import gap
from tests.ascend.helpers import compiled, model, nodes, normal, ops
from tests.ascend.test_float16 import P3, kept

pytestmark = pytest.mark.filterwarnings("ignore:float16 first", "ignore:.*constant beyond", "ignore:HCCL joins")

f32 = np.float32


def source_results(source, feeds):
    return ort.InferenceSession(source.SerializeToString()).run(None, feeds)


BROKEN = {
    "a mask's constant": (
        """(float[2,4] x, float[2,4] m) => (float[2,4] y) { n = Sub(one, m)  k = Mul(n, least)  s = Add(x, k)
            y = Softmax(s) }""",
        {"one": f32(1), "least": np.finfo(f32).min},
        {"x": normal(2, 4) + f32([0, 0, 0, 1e5]), "m": f32([[1, 1, 1, 0]] * 2)},
    ),
    "a clamp": (
        "(float[4] x) => (float[4] y) { c = Clip(x, least)  y = Log(c) }",
        {"least": f32(1e-10)},
        {"x": f32([0, 1e-9, 1e-3, 1])},
    ),
    "class offsets": (
        """(float[4,4] boxes, float[4,80] s) => (float[4,2] y) { c = ArgMax<axis=1>(s)  f = Cast<to=1>(c)  o = Mul(f, k)
            r = Reshape(o, column)  b = Add(boxes, r)  low, high = Split<axis=1>(b)  y = Sub(high, low) }""",
        {"k": f32(7680), "column": np.array([4, 1])},
        {"boxes": np.arange(16, dtype=f32).reshape(4, 4) ** 2, "s": normal(4, 80)},
    ),
    "large activations": (
        """(float[4,16] x) => (float[4,16] y) { a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, w)
            y = LayerNormalization(b, g) }""",
        {"w": 200 * normal(16, 16), "g": np.ones(16, f32)},
        {"x": normal(4, 16)},
    ),
    "large weights": (
        "(float[4,16] x) => (float[4,16] y) { t = Tanh(x)  y = MatMul(t, w) }",
        {"w": 1e6 * normal(16, 16)},
        {"x": normal(4, 16)},
    ),
    "small weights": (
        "(float[4,16] x) => (float[4,16] y) { t = Tanh(x)  a = MatMul(t, w)  y = LpNormalization(a) }",
        {"w": 1e-8 * normal(16, 16)},
        {"x": normal(4, 16)},
    ),
    "an offset after a product": (
        "(float[4,16] x) => (float[4,16] y) { t = Tanh(x)  a = MatMul(t, w)  b = Add(a, k)  y = Sub(b, k) }",
        {"w": normal(16, 16), "k": np.full(16, 2e4, f32)},
        {"x": normal(4, 16)},
    ),
    "an LSTM's input": (
        """(float[3,2,8] x) => (float[3,2,2,4] y) { y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }""",
        {"w": 1e-6 * normal(2, 16, 8), "r": normal(2, 16, 4, seed=1)},
        {"x": 1e7 * normal(3, 2, 8)},
    ),
    "a GRU's saturated gates": (
        "(float[3,2,8] x) => (float[3,1,2,4] y) { y = GRU<hidden_size=4, linear_before_reset=1>(x, w, r) }",
        {"w": normal(1, 12, 8), "r": normal(1, 12, 4, seed=1)},
        {"x": normal(3, 2, 8) * f32([[1], [1e9]])},
    ),
    "a branch": (
        """(float[4,16] x, bool c) => (float[4,16] y) { y = If(c) <
            then_branch = a () => (float[4,16] p) { m = MatMul(x, w)  p = Mul(m, m) },
            else_branch = b () => (float[4,16] q) { q = Neg(x) }> }""",
        {"w": normal(16, 16)},
        {"x": 1e5 * normal(4, 16), "c": np.array(True)},
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_what_plain_float16_breaks_is_right_by_default(tmp_path, name):
    text, weights, feeds = BROKEN[name]
    source = model(f"g {text}", **weights)
    assert specc.verify(compiled(tmp_path, source, soc=P3).path, source, feeds).error < 2e-3
    with pytest.raises(specc.SpeccError, match="differs"):
        specc.verify(compiled(tmp_path, source, soc=P3, precision="fp16").path, source, feeds)


NARROWED = [
    ("MatMul(x, w)", (3, 4, 8), {"w": (8, 5)}),
    ("MatMul(w, x)", (8, 5), {"w": (2, 4, 8)}),
    ("MatMul(x, w)", (8,), {"w": (8, 5)}),
    ("MatMul(x, x)", (2, 6, 6), {}),
    ("Gemm<transA=1, transB=1, alpha=0.5, beta=-2.0>(x, w, b)", (8, 4), {"w": (5, 8), "b": (5,)}),
    ("Gemm<transB=1>(x, x)", (4, 8), {}),
    ('Einsum<equation="b...d,de->b...e">(x, w)', (2, 3, 8), {"w": (8, 5)}),
    ('Einsum<equation="qd,kd->qk">(x, x)', (3, 8), {}),
    ("Conv<group=2, pads=[1,1,1,1]>(x, w, b)", (2, 4, 5, 5), {"w": (6, 2, 3, 3), "b": (6,)}),
    ("Conv(x, w)", (2, 4, 9), {"w": (6, 4, 3)}),
    ("ConvTranspose<strides=[2,2]>(x, w, b)", (2, 4, 3, 3), {"w": (4, 3, 2, 2), "b": (3,)}),
    ("MaxPool<kernel_shape=[2,2]>(x)", (2, 2, 4, 4), {}),
    ("AveragePool<kernel_shape=[2,2]>(x)", (2, 2, 4, 4), {}),
]


@pytest.mark.parametrize(("call", "shape", "weights"), NARROWED, ids=[call for call, *_ in NARROWED])
def test_a_node_that_takes_only_float16_is_scaled_at_any_magnitude(tmp_path, call, shape, weights):
    arrays = {name: normal(*dims) for name, dims in weights.items()}
    source = model(f"g (float{list(shape)} x) => (y) {{ [narrow] y = {call} }}", **arrays)
    package = compiled(tmp_path, source, soc=P3).path
    names = set(next(package.glob("segments/*.keep")).read_text().split())
    assert [node.name in names for node in nodes(package) if node.op_type == re.match(r"\w+", call)[0]] == [False]
    session = specc.Session(package)
    for magnitude in (1e-9, 1, 1e9):
        feeds = {"x": f32(magnitude) * normal(*shape)}
        assert specc.verify(package, source, feeds).error < 2e-3
        assert not gap(session.run(None, feeds), source_results(source, feeds), 1e-5).cause
    zeros = {"x": np.zeros(shape, f32)}
    assert not gap(session.run(None, zeros), source_results(source, zeros), 1e-5).cause


def test_a_huge_row_does_not_cost_its_neighbour_any_digits(tmp_path):
    source = model("g (float[2,8] x) => (float[2,8] y) { a = MatMul(x, w)  y = LpNormalization(a) }", w=normal(8, 8))
    feeds = {"x": normal(2, 8) * f32([[1e12], [1e-6]])}
    assert specc.verify(compiled(tmp_path, source, soc=P3).path, source, feeds).error < 2e-3


NORMS = [
    "n = LayerNormalization(x, g, b)",
    "p = Pow(x, two)  m = ReduceMean<axes=[-1]>(p)  e = Add(m, eps)  r = Sqrt(e)  d = Div(x, r)  n = Mul(d, g)",
    "p = Mul(x, x)  m = ReduceMean<axes=[-1]>(p)  r = Sqrt(m)  i = Reciprocal(r)  d = Mul(i, x)  n = Add(d, b)",
]
LAYER = {"g": normal(64), "b": normal(64, seed=1), "w": normal(64, 64), "two": f32(2), "eps": f32(1e-6)}


@pytest.mark.parametrize("norm", NORMS)
def test_a_product_after_a_norm_needs_no_scaling(tmp_path, norm):
    text = (
        f"g (float[4,64] x) => (float[4,64] y) {{ {norm}  a = MatMul(n, w)  [bias] c = Add(a, b)  [act] y = Relu(c) }}"
    )
    source = model(text, **LAYER)
    package = compiled(tmp_path, source, soc=P3).path
    assert "Abs" not in ops(package)
    assert not {"bias", "act"} & set(kept(package))  # ATC would fuse them into the product, and keep that too
    assert specc.verify(package, source, {"x": 1e9 * normal(4, 64)}).error < 2e-3


@pytest.mark.parametrize("norm", NORMS)
def test_no_input_exceeds_a_proved_bound(norm):
    source = model(f"g (float[128,64] x) => (float[128,64] y) {{ {norm}  y = MatMul(n, w) }}", **LAYER)
    graph = load_graph(Source(source))
    worst = np.concatenate([(LAYER["w"] * LAYER["g"][:, None]).T, LAYER["w"].T])  # rows along the weight's columns
    reached = np.abs(source_results(source, {"x": 1e6 * worst})[0]).max()
    assert reached <= Magnitudes(graph).peak(graph.outputs[0]) <= 5 * reached


@pytest.mark.parametrize(
    "norm",
    [
        "p = Pow(x, two)  m = ReduceMean<axes=[0]>(p)  r = Sqrt(m)  n = Div(x, r)",
        "p = Pow(x, two)  m = ReduceMean<axes=[-1]>(p)  r = Sqrt(m)  n = Mul(x, r)",
        "p = Pow(x, two)  m = ReduceMean<axes=[-1]>(p)  n = Div(x, m)",
        "p = Pow(x, two)  m = ReduceMean<axes=[-1]>(p)  e = Sub(m, eps)  r = Sqrt(e)  n = Div(x, r)",
    ],
)
def test_what_only_resembles_a_norm_proves_nothing(norm):
    graph = load_graph(Source(model(f"g (float[128,64] x) => (float[128,64] n) {{ {norm} }}", **LAYER)))
    assert Magnitudes(graph).peak(graph.outputs[0]) == np.inf


def test_the_peaks_of_a_heat_map_are_found_exactly(tmp_path):
    text = """g (float[1,1,8,8] x) => (bool[1,1,8,8] y) { s = Sigmoid(x)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(s)  y = Equal(p, s) }"""
    with pytest.warns(specc.SpeccWarning, match="compared with its own operand"):
        package = compiled(tmp_path, source := model(text), soc=P3).path
    assert specc.verify(package, source).error == 0


def test_minilm_verifies_in_the_310p_s_precision(tmp_path, minilm):
    dims = {"batch_size": 2, "sequence_length": 16}
    proof = specc.verify(compiled(tmp_path, minilm, {"tp": 2}, soc=P3, dim=dims).path, minilm)
    assert (proof.tolerance, 1e-4 < proof.error < 3e-3) == (1e-2, True)


def test_a_product_of_integers_that_stay_integers_is_exact(tmp_path):
    codes = np.random.default_rng(0).integers(200, 256, size=(2, 512, 4), dtype=np.uint8)
    source = model("g (uint8[4,512] x) => (int32[4,4] y) { p = MatMulInteger(x, w)  y = Neg(p) }", w=codes[0])
    with pytest.warns(specc.SpeccWarning, match="would round them"):
        package = compiled(tmp_path, source, soc=P3).path
    assert specc.verify(package, source, {"x": codes[1].T}).error == 0


def test_a_node_whose_results_differ_in_rank_is_bounded(tmp_path):
    text = "g (float[3,5] x, int64[3] t) => (float y, float[3,5] p) { y, p = SoftmaxCrossEntropyLoss(x, t) }"
    assert specc.verify(compiled(tmp_path, source := model(text), soc=P3).path, source).error < 2e-3
