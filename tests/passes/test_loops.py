"""Short loops become straight code, and sequences of known length become tensors."""

import numpy as np
import pytest

from specc.passes.load import load_graph
from tests.sharding import feeds_for, model, shard, split

BLOCK = "u = MatMul(h, up)  a = Tanh(u)  d = MatMul(a, down)  f = Cast<to=1>(i)  next = Add(d, f)"
LOOP = """g (float[4,8] x) => (float[4,8] y, float[R,4,8] all) {{
    y, all = Loop(rounds, {start}, x) <body = b (int64 i, bool go, float[4,8] h)
        => (bool on, float[4,8] next, float[4,8] row) {{ {block}  row = Neg(next)  {condition} }}> }}"""


def loop(rounds=3, start="yes", condition="on = Identity(go)", block=BLOCK):
    text = LOOP.format(start=start, block=block, condition=condition)
    return model(text, up=(8, 16), down=(16, 8), rounds=rounds, yes=True, no=False, one=1)


def operators(source):
    return {node.op for node in load_graph(source).nodes}


@pytest.mark.parametrize("options", [{}, {"start": ""}, {"condition": "on = Constant<value=bool {1}>()"}])
def test_each_round_of_a_short_loop_gets_its_collective(options):
    sharded = shard(loop(**options), tp=2)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 3}, 0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 0},
        {"rounds": 65},
        {"start": "no"},
        {"condition": "on = Less(i, one)"},
        {"block": "r = RandomNormalLike(h)  next = Add(h, r)"},
    ],
)
def test_other_loops_stay(options):
    assert "Loop" in operators(loop(**options))


def test_a_stage_on_the_loop_holds_all_its_rounds():
    plan = shard(loop(), spec={"mesh": {"pp": 2}, "nodes": {"y": {"stage": 1}}}).plan
    assert {stage for node in plan.nodes.values() for stage in node.stages} == {1}


@pytest.mark.parametrize("backwards", [0, 1])
def test_a_scan_over_stacked_layers(backwards):
    text = f"""g (float[4,8] x) => (float[4,8] y, float[4,3,8] all) {{
        y, all = Scan<num_scan_inputs=2, scan_input_directions=[{backwards}, 0], scan_output_axes=[1],
            scan_output_directions=[{backwards}],
            body = b (float[4,8] h, float[8,16] up, float[16,8] down) => (float[4,8] next, float[4,8] row) {{
                u = MatMul(h, up)  a = Tanh(u)  next = MatMul(a, down)  row = Neg(next) }}>(x, ups, downs) }}"""
    sharded = shard(model(text, ups=(3, 8, 16), downs=(3, 16, 8)), tp=2)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 3}, 0.5)


def test_a_loop_that_collects_a_sequence():
    text = """g (float[4,8] x) => (float[4,2,8] y) { none = SequenceEmpty()
        rows = Loop(rounds, , none) <body = b (int64 i, bool go, seq(float) some) => (bool on, seq(float) more) {
            on = Identity(go)  f = Cast<to=1>(i)  row = Add(x, f)  more = SequenceInsert(some, row) }>
        y = ConcatFromSequence<axis=1, new_axis=1>(rows) }"""
    assert split(model(text, rounds=2), 2, x=["d", None]).collectives == {}


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        ("SplitToSequence<axis=1>(x, three)", "4,2"),
        ("SplitToSequence<axis=-1>(x, parts)", "4,5"),
        ("SplitToSequence<axis=1>(x)", "4,1"),
        ("SplitToSequence<axis=1, keepdims=0>(x)", "4"),
        ("SequenceConstruct(x, x)", "4,8"),
    ],
)
def test_the_last_of_a_sequence_keeps_its_split(make, shape):
    text = f"""g (float[4,8] x) => (float[{shape}] y, float[{shape}] z) {{
        q = {make}  n = SequenceLength(q)  at = Sub(n, one)  y = SequenceAt(q, at)  z = SequenceAt(q, last) }}"""
    assert split(model(text, three=3, parts=[3, 5], one=1, last=-1), 2, x=["d", None]).collectives == {}


@pytest.mark.filterwarnings("ignore::specc.SpeccWarning")
def test_a_position_that_only_running_tells_keeps_the_sequence():
    source = model(
        "g (float[4,8] x, int64 at) => (float[4,4] y) { q = SplitToSequence<axis=1>(x, n) y = SequenceAt(q, at) }", n=4
    )
    assert split(source, 2, feeds_for(source, at=np.int64(1)), x=["d", None]).collectives == {"AllGather": 1}


def test_loops_inside_loops_do_not_multiply_without_limit():
    body = "v0 = Neg(h0)"
    for n in range(4):
        inner = f"b{n} (int64 i{n}, bool go{n}, float[4] h{n}) => (bool on{n}, float[4] v{n})"
        body = f"v{n + 1} = Loop(rounds, , h{n + 1}) <body = {inner} {{ on{n} = Identity(go{n})  {body} }}>"
    assert len(load_graph(model(f"g (float[4] h4) => (float[4] v4) {{ {body} }}", rounds=64)).nodes) == 1
