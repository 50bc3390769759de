"""Predictions worked out by hand, on hardware with round figures."""

import dataclasses

import numpy as np
import pytest

from specc.api.planning import make_plan
from specc.cost.hardware import Hardware, Link, Work
from specc.cost.work import WorkCounter
from specc.plan.candidates import candidates
from specc.plan.cost import price
from tests.sharding import model
from tests.strategy.helpers import profile

ROUND = Hardware("round", "", 2**30, 2, 1, 2, 1 / 4, 1, 1000, 10_000, Link(100, 1), Link(500, 1 / 8))
TWO_LAYERS = model(
    "g (float[n,8] x) => (float[n,8] y) { a = MatMul(x, u) b = Relu(a) y = MatMul(b, v) }", u=(8, 16), v=(16, 8)
)
MEGATRON = {"a": {"column": "d"}, "y": {"row": "d"}}


def priced(spec, hardware=ROUND, rows=4):
    return price(make_plan(TWO_LAYERS, spec=spec), hardware, {"n": rows})


def test_time_and_memory_of_a_column_and_a_row():
    found = priced({"mesh": {"d": 2}, "nodes": MEGATRON})
    product, relu = 1000 + 2 * 4 * 8 * 8 + 4 * (32 + 64 + 32), 1000 + 4 * (32 + 32)
    all_reduce = 10_000 + 2 * 100 + 4 * 32
    assert [span.seconds for span in found.timeline] == [product, relu, product, all_reduce]
    assert found.latency == found.period == 10_000 + 2 * product + relu + all_reduce
    assert list(found.transfers) == [all_reduce] * 2
    assert (list(found.weights), list(found.activations)) == ([4 * 128] * 2, [4 * 64] * 2)


def test_a_group_that_leaves_its_host_takes_the_slow_link():
    inside, between = (priced({"mesh": mesh, "nodes": MEGATRON}) for mesh in ({"e": 2, "d": 2}, {"d": 2, "e": 2}))
    assert (inside.transfers[0], between.transfers[0]) == (10_000 + 200 + 128, 10_000 + 1000 + 8 * 128)


def test_stages_follow_each_other_and_both_pay_for_the_handover():
    found = priced({"mesh": {"pp": 2}, "nodes": {"y": {"stage": 1}}})
    product, relu, handover = 1000 + 1024 + 4 * (32 + 128 + 64), 1000 + 4 * 128, 10_000 + 100 + 4 * 64
    assert list(found.compute) == [10_000 + product + relu, 10_000 + product]
    assert found.period == 10_000 + product + relu + handover
    assert found.latency == found.period + product
    assert [(span.stage, span.start) for span in found.timeline[2:]] == [(1, found.compute[0]), (1, found.period)]


def test_a_rank_with_a_shorter_piece_computes_less():
    found = priced({"mesh": {"d": 3}, "nodes": MEGATRON})
    assert found.compute[0] > found.compute[1] == found.compute[2]


def test_a_gathered_weight_is_stored_in_pieces_and_live_whole():
    found = priced({"mesh": {"d": 2}, "tensors": {"u": ["d", None]}, "nodes": {"a": {"inputs": [[None] * 2] * 2}}})
    assert (found.weights[0], found.activations[0]) == (4 * (64 + 128), 4 * (32 + 128 + 64))


@pytest.mark.parametrize(
    ("text", "weights", "work"),
    [
        ("(float[3,5] x) => (float[5,7] y) { y = Gemm<transA=1>(x, w) }", {"w": (3, 7)}, Work(1, 210, 0, 0, 4 * 71)),
        ("(float16[2,3] x, float16[3,4] w) => (float16[2,4] y) { y = MatMul(x, w) }", {}, Work(1, 0, 48, 0, 2 * 26)),
        (
            "(float[1,4,5,5] x) => (float[1,6,3,3] y) { y = Conv<group=2>(x, w) }",
            {"w": (6, 2, 3, 3)},
            Work(1, 2 * 54 * 18, 0, 0, 4 * (100 + 108 + 54)),
        ),
        (
            "(float[1,2,3,4] q, float[1,2,5,4] k) => (float[1,2,3,4] y) { y = Attention(q, k, k) }",
            {},
            Work(1, 2 * 2 * (2 * 3 * 5 * 4), 0, 0, 4 * (24 + 40 + 40 + 24)),
        ),
        ("(int64[2] i) => (float[2,8] y) { y = Gather(w, i) }", {"w": (1000, 8)}, Work(1, 0, 0, 0, 64 + 16 + 64)),
        ("(float[2,8] x) => (float[2,8] y) { y = Softmax(x) }", {}, Work(1, 0, 0, 16, 128)),
        ("(float[2,8] x) => (float[16] y) { y = Reshape(x, w) }", {"w": np.array([16])}, Work()),
    ],
)
def test_the_work_of_a_node(text, weights, work):
    plan = make_plan(model(f"g {text}", opset=23, **weights), devices=1)
    ((node, rule),) = plan.shardings.rules.items()
    assert WorkCounter().work(node, rule, rule.unsplit) == work


def test_candidates_come_from_the_rule_and_include_broadcasts():
    source = model("g (float[8,1,6] x, float[4,6] z) => (float[8,4,6] y) { y = Add(x, z) }")
    plan = make_plan(source, spec={"mesh": {"d": 2}, "tensors": {"x": ["d", None, None]}})
    found = candidates(price(plan, ROUND), plan.graph.nodes[0])
    by_strategy = {tuple(layout.pieces for layout in each.operands): each for each in found}
    assert by_strategy.keys() == {((2, 1, 1), (1, 1)), ((1, 1, 1), (2, 1)), ((1, 1, 2), (1, 2)), ((1, 1, 1), (1, 1))}
    assert [each.is_chosen for each in found] == [True, False, False, False]
    assert (found[0].compute_seconds, found[0].transfer_seconds) == (1000 + 4 * (24 + 24 + 96), 0)
    assert by_strategy[(1, 1, 1), (2, 1)].transfer_seconds == 10_000 + 100 + 4 * 24


def test_stages_are_balanced_by_the_hardware(tmp_path):
    """Where starting a kernel is what takes time, the many small nodes make a stage of their own."""
    small = " ".join(f"s{index + 1} = Tanh(s{index})" for index in range(12))
    lines = " ".join(f"p{index + 1} = MatMul(p{index}, k)" for index in range(4))
    source = model(f"g (float[8,8] k, float[8,8] p0) => (float[8,8] s12) {{ {lines} s0 = Neg(p4) {small} }}")

    def first_stage(**changes):
        plan = make_plan(source, pp=2, hardware=profile(tmp_path, dataclasses.replace(ROUND, **changes)))
        return sum(stages == (0,) for stages in plan.stages.values())

    free = {"memory_bandwidth": 1e9, "functions_per_second": 1e9, "between_hosts": ROUND.inside_host}
    assert first_stage(kernel_seconds=0, **free) == 2
    assert first_stage(matrix_flops=1e9, **free) in (8, 9)
