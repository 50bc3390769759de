import os
import shutil
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

import specc
from specc.cli import main
from specc.schemas.bundle_pb2 import Bundle
from specc.schemas.package_pb2 import Package
from tests.robustness.damage import corrupted, mutated
from tests.runtime.bundles import edit_manifest
from tests.sharding import model

EXPORT = "--soc Ascend910B1 --no-build --dim b=4"
# It would be a command, a path and an escape sequence, if it were anything but text.
HOSTILE = "../$(touch made)'\"`touch made`;\x1b[2J\n[bold]"


def source():
    return model("g (float[b,8] x) => (float[b,8] y) { h = MatMul(x, w) y = MatMul(h, v) }", w=(8, 64), v=(64, 8))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    onnx.save(source(), folder / "m.onnx")
    np.savez(folder / "x.npz", x=np.ones((4, 8), np.float32))
    specc.compile(folder / "m.onnx", folder / "bundle", tp=2, dp=2)
    assert main(["export", str(folder / "bundle"), "-o", str(folder / "package"), *EXPORT.split()]) == 0
    return folder


def damage(folder, random):
    if random.randrange(2):
        path, kind = folder / "manifest.json", Bundle if folder.name == "bundle" else Package
        manifest = mutated(json_format.Parse(path.read_text(), kind()), random)
        path.write_text(json_format.MessageToJson(manifest, preserving_proto_field_name=True))
    elif random.randrange(3):
        path = random.choice(sorted(folder.rglob("*.onnx")))
        path.write_bytes(mutated(onnx.load(path, load_external_data=False), random).SerializeToString())
    else:
        path = random.choice([Path("x.npz"), *sorted(path for path in folder.rglob("*") if path.is_file())])
        path.write_bytes(corrupted(path.read_bytes(), random))


@settings(max_examples=settings.default.max_examples // 4)
@given(st.sampled_from(["bundle", "package"]), st.integers(0, 2**32))
def test_any_damage_is_survived_or_refused(specc_command, sound, kind, seed):
    shutil.copytree(sound, ".", dirs_exist_ok=True)
    damage(Path(kind), Random(seed))
    for command in ("run --inputs x.npz -o y.npz", "verify --model m.onnx", "explain", f"export {EXPORT} -o out"):
        assert specc_command(f"{command} {kind}")[0] in (0, 1)


@pytest.mark.parametrize("name", ["manifest.json", "rank0.onnx", "plan.pb", "weights*"])
def test_a_pipe_in_a_bundle_is_not_waited_for(specc_command, sound, name):
    shutil.copytree(sound, ".", dirs_exist_ok=True)
    path = min(Path("bundle").glob(name))
    path.unlink()
    os.mkfifo(path)
    status, printed = specc_command("explain bundle" if name == "plan.pb" else "run bundle --inputs x.npz -o y.npz")
    assert (status, "a pipe" in printed) == (1, True)


@pytest.mark.parametrize(("descr", "shape"), [(("<f4",), (4, 8)), ("<f4", (2**40, 8)), ("<f4", (-1, 8))])
def test_an_array_whose_header_lies(specc_command, sound, descr, shape):
    with zipfile.ZipFile("x.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    assert specc_command(f"run {sound / 'bundle'} --inputs x.npz -o y.npz")[0] == 1


def test_export_refuses_a_rank_that_lacks_a_listed_output(specc_command, sound):
    shutil.copytree(sound, ".", dirs_exist_ok=True)
    rank = onnx.load("bundle/rank0.onnx", load_external_data=False)
    rank.graph.output[0].name = "x"
    onnx.save(rank, "bundle/rank0.onnx")
    edit_manifest(Path("bundle"), lambda manifest: manifest.pop("graphs"))
    status, printed = specc_command(f"export bundle {EXPORT} -o out")
    assert (status, 'rank 0 does not give its output "y"' in printed) == (1, True)


def test_names_stay_text_through_every_command(specc_command):
    named = source()
    graph = named.graph
    for item in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        item.name = HOSTILE + item.name
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [HOSTILE + name for name in names]
    onnx.save(named, "m.onnx")
    np.savez("x.npz", **{f"{HOSTILE}x": np.ones((4, 8), np.float32)})
    for line in (
        "inspect m.onnx",
        "convert m.onnx --tp 2 -o annotated.onnx",
        "compile annotated.onnx -o bundle --verify",
        "explain bundle",
        "verify bundle --model m.onnx",
        "run bundle --inputs x.npz -o y.npz",
        f"export bundle {EXPORT} -o package",
        "verify package --model m.onnx",
    ):
        assert specc_command(line)[0] == 0
    assert "touch" not in Path("package/build.sh").read_text()
    assert not [path for path in Path().rglob("*") if "made" in path.name]
