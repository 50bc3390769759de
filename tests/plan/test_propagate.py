import pytest

import specc
from tests.sharding import feeds_for, model, shard, split

MLP = """g (float[8,6] x) => (float[8,6] y) {
    up = MatMul(x, w1) biased = Add(up, b1) h = Relu(biased) down = MatMul(h, w2) y = Add(down, b2)
}"""


def mlp():
    return model(MLP, w1=(6, 12), b1=(12,), w2=(12, 6), b2=(6,))


def ports(sharded, side):
    return sharded.plan.as_dict()[side]


def test_cuts_spread_forwards():
    sharded = split(mlp(), 2, x=["d", None])
    assert (sharded.collectives, ports(sharded, "outputs")) == ({}, {"y": "[8/d, 6]"})


def test_cuts_spread_backwards():
    sharded = split(mlp(), 2, y=["d", None])
    assert (sharded.collectives, ports(sharded, "inputs")) == ({}, {"x": "[8/d, 6]"})


def test_one_annotation_in_the_middle_splits_both_weights():
    sharded = split(mlp(), 3, h=[None, "d"])
    assert (sharded.collectives, sharded.weight_share) == ({"AllReduce": 1}, 1 / 3)


def test_one_readers_wish_does_not_make_another_gather():
    source = model("g (float[4,4] x) => (float[4,4] y, float[4,4] z) { h = Tanh(x) y = Neg(h) z = Hardmax<axis=0>(h) }")
    assert split(source, 2, y=["d", None]).collectives == {}


def test_a_value_is_resharded_once_for_all_its_readers():
    source = model(
        "g (float[4,4] x) => (float[4,4] y, float[4,4] z) { y = Hardmax<axis=0>(x) z = LpNormalization<axis=0>(x) }"
    )
    assert split(source, 2, x=["d", None]).collectives == {"AllGather": 1}


def test_the_larger_tensor_keeps_its_axis():
    sharded = split(mlp(), 2, x=["d", None], b1=["d"])
    assert [(each.op, each.tensor) for each in sharded.plan.collectives] == [("AllGather", "b1")]


def test_a_weight_has_a_layout_for_each_use():
    source = model("g (float[4,8] x) => (float[4,8] y) { up = MatMul(x, w) h = Relu(up) y = MatMul(h, w) }", w=(8, 8))
    sharded = split(source, 4, h=[None, "d"])
    assert sharded.collectives == {"AllReduce": 1}
    assert sorted(list(tensor.dims) for tensor in sharded.ranks[0].graph.initializer) == [[2, 8], [8, 2]]


def test_a_pinned_weight_is_stored_as_pinned_and_gathered_to_be_used():
    sharded = split(mlp(), 2, x=["d", None], w1=["d", None], y=["d", None], h=["d", None], up=["d", None])
    assert [(each.op, each.tensor) for each in sharded.plan.collectives] == [("AllGather", "w1")]
    assert sharded.plan.as_dict()["weight_bytes"] == [4 * (36 + 12 + 72)] * 2


def test_open_dimensions_take_what_propagation_brings():
    sharded = split(mlp(), {"a": 2, "b": 3}, x=["a", None], h=["?", "b"])
    assert sharded.plan.nodes["h"].layouts == ("[8/a, 12/b]",)


PARTIAL = """g (float[4,6] x, float[4,6] z, float[4] c) => (float[{}] y) <int64[1] one = {{1}}> {{
    p = ReduceSum<keepdims=0>(x, one) q = ReduceSum<keepdims=0>(z, one) {}
}}"""


@pytest.mark.parametrize(
    ("shape", "rest", "reduced"),
    [
        ("4", "y = Add(p, q)", ["y"]),
        ("4", "n = Neg(p) t = Tanh(c) m = Mul(q, t) y = Sub(n, m)", ["y"]),
        ("1", "k = Constant<value_float=3.0>() m = Div(p, k) y = ReduceSum(m)", ["y"]),
        ("1", "m = Mul(p, c) y = ReduceSum(m)", ["p"]),
        ("1", "m = Div(p, c) y = ReduceSum(m)", ["p"]),
        ("4", "y = Add(p, c)", ["p"]),
        ("4", "y = Mul(p, q)", ["p", "q"]),
        ("4", "y = Div(c, p)", ["p"]),
        ("4", "y = Abs(p)", ["p"]),
        ("4", "y = Neg(p)", ["p"]),
        ("1", "y = ReduceMax(p)", ["p"]),
    ],
)
def test_a_partial_sum_passes_only_where_that_is_right_and_cheaper(shape, rest, reduced):
    sharded = split(model(PARTIAL.format(shape, rest)), {"d": 3, "spare": 2}, x=[None, "d"], z=[None, "d"])
    assert [each.tensor for each in sharded.plan.collectives] == reduced


def test_a_partial_maximum_is_not_added_up():
    source = model("g (float[4,6] x) => (float y) { p = ReduceMax(x, one) y = ReduceSum<keepdims=0>(p) }", one=[1])
    assert [each.tensor for each in split(source, 3, x=[None, "d"]).plan.collectives] == ["p"]


def test_shape_gives_the_whole_shape():
    source = model("g (float[n,6] x) => (int64[2] y) { h = Relu(x) y = Shape(h) }")
    assert split(source, {"a": 2, "b": 3}, feeds_for(source, {"n": 10}), x=["a", "b"]).collectives == {}


def test_node_layouts_and_both_linear_keys():
    nodes = {"up": {"inputs": [["a", None], [None, "b"]], "outputs": [["a", "b"]]}, "down": {"row": "b", "column": "c"}}
    sharded = shard(mlp(), spec={"mesh": {"a": 2, "b": 2, "c": 2}, "nodes": nodes})
    assert sharded.plan.nodes["down"].layouts == ("[8/a, 12/b]", "[12/b, 6/c]")
    assert sharded.collectives == {"AllReduce": 1}


def test_every_independent_error_is_reported():
    spec = {
        "mesh": {"tp": 2},
        "tensors": {"x": ["tp"], "w1": ["tp", "tp"], "w2": ["pt", None], "w3": [None]},
        "nodes": {"h": {"column": "tp"}, "dwon": {"row": "tp"}, "up": {"inputs": [[None, "tp"], [None, None]]}},
    }
    with pytest.raises(specc.SpeccError) as raised:
        specc.check(mlp(), spec=spec)
    causes = [
        "the layout has 1 entries, but the tensor has 2 dimensions",
        "an axis can split only one thing",
        'the mesh has no axis "pt"\n  nearest: "tp"',
        'no tensor matches "w3"',
        '"h" matches only Relu',
        'no node or module matches "dwon"\n  nearest: "down"',
        "w1 is given as [6, 12], but the node would need it as [6/tp, 12]",
    ]
    assert [cause in str(fault) for cause, fault in zip(causes, raised.value.faults, strict=True)] == [True] * 7


def test_one_key_with_two_values_is_an_error():
    with pytest.raises(specc.SpeccError, match="two values of `column`"):
        specc.check(mlp(), spec={"mesh": {"a": 2, "b": 2}, "nodes": {"up": {"column": "a"}, "u*": {"column": "b"}}})


def test_a_symbolic_dimension_is_only_cut_evenly():
    source = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    with pytest.raises(specc.SpeccError, match="cannot be cut evenly"):
        specc.check(source, spec={"mesh": {"d": 2}, "tensors": {"x": [{"factors": [[3, "d"], [None, None]]}]}})


def test_a_pinned_value_keeps_the_layout_that_it_was_made_in():
    source = model("g (float[4,4] x) => (float[4,4] y) { h = Hardmax<axis=0>(x) y = Hardmax<axis=0>(h) }")
    assert split(source, 2, h=["d", None]).collectives == {}
