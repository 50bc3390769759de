"""Inputs and outputs behave as in onnxruntime."""

import numpy as np
import pytest

import specc
from specc.cli import main
from tests.sharding import model, values

X = values((4, 2))


def session(folder, source, **options):
    return specc.Session(specc.compile(source, folder / "bundle", **options or {"dp": 2}))


def test_a_default_can_be_replaced_for_one_call(tmp_path):
    w = values((2, 6), seed=1)
    running = session(
        tmp_path, model("g (float[N,2] x, float[2,6] w) => (float[N,6] y) { y = MatMul(x, w) }", w=w), tp=2
    )
    assert [each.name for each in running.get_inputs()] == ["x"]
    for feeds, factor in (({}, 1), ({"w": 2 * w}, 2), ({}, 1)):
        np.testing.assert_allclose(running.run(None, {"x": X, **feeds})[0], factor * X @ w, rtol=1e-6)
    with pytest.raises(specc.SpeccError, match=r"must be float32 \[2,6\] as its default is"):
        running.run(None, {"x": X, "w": w[:, :4]})


def test_a_default_that_decides_a_shape_is_compiled_in(tmp_path):
    source = model("g (float[4,2] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }", s=[2, 4])
    running = session(tmp_path, source, devices=1)
    assert running.run(None, {"x": X, "s": np.array([2, 4])})[0].shape == (2, 4)
    with pytest.raises(specc.SpeccError, match="--fix s=VALUE"):
        running.run(None, {"x": X, "s": np.array([8, 1])})
    assert session(tmp_path, source, devices=1, fix={"s": [8, 1]}).run(None, {"x": X})[0].shape == (8, 1)


def test_an_optional_may_be_left_out(tmp_path):
    source = model(
        "g (float[N,2] x, optional(float[2]) o) => (float[N,2] y, bool h) { y = Neg(x)  h = OptionalHasElement(o) }"
    )
    running = session(tmp_path, source)
    assert [running.run(["h"], {"x": X, **more})[0] for more in ({}, {"o": X[0]})] == [False, True]


def test_an_output_listed_twice_is_given_twice(tmp_path):
    source = model("g (float[N,2] x) => (float[N,2] y, float[N,2] y, float[N,2] z) { y = Abs(x)  z = Neg(x) }")
    np.testing.assert_array_equal(session(tmp_path, source).run(None, {"x": X}), [abs(X), abs(X), -X])


@pytest.mark.parametrize("name", ["None", "-1", "?"])
def test_placeholders_for_lengths_need_not_be_equal(tmp_path, name):
    source = model("g (float[a,a] x) => (float[a,a] y) { y = Neg(x) }")
    for dim in (dim for info in (*source.graph.input, *source.graph.output) for dim in info.type.tensor_type.shape.dim):
        dim.dim_param = name
    np.testing.assert_array_equal(session(tmp_path, source).run(None, {"x": X})[0], -X)


def test_input_shape_binds_dimensions(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    path.write_bytes(model('g (float[N,3,?,W] "x:0") => (float[N,3,?,W] y) { y = Neg("x:0") }').SerializeToString())
    assert main(["check", str(path), "--dp", "2", "--input-shape", "x:0:4,3,48,-1"]) == 0
    assert "[4/dp, 3, 48, W]" in capsys.readouterr().out
    assert main(["check", str(path), "--dp", "2", "--input-shape", "x:0:4,1,48,9"]) == 1
    assert "so it cannot be [4,1,48,9]" in capsys.readouterr().err


def test_compile_verifies_on_given_inputs(tmp_path):
    source = model("g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
    bundle = specc.compile(source, tmp_path / "bundle", dp=2, verify=True, inputs={"x": values((14, 2))})
    assert bundle.verification.dims == {"N": 14}
    with pytest.raises(specc.UsageError, match="--inputs is for --verify"):
        specc.compile(source, tmp_path / "bundle", dp=2, inputs={"x": X})
