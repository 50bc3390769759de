import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

from specc.cli import main
from tests.sharding import feeds_for, model

MLP = "g (float[batch,8] x) => (float[batch,8] y) { up = MatMul(x, w1) h = Relu(up) y = MatMul(h, w2) }"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(MLP, w1=(8, 16), w2=(16, 8)), "model.onnx")


def run(capsys, line):
    status = main(line.split())
    return status, *capsys.readouterr()


def test_compile_verify_and_run(capsys):
    status, out, err = run(capsys, "compile model.onnx --dp 2 --tp 2 -o out --verify")
    assert (status, err) == (0, "")
    assert "collectives  1 AllReduce" in out
    assert "requires     batch to be a multiple of 2" in out
    np.savez("x.npz", **feeds_for(onnx.load("model.onnx"), {"batch": 6}))
    assert run(capsys, "run out --inputs x.npz -o y.npz")[0] == 0
    assert np.load("y.npz")["y"].shape == (6, 8)


def test_check_reports_each_node_and_writes_nothing(capsys, tmp_path):
    status, out, _ = run(capsys, "check model.onnx --tp 4 --dim batch=2 --json")
    report = json.loads(out)
    assert (status, [path.name for path in tmp_path.iterdir()]) == (0, ["model.onnx"])
    assert {key: report["nodes"][2][key] for key in ("strategy", "device_matrix", "tensor_maps", "slice_shapes")} == {
        "strategy": [[1, 4], [4, 1]],
        "device_matrix": [1, 4, 1],
        "tensor_maps": [[-1, 1], [1, -1]],
        "slice_shapes": [[2, 4], [4, 8]],
    }
    assert report["traffic"] == 2 * 64 * 3 // 4


def test_flags_override_the_spec_axis_by_axis(capsys, tmp_path):
    (tmp_path / "spec.yaml").write_text("mesh: {dp: 2, tp: 2}\nnodes: {up: {column: tp}}\n")
    report = json.loads(run(capsys, "check model.onnx --spec spec.yaml --tp 4 --json")[1])
    assert report["mesh"] == {"dp": 2, "tp": 4}
    assert report["inputs"] == {"x": "[batch, 8]"}  # an axis's name alone splits nothing


def test_each_error_has_its_own_line(capsys, tmp_path):
    (tmp_path / "spec.yaml").write_text("devices: 2\nnodes:\n  upp: {stage: 0}\n  h: {strategy: [[2]]}\n")
    status, out, err = run(capsys, "check model.onnx --spec spec.yaml")
    assert (status, out) == (1, "")
    assert [line[:20] for line in err.splitlines() if line[0] != " "] == [
        "error: spec.yaml:3: ",
        "error: spec.yaml:4: ",
    ]


def test_warnings_go_to_standard_error(capsys):
    status, out, err = run(capsys, "check model.onnx --tp 3 --json")
    assert (status, json.loads(out)["devices"]) == (0, 3)
    assert err.startswith("warning: ")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("check model.onnx", 1, "nothing says how many devices"),
        ("check missing.onnx --tp 2", 1, "cannot read the model"),
        ("check model.onnx --tp 2 --devices 4", 1, "has 2 devices, but `devices` is 4"),
        ("check model.onnx --dp 2 --sequence-parallel", 2, "--tp, which is not given"),
        ("check model.onnx --tp 2 --emit-spec model.onnx", 2, "would destroy the model"),
        ("compile model.onnx --tp 2 -o .", 1, "would replace the model"),
        ("compile model.onnx --tp 2 -o model.onnx/out", 3, "cannot write"),
    ],
)
def test_exit_statuses(capsys, line, status, message):
    result = run(capsys, line)
    assert (result[0], result[1]) == (status, "")
    assert message in result[2]
    assert onnx.load("model.onnx").graph.node


@pytest.mark.parametrize("flags", ["--tp 0", "--tp two", "--dim batch", "--frobnicate"])
def test_a_wrong_command_line_exits_with_2(flags):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "model.onnx", *flags.split()])


def test_help_imports_nothing_heavy():
    code = "import sys, specc.cli; specc.cli.build_parser(); print(*sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "onnx", "onnxruntime", "rich", "yaml", "google"}.isdisjoint(loaded)


def test_compile_stops_the_cycle_collector_only_in_its_own_process_and_without_verify(capsys, monkeypatch):
    monkeypatch.setattr("specc.cli.compile.gc", collector := Mock())
    line = "compile model.onnx --tp 2 -o out"
    assert run(capsys, line)[0] == 0
    monkeypatch.setattr(sys, "argv", ["specc", *line.split(), "--verify"])
    assert main() == 0
    collector.disable.assert_not_called()
    monkeypatch.setattr(sys, "argv", ["specc", *line.split()])
    assert main() == 0
    collector.disable.assert_called_once()
