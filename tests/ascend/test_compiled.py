"""From the compiler's own bundles to packages."""

import itertools
import json

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from tests.ascend.helpers import SOC, model, normal
from tests.ascend.rules_of_atc import violations

LAYOUTS = [[None, None], ["a", None], ["b", "a"], [None, ["a", "b"]], [["b", "a"], None]]


def resharding(shape, before, after, mesh):
    source = model(f"g (float{shape} x) => (float{shape} y) {{ t = Relu(x) y = Neg(t) }}")
    return source, {"mesh": mesh, "tensors": {"x": before, "t": before, "y": after}}


def collectives(package):
    schedules = json.loads((package / "manifest.json").read_text())["variants"][0]["schedules"]
    return {step["transfer"]["op"] for own in schedules for step in own.get("steps", []) if "transfer" in step}


@pytest.mark.parametrize("shape", [[4, 8], [3, 5]], ids=["even", "uneven and empty"])
@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(LAYOUTS, 2)), ids=str)
def test_a_change_of_layout_survives_export(tmp_path, shape, before, after):
    source, spec = resharding(shape, before, after, {"a": 2, "b": 2})
    specc.compile(source, tmp_path / "bundle", spec=spec)
    specc.export(tmp_path / "bundle", tmp_path / "package", soc=SOC, build=False)
    assert [text for path in tmp_path.glob("package/segments/*.onnx") for text in violations(path)] == []
    assert specc.verify(tmp_path / "package", source).error == 0


def test_compiling_for_a_chip_avoids_the_collectives_that_it_lacks(tmp_path):
    source, spec = resharding([8, 8], ["a", None], [None, "a"], {"a": 8})
    bundle, package = tmp_path / "bundle", tmp_path / "package"
    specc.compile(source, bundle, spec=spec)
    with pytest.raises(specc.SpeccError, match="compile with --soc Ascend310P3"):
        specc.export(bundle, package, soc="Ascend310P3", build=False)
    specc.compile(source, bundle, spec=spec, soc="Ascend310P3")
    specc.export(bundle, package, soc="Ascend310P3", build=False)
    assert (collectives(package), specc.verify(package, source).error) == ({"AllGather"}, 0)


def test_check_runs_the_preflight(tmp_path, capsys):
    text = "g (float[N,8] x) => (float[N,8] y) { t = MatMul(x, w) [last] y = OP }"
    for op, dim, status in (("CumProd(t, one)", ["--dim", "N=4"], 0), ("Gelu(t)", [], 1)):
        source = model(text.replace("OP", op), 26, w=normal(8, 8), one=np.array(1))
        onnx.save(source, tmp_path / "model.onnx")
        assert main(["check", str(tmp_path / "model.onnx"), "--dp", "2", "--soc", SOC, *dim]) == status
    errors = capsys.readouterr().err
    assert 'node "last" (CumProd) runs on the host' in errors
    assert "--dim N=SIZE" in errors
