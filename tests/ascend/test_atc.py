"""The ATC driver and build.sh, against the stand-in atc."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import specc
from specc.ascend.atc.cann import atc_environment, find_atc
from specc.cli import main
from tests.ascend.helpers import SOC, model, normal
from tests.runtime.bundles import write_bundle

ONE = "g (float[2,8] x) => (float[2,200] y) { [first] t = MatMul(x, w) [act] y = Tanh(t) }"
TWO = """g (float[N] x) => (float[N] y) {
    [first] t = Relu(x)
    s = ai.specc.AllReduce<group=[0,1], reduction="sum">(t)
    [act] y = Tanh(s) }"""


@pytest.fixture
def export(tmp_path, capsys):
    """Runs the command into a folder whose name ATC would refuse, and gives its status and what it printed."""

    def run(*flags, graphs=None):
        bundle = write_bundle(tmp_path / "bundle", graphs or [model(ONE, w=normal(8, 200))])
        status = main(["export", str(bundle), "--soc", SOC, "-o", str(run.output), *flags])
        return status, "".join(capsys.readouterr())

    run.output = tmp_path / "it's a $package.om"
    return run


def calls(cann):
    return (cann / "atc-calls").read_text().splitlines()


def models(folder):
    return sorted(path.name for path in folder.rglob("*.om") if path.is_file())


def test_equal_segments_are_built_once_and_a_rerun_builds_nothing(cann, export):
    flags = ("--dim", "N=4", "--jobs", "2", "--json")
    status, text = export(*flags, graphs=[TWO, TWO])
    assert (status, json.loads(text)["built"], len(calls(cann))) == (0, 2, 2)
    assert "--input_shape=input0:4 --precision_mode_v2=origin" in calls(cann)[0]
    assert {path.name for path in export.output.iterdir()} == {
        "manifest.json",
        "build.sh",
        "segments",
        "models",
        "logs",
    }
    assert models(export.output) == sorted(f"{path.stem}.om" for path in export.output.glob("segments/*.onnx"))
    assert all("ATC run success" in log.read_text() for log in export.output.glob("logs/*"))

    status, text = export(*flags, graphs=[TWO, TWO])
    assert (status, json.loads(text)["models"], len(calls(cann))) == (0, 2, 2)
    assert not list(export.output.parent.glob("*.atc-cache"))


def test_other_weights_flags_or_atc_are_built_again(cann, export):
    export()
    (cann / "version.info").write_text("Version=8.5.0\n")
    export()
    assert (len(calls(cann)), len(models(export.output))) == (2, 1)
    built = Path(shutil.copytree(export.output, cann / "built"))
    for flags, seed, kept in (([], 0, 1), ([], 1, 0), (["--precision", "fp16"], 0, 0)):
        shutil.rmtree(export.output)
        shutil.copytree(built, export.output)
        export("--no-build", *flags, graphs=[model(ONE, w=normal(8, 200, seed=seed))])
        assert len(models(export.output)) == kept


def test_a_model_keeps_the_name_of_its_host(cann, export, monkeypatch):
    monkeypatch.setenv("STAND_IN_ATC", "suffix")
    assert export()[0] == 0
    (segment,) = export.output.glob("segments/*.onnx")
    assert models(export.output) == [f"{segment.stem}_linux_{platform.machine()}.om"]


@pytest.mark.parametrize(
    ("behaviour", "expected"),
    [
        ("old", ["failed with E19010", 'at node "act" (Tanh)', "--opset"]),
        ("8.x", ["failed with EZ3003", 'at node "act" (Tanh)', "ops package"]),
        ("current", ["failed with E13010", 'at node "act" (Tanh)', "--opset"]),
        ("python", ["No module named 'decorator'", "ATC's own Python"]),
        ("crash", ["crashed with SIGSEGV", 'from node "first" (MatMul) to node "act" (Tanh)']),
        ("killed", ["SIGKILL", "out of memory"]),
        ("silent", ["wrote no model"]),
        ("junk", ["wrote no model"]),
    ],
)
def test_a_failure_is_explained(cann, export, monkeypatch, behaviour, expected):
    monkeypatch.setenv("STAND_IN_ATC", f"{behaviour}:Tanh")
    status, text = export()
    (log,) = export.output.parent.glob("*.atc-cache/*/logs/*.log")
    assert status == 3
    assert [part for part in (*expected, str(log)) if part not in text] == []
    assert 'at node "first"' not in text
    assert models(export.output.parent) == []


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def test_a_hang_is_ended_with_its_children(cann, export):
    (cann / "bin/atc").write_text('#!/bin/sh\nsleep 60 &\necho $! > "$STAND_IN_DIR/child"\nwait\n')
    status, text = export("--timeout", "1")
    assert (status, "stopped after 1 s" in text) == (3, True)
    assert not is_running((cann / "child").read_text().strip())


def test_a_failed_build_keeps_the_earlier_package_and_resumes(cann, export, monkeypatch):
    export("--no-build")
    earlier = (export.output / "manifest.json").read_bytes()
    monkeypatch.setenv("STAND_IN_ATC", "crash:Tanh")
    status, text = export("--dim", "N=4", graphs=[TWO, TWO])
    assert (status, "1 of 2 models are built" in text) == (3, True)
    assert (export.output / "manifest.json").read_bytes() == earlier

    monkeypatch.delenv("STAND_IN_ATC")
    assert export("--dim", "N=4", graphs=[TWO, TWO])[0] == 0
    assert (len(calls(cann)), len(models(export.output.parent))) == (3, 2)


def test_an_interrupt_ends_atc_and_keeps_the_earlier_package(cann, export, monkeypatch):
    export("--no-build")
    earlier, sleep = sorted(export.output.rglob("*")), time.sleep

    def interrupt_once_it_hangs(seconds):
        if (cann / "child").exists() and (cann / "child").read_text():
            monkeypatch.setattr(time, "sleep", sleep)
            raise KeyboardInterrupt
        sleep(seconds)

    monkeypatch.setenv("STAND_IN_ATC", "hang")
    monkeypatch.setattr(time, "sleep", interrupt_once_it_hangs)
    assert export("--precision", "fp16")[0] == 130
    assert sorted(export.output.rglob("*")) == earlier
    assert not is_running((cann / "child").read_text())


def test_without_atc_the_package_is_written_and_no_model(export):
    status, text = export()
    assert (status, "no .om model was made" in text, "build.sh" in text) == (3, True, True)
    assert (len(list(export.output.glob("segments/*.onnx"))), models(export.output)) == (1, [])
    assert export("--no-build")[0] == 0
    assert subprocess.run(["sh", export.output / "build.sh"], capture_output=True).returncode == 3


def test_the_script_builds_a_moved_package_and_resumes(cann, export, monkeypatch, tmp_path):
    export("--no-build", "--dim", "N=4", graphs=[TWO, TWO])
    moved = Path(shutil.move(export.output, tmp_path / "moved 'here'"))
    for behaviour, status, count in (("silent:Tanh", 3, 1), ("suffix", 0, 2)):
        monkeypatch.setenv("STAND_IN_ATC", behaviour)
        assert subprocess.run([moved / "build.sh"], capture_output=True).returncode == status
        assert len(models(moved)) == count
    assert len(calls(cann)) == 3
    assert specc.export(tmp_path / "bundle", moved, soc=SOC, dim={"N": 4}, build=False).models == 2


def test_shared_weights_are_kept_by_the_driver_and_by_the_script(cann, export):
    flags, graphs = ("--dim", "N=1,2"), [model(ONE.replace("[2,", "[N,"), w=normal(8, 200))]
    assert export(*flags, graphs=graphs)[0] == 0
    made = sorted(export.output.glob("models/**/*"))
    assert [len(list(export.output.glob(it))) for it in ("models/weight/*", "models/*.weights")] == [1, 2]
    assert export(*flags, graphs=graphs)[0] == 0
    assert (sorted(export.output.glob("models/**/*")), len(calls(cann))) == (made, 2)
    shutil.rmtree(export.output / "models")
    subprocess.run([export.output / "build.sh"], check=True, capture_output=True)
    assert sorted(export.output.glob("models/**/*")) == made


def test_further_flags_reach_atc_as_they_were_typed(cann, export):
    value = "it's $(touch made) `touch made`; a\\ b.cfg"
    assert export("--no-build", "--atc-flag", f"fusion_switch_file={value}", "--atc-flag=--log=debug")[0] == 0
    subprocess.run([export.output / "build.sh"], check=True, capture_output=True)
    (call,) = calls(cann)
    assert call.endswith(f"--fusion_switch_file={value}")
    assert ("--log=debug" in call, "--log=error" in call, "--op_compiler_cache_mode=enable" in call) == (
        True,
        False,
        True,
    )
    assert not list(export.output.rglob("made"))


@pytest.mark.parametrize("flag", ["output=elsewhere", "input_shape=x:1", "two words", "log=a\0"])
def test_a_flag_that_is_specc_s_own_or_none_is_refused(export, flag):
    assert export("--no-build", "--atc-flag", flag)[0] == 2


def test_cann_is_found_off_the_path_and_its_environment_is_set(cann, export, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(os.pathsep)[2])
    monkeypatch.delenv("STAND_IN_DIR")
    (cann / "set_env.sh").write_text(f'export STAND_IN_DIR="{cann}"\n')
    assert (find_atc().version, export()[0], len(calls(cann))) == ("8.1.RC1", 0, 1)


def test_atc_does_not_inherit_our_virtual_environment(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/ours")
    monkeypatch.setenv("PATH", "/ours/bin:/usr/bin")
    monkeypatch.delenv("TE_PARALLEL_COMPILER", raising=False)
    environment = atc_environment(jobs=4)
    assert (environment["PATH"], environment["TE_PARALLEL_COMPILER"]) == ("/usr/bin", "1")


def test_a_folder_with_other_files_is_left_alone(export):
    export("--no-build")
    (export.output / "notes.txt").write_text("mine")
    assert export("--no-build")[0] == 1
    assert (export.output / "notes.txt").read_text() == "mine"
