import pytest

from specc.errors import SpeccError
from specc.spec.merge import merge
from specc.spec.text.write import to_shorthand
from tests.spec.helpers import spec_from


def merged(*layers):
    return to_shorthand(merge(map(spec_from, layers)))


@pytest.mark.parametrize(
    ("weaker", "stronger", "expected"),
    [
        ("{dp: 2, tp: 4}", "{dp: 3}", "dp=3 tp=4"),
        ("{tp: 4, dp: 2}", "{dp: 3}", "tp=4 dp=3"),
        ("{tp: 4}", "{dp: 2}", "dp=2 tp=4"),
        ("{dp: 2}", "{pp: 3, tp: 4}", "pp=3 dp=2 tp=4"),
        ("{a: 2}", "{pp: 3, tp: 4}", "pp=3 a=2 tp=4"),
        ("{tp: 4, a: 5, dp: 2}", "{dp: 2, tp: 3}", "dp=2 a=5 tp=3"),
        ("{}", "{tp: 2, pp: 2, dp: 2}", "tp=2 pp=2 dp=2"),
    ],
)
def test_meshes_merge_axis_by_axis(weaker, stronger, expected):
    mesh = merged(f"mesh: {weaker}", f"mesh: {stronger}")["mesh"]
    assert " ".join(f"{name}={size}" for name, size in mesh.items()) == expected


def test_settings_merge_key_by_key():
    result = merged("{devices: 8, dims: {a: 1, b: 2}, fix: {c: 1, d: 2}}", "{dims: {b: 0}, fix: {c: true}}")
    assert result == {"format": 1, "devices": 8, "dims": {"a": 1, "b": 0}, "fix": {"c": True, "d": 2}}
    assert "devices" not in merged("devices: 8", "mesh: {tp: 2}")


def test_the_merged_mesh_has_the_rank_limit():
    with pytest.raises(SpeccError, match="4096"):
        merged("mesh: {dp: 4096}", "mesh: {tp: 2}")


@pytest.mark.parametrize(
    ("stronger", "kept"),
    [
        ({"stage": 2}, {"strategy", "out_strategy"}),
        ({"strategy": [[1]]}, {"out_strategy", "stage"}),
        ({"column": "tp"}, {"stage"}),
        ({"inputs": [[None]]}, {"stage"}),
        ({"outputs": [[None]]}, {"strategy", "stage"}),
    ],
)
def test_ways_to_say_the_same_replace_one_another(stronger, kept):
    weaker = "nodes: {a: {strategy: [[2]], out_strategy: [[2]], stage: 1}}"
    survivor, winner = merged(weaker, f"nodes: {{a: {stronger}}}")["nodes"]["a"]
    assert survivor.keys() == kept
    assert winner == stronger | {"priority": 1}


def test_priorities_keep_their_order_through_a_second_merge():
    first = merge([spec_from("tensors: {a*: [dp], b: [dp]}"), spec_from("tensors: {ab: [tp], b: [tp]}")])
    before = first.SerializeToString()
    second = merge([first, spec_from("{}"), spec_from("tensors: {abc: [null], b: [null]}")])
    assert [(one.pattern, one.priority) for one in second.tensors] == [("a*", 0), ("ab", 1), ("abc", 2), ("b", 2)]
    assert first.SerializeToString() == before
