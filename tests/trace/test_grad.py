import numpy as np
import onnxruntime
import pytest

import specc
from specc import grad, mutable, ops, value_and_grad
from tests.trace.helpers import assert_same, collectives, line_of, rows_split, sample

X, W = sample(8, 4), sample(4, 6)


def test_structures_of_numbers():
    product = grad(lambda x: x[0] * x[1])
    assert product(mutable((2, 3))) == (3, 2)
    assert product(mutable((5, 7))) == (7, 5)
    assert product.cache_info().compilations == 1
    assert product((2, 3)) == (3, 2)
    triple = grad(lambda x, y: x["a"] * x["b"] * y[0], "all")
    assert triple(mutable({"a": 2, "b": 3}), mutable((4, 5))) == ({"a": 12, "b": 8}, (6, 0))


@pytest.mark.parametrize("dp", [1, 2])
def test_chosen_arguments(dp):
    def function(x, w, scale):
        return ((x @ w) ** 2).sum() * scale

    def compiled(argnums):
        return value_and_grad(specc.jit(rows_split(function), mesh={"dp": dp}), argnums)(X, W, mutable(0.5))

    value, by_x, by_w = function(X, W, 0.5), X @ W @ W.T, X.T @ X @ W
    assert_same(compiled(0), (value, by_x))
    assert_same(compiled((1, 0)), (value, (by_w, by_x)))
    assert_same(compiled(-1), (value, np.float64(value * 2)))


def test_an_argument_is_apart_from_other_uses_of_its_tensor():
    assert_same(specc.jit(lambda x: grad(lambda a, b: a * b * x)(x, x))(X), X * X)
    assert_same(grad(lambda x: x)(X), np.ones_like(X))
    assert_same(grad(lambda a, b: a**b, 1)(3.0, 2.0), np.float64(9 * np.log(3)))


def test_second_derivative():
    assert_same(grad(grad(lambda x: x**3 + np.sin(x)))(X), 6 * X - np.sin(X))


def test_against_finite_differences():
    def function(x):
        y = np.log1p(x * x) + np.expm1(x / 4) + x // 0.3 + x.std(0)
        y[1:3, ::2] = x[:2, 1::2] ** 2
        y[[0, 3, 0], [1, 2, 1]] = x[0, :3]
        y[2] *= x[::-1, 0]
        return (np.where(y > 0, y, -2 * y) * sample(4, 4)).sum() + x[[0, 1], [2, 2]].prod() + x.max()

    x, steps = sample(4, 4, dtype="float64"), np.eye(16).reshape(16, 4, 4) * 1e-6
    expected = np.array([(function(x + step) - function(x - step)) / 2e-6 for step in steps]).reshape(4, 4)
    assert_same(grad(function)(x), expected)
    assert_same(specc.jit(grad(rows_split(function)), mesh={"dp": 2})(x), expected)


def test_training_parameters():
    weights = {"w": specc.Parameter(W), "b": specc.Parameter(sample(6))}

    @specc.jit(mesh={"dp": 2, "tp": 2})
    def loss(x):
        y = ops.matmul.shard((["dp", None], [None, "tp"]))(x, weights["w"]) + weights["b"]
        return (y**2).mean(), y

    step, (w, b) = value_and_grad(loss, None, weights, has_aux=True), (W, sample(6))
    for _ in range(3):
        y = X @ w + b
        by_w, by_b = X.T @ y * (2 / y.size), y.sum(0) * (2 / y.size)
        result, gradients = step(X)
        assert_same((result, gradients), (((y**2).mean(), y), {"w": by_w, "b": by_b}))
        for name, weight in weights.items():
            weight -= 0.1 * gradients[name]
        w, b = w - 0.1 * by_w, b - 0.1 * by_b
    assert step.cache_info().compilations == 1
    assert [(each.op, each.axes) for each in step.check(X).collectives].count(("AllReduce", "dp")) == 2

    y, both = X @ w + b, grad(loss, 0, [weights["b"]], has_aux=True)
    expected = ((y @ w.T * (2 / y.size), [y.sum(0) * (2 / y.size)]), y)
    assert_same(both(X), expected)
    stored = onnxruntime.InferenceSession(both.to_onnx(X).SerializeToString())
    assert_same(stored.run(None, {"x": X}), [expected[0][0], expected[0][1][0], y])


def test_inside_per_rank_code():
    def local(x, w):
        return ops.all_reduce(grad(lambda w: ((x @ w) ** 2).sum() / 2)(w))

    function = specc.jit(specc.per_rank(local, ((4, 1), None), ((1, 1),)), devices=4)
    assert_same(function(X, W), X.T @ X @ W)
    assert collectives(function, X, W) == ["AllReduce"]


def test_no_gradient_names_the_line():
    def function(x):
        return specc.host_call(np.sort, x)  # opaque

    with pytest.raises(specc.SpeccError, match=line_of("# opaque", __file__) + ": .*no gradient"):
        grad(function)(X)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: grad(abs)(np.arange(3)), TypeError, "floating-point; got the traced int64"),
        (lambda: grad(lambda x: x > 0)(X), TypeError, "result must be floating-point"),
        (lambda: grad(lambda x: (x, x))(X), TypeError, "has_aux"),
        (lambda: grad(abs, 1)(X), IndexError, "argnums has 1"),
        (lambda: grad(abs, "every")(X), TypeError, "argnums is"),
        (lambda: grad(abs, None), ValueError, "nothing to differentiate"),
        (lambda: grad(abs, parameters=[X]), TypeError, "got ndarray"),
    ],
)
def test_errors(make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "strides"), [([3, 2], [1, 1]), ([3, 4], [2, 3]), ([1, 2], [4, 6])])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "AveragePool with padding"])
def test_automatic_padding_matches_finite_differences(op, kernel, strides, mode):
    """A trace keeps `auto_pad` as it is written. The longest strides make that padding negative."""
    random, settings = np.random.default_rng(0), {"auto_pad": mode, "strides": strides, "kernel_shape": kernel}
    x = random.permutation(192).reshape(1, 2, 8, 12).astype(np.float32)  # whole numbers, so a step moves no maximum
    w = random.normal(size=(2, 2, *kernel)).astype(np.float32)
    name, *counts_padding = op.split()
    settings |= {"count_include_pad": 1} if counts_padding else {}

    def slid(x, w):
        return getattr(ops, name)(x, *[w] * ("Conv" in op), **settings)

    forward = specc.jit(slid)
    weights = random.normal(size=forward(x, w).shape).astype(np.float32)
    for index, found in enumerate(grad(lambda x, w: (slid(x, w) * weights).sum(), (0, 1))(x, w)):
        step = random.uniform(-0.25, 0.25, found.shape).astype(np.float32)
        ahead, behind = (forward(x, w + it) if index else forward(x + it, w) for it in (step, -step))
        np.testing.assert_allclose((found * step).sum(), ((ahead - behind) * weights).sum() / 2, 1e-3, 1e-3)
