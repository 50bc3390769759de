"""Split arithmetic on large integers, infinities, zeros and NaN gives what onnxruntime gives for the whole."""

import itertools

import numpy as np
import pytest

import specc
from tests.random_graphs import source_outputs
from tests.sharding import model

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

INF, NAN = np.inf, np.nan
ROWS = {"mesh": {"d": 2}, "tensors": {"x": [None, "d"]}}


def assert_like_the_source(folder, source, spec, **feeds):
    """Returns the names of the tensors that the ranks reduce or gather."""
    bundle = specc.compile(source, folder / "bundle", spec=spec)
    results = specc.Session(bundle, optimize=False, threads=1).run(None, feeds)
    for got, want in zip(results, source_outputs(source, feeds), strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
    return [each.tensor for each in bundle.plan.collectives]


def every_row(elements, length, dtype):
    return np.array(list(itertools.product(elements, repeat=length)), dtype)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers(tmp_path, dtype):
    reductions = ["ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceMax"]
    bodies = [f"{op}<keepdims=0>(x, last)" for op in reductions]
    bodies += ["MatMul(x, w)", 'Einsum<equation="ij->i">(x)', 'Einsum<equation="ij,ij->i">(x, x)']
    outputs = ", ".join(f"{dtype}[n] y{index}" for index in range(len(bodies)))
    nodes = " ".join(f"y{index} = {body}" for index, body in enumerate(bodies))
    source = model(
        f"""g ({dtype}[n,4] x) => ({outputs}, {dtype}[n,4] running, {dtype} total) {{
            {nodes}  running = CumSum(x, one)  p = MatMul(x, w)  total = ReduceSum<keepdims=0>(p) }}""",
        last=[1],
        one=1,
        w=np.array([3, 1, -2, 5], dtype),
    )
    largest = np.iinfo(dtype).max
    x = every_row([largest, -largest, largest // 1024 + 1, 1, 0], 4, dtype)
    assert_like_the_source(tmp_path, source, ROWS, x=x)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare"])
def test_an_annotation_splits_an_integer_reduction(tmp_path, op, dtype):
    text = f"g ({dtype}[n,4] x) => ({dtype}[1] y) {{ p = {op}(x, last)  n = Neg(p)  y = Gather(n, zero) }}"
    source = model(
        text.replace("[1] y)", f"[1] y, {dtype}[n,1] q)").replace("}", f"q = {op}(x, last) }}"), last=[1], zero=0
    )
    large = np.iinfo(dtype).max // 4 * 3 >> 20 << 20  # so that float64 holds every sum exactly
    spec = {"mesh": {"d": 2}, "nodes": {"[pq]": {"strategy": [[1, 2]]}}}
    x = every_row([large, -large, 1 << 20, 0], 4, dtype)
    assert sorted(assert_like_the_source(tmp_path, source, spec, x=x)) == ["p", "q"]
    assert specc.explain(tmp_path / "bundle")


SCALED = """g (float[4,4] x, float[4,4] r) => (float y) {{
    p = MatMul(x, w)  {}  y = ReduceSum<keepdims=0>(s) }}"""
CONSTANTS = {"w": np.ones((4, 4), "f"), "last": [1], "tiny": np.float32(1e-20), "two": np.float32(2)}


@pytest.mark.parametrize(
    ("body", "r", "reduced"),
    [
        ("s = Div(p, r)", 0, "p"),
        ("s = Div(p, stored)", 0, "p"),
        ("s = Div(p, stored)", 2, "y"),
        ("s = Mul(p, r)", INF, "p"),
        ("s = Mul(stored, p)", -INF, "p"),
        ("s = Mul(stored, p)", 2, "y"),
        ("s = MatMul(p, stored)", INF, "p"),
        ("s = MatMul(p, stored)", 2, "y"),
        ("t = Transpose(stored)  s = Gemm(p, t)", INF, "p"),
        ('s = Einsum<equation="ij,jk->ik">(p, r)', INF, "p"),
        ("e = Exp(r)  s = Mul(p, e)", 100, "p"),
        ("e = Sigmoid(r)  q = Div(two, e)  s = Mul(p, q)", -INF, "p"),
        ("h = Cast<to=10>(stored)  f = Cast<to=1>(h)  s = Mul(p, f)", 1e6, "p"),
        ("m = Greater(r, two)  f = Cast<to=1>(m)  s = Mul(p, f)", INF, "y"),
        ("e = Sigmoid(r)  t = ReduceSum(e, last)  u = Add(t, tiny)  q = Div(e, u)  s = Mul(p, q)", INF, "y"),
    ],
)
def test_a_partial_sum_is_scaled_only_by_what_is_finite(tmp_path, body, r, reduced):
    r = np.full((4, 4), r, "f")
    source, x = model(SCALED.format(body), stored=r, **CONSTANTS), np.float32([[3, 3, -1, -1]] * 4)
    assert assert_like_the_source(tmp_path, source, ROWS, x=x, r=r) == [reduced]


def test_a_default_that_the_caller_replaces_is_no_constant(tmp_path):
    source = model(SCALED.format("s = Div(p, r)"), r=np.ones((4, 4), "f"), **CONSTANTS)
    assert_like_the_source(tmp_path, source, ROWS, x=np.float32([[3, 3, -1, -1]] * 4), r=np.zeros((4, 4), "f"))


def test_a_partial_sum_in_a_branch_meets_no_zero_divisor(tmp_path):
    source = model(
        """g (float[4,4] x, float[4,4] r, bool c) => (float[4,4] y) { y = If(c) <
            then_branch = a () => (float[4,4] s) { p = MatMul(x, w)  s = Div(p, r) },
            else_branch = b () => (float[4,4] q) { q = MatMul(x, w) }> }""",
        **CONSTANTS,
    )
    x = np.float32([[3, 3, -1, -1]] * 4)
    assert_like_the_source(tmp_path, source, ROWS, x=x, r=np.zeros((4, 4), "f"), c=np.array(True))


@pytest.mark.parametrize(("ranks", "length"), [(2, 4), (3, 5)])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_choices_beside_nan_and_infinities(tmp_path, ranks, length, name, dtype):
    """The reduced axis comes first: along the last, onnxruntime's ReduceMax can lose a number after a NaN."""
    source = model(
        f"""g ({name}[{length},n] x) => (int64[1,n] a, int64[1,n] b, int64[1,n] c, int64[1,n] d, {name}[1,n] e,
                {name}[1,n] f, {name}[1,n] g, int64[1,n] h, {name}[1,n] i, int64[1,n] j) {{
            a = ArgMax(x)  b = ArgMin(x)  c = ArgMax<select_last_index=1>(x)  d = ArgMin<select_last_index=1>(x)
            e = ReduceMax(x, first)  f = ReduceMin(x, first)
            g, h = TopK<axis=0>(x, one)  i, j = TopK<axis=0, largest=0>(x, one) }}""",
        first=[0],
        one=[1],
    )
    x = every_row([NAN, -INF, 1, 2, INF], length, dtype).T.copy()
    assert "x" not in assert_like_the_source(
        tmp_path, source, {"mesh": {"d": ranks}, "tensors": {"x": ["d", None]}}, x=x
    )


def test_rows_with_nan_and_infinities(tmp_path):
    source = model(
        """g (float[n,6] x) => (float[n,6] a, float[n,6] b, float[n,1] c, int64[n,1] d, float[n,2] e, int64[n,2] f) {
            a = Softmax(x)  b = LogSoftmax(x)  c = ReduceLogSumExp(x, last)
            d = ArgMax<axis=1>(x)  e, f = TopK(x, two) }""",
        last=[1],
        two=[2],
    )
    assert "x" not in assert_like_the_source(tmp_path, source, ROWS, x=every_row([NAN, -INF, 1, INF], 6, "f"))


def test_pools_with_nan(tmp_path):
    """The width of an image stays whole, since onnxruntime treats a NaN by the vector lane that it falls in."""
    text = """g (float[n,1,6] x) => (float[n,1,6] a, float[n,1,3] b) {
        a = MaxPool<kernel_shape=[3], pads=[1,1]>(x)  b = MaxPool<kernel_shape=[2], strides=[2]>(x) }"""
    x = every_row([NAN, -INF, 1, 2], 6, "f")[:, None]
    assert_like_the_source(tmp_path, model(text), {"mesh": {"d": 2}, "tensors": {"x": [None, None, "d"]}}, x=x)
    image = x.reshape(-1, 1, 2, 3).transpose(0, 1, 3, 2).reshape(-1, 1, 3, 2).repeat(2, 2).repeat(4, 3)
    text = "g (float[n,1,6,8] x) => (float[n,1,6,8] a) { a = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) }"
    spec = {"mesh": {"d": 2}, "tensors": {"x": [None, None, "d", None]}}
    assert_like_the_source(tmp_path, model(text), spec, x=image)
