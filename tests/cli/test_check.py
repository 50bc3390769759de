"""`check` reports each independent error once, and none that only follows from another."""

from pathlib import Path

import onnx
import pytest

from specc.cli import main
from tests.sharding import model

MLP = "g (float[batch,8] x) => (float[batch,8] y) { up = MatMul(x, w1) h = Relu(up) y = MatMul(h, w2) }"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Returns the status, and the errors or else the warnings."""
    monkeypatch.chdir(tmp_path)
    onnx.save(model(MLP, w1=(8, 16), w2=(16, 8)), "model.onnx")

    def run(spec, flags="", source="model.onnx"):
        Path("spec.yaml").write_text(spec)
        status = main(["check", source, "--spec", "spec.yaml", *flags.split()])
        return status, capsys.readouterr().err.split("error: " if status else "warning: ")[1:]

    return run


def assert_reported(messages, expected):
    assert len(messages) == len(expected), messages
    for text, message in zip(expected, messages, strict=True):
        assert text in message, messages


def test_errors_of_every_phase_come_together(check):
    spec = """
        mesh: {pp: 2, dp: 2}
        dims: {rows: 4}
        fix: {a: 1, b: 2}
        tensors:
          x: [DP, TP]
          yy: [dp, -1]
          w1: [{axis: dp, stride: 2}, null]
          w2: [null, null]
          w2: [null, null]
        nodes:
          up: {colum: dp, row: model}
          h: {strategy: [[1, 3]]}
          y: {stage: 5}
    """
    status, errors = check(spec, "--memory 1GB --sequence-parallel --input-shape z:1 --hardware none.json")
    flags = ["--memory steers", "--sequence-parallel splits", "hardware profile"]
    reading = ['"w2" is given twice', "not -1", 'no key "colum"', '"w1" has an axis']
    bindings = ['names "z"', 'dimension "rows"', 'cannot fix "a"', 'cannot fix "b"']
    matching = ['no tensor matches "yy"', 'no axis "DP"', "no stage 5", 'no axis "model"', "((1,3),)"]
    assert_reported(errors, flags + reading + bindings + matching)
    assert status == 2 and 'no axis "TP"' in errors[-4]


@pytest.mark.parametrize(
    ("mesh", "first"),
    [
        ("mesh: {dp: two}", "whole number"),
        ("mehs: {dp: 2}", 'no key "mehs"'),
        ("mesh: {dp: 5000}", "limit"),
        ("", "how many devices"),
    ],
)
def test_without_a_mesh_only_names_and_ranks_are_checked(check, mesh, first):
    status, errors = check(mesh + "\ntensors: {x: [dp, null], y: [dp]}\nnodes: {upp: {column: dp}}")
    assert_reported(errors, [first, "has 1 entries", 'matches "upp"'])
    assert status == 1


def test_an_unread_strategy_does_not_fault_its_out_strategy(check):
    errors = check("devices: 2\nnodes: {up: {strategy: [1, 2], out_strategy: [[1, 2]]}}", "--auto")[1]
    assert_reported(errors, ["one operand's list"])


def test_a_spec_is_read_even_if_the_model_is_not(check):
    assert_reported(check("devices: none at all", source="missing.onnx")[1], ["missing.onnx", "whole number"])


def test_the_chip_s_errors_come_beside_the_spec_s(check):
    errors = check("mesh: {tp: 3}\nnodes: {upp: {column: tp}}", "--soc Ascend910A")[1]
    assert_reported(errors, ["not 3", 'matches "upp"', '"batch" of input "x" is not bound'])


@pytest.mark.parametrize(
    ("spec", "flags", "expected"),
    [
        ("mesh: {dp: 2, tp: 2}", "", ["all 4 ranks repeat the same work; name an axis under `tensors` or `nodes`"]),
        ("devices: 2\nnodes: {h: {strategy: [[1, 1]]}}", "", ["split nothing"]),
        ("mesh: {dp: 2}", "--tp 2", ["nothing is split over dp"]),
        ("mesh: {dp: 2, tp: 2}", "--dp 2 --tp 2", []),
        ("mesh: {dp: 2, spare: 2}\ntensors: {x: [dp, null]}", "", []),
        ("mesh: {pp: 2}\nnodes: {y: {stage: 1}}", "", []),
        ("devices: 1", "", []),
    ],
)
def test_a_spec_that_splits_nothing_says_so(check, spec, flags, expected):
    status, warnings = check(spec, flags)
    assert status == 0
    assert_reported(warnings, expected)
    if warnings and "--auto" not in (advice := warnings[0].rpartition("or give ")[2]):
        assert check(spec, f"{flags} {advice}") == (0, [])
