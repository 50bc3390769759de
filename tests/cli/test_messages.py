"""Hints can be pasted into a shell, and a warning comes once."""

import re
import subprocess
import warnings

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from specc.errors import warn, warning_once
from tests.sharding import model

AWKWARD = ["batch size", "2*n;(m)", 'it\'s "n"', "$HOME`id`", "-n"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_the_shell_reads(text):
    done = subprocess.run(["sh", "-c", f"printf '%s\\n' {text}"], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def saved(body, dimension):
    source = model(f"g (float[n,4] x) => (float[n,4] y) {{ {body} }}")
    for info in (*source.graph.input, *source.graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = dimension
    onnx.save(source, "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize("name", AWKWARD)
def test_the_flag_that_binds_a_length_for_a_chip_can_be_pasted(capsys, name):
    command = ["check", saved("y = Relu(x)", name), "--devices", "1", "--soc", "Ascend910B2"]
    assert main(command) == 1
    hint = re.search(r"add (--dim.*)", capsys.readouterr().err)[1]
    assert main([*command, *as_the_shell_reads(hint.replace("SIZE", "2"))]) == 0


def test_the_flag_for_a_length_that_cannot_be_padded_can_be_pasted():
    bundle = specc.compile(saved("y = Softmax<axis=0>(x)", "2*n; m"), "out", dp=2)
    with pytest.raises(specc.SpeccError) as caught:
        specc.Session(bundle).run(None, {"x": np.ones((3, 4), "float32")})
    assert as_the_shell_reads(str(caught.value).rpartition("compile with ")[2]) == ["--dim", "2*n; m=3"]


def test_a_warning_comes_once_for_each_command_and_each_call(capsys):
    path, options = saved("y = Relu(x)", "n"), {"devices": 1, "soc": "Ascend910B9", "dim": {"n": 2}}
    assert main(["check", path, "--devices", "1", "--soc", "Ascend910B9", "--dim", "n=2"]) == 0
    assert capsys.readouterr().err.count("is unknown") == 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        specc.check(path, **options)
        specc.check(path, **options)
    assert sum("is unknown" in str(each.message) for each in caught) == 2


def test_a_warning_that_was_ignored_still_comes():
    with warnings.catch_warnings(record=True, action="always") as caught, warning_once():
        with warnings.catch_warnings(action="ignore"):
            warn("slow")
        warn("slow")
        warn("slow")
    assert [str(each.message) for each in caught] == ["slow"]
