"""Gradients with strategies and collectives, stages, symbolic lengths, and functions that a trainer takes."""

import numpy as np
import pytest

import specc
from specc import grad, ops
from tests.trace.helpers import agrees_with_numpy, assert_same, sample

X, W, V = sample(8, 4), sample(4, 8), sample(8, 4, seed=1)


def test_a_gradient_keeps_its_strategies():
    w = specc.Parameter(W)
    layer = specc.jit(lambda x: np.tanh(ops.matmul.shard(((2, 1), (1, 4)))(x, w)), devices=8)
    gradient = grad(layer, None, w)
    assert_same(gradient(X), X.T @ (1 - np.tanh(X @ W) ** 2))
    assert ("AllReduce", 2) in [(each.op, each.group_size) for each in gradient.check(X).collectives]
    assert ((2, 1), (2, 4)) in gradient.strategies(X).values()
    with pytest.raises(specc.SpeccError, match=r"cannot use strategy \(\(3,1\)"):
        grad(specc.jit(lambda x: ops.matmul.shard(((3, 1), (1, 1)))(x, w), devices=8))(X)


@pytest.mark.parametrize(
    ("local", "given", "result"),
    [
        (lambda x, w: ops.all_reduce(x @ w, "tp"), (["dp", "tp"], ["tp", None]), ["dp", None]),
        (lambda x, w: ops.reduce_scatter(x @ w, 1, "tp"), ([None, "tp"], ["tp", None]), [None, "tp"]),
        (lambda x, w: ops.all_gather(x, 0, "dp") @ w, (["dp", None], [None, "tp"]), [None, "tp"]),
        (lambda x, w: ops.all_to_all(x @ w, 2, 1, 0, "dp"), (["dp", None], None), [None, "dp"]),
    ],
)
def test_gradients_pass_collectives(local, given, result):
    product = specc.per_rank(local, given, (result,))
    gradients = grad(specc.jit(lambda x, w: product(x, w) ** 2, mesh={"dp": 2, "tp": 2}), (0, 1))(X, W)
    assert_same(gradients, (2 * X @ W @ W.T, 2 * X.T @ X @ W), 1e-4)


def test_a_maximum_between_ranks_has_no_gradient():
    largest = specc.per_rank(lambda x: ops.all_reduce(x, reduction="max"), ((2, 1),), ((1, 1),))
    with pytest.raises(specc.SpeccError, match='only "sum"'):
        grad(specc.jit(largest, devices=2))(X)


def test_a_stopped_gradient():
    assert_same(grad(lambda x: x * specc.stop_gradient(x))(X), X)


def test_the_gradient_of_dropout_has_its_mask():
    y, gradient = specc.value_and_grad(lambda x: ops.dropout(x, np.float32(0.5), True))(X)
    assert_same(y, X * gradient)
    assert set(gradient.flat) == {0, 2}


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_types_without_a_kernel(dtype):
    numbers = np.array([-1, 0, 3, np.iinfo(dtype).max], dtype)
    assert_same(specc.jit(ops.relu)(numbers), np.maximum(numbers, 0))
    assert_same(specc.jit(lambda n: ops.one_hot(n, 4, [0.0, 1.0]))(np.arange(4, dtype=dtype)), np.eye(4, dtype="f4"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(x, (0, 1))),
        lambda x: (np.flip(x), np.flip(x, -1), np.flip(x, (0, 1))),
        lambda x: (np.roll(x, 3), np.roll(x, -9, 0), np.roll(x, (1, 2), (0, 1)), np.roll(x, 4, 1)),
    ],
)
def test_tile_flip_and_roll(function):
    agrees_with_numpy(function, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: np.tanh(x @ W).sum(1) / x.shape[1] + 1,
        lambda x, n: x.reshape(-1, 2).mean(0) * x.shape[0] + x.var(1).sum(),
        lambda x, n: x.reshape(*x.shape[:2], 2, 2).transpose(0, 2, 1, 3)[:, 0, :, None],
        lambda x, n: np.where(n[..., None] > 0, x, 0)[..., ::2],
        lambda x, n: (x[:, 1:] - x[:, :-1], x[:, -1], x[:, :4], np.flip(x, 1)),
        lambda x, n: np.asarray(V, like=x)[n] + np.zeros_like(x),
        lambda x, n: np.concatenate([x, x[:, :1]], 1).reshape(x.shape[0], -1),
    ],
)
def test_symbolic_lengths_compile_once(function):
    compiled = specc.jit(function, dims={"x": {0: "N", 1: "S"}, "n": {0: "N", 1: "S"}})
    for shape in ((2, 3), (5, 1), (1, 7)):
        x, n = sample(*shape, 4), sample(*shape, dtype="int64")
        assert_same(compiled(x, n), function(x, n))
    assert compiled.cache_info().compilations == 1


def test_symbolic_lengths_shard_and_differentiate():
    loss = specc.jit(lambda x: (specc.constrain(x, ["dp", None]) ** 2).mean(), mesh={"dp": 2}, dims={"x": {0: "N"}})
    gradient = grad(loss)
    for x in (X, X[:2]):
        assert_same(gradient(x), 2 * x / x.size)
    assert loss.to_onnx(X).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "N"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x + V, "not hold for every length"),
        (lambda x, y: x.reshape(-1, 8), "not hold for every length"),
        (lambda x, y: np.split(x, 2), "needs a fixed length, not N"),
        (lambda x, y: x[: x.shape[0] * 0.5], "unsupported operand"),
        (lambda x, y: x if x.shape[0] > 2 else y, "not supported between"),
        (lambda x, z: x, 'names "y", but the call has no such array'),
    ],
)
def test_what_needs_a_fixed_length_is_refused(function, message):
    with pytest.raises((specc.SpeccError, TypeError), match=message):
        specc.jit(function, dims={"x": {0: "N"}, "y": {0: "N"}})(X, X)


def network(**options):
    w, v, scale = specc.Parameter(W), specc.Parameter(V), specc.Parameter(np.float32(0.5))

    def staged(x):
        with specc.stage(0):
            hidden = np.tanh(x @ w)
        with specc.stage(1 if options else 0):
            return hidden @ v * scale + np.float32([1, 2, 3, 4])

    return specc.jit(staged, **options), (w, v, scale)


def test_stages_pass_activations():
    staged, _ = network(mesh={"pp": 2})
    assert_same(staged(X), network()[0](X))
    assert [each.op for each in staged.check(X).collectives] == ["Send"]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_trainer_takes_a_function_and_trains_its_parameters(parts):
    (whole, expected), (staged, found) = network(), network(mesh={"pp": 2})
    step = grad(lambda x: ((whole(x) - V) ** 2).mean(), None, expected)
    for _ in range(3):
        for parameter, gradient in zip(expected, step(X), strict=True):
            parameter -= 0.1 * gradient
    with specc.Trainer(staged, "squared_error", specc.SGD(0.1), accumulate=parts) as trainer:
        trainer.fit({"x": X, "labels": V}, 3)
        assert trainer.shapes == {"w": (4, 8), "v": (8, 4), "scale": ()}
    assert_same([it.value for it in found], [it.value for it in expected])


def test_a_row_that_is_all_masked_has_no_gradient():
    def attention(x):
        y = ops.softmax(x + np.float32([[0], [-np.inf]]))
        return ops.where(ops.is_nan(y), 0.0, y) * X[:2]

    y = np.exp(X[0]) / np.exp(X[0]).sum()
    assert_same(grad(attention)(X[:2]), np.stack([y * (X[0] - X[0] @ y), 0 * y]))
