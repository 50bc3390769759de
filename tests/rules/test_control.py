"""Layouts pass into the bodies of If, Loop and Scan wherever those need no collective."""

import numpy as np
import pytest

import specc
from tests.sharding import feeds_for, model, shard, split, values

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


def branches(first, second, shape="N,6", **weights):
    text = f"""g (float[N,6] x, bool c) => (float[{shape}] y) {{
        y = If(c) <then_branch = a () => (float[{shape}] p) {{ {first} }},
                   else_branch = b () => (float[{shape}] q) {{ {second} }}> }}"""
    source = model(text, **weights)
    return source, [feeds_for(source, {"N": 4}, c=flag) for flag in (True, False)]


COUNT = "s = Shape<end=1>(x)  n = Cast<to=1>(s)"
NESTED = """q = If(c) <then_branch = c () => (float[N,6] r) { r = Abs(x) },
    else_branch = d () => (float[N,6] t) { t = Neg(x) }>"""


@pytest.mark.parametrize(
    ("second", "by_rows", "by_columns"),
    [
        ("q = MatMul(x, w)", {}, {"AllGather": 1}),
        ("q = Softmax<axis=0>(x)", {"AllGather": 1}, {}),
        (f"{COUNT} q = Div(x, n)", {}, {}),
        ("s = Shape(x)  q = ConstantOfShape<value=float[1] {2}>(s)", {}, {}),
        ("s = Shape(x)  f = Reshape(x, flat)  e = Exp(f)  q = Reshape(e, s)", {}, {}),
        ("k = Constant<value=float[6] {1, 2, 3, 4, 5, 6}>()  q = Add(x, k)", {}, {}),
        ("t = Transpose(x)  g = MatMul(x, t)  q = MatMul(g, x)", {"AllGather": 1}, {"AllGather": 1}),
        (NESTED, {}, {}),
    ],
)
def test_an_if_keeps_a_split_that_both_branches_can(second, by_rows, by_columns):
    source, feeds = branches("p = Relu(x)", second, w=(6, 6), flat=[-1])
    assert split(source, 2, feeds, x=["d", None]).collectives == by_rows
    assert split(source, 2, feeds, x=[None, "d"]).collectives == by_columns


def test_a_body_takes_uneven_pieces_on_two_axes():
    source, feeds = branches("p = Relu(x)", "q = Mul(x, w)", w=(6,))
    assert split(source, {"a": 2, "b": 4}, feeds, x=["a", "b"]).collectives == {}


def test_a_branch_that_gives_a_constant_gets_the_whole():
    source, feeds = branches(
        "p = ReduceMax<keepdims=0>(x, axes)", "q = Constant<value=float[6] {1,2,3,4,5,6}>()", "6", axes=[0]
    )
    assert split(source, 2, feeds, x=[None, "d"]).collectives == {"AllGather": 1}


@pytest.mark.parametrize(
    ("second", "collectives"),
    [("m = MatMul(x, w) q = Neg(m)", "AllReduce"), ("m = MatMul(x, w) q = Abs(m)", "AllGather")],
)
def test_a_sum_leaves_a_body_partial_only_through_linear_nodes(second, collectives):
    source, feeds = branches("p = MatMul(x, w)", second, w=(6, 6))
    assert split(source, 2, feeds, x=[None, "d"]).collectives == {collectives: 1}


@pytest.mark.parametrize(("second", "is_independent"), [("q = Neg(x)", True), (f"{COUNT} q = Div(x, n)", False)])
def test_rows_are_independent_only_if_no_body_counts_them(tmp_path, second, is_independent):
    source, _ = branches("p = Relu(x)", second)
    bundle, feeds = specc.compile(source, tmp_path / "bundle", dp=2), feeds_for(source, {"N": 3}, c=False)
    if is_independent:
        assert specc.verify(bundle, source, feeds).error == 0
    else:
        with pytest.raises(specc.SpeccError, match="multiple of 2"):
            specc.Session(bundle).run(None, feeds)


LOOP = """g (float[4,6] x, int64 n) => (float[4,6] y, float[R,4,6] all) {{
    y, all = Loop(n, yes, x) <body = b (int64 i, bool go, float[4,6] h) => (bool on, float[4,6] next, float[4,6] row) {{
        m = MatMul(h, w)  next = Tanh(m)  row = Add(next, x)  {} }}> }}"""


@pytest.mark.parametrize(
    ("condition", "collectives"),
    [("on = Identity(go)", {}), ("top = ReduceMax<keepdims=0>(next)  on = Less(top, limit)", {"AllGather": 1})],
)
def test_a_loop_keeps_the_batch_split_unless_its_condition_reads_it_all(condition, collectives):
    source = model(LOOP.format(condition), w=(6, 6), yes=True, limit=np.float32(0.999))
    feeds = [feeds_for(source, n=rounds) for rounds in (0, 1, 3)]
    assert split(source, 2, feeds, x=["d", None]).collectives == collectives


@pytest.mark.parametrize(("layout", "collectives"), [(["d", None, None], {}), ([None, "d", None], {"AllGather": 1})])
def test_a_scan_is_split_across_its_axis_and_not_along_it(layout, collectives):
    text = """g (float[4,T,6] x, float[4,6] first) => (float[4,6] last, float[4,6,T] y) {
        last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            body = b (float[4,6] h, float[4,6] row) => (float[4,6] next, float[4,6] out) {
                m = MatMul(h, w)  next = Add(m, row)  out = Tanh(next) }>(first, x) }"""
    source = model(text, w=(6, 6))
    assert split(source, 2, feeds_for(source, {"T": 4}), x=layout).collectives == collectives


def test_tables_that_loops_read_are_split_and_their_sums_share_a_bucket():
    bag = """bags{0} = Loop(n, yes) <body = b{0} (int64 i{0}, bool go{0}) => (bool on{0}, float[8] sum{0}) {{
        on{0} = Identity(go{0})  own{0} = Gather(ids, i{0})  rows{0} = Gather(table{0}, own{0})
        sum{0} = ReduceSum<keepdims=0>(rows{0}, zero) }}>  r{0} = Relu(bags{0})"""
    text = f"""g (int64[N,3] ids) => (float[N,16] y) {{
        n = Shape<end=1>(ids)  {bag.format(0)}  {bag.format(1)}  y = Concat<axis=1>(r0, r1) }}"""
    source = model(text, table0=(400, 8), table1=(100, 8), yes=True, zero=[0])
    sharded = shard(source, {"ids": np.array([[0, 99, -1], [50, 50, 7]])}, tp=2)
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 0.5)


def test_tp_names_the_input_that_opens_a_merged_model():
    block = "h{0} = MatMul(x, up)  a{0} = Relu(h{0})  d{0} = MatMul(a{0}, down)  {0} = Softmax(d{0})"
    source, _ = branches(block.format("p"), block.format("q"), up=(6, 24), down=(24, 6))
    with pytest.warns(specc.SpeccWarning, match=r"holds 1.1 KiB whole: 100% .* input .c., which no --fix makes"):
        specc.check(source, tp=2)
    assert shard(source, {"x": values((2, 6))}, tp=2, fix={"c": True}).weight_share == 0.5


def test_a_gather_for_a_body_gets_a_warning():
    source, _ = branches("p = Relu(x)", "q = Softmax<axis=0>(x)")
    with pytest.warns(specc.SpeccWarning, match=r'body of node "y" \(If\) needs .* gathers 768 B .* no --fix'):
        specc.check(source, dp=2)


def test_a_stale_shape_in_a_branch_after_a_node_that_is_written_anew():
    text = """g (float[N,N,4] x, bool c) => (float[N,N,2] y) {
        m = MaxPool<ceil_mode=1, kernel_shape=[1], strides=[2]>(x)
        y = If(c) <then_branch = a () => (float[1,1,2] p) { p = Neg(m) },
                   else_branch = b () => (float[1,1,2] q) { q = Abs(m) }> }"""
    source = model(text, 11)
    assert split(source, 2, feeds_for(source, {"N": 2}, c=True)).collectives == {}
