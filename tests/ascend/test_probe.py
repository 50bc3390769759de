"""`doctor --probe`, against the stand-ins."""

import json

import pytest

from specc.ascend.probe.cases import CASES
from specc.cli import main
from specc.cost.profiles import hardware_named


@pytest.fixture
def probe(tmp_path, capsys):
    def run(*cases):
        status = main(["doctor", "--probe", *cases, "-o", str(tmp_path / "report.json")])
        report = json.loads((tmp_path / "report.json").read_text())
        return status, {it["case"]: it for it in report["probe"]["cases"]}, "".join(capsys.readouterr())

    return run


def test_every_case_holds_and_the_report_is_a_profile(npus, probe, tmp_path):
    status, cases, said = probe()
    assert (status, {name: it["verdict"] for name, it in cases.items()}) == (
        0,
        dict.fromkeys([*CASES, "overflow", "memory", "workspace", "timing"], "holds"),
    )
    assert "a launch takes" in said and "an AllReduce of 4 B takes" in said
    hardware, built_in = hardware_named(tmp_path / "report.json"), hardware_named("Ascend910B3")
    assert hardware.matrix_flops == built_in.matrix_flops and hardware.inside_host != built_in.inside_host


def test_a_chip_that_saturates_has_its_own_verdicts(npus, probe, monkeypatch):
    monkeypatch.setenv("STAND_IN_SOC", "Ascend310P3")
    status, cases, _ = probe("overflow", "kernels", "hf32")
    verdicts = {name: it["verdict"] for name, it in cases.items()}
    assert (status, verdicts) == (0, {"overflow": "holds", "kernels": "holds", "hf32": "skipped"})


def test_a_case_that_fails_ends_only_itself(npus, probe, monkeypatch):
    monkeypatch.setenv("STAND_IN_ATC", "crash:Tanh")
    monkeypatch.setenv("STAND_IN_FAIL", "aclrtMemcpyAsync 1 0")
    monkeypatch.setenv("STAND_IN_NPUS", "1")
    status, cases, said = probe("model", "cache", "collectives", "timing")
    assert (status, [it["verdict"] for it in cases.values()]) == (1, ["fails", "fails", "skipped", "holds"])
    assert "SIGSEGV" in cases["model"]["detail"] and "aclrtMemcpyAsync" in cases["cache"]["detail"]
    assert "fail here: model, cache" in said


def test_without_cann_or_with_a_wrong_case_nothing_is_written(tmp_path, capsys):
    flags = ["-o", str(tmp_path / "report.json")]
    assert [main(["doctor", "--probe", *cases, *flags]) for cases in ([], ["lsmt"])] == [3, 2]
    assert 'nearest: "lstm"' in capsys.readouterr().err
    assert not (tmp_path / "report.json").exists()
