import numpy as np
import pytest

from specc import SpeccError
from tests.autodiff.helpers import differentiate, parse, runner

X = np.array([[1, -2], [3, 0.5]], np.float32)


def test_names_and_weights_are_kept_and_a_small_weight_is_not_folded():
    model = differentiate(
        parse("""g (float[N,2] x, float[2] unused) => (float[N,2] y) <float[2] w = {2, -3}> {
            [square] s = Mul(w, w)
            [scale] y = Mul(x, s) }"""),
        ["w", "unused", "x"],
    )
    assert [node.name for node in model.graph.node[:2]] == ["square", "scale"]
    assert [info.name for info in model.graph.input] == ["x", "unused"]
    found = runner(model)({"x": X, "unused": X[0]})
    assert {name: value.tolist() for name, value in found.items()} == {
        "y": [[4, -18], [12, 4.5]],
        "w.grad": [16, 9],
        "unused.grad": [0, 0],
        "x.grad": [[4, 9], [4, 9]],
    }


def test_an_old_opset_keeps_its_names_and_metadata():
    old = parse("g (float[N,2] x) => (float[N,2] y) { y = Tanh(x) }", opset=9)
    old.metadata_props.add(key="specc.devices", value="2")
    model = differentiate(old, ["x"])
    assert (model.graph.node[0].name, model.metadata_props) == ("Tanh_0", old.metadata_props)


def test_a_gradient_has_a_gradient_through_a_function():
    cube = parse("""g (float[N,2] x) => (float[N,2] y) { y = local.Cube(x) }
        <domain: "local", opset_import: ["": 21]> Cube (a) => (c) { b = Mul(a, a) c = Mul(a, b) }""")
    twice = differentiate(differentiate(cube, ["x"]), ["x"], output="x.grad")
    np.testing.assert_allclose(runner(twice)({"x": X})[twice.graph.output[-1].name], 6 * X)


def test_dropout_uses_the_mask_that_it_drew():
    model = parse("""g (float[64] x) => (float[64] y) <float r = {0.75}, bool on = {1}> { y = Dropout(x, r, on) }""")
    found = runner(differentiate(model, ["x"]))({"x": np.ones(64, np.float32)})
    assert set(found["y"]) == {0, 4}
    np.testing.assert_array_equal(found["x.grad"], found["y"])


def test_ties_share_or_take_the_gradient_once():
    model = parse("""g (float[1,1,4] x) => (float[1,1,2] y, float[1,1,1] z) {
        y = MaxPool<kernel_shape = [2], strides = [2]>(x) z = ReduceMax(x) }""")
    feeds = {"x": np.array([[[5, 5, -1, -1]]], np.float32)}
    assert runner(differentiate(model, ["x"]))(feeds)["x.grad"].tolist() == [[[1, 0, 1, 0]]]
    assert runner(differentiate(model, ["x"], "z"))(feeds)["x.grad"].tolist() == [[[0.5, 0.5, 0, 0]]]


def test_what_the_inputs_do_not_vary_needs_no_rule():
    model = parse("""g (float[2,2] x, float[2,2] m) => (float[2,2] y) {
        d = Det(m) f = Floor(x) a = Mul(x, d) y = Add(a, f) }""")
    np.testing.assert_allclose(runner(differentiate(model, ["x"]))({"x": X, "m": X})["x.grad"], np.full((2, 2), 6.5))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[volume] y = Det(x)", r'node "volume" \(Det\) has no gradient\n  specc cannot differentiate Det'),
        ("[limit] y = Clip(one, top) top = ReduceMax<keepdims = 0>(x)", 'node "limit".*\n.*by its operand "top"'),
        ("q = QuantizeLinear(x, one) [back] y = DequantizeLinear(q, one)", 'node "back"'),
        ("s = SplitToSequence<axis = 1>(x) [join] y = ConcatFromSequence<axis = 0>(s)", 'node "join"'),
        ("[pool] y = MaxPool<kernel_shape = [2]>(x)", 'node "pool".*\n.*bind it with --dim'),
    ],
)
def test_an_operator_with_no_gradient_is_named(body, message):
    with pytest.raises(SpeccError, match=message):
        differentiate(parse(f"g (float[1,N,N] x) => (float[] y) <float one = {{1}}> {{ {body} }}"), ["x"])


def test_only_floating_point_inputs_of_the_model_have_gradients():
    model = parse("g (int64[2] count) => (float[2] y) { y = Cast<to = 1>(count) }")
    with pytest.raises(SpeccError, match=r"count \[2\] is int64"):
        differentiate(model, ["count"])
