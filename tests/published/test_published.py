"""Published files under each flag. `scripts/test -m opt_in tests/published` fetches and runs them all."""

import json
import subprocess
import sys

import pytest

import specc
from tests.published.files import FILES

pytestmark = pytest.mark.opt_in

VISION = ("detector", "recogniser", "classifier")


def command(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "specc", *map(str, arguments), "--json"], capture_output=True)
    assert done.returncode == status, done.stderr.decode()
    print(done.stderr.decode())
    return json.loads(done.stdout)


@pytest.mark.parametrize("flags", ["--dp 2", "--tp 2", "--pp 2", "--auto --devices 4"])
@pytest.mark.parametrize("name", FILES)
def test_it_compiles_verifies_and_runs_under_mpi(tmp_path, name, flags):
    model, bundle = FILES[name](), tmp_path / "bundle"
    if (name, flags) == ("silero", "--pp 2"):
        with pytest.raises(specc.SpeccError, match=r"inside .*If.*--fix"):
            specc.check(model, pp=2)
        flags += " --fix sr=16000"
    plan = command("compile", model, *flags.split(), "-o", bundle)
    for backend in ("local", "mpi"):
        is_chaotic = (name, flags) == ("kokoro", "--tp 2")  # its vocoder's phases magnify the last bit of a split sum
        proof = command("verify", bundle, "--model", model, "--backend", backend, status=4 if is_chaotic else 0)
        assert "last bit" in proof["unproved"][0] if is_chaotic else proof["error"] <= 1e-4
    if name in VISION and flags == "--dp 2":
        assert plan["collectives"] == []


@pytest.mark.parametrize("tp", [2, 3])
@pytest.mark.parametrize("name", ["smollm2_fp32", "smollm2_int4"])
def test_a_decoder_from_onnxruntime_genai_gets_megatron_s_plan(tmp_path, name, tp):
    folder = FILES[name]().parent
    plan = command("compile", folder, "--tp", tp, "-o", tmp_path / "bundle", "--verify")
    assert [each["op"] for each in plan["collectives"]] == ["AllReduce"] * 61
    assert all("/tp" in layout for name, layout in plan["inputs"].items() if name.startswith("past"))
