"""An encoder and its decoder as one package."""

import json

import pytest

import specc
from specc.cli import main
from tests import seq2seq
from tests.ascend.helpers import SOC, assert_released, build_quickly
from tests.seq2seq import NO_REPEATS, TEXTS, Exported


def test_the_encodings_stay_on_the_npus(npus, tmp_path, capfd):
    folder, expected = seq2seq.save(tmp_path / "model", **NO_REPEATS), [Exported().greedy(it, 12) for it in TEXTS]
    package = specc.export(folder, tmp_path / "package", soc=SOC, tp=2, max_length=30, dim={"batch": 2}, build=False)
    assert package.on_host == 0 and package.segments <= 16 and specc.verify(package.path, folder).error < 1e-5
    with (
        specc.Generator(package.path) as generator,
        pytest.raises(specc.SpeccError, match="longer than the 30 that the package"),
    ):
        generator.generate([5] * 31)
    flags = ["--backend=ascend", "--max-new-tokens=12", "--json", *(f"--token-ids={it}" for it in TEXTS)]
    assert main(["generate", str(build_quickly(package.path)), *flags]) == 0
    assert json.loads(capfd.readouterr().out)["tokens"] == expected
    assert_released(npus, 2)


def test_a_package_of_exact_sizes_says_how_to_generate(tmp_path):
    dims = {"batch": 1, "length": 1, "past": 3, "encoder_length": 5}
    package = specc.export(seq2seq.save(tmp_path / "model"), tmp_path / "package", soc=SOC, dim=dims, build=False)
    with pytest.raises(specc.SpeccError, match="export it again with --max-length"):
        specc.Generator(package.path)
