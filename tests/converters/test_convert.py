import json
import warnings
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest

import specc
from specc.api.planning import make_plan
from specc.cli import main
from specc.converters import model_file
from specc.errors import OutsideError, SpeccError, UsageError
from specc.plan.schedule.actions import Compute
from tests.converters.helpers import SAMPLES, mlp, with_weights
from tests.spec.helpers import layered_model

X = np.random.default_rng(0).standard_normal((32, 16), np.float32)
MEGATRON = {"mesh": {"dp": 2, "tp": 2}, "tensors": {"x": ["dp", None]}, "nodes": {"up": {"column": "tp"}}}


def fused():
    text = """g (float[batch,16] x) => (float[batch,8] y) {
        [up] h = MatMul(x, w)  a, b = Split<axis = 1, num_outputs = 2>(h)  y = Mul(a, b)
    }"""
    return with_weights(text, w=(16, 16))


def run(model):
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    onnx.checker.check_model(content, full_check=True)
    session = onnxruntime.InferenceSession(content)
    return session.run(None, {"x": X[:, : session.get_inputs()[0].shape[1]]})[0]


def decisions(model, **options):
    with warnings.catch_warnings(action="ignore"):
        plan = make_plan(model, **options)
    computes = [action for action in plan.actions if isinstance(action, Compute)]
    return plan.mesh.devices, plan.traffic(), [(one.node.name, one.stage, one.assignment) for one in computes]


def convert(*arguments, **options):
    """The warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        specc.convert(*arguments, **options)
    return "\n".join(str(warning.message) for warning in caught)


PLANS = {
    "megatron": (mlp, {"spec": MEGATRON}),
    "uneven": (mlp, {"spec": {"mesh": {"tp": 3}, "nodes": {"up": {"column": "tp"}}}}),
    "strategies": (mlp, {"spec": SAMPLES / "mlp_strategy.ckpt"}),
    "scattered": (
        mlp,
        {"spec": {"devices": 8, "nodes": {"down": {"strategy": "((2,4),(4,1))", "out_strategy": "((8,1),)"}}}},
    ),
    "interleaved": (
        fused,
        {"dp": 2, "spec": {"mesh": {"tp": 2}, "tensors": {"w": [None, {"factors": [[2, None], [8, "tp"]]}]}}},
    ),
    "presets": (lambda: layered_model(2), {"pp": 2, "dp": 2, "tp": 2}),
    "minor stages": (
        mlp,
        {"spec": {"mesh": {"tp": 2, "pp": 2}, "nodes": {"up": {"column": "tp"}, "down": {"stage": 1}}}},
    ),
    "overridden": (mlp, {"tp": 2, "spec": {"nodes": {"up": {"row": "tp", "priority": 1}, "[ud]*": {"column": "tp"}}}}),
}


@pytest.mark.parametrize("to", ["specc", "ir11"])
@pytest.mark.parametrize("name", PLANS)
def test_the_written_model_runs_unchanged_and_gives_the_same_plan(tmp_path, name, to):
    make, options = PLANS[name]
    model = make()
    convert(model, tmp_path / "out.onnx", to=to, **options)
    assert model == make()
    np.testing.assert_array_equal(run(tmp_path / "out.onnx"), run(model))
    assert decisions(tmp_path / "out.onnx") == decisions(model, **options)


def test_a_model_has_one_set_of_annotations(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(mlp(), path)
    for to, options in (("specc", {"spec": MEGATRON}), ("ir11", {}), ("specc", {})):
        convert(path, path, to=to, **options)
        model = onnx.load(path)
        assert (len(model.metadata_props), len(model.configuration)) == ((1, 0) if to == "specc" else (0, 1))
        assert decisions(path) == decisions(mlp(), spec=MEGATRON)


def test_the_fields_as_another_tool_reads_them(tmp_path):
    convert(mlp(), tmp_path / "out.onnx", to="ir11", spec=MEGATRON)
    model = onnx.load(tmp_path / "out.onnx")
    assert (model.ir_version, model.configuration[0].num_devices) == (11, 4)
    _, weight, result = model.graph.node[0].device_configurations[0].sharding_spec
    groups = {entry.key: list(entry.value) for entry in weight.index_to_device_group_map}
    assert [groups[key] for key in weight.device] == [[0, 2], [1, 3]]
    assert list(result.device) == [0, 1, 2, 3]
    cuts = [(dim.axis, one.dim_value, one.num_shards) for dim in result.sharded_dim for one in dim.simple_sharding]
    assert cuts == [(0, 32, 2), (1, 64, 2)]


@pytest.mark.parametrize("form", ["json", "ckpt"])
def test_strategies_are_written_as_mindspore_writes_them(tmp_path, form):
    written, sample = tmp_path / f"out.{form}", SAMPLES / f"mlp_strategy.{form}"
    strategies = {"up": "((2,1),(1,2))", "bias": "((2,2),(2,))", "down": "((2,4),(4,1))"}
    convert(
        mlp(), written, spec={"devices": 8, "nodes": {name: {"strategy": text} for name, text in strategies.items()}}
    )
    assert written.read_bytes() == sample.read_bytes().strip(b"\n" * (form == "json"))


def test_a_transposed_weight_is_written_as_it_is_stored(tmp_path):
    model = with_weights("g (float[4,6] x) => (float[4,8] y) { t = Transpose(w)  [layer] y = MatMul(x, t) }", w=(8, 6))
    spec = {"devices": 8, "nodes": {"layer": {"strategy": "((2,1),(1,4))"}}}
    assert convert(model, tmp_path / "out.json", spec=spec) == ""
    data = json.loads((tmp_path / "out.json").read_text())
    assert data["parallel_strategy_item"]["MatMul_w"]["parallel_strategy"] == [[2, 1], [4, 1]]
    assert data["parallel_layout_item"]["w"]["tensor_map"] == [0, -1]
    assert decisions(model, spec=tmp_path / "out.json") == decisions(model, spec=spec)


@pytest.mark.parametrize(
    ("name", "to", "loss"),
    [
        ("megatron", "ir11", 'no names for mesh axes: "dp", "tp"'),
        ("uneven", "ir11", 'uneven shards to the reader; specc puts the longer first: "w1"'),
        ("megatron", "mindspore", 'split operators that use no parameter: "Relu_2"'),
        ("megatron", "mindspore", 'layouts of inputs and results: "x"'),
    ],
)
def test_losses_are_reported(tmp_path, name, to, loss):
    assert loss in convert(PLANS[name][0](), tmp_path / "out", to=to, **PLANS[name][1])


def test_a_rank_order_that_no_strategy_gives_is_kept_in_the_layouts_alone(tmp_path):
    said = convert(mlp(), tmp_path / "out.json", spec=MEGATRON | {"mesh": {"tp": 2, "dp": 2}})
    data = json.loads((tmp_path / "out.json").read_text())
    assert 'order of ranks: "MatMul_w1", "Add_b1", "MatMul_w2"' in said
    assert (data["parallel_strategy_item"], data["parallel_layout_item"]["w1"]["tensor_map"]) == ({}, [-1, 1])


def test_a_key_is_left_out_where_its_operators_differ(tmp_path):
    text = "g (float[4,4] x) => (float[4,4] y) { [a] h = MatMul(x, w)  [b] y = MatMul(h, w) }"
    model, spec = with_weights(text, w=(4, 4)), {"devices": 2, "nodes": {"a": {"stage": 0}, "b": {"stage": 1}}}
    assert 'differ in split or stage: "MatMul_w"' in convert(model, tmp_path / "out.json", spec=spec)
    assert json.loads((tmp_path / "out.json").read_text())["parallel_strategy_item"] == {}


def test_what_a_preset_chose_is_emitted_as_a_short_spec(tmp_path):
    with pytest.raises(UsageError, match="same file"):
        convert(mlp(), tmp_path / "out.onnx", tp=2, emit_spec=tmp_path / "out.onnx")
    convert(layered_model(), tmp_path / "out.onnx", tp=2, emit_spec=tmp_path / "spec.yaml")
    assert len((tmp_path / "spec.yaml").read_text().splitlines()) < 10
    assert decisions(layered_model(), spec=tmp_path / "spec.yaml") == decisions(layered_model(), tp=2)


def test_a_file_that_would_hold_nothing_is_not_written(tmp_path):
    with pytest.raises(SpeccError, match=r'(?s)would hold nothing.*equal blocks for each dimension: "w"'):
        convert(fused(), tmp_path / "out.ckpt", **PLANS["interleaved"][1])
    assert not any(tmp_path.iterdir())


def test_bindings_stay_in_metadata_and_are_reported_elsewhere(tmp_path):
    assert convert(fused(), tmp_path / "a.onnx", dp=2, dim={"batch": 4}) == ""
    assert make_plan(tmp_path / "a.onnx").graph.inputs[0].shape == (4, 16)
    assert 'give --dim again for: "batch"' in convert(tmp_path / "a.onnx", tmp_path / "b.onnx", to="ir11")


def save_external(model, folder):
    folder.mkdir(exist_ok=True)
    onnx.save(
        model,
        folder / "m.onnx",
        save_as_external_data=True,
        location="weights",
        size_threshold=0,
        convert_attribute=True,
    )
    return folder / "m.onnx"


def with_a_constant_node():
    model = mlp()
    bias = model.graph.initializer.pop(1)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["b1"], value=bias))
    return model


def test_external_data_goes_along_to_another_folder(tmp_path):
    source = save_external(with_a_constant_node(), tmp_path / "from")
    assert main(["convert", str(source), "--tp", "2", "-o", str(tmp_path / "to" / "out.onnx")]) == 0
    (tmp_path / "from" / "weights").unlink()
    np.testing.assert_array_equal(run((tmp_path / "to").rename(tmp_path / "moved") / "out.onnx"), run(mlp()))


def test_beside_the_source_the_data_is_shared(tmp_path):
    source = save_external(mlp(), tmp_path)
    for output in (tmp_path / "out.onnx", source):
        convert(source, output, tp=2)
        np.testing.assert_array_equal(run(output), run(mlp()))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "out.onnx", "weights"]


@pytest.mark.parametrize("step", ["to_bytes", "_serialized"])
@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "full"), OutsideError)]
)
def test_a_failure_leaves_the_earlier_output_intact(tmp_path, monkeypatch, step, failure, raised):
    output = tmp_path / "to" / "out.onnx"
    convert(save_external(mlp(), tmp_path / "first"), output, tp=2)
    before, other = (
        {path: path.read_bytes() for path in output.parent.iterdir()},
        save_external(fused(), tmp_path / "second"),
    )
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(model_file, step, Mock(side_effect=failure))
        convert(other, output, dp=2)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == before
    convert(other, output, dp=2)
    np.testing.assert_array_equal(run(output), run(fused()))


@pytest.mark.parametrize(
    ("name", "to"), [("weights", None), ("m.onnx", "mindspore"), ("s.yaml", None), ("o.onnx", "xla")]
)
def test_outputs_that_are_refused(tmp_path, name, to):
    source = save_external(mlp(), tmp_path)
    with pytest.raises(UsageError):
        convert(source, tmp_path / name, to=to, tp=2)
    np.testing.assert_array_equal(run(source), run(mlp()))


def test_bad_annotations_write_nothing(tmp_path):
    with pytest.raises(SpeccError, match="no node or module matches"):
        convert(mlp(), tmp_path / "out.onnx", tp=2, spec={"nodes": {"missing": {"row": "tp"}}})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["specc", "ir11"])
def test_a_model_is_written_back_without_annotations(tmp_path, form):
    source, annotated, plain = mlp(), tmp_path / "annotated.onnx", tmp_path / "plain.onnx"
    source.metadata_props.add(key="author", value="kept")
    convert(source, annotated, to=form, spec=MEGATRON)
    assert main(["convert", str(annotated), "--to", "plain", "-o", str(plain)]) == 0
    written = onnx.load(plain)
    written.ir_version = source.ir_version
    assert written == source
    convert(annotated, plain, to="plain", emit_spec=tmp_path / "spec.yaml")
    assert decisions(plain, spec=tmp_path / "spec.yaml") == decisions(annotated)


def test_invalid_annotations_can_be_removed_and_new_ones_are_refused(tmp_path):
    source = mlp()
    source.metadata_props.add(key="specc.spec", value="{")
    source.graph.node[0].metadata_props.add(key="specc.strategy", value="((9")
    specc.convert(source, tmp_path / "plain.onnx", to="plain")
    assert onnx.load(tmp_path / "plain.onnx") == mlp()
    with pytest.raises(UsageError, match="--tp would do nothing"):
        specc.convert(mlp(), tmp_path / "plain.onnx", to="plain", tp=2)


def test_converting_in_place_keeps_fields_that_are_not_read(tmp_path):
    convert(mlp(), path := tmp_path / "model.onnx", to="ir11", spec=MEGATRON)
    source = onnx.load(path)
    source.configuration.add(name="large", num_devices=8)
    onnx.save(source, path)
    with pytest.raises(UsageError, match=r'(?s)would destroy sharding fields.*"large"'):
        convert(path, path)
    assert onnx.load(path) == source


def test_the_output_does_not_replace_the_spec(tmp_path):
    (spec := tmp_path / "spec.json").write_text(json.dumps(MEGATRON))
    with pytest.raises(UsageError, match="would destroy the spec"):
        convert(mlp(), spec, spec=spec)
    assert json.loads(spec.read_text()) == MEGATRON
