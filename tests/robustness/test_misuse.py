"""Mistakes, the user's and specc's own, that must not end in numbers or in a traceback."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from specc.lower.node import LocalNode
from tests.sharding import model

SPEC = {"mesh": {"d": 2}, "tensors": {"x": ["d"]}}
SCALE = "g (float[400] x) => (float[400] y) { y = Mul(x, w) }"


def test_a_rank_graph_copied_over_another(tmp_path):
    bundle = specc.compile(model(SCALE, w=(400,)), tmp_path / "bundle", spec=SPEC).path
    shutil.copy(bundle / "rank0.onnx", bundle / "rank1.onnx")
    with pytest.raises(specc.SpeccError, match=r"rank1\.onnx: the graph is damaged"):
        specc.Session(bundle)


def test_threads_take_turns_with_carried_state(tmp_path):
    source, one = model("g (float[4] x, float[4] s) => (float[4] n) { n = Add(s, x) }"), np.ones(4, np.float32)
    session = specc.Session(specc.compile(source, tmp_path / "bundle", spec=SPEC), carry={"n": "s"})
    session.run(None, {"x": one, "s": -one})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(None, {"x": one}), range(1000)))
    assert session.fetch("n").tolist() == [1000] * 4


def test_files_are_flushed_before_they_replace_the_old_ones(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda handle: flushed.append((os.fstat(handle).st_ino, bundle.exists())))
    specc.compile(model(SCALE, w=(400,)), bundle := tmp_path / "bundle", spec=SPEC)
    assert set(flushed) == {
        *((it.stat().st_ino, False) for it in (bundle, *bundle.iterdir())),
        (tmp_path.stat().st_ino, True),
    }


@pytest.mark.parametrize("command", ["check", "compile"])
def test_an_internal_error_names_the_node_and_keeps_the_output(tmp_path, monkeypatch, capsys, command):
    onnx.save(model(SCALE, w=(400,)), path := tmp_path / "model.onnx")
    bundle = specc.compile(path, tmp_path / "bundle", devices=1).path
    monkeypatch.setattr(LocalNode, "run", lambda *_: 1 / 0)
    assert main([command, str(path), "--dp", "2", *["-o", str(bundle)] * (command == "compile")]) == 70
    said = capsys.readouterr().err
    assert all(part in said for part in ("internal error: ZeroDivisionError", 'node "y" (Mul)', "please report it"))
    assert specc.verify(bundle, path).ranks == 1


def test_a_link_to_a_model_finds_the_data_beside_the_real_file(tmp_path):
    (tmp_path / "store").mkdir()
    onnx.save(model(SCALE, w=(400,)), tmp_path / "store/model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "link.onnx").symlink_to("store/model.onnx")
    assert specc.compile(tmp_path / "link.onnx", tmp_path / "bundle", spec=SPEC, verify=True).verification.error == 0


def test_accented_names_under_an_ascii_locale(tmp_path):
    source = model(SCALE.replace("x", '"entrée"'), w=(400,))
    onnx.save(source, tmp_path / "modèle.onnx", save_as_external_data=True, location="poids-é")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "specc", "compile", "modèle.onnx", "--dp", "2", "-o", "résultat", "--verify"]
    done = subprocess.run(command, cwd=tmp_path, env=ascii_only, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert "entrée [400/dp]" in done.stdout.decode()
