"""Packages on onnxruntime: variants, flat collectives, float16, and damage."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import specc
from specc.cli import main
from tests.ascend.helpers import SOC, export, model, nodes, normal
from tests.ascend.rules_of_atc import violations
from tests.runtime.bundles import collectives_bundle, collectives_expected, edit_manifest, numbers, split, write_bundle

pytestmark = pytest.mark.filterwarnings("ignore:.*no AI Core kernel")

STORED = Path(__file__).parent / "format1"
STORED_WEIGHT = np.arange(4 * 600, dtype=np.float32).reshape(4, 600) % 7
LINEAR = "g (float[batch,seq,8] x) => (float[batch,seq,200] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, np.bool_, ml_dtypes.bfloat16])
def test_collectives_become_flat_and_keep_their_results(tmp_path, dtype):
    specc.export(collectives_bundle(tmp_path / "bundle", dtype), tmp_path / "out", soc=SOC, dim={"N": 6}, build=False)
    x = numbers(18, 6, dtype=dtype)
    with specc.Session(tmp_path / "out") as session:
        results = session.run(list(collectives_expected(x)), {"x": x})
    for result, expected in zip(results, collectives_expected(x).values(), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert [text for path in tmp_path.glob("out/segments/*.onnx") for text in violations(path)] == []
    steps = json.loads((tmp_path / "out/manifest.json").read_text())["variants"][0]["schedules"][0]["steps"]
    assert "bool" not in {step["transfer"].get("result", {}).get("dtype") for step in steps if "transfer" in step}


def test_a_pipeline_learns_its_shapes_in_both_directions(tmp_path):
    first = """g (float[N,2] x) => (float[?,?] y) <float[?,?] back> {
        twice = Concat<axis=0>(x, x) = ai.specc.Send<peer=1>(twice) back = ai.specc.Recv<peer=1>() y = Neg(back) }"""
    second = """g () => (float[?,?] t) <float[?,?] given> {
        given = ai.specc.Recv<peer=0>() t = Transpose(given) = ai.specc.Send<peer=0>(t) }"""
    with specc.Session(export(tmp_path, [first, second], dim={"N": 3})) as session:
        x = normal(3, 2)
        np.testing.assert_array_equal(session.run(["y"], {"x": x})[0], -np.concatenate([x, x]).T)


def test_variants_pair_up_share_weights_and_are_picked_by_shape(tmp_path, capsys):
    source = model(LINEAR, w=normal(8, 200))
    bundle, package = write_bundle(tmp_path / "bundle", [source]), tmp_path / "package"
    flags = ["--dim", "seq=16,1", "--dim", "batch=2", "--no-build", "--json"]
    assert main(["export", str(bundle), "--soc", SOC, "-o", str(package), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["variants"] == [{"seq": 16, "batch": 2}, {"seq": 1, "batch": 2}]
    assert (len(nodes(package)), len(list(package.glob("segments/weights/*")))) == (2, 1)
    assert specc.verify(package, source).error < 1e-6
    with specc.Session(package) as session:
        for length in (1, 16):
            x = normal(2, length, 8)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ normal(8, 200), atol=1e-5)
        with pytest.raises(specc.SpeccError, match=r"(?s)no variant.*\[2,16,8\].*\[2,1,8\]"):
            session.run(None, {"x": normal(2, 5, 8)})


def test_a_split_dimension_must_divide(tmp_path):
    def ports(rank):
        return [split(name, 1, 0, 2, rank) for name in "xy"]

    with pytest.raises(specc.SpeccError, match="is 3, but must be a multiple of 2"):
        export(tmp_path, ["g (float[N] x) => (float[N] y) { y = Relu(x) }"] * 2, ports, dim={"x.0": 3})


def first_step(manifest):
    return manifest["variants"][0]["schedules"][0]["steps"][0]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda manifest: manifest.update(format=4), "upgrade specc"),
        (lambda manifest: manifest.update(variants=[]), "no variants"),
        (lambda manifest: manifest["segments"][0].update(name="../../bundle/rank0"), "not a segment's name"),
        (lambda manifest: manifest["segments"][0]["inputs"][0].update(dtype="real"), "unknown type"),
        (lambda manifest: manifest["files"][0].update(path="../bundle/rank0.onnx"), "outside"),
        (lambda manifest: manifest["variants"][0].update(schedules=[]), "one schedule for each rank"),
        (lambda manifest: first_step(manifest).update(inputs=["other"]), "reads what nothing gives"),
        (lambda manifest: first_step(manifest).update(outputs=["other"]), 'does not give "y"'),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, edit, expected):
    package = export(tmp_path, [model(LINEAR, w=normal(8, 200))], dim={"batch": 1, "seq": 1})
    edit_manifest(package, edit)
    with pytest.raises(specc.SpeccError, match=expected):
        specc.Session(package)


def test_a_damaged_weight_is_refused(tmp_path):
    package = export(tmp_path, [model(LINEAR, w=normal(8, 200))], dim={"batch": 1, "seq": 1})
    (weight,) = package.glob("segments/weights/*")
    weight.write_bytes(weight.read_bytes()[::-1])
    with pytest.raises(specc.SpeccError, match="damaged"):
        specc.Session(package)


def test_a_stored_package_of_format_1_still_runs():
    """Two ranks, two variants: `y = x @ w` with the contraction split. Never write the folder again."""
    x = numbers(2, 4)
    with specc.Session(STORED) as session:
        for rows in (x, x[:1]):
            np.testing.assert_array_equal(session.run(["y"], {"x": rows})[0], rows @ STORED_WEIGHT)


def test_a_package_runs_under_mpi_on_onnxruntime(tmp_path):
    np.savez(tmp_path / "x.npz", x=numbers(1, 4))
    files = ["--inputs", str(tmp_path / "x.npz"), "-o", str(tmp_path / "y.npz")]
    assert main(["run", str(STORED), "--backend", "mpi", *files]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], numbers(1, 4) @ STORED_WEIGHT)
