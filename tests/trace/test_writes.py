"""What a compiled function writes to its arguments reaches the caller, as in NumPy."""

import numpy as np
import pytest

import specc
from tests.trace.helpers import agrees_with_numpy, assert_same, sample


def step(w, gradient):
    w -= gradient


def test_each_way_of_writing():
    def function(a, b, count, untouched):
        a[1:, 0] = 7
        np.add(b, a, out=b)
        count += 1
        untouched = untouched + 1
        untouched *= 2
        return untouched

    agrees_with_numpy(function, sample(4, 3), sample(4, 3, seed=1), np.array(5), sample(4))


@pytest.mark.parametrize(
    "wrapped",
    [
        step,
        specc.shard(step, (["dp", None], None)),
        specc.per_rank(lambda w, g: (step(w, g), w)[1], (["dp", None], ["dp", None]), (["dp", None],)),
        specc.grad(lambda w, g: (step(w, g), w.sum())[1]),
    ],
)
def test_every_call_writes_into_the_callers_memory(wrapped):
    whole = np.zeros((4, 6), ">f4")
    compiled = specc.jit(wrapped, mesh={"dp": 2})
    for _ in range(2):
        compiled(whole[:, ::2], np.ones((4, 3), "float32"))
    assert whole.tolist() == [[-2, 0] * 3] * 4
    assert compiled.cache_info().hits == 1


def test_arrays_inside_containers():
    def function(tree, gradient):
        tree["w"] -= gradient

    tree, compiled = {"w": np.zeros(2)}, specc.jit(function)
    for _ in range(2):
        compiled(specc.mutable(tree), np.ones(2))
        compiled(tree, 10)
    assert tree["w"].tolist() == [-22, -22]


def test_a_constant_list_is_the_callers_own():
    compiled = specc.jit(lambda x, stack: x * stack.pop())
    for _ in range(2):
        assert_same(compiled(np.ones(1), stack := [1, 2]), np.full(1, 2.0))
        assert stack == [1]


def test_a_stored_model_has_only_the_results():
    model = specc.jit(lambda w, g: (step(w, g), w.sum())[1]).to_onnx(w := np.ones(2), np.ones(2))
    assert [info.name for info in model.graph.output] == ["output"] and w.tolist() == [1, 1]


def test_writes_that_cannot_be_followed_are_refused_and_change_nothing():
    w, compiled = np.ones(4), specc.jit(step)
    compiled(w[:2], w[2:])
    refused = [
        (lambda: compiled(w[1:3], w[2:]), "shares memory"),
        (lambda: specc.jit(lambda x: (step(x, 1), x + w)[1])(w), "shares memory"),
        (lambda: compiled(np.broadcast_to(w, 4), 1), "read-only"),
        (lambda: specc.jit(lambda x: step(x.reshape(2, 2), 1))(w), "reshaped or transposed view"),
        (lambda: specc.jit(lambda x: step(np.einsum("i->i", x), 1))(w), "reshaped or transposed view"),
        (lambda: specc.jit(lambda tree: tree.update(w=tree["w"] + 1))(specc.mutable({"w": w})), 'changes "tree.w"'),
        (lambda: specc.jit(lambda x: specc.host_call(np.negative, x, out=x))(w), "negative writes to an argument"),
    ]
    for call, message in refused:
        with pytest.raises((specc.SpeccError, ValueError), match=message):
            call()
    assert w.tolist() == [0, 0, 1, 1]
