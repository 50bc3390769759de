import numpy as np
import pytest
from scipy import linalg

import specc
from tests.trace.helpers import agrees_with_numpy, assert_same, line_of, rows_split, sample

X = sample(8, 3)


def test_scipy_between_segments():
    def whiten(x):
        values, vectors = specc.host_call(linalg.eigh, x.T @ x, lower=False)
        return x @ (vectors / np.sqrt(values)) @ vectors.T, specc.host_call(np.argsort, x[:, 0])

    agrees_with_numpy(whiten, X)


def test_it_runs_once_a_call():
    calls = []

    def noisy(tree):
        calls.append(tree["x"].copy())
        return {"y": tree["x"] * len(calls), "count": len(calls)}

    def function(x):
        return specc.host_call(noisy, {"x": x}, returns={"y": x, "count": 0}), x + 1

    compiled = specc.jit(rows_split(function), mesh={"dp": 4})
    for count in (1, 2):
        assert_same(compiled(X), ({"y": X * count, "count": count}, X + 1))
    assert_same(calls, [X, X])


def test_each_rank_calls_it_in_per_rank_code():
    local = specc.per_rank(lambda x: specc.host_call(np.sort, x, axis=0), ((2, 1),), ((2, 1),))
    assert_same(specc.jit(local, devices=2)(X), np.sort(X.reshape(2, 4, 3), 1).reshape(8, 3))


def test_results_must_keep_their_shapes():
    with pytest.raises(specc.SpeccError, match=r"unique returned \[float32\[24\]\], but .* \[float32\[2\]\]"):
        specc.jit(lambda x: specc.host_call(np.unique, x))(X)


def test_a_function_that_fails_on_made_up_arrays():
    with pytest.raises(specc.SpeccError, match=r"LinAlgError(.|\n)*returns="):
        specc.jit(lambda x: specc.host_call(lambda a: np.linalg.inv(a - np.eye(3)), x))(X[:3])


def test_it_is_never_stored(tmp_path):
    function = specc.jit(lambda x: specc.host_call(np.sort, x))  # the call
    for store in (function.to_onnx, lambda x: function.compile(tmp_path / "bundle", x)):
        with pytest.raises(specc.SpeccError, match=line_of("# the call", __file__) + ".*cannot be saved or exported"):
            store(X)
    assert not list(tmp_path.iterdir())
