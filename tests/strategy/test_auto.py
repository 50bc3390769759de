import json
import re

import onnx
import pytest
from hypothesis import given, settings

import specc
from specc.cli import main
from specc.cost.hardware import Link
from specc.strategy.search.groups import tied
from tests import transformers
from tests.random_graphs import annotated_graphs
from tests.sharding import BLANK, model, shard
from tests.strategy.helpers import SLOW, mlp, preset_predictions, profile

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return profile(tmp_path_factory.mktemp("profile"))


@pytest.mark.parametrize("objective", ["latency", "throughput"])
@pytest.mark.parametrize(("family", "devices"), [("gpt2", 4), ("llama", 2)])
def test_no_preset_that_fits_is_cheaper(slow, family, devices, objective):
    source = getattr(transformers, family)(layers=1)
    feeds, declared = transformers.feeds(source)[1], str(source.graph.input)
    options = {
        "hardware": slow,
        "dim": {name: n for name, n in transformers.LENGTHS[1].items() if f'"{name}"' in declared},
    }
    presets, cost = (
        preset_predictions(source, devices, **options).values(),
        {"latency": "latency_seconds"}.get(objective, "period_seconds"),
    )
    for limit in (2**30, min(each.memory_bytes for each in presets)):
        found = shard(
            source, feeds, auto=True, devices=devices, memory=limit, objective=objective, **options
        ).plan.predicted
        assert found.memory_bytes <= limit
        assert getattr(found, cost) <= min(getattr(each, cost) for each in presets if each.memory_bytes <= limit)


def test_fused_projections_are_split_by_head(slow):
    source = model(
        """g (float[4,64] x) => (float[4,64] y) {
            qkv = MatMul(x, w) q, k, v = Split<axis=1, num_outputs=3>(qkv)
            qk = Mul(q, k) mixed = Mul(qk, v) y = MatMul(mixed, o)
        }""",
        w=(64, 192),
        o=(64, 64),
    )
    pinned = {"mesh": {"d": 4}, "tensors": {"x": [None, None], "y": [None, None]}}
    found = shard(source, auto=True, spec=pinned, hardware=slow)
    assert found.plan.nodes["qkv"].layouts[1] == "[64, 3 x 64/d]"
    assert found.collectives == {"AllReduce": 1}


def test_weights_are_gathered_where_that_moves_less_than_the_activations(slow):
    source = mlp(8, rows=256, width=16, hidden=16)
    presets = preset_predictions(source, 2, hardware=slow)
    limit = presets[1, 2, 1].memory_bytes - 4096
    found = shard(source, auto=True, devices=2, memory=limit, hardware=slow)
    assert set(found.collectives) == {"AllGather"}
    assert found.weight_share < 1
    assert found.plan.predicted.memory_bytes <= limit
    assert found.plan.predicted.latency_seconds < 1.2 * presets[1, 2, 1].latency_seconds


def test_throughput_takes_stages_where_latency_does_not(tmp_path):
    options = {"auto": True, "devices": 2, "hardware": profile(tmp_path, inside_host=SLOW.between_hosts)}
    source = mlp(4, rows=1)
    assert "pp" not in specc.check(source, **options).as_dict()["mesh"]
    assert shard(source, objective="throughput", **options).plan.as_dict()["mesh"] == {"pp": 2}


def test_collectives_stay_inside_hosts(tmp_path):
    found = specc.check(mlp(2, rows=2), auto=True, devices=8, hardware=profile(tmp_path, devices_per_host=4))
    assert {each.group_size for each in found.collectives} == {4}
    assert list(found.as_dict()["mesh"].values()) == [2, 4]


@pytest.mark.parametrize(
    ("spec", "holds"),
    [
        (
            {"devices": 4, "nodes": {"a1": {"strategy": [[1, 2], [2, 2]]}}},
            lambda p: p.nodes["a1"].strategy == ((1, 2), (2, 2)),
        ),
        (
            {"mesh": {"u": 2, "v": 2}, "nodes": {"a0": {"row": "v"}}},
            lambda p: "/v" in p.nodes["a0"].layouts[1].split(",")[0],
        ),
        ({"mesh": {"u": 4}, "tensors": {"x1": [None, "u"]}}, lambda p: p.nodes["x1"].out_layouts == ("[8, 32/u]",)),
        (
            {"devices": 4, "nodes": {"a1": {"stage": 1}}},
            lambda p: (p.nodes["c0"].stages, p.nodes["a1"].stages) == ((0,), (1,)),
        ),
        ({"mesh": {"pp": 2, "u": 2}}, lambda p: p.nodes["x2"].stages == (1,)),
    ],
)
def test_annotations_hold_and_the_rest_improves(slow, spec, holds):
    found = shard(mlp(2), auto=True, spec=spec, hardware=slow).plan
    assert holds(found)
    assert found.predicted.latency_seconds < specc.check(mlp(2), spec=spec, hardware=slow).predicted.latency_seconds


def test_the_emitted_spec_gives_the_same_plan_without_a_search(slow, tmp_path):
    source, options = transformers.llama(), {"hardware": slow, "dim": {"batch": 1, "seq": 16}}
    found = specc.check(source, auto=True, devices=4, emit_spec=tmp_path / "spec.yaml", **options).as_dict()
    assert "inner" in found["mesh"]
    assert specc.check(source, spec=tmp_path / "spec.yaml", **options).as_dict() == found | {"gap": None}


def test_names_that_look_like_globs_match_only_themselves(slow, tmp_path):
    source = mlp(1, rows=1)
    for node, name in zip(source.graph.node, ["n[1]", "n1", "n*", "n?"], strict=True):
        node.name = name
    plain = specc.check(mlp(1, rows=1), auto=True, devices=4, hardware=slow)
    found = specc.check(source, auto=True, devices=4, hardware=slow, emit_spec=tmp_path / "spec.yaml")
    assert "inner" in found.as_dict()["mesh"]
    assert (
        found.predicted == plain.predicted == specc.check(source, spec=tmp_path / "spec.yaml", hardware=slow).predicted
    )


def test_only_the_batch_is_split_of_the_unbound_dimensions(slow):
    source = model("g (float[b,s,2] x) => (float[b,s,2] y) { y = Tanh(x) }")
    assert specc.check(source, auto=True, devices=8, hardware=slow).requires.keys() == {"b"}
    assert specc.check(source, auto=True, devices=8, hardware=slow, dim={"b": 1}).requires == {}


def test_what_would_fit_does_fit(slow):
    with pytest.raises(specc.SpeccError, match=r"no plan fits in 16\.0 KiB on each of 2 devices") as raised:
        specc.check(mlp(4), auto=True, devices=2, memory="16KiB", hardware=slow)
    memory, devices = re.search(r"--memory (\S+) would do\n.*--devices (\d+)", str(raised.value)).groups()
    assert specc.check(mlp(4), auto=True, devices=2, memory=memory, hardware=slow).predicted.memory_bytes > 16384
    assert (
        specc.check(mlp(4), auto=True, devices=int(devices), memory="16KiB", hardware=slow).predicted.memory_bytes
        <= 16384
    )


def test_the_time_limit_gives_the_best_plan_so_far_and_its_gap(slow):
    options = {"auto": True, "devices": 4, "hardware": slow}
    hurried, best = specc.check(mlp(2, rows=1), time_limit=0, **options), specc.check(mlp(2, rows=1), **options)
    assert best.gap == 0 < hurried.gap < 1
    assert hurried.predicted.latency_seconds * (1 - hurried.gap) <= best.predicted.latency_seconds
    assert f"gap {hurried.gap:.1%}" in str(hurried)


def test_only_the_chips_collectives_are_used(tmp_path):
    from specc.api.planning import make_plan

    options = {"auto": True, "devices": 8, "objective": "throughput", "hardware": profile(tmp_path)}
    assert "Recv" in {each.step.op for each in make_plan(mlp(8, rows=1), **options).communications}
    used = {each.step.op for each in make_plan(mlp(8, rows=1), soc="Ascend310P3", **options).communications}
    assert used and used <= {"AllReduce", "AllGather", "ReduceScatter"}


@settings(max_examples=settings.default.max_examples // 2)
@given(drawn=annotated_graphs(branches=False))
def test_any_graph_gives_the_unsharded_result(slow, drawn):
    source, feeds, spec = drawn
    given_only = specc.check(source, spec=spec, hardware=slow).predicted
    assert (
        shard(source, feeds, BLANK, spec=spec, auto=True, hardware=slow).plan.predicted.latency_seconds
        <= given_only.latency_seconds
    )
    assert shard(source, feeds, BLANK, devices=4, auto=True, hardware=slow).plan.gap is not None


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("(float[4] x) => (float[4] x) { }", {"devices": 4}),
        ("(float x) => (float y) { y = Neg(x) }", {"devices": 4}),
        ("(float[4] x) => (float[4] y) { y = Neg(x) }", {"spec": {"mesh": {"pp": 3, "a": 2}}}),
        ("(float[8,4] x) => (int64[2,n] y) { a = Relu(x) y = NonZero(a) }", {"devices": 6}),
    ],
)
def test_graphs_with_little_to_decide(slow, text, options):
    assert shard(model(f"g {text}"), auto=True, hardware=slow, **options).ranks
    with pytest.raises(specc.SpeccError, match="would do"):
        specc.check(model(f"g {text}"), auto=True, hardware=slow, memory=1, **options)


def test_repeats_are_tied_by_their_period():
    forms = [7, *[1, 2, 3, 2] * 15, 8, *[4, 5] * 10]
    heavy = [form in (1, 3, 4) for form in forms]
    assert tied(forms, heavy) == [0, *[1, 2, 3, 4] * 15, 61, *[62, 63, 64, 65] * 5]


def test_a_long_chain_still_alternates_column_and_row(tmp_path):
    lines = " ".join(f"a{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(a{i})" for i in range(32))
    source = model(f"g (float[1,64] x0) => (float[1,64] x32) {{ {lines} }}", **{f"w{i}": (64, 64) for i in range(32)})
    found = specc.check(source, auto=True, devices=2, hardware=profile(tmp_path, segment_seconds=2e-4))
    assert len(found.collectives) <= 16
    assert found.as_dict()["weight_bytes"] == [32 * 64 * 64 * 2] * 2


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--devices 2 --memory 1GiB", 2, "--memory steers --auto"),
        ("--auto --devices 2 --memory lots", 2, "is not an amount of memory"),
        ("--auto --devices 2 --time-limit nan", 2, "the time limit must be"),
        ("--auto", 1, "nothing says how many devices"),
        ("--auto --devices 2 --hardware Ascend9", 1, "Ascend910B"),
    ],
)
def test_wrong_flags(tmp_path, capsys, flags, status, message):
    onnx.save(mlp(1), tmp_path / "m.onnx")
    assert main(["check", str(tmp_path / "m.onnx"), *flags.split()]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("devices", [1, 3])
def test_the_command_reports_the_prediction(slow, tmp_path, capsys, devices):
    onnx.save(mlp(1), tmp_path / "m.onnx")
    flags = f"--auto --devices {devices} --memory 1MB --hardware {slow} --json".split()
    assert main(["check", str(tmp_path / "m.onnx"), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["devices"], report["gap"], report["predicted"]["hardware"]) == (devices, 0, "slow")


def test_a_decoder_is_planned_for_its_steps_as_well_as_its_prompt(tmp_path):
    """Splitting pays for 64 tokens at once, but each single token would wait for the collectives."""
    hardware, source = profile(tmp_path, inside_host=Link(3.5e-3, 1e9)), transformers.llama(layers=1)
    options = {"auto": True, "devices": 3, "hardware": hardware}
    assert specc.check(source, dim={"batch": 1, "seq": 64}, **options).collectives
    assert not specc.check(source, dim={"batch": 1}, **options).collectives


def test_a_decoder_whose_rows_meet_still_takes_one_prompt(slow):
    text = """g (float[B,S,8] x, float[B,P,8] past) => (float[B,S,8] y, float[B,T,8] present) {
        present = Concat<axis=1>(past, x)  m = MatMul(x, w)  y = Softmax<axis=0>(m) }"""
    assert specc.check(model(text, w=(8, 8)), auto=True, devices=2, hardware=slow).requires == {}
