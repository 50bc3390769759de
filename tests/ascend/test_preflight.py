import warnings

import pytest

import specc
from specc.ascend.legalise.preflight import preflight
from specc.errors import SpeccWarning
from tests.ascend.helpers import SOC, export, model, normal
from tests.runtime.bundles import write_bundle


def problems(folder, graphs, soc=SOC, **dims):
    with pytest.raises(specc.SpeccError) as caught:
        preflight(write_bundle(folder / "bundle", graphs), soc, dims)
    return list(map(str, caught.value.faults))


def test_a_refused_export_writes_nothing(tmp_path):
    with pytest.raises(specc.SpeccError):
        export(tmp_path, ranks(2, SUM, "double"))
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_unbound_dimensions_are_all_named(tmp_path):
    found = problems(tmp_path, [model("g (float[batch,seq] x) => (float[?,?] y) { y = Relu(x) }")], bacth=2)
    assert len(found) == 3
    for part in ('nearest: "batch"', "add --dim batch=SIZE", "add --dim seq=SIZE"):
        assert any(part in text for text in found)


def test_a_collective_needs_a_static_shape(tmp_path):
    text = """g (float[8] x) => (int64[?,?] y) { t = NonZero(x)
        y = ai.specc.AllReduce<group=[0,1], reduction="sum">(t) }"""
    assert 'AllReduce of "t" has a shape that is known only at run time' in problems(tmp_path, [text] * 2)[0]


def test_several_310ps_need_duo_cards(tmp_path):
    with pytest.warns(SpeccWarning, match="Duo"):
        preflight(write_bundle(tmp_path / "bundle", ranks(2, SUM)), "Ascend310P3")


def test_more_models_than_streams_are_refused(tmp_path):
    with pytest.raises(specc.SpeccError, match="961 models, and its NPU has streams for 960"):
        export(
            tmp_path, ["g (float[N] x) => (float[N] y) { y = Relu(x) }"], soc="Ascend310P3", dim={"N": range(1, 962)}
        )


def ranks(count, node, kind="float"):
    group = list(range(count))
    return [f"g ({kind}[8,8] x) => ({kind}[?,?] y) {{ [it] y = ai.specc.{node.format(group)}(x) }}"] * count


SWAP, SUM = "AllToAll<group={}, split_axis=0, concat_axis=1>", 'AllReduce<group={}, reduction="sum">'


@pytest.mark.parametrize(
    ("soc", "graphs", "expected"),
    [
        ("Ascend310P3", ranks(8, SWAP), "compile with --soc Ascend310P3"),
        ("Ascend910A", ranks(8, SWAP), "compile with --soc Ascend910A"),
        ("Ascend310B4", ranks(2, SUM), "1 at most"),
        ("Ascend310P3", ranks(2, SUM, "int64"), "int64, which HCCL cannot reduce"),
        (SOC, ranks(2, SUM, "double"), "float64, which HCCL cannot reduce"),
        ("Ascend310P3", ranks(2, SUM, "bfloat16"), "bfloat16"),
        (SOC, ranks(2, SUM, "string"), "uses strings"),
    ],
)
def test_a_chip_s_limits_are_known(tmp_path, soc, graphs, expected):
    assert expected in problems(tmp_path, graphs, soc)[0]


def test_within_the_limits_there_is_no_problem_and_nothing_is_written(tmp_path):
    bundle = write_bundle(tmp_path / "bundle", ranks(4, SWAP))
    before = sorted(tmp_path.rglob("*"))
    preflight(bundle, "Ascend310P3")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_constant_beyond_float16_is_a_warning_only_in_that_precision(tmp_path):
    source = model("g (float[8] x) => (float[8] y) { [mask] y = Mul(x, w) }", w=normal(8) * 1e30)
    with pytest.warns(SpeccWarning, match='node "mask".*beyond 65504'):
        export(tmp_path, [source], soc="Ascend310P3", precision="fp16")
    with warnings.catch_warnings(action="error"):
        export(tmp_path, [source])
        export(tmp_path, [source], soc="Ascend310P3")


def test_a_doubt_in_a_branch_is_one_line_with_its_advice(tmp_path):
    text = """g (float[8] x, bool c) => (float[8] y) {
        y = If<then_branch = a () => (float[8] t) { [mask] t = Mul(x, w) },
               else_branch = b () => (float[8] t) { t = Neg(x) }>(c) }"""
    with pytest.warns(SpeccWarning, match='mask".*beyond 65504.* is fp16; leave --precision out'):
        export(tmp_path, [model(text, w=normal(8) * 1e30)], precision="fp16")


def test_a_collective_goes_by_its_tensor(tmp_path):
    assert problems(tmp_path, ranks(2, SUM, "double"))[0].startswith('the AllReduce of "x" has float64')


def test_a_chip_without_collectives_is_told_once(tmp_path):
    assert len(problems(tmp_path, ranks(2, SUM), "Ascend310B4")) == 1


def test_sizes_that_the_model_cannot_take_are_named(tmp_path):
    source = model("g (float[N] x) => (float[?] y) { y = Add(x, w) }", w=normal(8))
    assert "this is with --dim N=9" in problems(tmp_path, [source], N=9)[0]


def test_a_type_without_a_kernel_is_a_warning(tmp_path):
    with pytest.warns(SpeccWarning, match="no AI Core kernel for float64"):
        export(tmp_path, [model("g (double[8] x) => (double[8] y) { y = Sqrt(x) }")])


@pytest.mark.parametrize(
    "options",
    [{"opset": 19}, {"precision": "half"}, {"soc": "Ascend310P3", "precision": "mixed_bfloat16"}, {"jobs": 0}]
    + [{"dim": dim} for dim in ({"N": [1, 2], "M": [1, 2, 3]}, {"N": -1}, {"N": 1.5}, {"N": []})],
)
def test_wrong_options_are_usage_errors(tmp_path, options):
    with pytest.raises(specc.UsageError):
        export(tmp_path, [model("g (float[N,M] x) => (float[N,M] y) { y = Relu(x) }")], **options)
