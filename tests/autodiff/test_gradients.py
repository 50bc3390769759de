"""Every rule against finite differences."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from specc.autodiff.rule import RULES
from specc.passes.load import load_graph
from tests.autodiff.helpers import differentiate, parse, runner

STEP = 0.01
LENGTHS = {"N": 3, "S": 4, "M": 3, "One": 1}


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


def labels(*values):
    return f"i = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def scalar(name, value):
    return f"{name} = Constant<value_float = {value}>()"


ANYWHERE = "Abs Atan Cos Cosh Elu Erf Exp Gelu HardSigmoid Identity LeakyRelu Mish Neg Relu Sigmoid Sin Sinh Softplus"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
INDICES = "i = Constant<value = int64[2,2] {2, 0, -1, 1}>()"
GROUPED = "q_num_heads = 2, kv_num_heads = 1"
MASK = "m = Constant<value = bool[2,3] {1, 0, 1, 0, 0, 0}>()"
ANGLES = "a = Constant<value = float[2,2] {0.3, 1, -2, 0.7}>()"
INDEX = "i = Constant<value = int64[1,2] {1, 0}>()"
HALF = f"{scalar('h', 0.3)} z = Mul(x, h)"
POSITIVE = f"{scalar('h', 0.5)} a = Abs(x) z = Add(a, h)"

# The operands, the nodes that make `y`, and the opset if it matters.
CASES = [
    *(("x[N,4]", f"y = {op}(x)") for op in f"{ANYWHERE} Softsign Tanh Softmax LogSoftmax Transpose".split()),
    *(("x[N,4]", f"{HALF} y = {op}(z)") for op in ("Acos", "Asin", "Tan")),
    *(("x[N,4]", f"{POSITIVE} y = {op}(z)") for op in ("Log", "Reciprocal", "Sqrt")),
    ("x[N,30]", "y = HardSwish(x)"),
    ("x[N,4]", "y = Celu(x)"),  # these have no rule, and are decomposed
    ("x[N,4] w[4]", "y = com.microsoft.BiasGelu(x, w)"),
    ("x[N,2,4] v[N,2,4] w[4]", "y = com.microsoft.SkipSimplifiedLayerNormalization(x, v, w)"),
    ("x[N,30]", "y = HardSigmoid<alpha = 0.5, beta = 0.25>(x)"),
    ("x[N,4]", "y = Swish<alpha = 1.5>(x)", 24),
    ("x[N,12]", 'y = Gelu<approximate = "tanh">(x)'),
    ("x[N,4]", "y = Elu<alpha = 0.5>(x)"),
    ("x[N,4]", "z = Cast<to = 11>(x) y = CastLike(z, x)"),
    ("x[N,4]", f"{scalar('lo', -0.2)} {scalar('hi', 0.3)} y = Clip(x, lo, hi)"),
    ("x[N,4]", "y = Dropout(x)"),
    ("x[N,4] w[4]", "y = PRelu(x, w)"),
    *(("x[N,1,4] w[S,1]", f"y = {op}(x, w)") for op in ("Add", "Sub", "Mul", "Max", "Min")),
    *(("x[N,4] w[] v[1,4]", f"y = {op}(x, w, v)") for op in ("Sum", "Mean", "Max")),
    ("x[N,4] w[M,4]", "y = Mul(x, w)"),
    ("x[N,4] w[One,4]", "y = Mul(x, w)"),
    ("x[4] w[N,1]", f"{POSITIVE} y = Div(w, z)"),
    ("x[4] w[N,1]", f"{POSITIVE} y = Pow(z, w)"),
    *(("x[N,4]", f"{scalar('e', power)} y = Pow(x, e)") for power in (0.0, 2.0, 3.0)),
    ("x[N,4]", "e = Constant<value_int = 3>() y = Pow(x, e)"),
    ("x[N,4] w[4]", "c = Less(x, w) y = Where(c, x, w)"),
    ("x[N,4]", "a = Mul(x, x) b = Tanh(a) c = Add(a, b) y = Mul(c, x)"),
    *(
        (shapes, "y = MatMul(x, w)")
        for shapes in (
            "x[N,4] w[4,2]",
            "x[N,S,2] w[2,3]",
            "x[N,1,2,3] w[2,3,2]",
            "x[2,4] w[N,4,2]",
            "x[4] w[N,4,2]",
            "x[N,2,4] w[4]",
            "x[4] w[4]",
        )
    ),
    ("x[N,4] w[4,2] b[2]", "y = Gemm<alpha = 0.5, beta = 2.0>(x, w, b)"),
    ("x[4,N] w[4,2] b[N,1]", "y = Gemm<transA = 1>(x, w, b)"),
    ("x[N,4] w[2,4]", "y = Gemm<transB = 1>(x, w)"),
    ("x[4,N] w[2,4]", "y = Gemm<transA = 1, transB = 1>(x, w)"),
    ("x[N,2,4] w[N,4,2]", 'y = Einsum<equation = "...ij,...jk->...ik">(x, w)'),
    ("x[N,2,4] w[1,4,2]", 'y = Einsum<equation = "bij,bjk->bk">(x, w)'),
    ("x[N,2] w[2,4] v[4]", 'y = Einsum<equation = "ij,jk,k">(x, w, v)'),
    ("x[N,S,2]", f"{ints('s', 0, -1)} y = Reshape(x, s)"),
    ("x[N,S,2]", "y = Flatten<axis = 2>(x)"),
    ("x[N,1,2]", f"{ints('a', 1)} z = Squeeze(x, a) {ints('b', 0, 3)} y = Unsqueeze(z, b)"),
    ("x[N,S,2]", "y = Transpose<perm = [1, 2, 0]>(x)"),
    ("x[N,1]", f"{ints('s', 2, 1, 4)} y = Expand(x, s)"),
    ("x[N,2]", f"{ints('r', 2, 3)} y = Tile(x, r)"),
    ("x[N,S] w[N,2]", "y = Concat<axis = -1>(x, w, x)"),
    ("x[N,6]", "a, b, c = Split<axis = 1, num_outputs = 3>(x) y = Mul(a, c)"),
    *(
        (shape, f"{ints('b', start)} {ints('e', stop)} {ints('a', 1)} {ints('s', step)} y = Slice(x, b, e, a, s)")
        for shape, start, stop, step in (
            ("x[N,7]", 2, 5, 1),
            ("x[N,7]", 1, 99, 2),
            ("x[N,7]", 0, 7, 3),
            ("x[N,7]", -2, 0, -2),
            ("x[N,S]", 1, 2**63 - 1, 1),
            ("x[N,S]", 0, -1, 2),
            ("x[N,S]", -1, -(2**63), -1),
        )
    ),
    ("x[N,4]", f"{ints('p', 1, -1, 0, 2)} {scalar('v', 3.0)} y = Pad(x, p, v)"),
    ("x[N,4]", "k = Constant<value_int = 1>() y = Trilu<upper = 0>(x, k)"),
    ("x[3,S]", f"{INDICES} y = Gather(x, i)"),
    ("x[N,3,2]", f"{INDICES} y = Gather<axis = 1>(x, i)"),
    ("x[N,S,2]", "i = Constant<value = int32 {1}>() y = Gather<axis = 1>(x, i)"),
    ("x[2,3]", f"{INDICES} y = GatherElements<axis = 1>(x, i)"),
    ("x[3,2,S]", f"{INDICES} y = GatherND(x, i)"),
    *(
        (shapes, f'{INDICES} y = {op}reduction = "{reduction}">(x, i, u)')
        for shapes, op in (("x[2,3] u[2,2]", "ScatterElements<axis = 1, "), ("x[3,2,S] u[2,S]", "ScatterND<"))
        for reduction in ("add", "none")
    ),
    ("x[N,5]", f"{ints('k', 2)} y, i = TopK(x, k)"),
    *(("x[N,2,2]", f"{ints('a', 0, -1)} y = Reduce{op}<keepdims = 0>(x, a)") for op in REDUCTIONS.split()),
    ("x[N,S]", "y = ReduceMean(x)"),
    ("x[N,S]", "y = ReduceMean<axes = [1]>(x)", 11),
    ("x[N,2,3]", "y = Softmax<axis = 1>(x)", 11),
    ("x[N,3]", "z = Relu(x) " + ints("a", 1) + " y = ReduceProd(z, a)"),
    *(("x[N,2,2,2]", f"y = Global{op}Pool(x)") for op in ("Average", "Max")),
    ("x[N,S]", "a = Constant<value_int = 1>() y = CumSum<exclusive = 1>(x, a)"),
    *(
        ("x[3,4]", f"{labels(1, -1, 3)} w = Constant<value_floats = [1.0, 2.0, 3.0, 0.5]>() y = {op}<{how}>(x, i, w)")
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for how in (f'ignore_index = -1, reduction = "{mode}"' for mode in ("mean", "sum", "none"))
    ),
    ("x[2,3,2]", "i = Constant<value = int64[2,2] {2, 0, 1, 1}>() y = SoftmaxCrossEntropyLoss(x, i)"),
    ("x[N,2,4] w[4] b[4]", "y = LayerNormalization(x, w, b)"),
    ("x[N,2,4] w[2,4]", "y = LayerNormalization<axis = 1, epsilon = 0.1>(x, w)"),
    ("x[N,2,4] w[4]", "y = RMSNormalization(x, w)", 23),
    ("x[N,2,4] w[2] b[2]", "y = InstanceNormalization(x, w, b)"),
    ("x[N,4,3] w[4] b[4]", "y = GroupNormalization<num_groups = 2>(x, w, b)"),
    *(
        ("x[N,2,3] w[2] b[2]", f"m = Constant<value_floats = [0.5, 2.0]>() v = Mul(m, m) {call}(x, w, b, m, v)")
        for call in ("y = BatchNormalization", "y, p, q = BatchNormalization<training_mode = 1>")
    ),
    *(
        (shapes, f"y = Conv{attributes}(x, w, b)")
        for shapes, attributes in (
            ("x[N,2,4,3] w[3,2,3,2] b[3]", "<pads = [1, 0, 1, 2]>"),
            ("x[N,1,6,5] w[2,1,3,2] b[2]", "<strides = [2, 2]>"),
            ("x[N,4,7] w[6,2,2] b[6]", "<group = 2, dilations = [2], strides = [3], pads = [1, 1]>"),
            ("x[N,1,4,5] w[1,1,3,2] b[1]", '<auto_pad = "SAME_LOWER", strides = [2, 1]>'),
        )
    ),
    (
        "x[N,2,3] w[2,2,3] b[4]",
        "y = ConvTranspose<group = 2, strides = [2], pads = [1, 0], output_padding = [1]>(x, w, b)",
    ),
    ("x[N,1,3] w[1,2,3]", 'y = ConvTranspose<strides = [2], auto_pad = "SAME_UPPER">(x, w)'),
    *(
        ("x[N,1,5,4]", f"y = {op}Pool<kernel_shape = [3, 2], {attributes}>(x)")
        for op in ("Average", "Max")
        for attributes in (
            "strides = [2, 2], pads = [1, 1, 1, 0]",
            "strides = [3, 3], ceil_mode = 1",
            'auto_pad = "SAME_UPPER"',
            "dilations = [1, 2]",
        )
    ),
    ("x[N,1,6]", "y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], count_include_pad = 1>(x)"),
    (
        "x[N,4] w[]",
        f"{scalar('h', 0.48)} t = Tanh(w) d = Mul(t, h) e = Mul(d, h) z = Add(e, h) y = Mod<fmod = 1>(x, z)",
    ),
    *(("x[N,4]", f"y = LpNormalization<p = {p}>(x)") for p in (1, 2)),
    *(("x[1,8,1,2]", f'y = DepthToSpace<blocksize = 2, mode = "{mode}">(x)') for mode in ("DCR", "CRD")),
    ("x[1,2,2,4]", "y = SpaceToDepth<blocksize = 2>(x)"),
    *(
        case
        for mode in ('mode = "nearest"', 'mode = "linear"', 'mode = "cubic", exclude_outside = 1')
        for case in (
            ("x[N,1,3,4]", f"s = Constant<value_floats = [1.0, 1.0, 2.0, 1.3]>() y = Resize<{mode}>(x, , s)"),
            ("x[1,2,3,4]", f"{ints('s', 1, 2, 5, 3)} y = Resize<{mode}>(x, , , s)"),
        )
    ),
    ("x[2,2,3,2] k[2,2,2,2] v[2,2,2,1] m[3,2]", f"{HALF} y = Attention(z, k, v, m)", 23),
    ("x[N,3,4] k[N,3,2] v[N,3,2]", f"y = Attention<{GROUPED}, is_causal = 1, scale = 0.2>(x, k, v)", 23),
    ("x[1,2,4] k[1,3,2] v[1,3,2]", f"{MASK} y = Attention<{GROUPED}>(x, k, v, m)", 24),
    ("x[1,2,2,4]", f"{ANGLES} c = Cos(a) s = Sin(a) {INDEX} y = RotaryEmbedding<interleaved = 1>(x, c, s, i)", 23),
]


def model_of(operands, body, opset=21):
    """A model whose first output is `y` times the input `seed`, so that every element of `y` counts differently."""
    inputs = [(name, [n for n in dims.split(",") if n]) for name, dims in re.findall(r"(\w+)\[(.*?)\]", operands)]
    declared = ", ".join(f"float[{','.join(dims)}] {name}" if dims else f"float {name}" for name, dims in inputs)
    plain = parse(f"g ({declared}) => (float[] y) {{ {body} }}", opset)
    shapes = {name: [LENGTHS.get(n) or int(n) for n in dims] for name, dims in inputs}
    # Distinct values of both signs, further from each other and from any kink than the differences reach.
    counts = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    values = (np.random.default_rng(0).permutation(counts[-1]) - counts[-1] // 2 + 0.5) * 0.1
    parts = zip(shapes.items(), np.split(values.astype(np.float32), counts[:-1]), strict=True)
    return plain, {name: part.reshape(shape) for (name, shape), part in parts}


def seeded(plain, seed):
    model = onnx.ModelProto()
    model.CopyFrom(plain)
    model.graph.initializer.append(onnx.numpy_helper.from_array(seed, "seed"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["y", "seed"], ["out"]))
    model.graph.output[0].name = "out"
    return model


def finite_differences(function, feeds, name):
    gradient = np.zeros(feeds[name].shape)
    for index in np.ndindex(gradient.shape):
        for distance, weight in ((-2, 1), (-1, -8), (1, 8), (2, -1)):
            moved = feeds[name].copy()
            moved[index] += distance * STEP
            gradient[index] += weight * function(feeds | {name: moved}) / (12 * STEP)
    return gradient


@pytest.mark.parametrize("case", CASES, ids=lambda case: re.sub(r"\w+ = Constant<.*?>\(\) ", "", " ".join(case[:2])))
def test_rule_matches_finite_differences(case):
    plain, feeds = model_of(*case)
    run = runner(plain)
    seed = np.asarray(np.random.default_rng(1).normal(size=run(feeds)["y"].shape), np.float32)
    model = differentiate(seeded(plain, seed), list(feeds))
    onnx.checker.check_model(model, full_check=True)
    graph = load_graph(model)
    assert all(
        node.op in RULES or node.op in ("EyeLike", "Round", "Sign") or not _carries_floats(node) for node in graph.nodes
    )
    found = runner(model)(feeds)
    for name in feeds:
        expected = finite_differences(lambda moved: np.sum(run(moved)["y"] * seed.astype(float)), feeds, name)
        assert found[f"{name}.grad"].shape == expected.shape
        np.testing.assert_allclose(found[f"{name}.grad"], expected, atol=4e-4 * max(np.abs(expected).max(), 1))


def _carries_floats(node):
    return node.output().type_name.startswith("float")


def _standard_rules():
    """The others are per-rank code's, which tests/trace checks."""
    return set(filter(onnx.defs.has, RULES))


def test_every_rule_has_a_case():
    assert _standard_rules() <= {op for case in CASES for op in re.findall(r"= (\w+)", case[1])}


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert _standard_rules() <= set(re.findall(r"\w+", manual))
