"""A plan that gains nothing says so, with the cause."""

import re
import warnings

import pytest

import specc
from tests.sharding import model

CONV = "g (float[1,2,H,8] x) => (float[1,2,?,8] y) { y = Conv<pads=[1,1,1,1]>(x, k) }"
HEIGHT = {"mesh": {"d": 2}, "tensors": {"x": [None, None, "d", None]}}
MLP = "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, up)  a = Relu(h)  y = MatMul(a, down) }"


def told(text, **options):
    source = model(text, k=(2, 2, 3, 3), w=(8, 8), up=(8, 29), down=(29, 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        specc.check(source, **options)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }", {"dp": 2}, "a batch of 1"),
        ("g (float[N,8] x) => (float[N,8] y) { y = Hardmax<axis=0>(x) }", {"dp": 2}, "needs that dimension whole"),
        (CONV, {"spec": HEIGHT}, "no --dim binds H"),
        ("g (float[N,8] x) => (float[N,8] y) { y = Neg(x) }", {"tp": 2}, "no linear layer"),
        (MLP, {"tp": 2}, "29 heads, groups or features are split unevenly"),
        ("g (float[1] x) => (float[1] y) { y = Neg(x) }", {"auto": True, "devices": 2}, "no split that is faster"),
    ],
)
def test_one_warning_names_the_cause_and_advises_no_other_plan(text, options, cause):
    (message,) = told(text, **options)
    assert cause in message
    assert set(re.findall(r"--(\w+)", message)) <= {"dim", *options}


def test_a_plan_that_gains_is_not_warned_of():
    assert told(CONV, spec=HEIGHT, dim={"H": 16}) == told(MLP, dp=2) == []


def test_weights_that_nodes_make_count_in_a_share():
    text = """g (float[2,8] x) => (float[2,8] y) <int64[2] s = {8, 8}> {
        big = ConstantOfShape(s)  h = MatMul(x, big)  a = Hardmax(h)  y = MatMul(a, w) }"""
    assert ["50% of the weights" in message for message in told(text, tp=2)] == [True]
