import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.ir.collectives import EVERY_COLLECTIVE
from specc.ir.graph import Value
from specc.layout.cut import held_indices
from specc.plan.reshard.planner import Resharder
from specc.spec.match.layouts import mesh_of, read_layout
from specc.spec.text.read import read_spec
from tests.random_graphs import LENGTHS, MESHES, layouts
from tests.sharding import feeds_for, model, split


@st.composite
def changes(draw, lengths=LENGTHS):
    mesh, shape = draw(st.sampled_from(MESHES)), tuple(draw(st.lists(lengths, min_size=1, max_size=3)))
    spec = read_spec({"mesh": mesh, "tensors": {name: draw(layouts(mesh, shape)) for name in "xy"}})
    source, target = (read_layout(t.layout, Value("x", 1, shape), mesh_of(spec)).layout for t in spec.tensors)
    return shape, source, target, math.prod(mesh.values())


def floor(shape, source, target, devices):
    def mask(layout, rank):
        held = np.zeros(shape, bool)
        held[np.ix_(*(held_indices(cuts, n, rank) for cuts, n in zip(layout.dims, shape, strict=True)))] = True
        return held

    return max((mask(target, rank) & ~mask(source, rank)).sum() for rank in range(devices))


@given(changes())
def test_every_change_of_layout_is_at_the_floor(change):
    assert Resharder(change[-1]).cost(*change[:-1]) == floor(*change)


@given(changes(st.sampled_from([24, 48])))
def test_chains_use_only_what_the_target_has(change):
    shape, source, target, devices = change
    route = Resharder(devices, EVERY_COLLECTIVE - {"AllToAllV"}).route(shape, source, target)
    assert {step.op for step in route} <= {"Slice", "AllGather", "AllToAll"}
    assert [source, *(step.target for step in route)] == [*(step.source for step in route), target]


def test_no_shard_of_a_chain_is_larger_than_its_ends():
    spec = read_spec({"mesh": {"a": 4, "b": 6}, "tensors": {"x": ["a", "b"], "y": ["b", "a"]}})
    shape = (48, 48)
    source, target = (read_layout(t.layout, Value("x", 1, shape), mesh_of(spec)).layout for t in spec.tensors)
    route = Resharder(24, EVERY_COLLECTIVE - {"AllToAllV"}).route(shape, source, target)
    assert {math.prod(step.target.local_shape(shape)) for step in route} == {96}


@pytest.mark.parametrize(
    ("x", "y", "collectives"),
    [(["a", "b"], ["b", "a"], {"AllToAll": 3}), ([["a", "b"], None], [None, None], {"AllGather": 1})],
)
def test_chains_give_the_right_numbers(monkeypatch, x, y, collectives):
    monkeypatch.setattr("specc.api.planning.EVERY_COLLECTIVE", EVERY_COLLECTIVE - {"AllToAllV"})
    rows = 12 if "AllToAll" in collectives else 5
    source = model(f"g (float[{rows},12] x) => (float[{rows},12] y) {{ y = Neg(x) }}")
    assert split(source, MESH, x=x, y=y).collectives == collectives


MESH = {"a": 2, "b": 3}


@pytest.mark.parametrize(
    ("x", "y", "collectives"),
    [
        ([None, None], ["a", "b"], {}),
        (["a", None], [["a", "b"], None], {}),
        (["a", "b"], [None, None], {"AllGather": 1}),
        ([["b", "a"], None], ["b", None], {"AllGather": 1}),
        (["a", None], [None, "a"], {"AllToAll": 1}),
        ([["a", "b"], None], [None, ["b", "a"]], {"AllToAll": 1}),
        ([{"factors": [[2, None], [6, "b"]]}, None], [None, "b"], {"AllToAll": 1}),
        (["a", None], ["b", None], {"AllToAllV": 1}),
        (["a", "b"], ["b", "a"], {"AllToAllV": 1}),
    ],
)
def test_a_named_collective_is_used_where_it_reaches_the_floor(x, y, collectives):
    source = model("g (float[12,12] x) => (float[12,12] y) { y = Neg(x) }")
    assert split(source, MESH, x=x, y=y).collectives == collectives


@pytest.mark.parametrize(
    ("y", "collectives", "traffic"),
    [
        ([None, None], {"AllReduce": 1}, 2 * 60 * 2 // 3 * 4),
        (["b", None], {"ReduceScatter": 1}, 60 * 2 // 3 * 4),
        (["a", None], {"AllReduce": 1}, 2 * 30 * 2 // 3 * 4),
        ([None, "b"], {"ReduceScatter": 1}, 2 * 6 * 4 * 4),
    ],
)
def test_a_partial_sum_is_scattered_where_its_reader_wants_it_split(y, collectives, traffic):
    source = model("g (float[6,9] x) => (float[6,10] y) { [product] y = MatMul(x, w) }", w=(9, 10))
    sharded = split(source, MESH, x=["?", "b"], w=["b", None], y=y)
    assert (sharded.collectives, sharded.plan.traffic()) == (collectives, traffic)


@pytest.mark.parametrize("y", [[None, None], [None, "a"], ["b", None], [["b", "a"], None]])
def test_symbolic_dimensions_move_at_any_length(y):
    source = model("g (float[n,4] x) => (float[n,4] y) { y = Neg(x) }")
    sharded = split(source, MESH, [feeds_for(source, {"n": n}) for n in (6, 18)], x=["a", None], y=y)
    assert sharded.plan.requires == {"n": 6 if "b" in str(y) else 2}


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "double"])
def test_every_type_travels(dtype):
    source = model(f"g ({dtype}[5,3] x) => ({dtype}[5,3] y) {{ y = Identity(x) }}")
    assert split(source, 4, x=["d", None], y=[None, "d"]).collectives == {"AllToAllV": 1}
