"""An encoder and its decoder as one package."""

import json

import onnx
import pytest

import specc
from specc.cli import main
from tests import seq2seq
from tests.ascend.helpers import SOC, assert_released, build_quickly
from tests.decoders import edited
from tests.seq2seq import BINS, FRAMES, NO_REPEATS, TEXTS, Exported
from tests.sharding import values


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


@pytest.mark.parametrize("is_fused", [False, True])
def test_features_whose_length_the_model_leaves_open(tmp_path, is_fused):
    """The encodings' length is then a formula, and the model's settings give the package its size."""
    folder, source = (
        seq2seq.save(tmp_path / "model", takes_speech=True, is_merged=False, **NO_REPEATS),
        seq2seq.encoder(True),
    )
    source.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "frames"
    onnx.save(source, folder / "encoder_model.onnx")
    if is_fused:
        text = "c0r = com.microsoft.MultiHeadAttention<num_heads=4>(c0q_, keys, given_values)"
        later = edited(seq2seq.decoder(True, True), text)
        names = {"keys": "past_key_values.0.encoder.key", "given_values": "past_key_values.0.encoder.value"}
        onnx.save(seq2seq.renamed(later, names), folder / "decoder_with_past_model.onnx")
    rows = [values((BINS, frames), seed=frames) for frames in (FRAMES, 31, FRAMES + 20)]
    sessions = Exported(takes_speech=True, given_encoder=source)
    expected, bundle = [sessions.greedy(row, 8) for row in rows], specc.compile(folder, tmp_path / "bundle", tp=2)
    package = specc.export(bundle, tmp_path / "package", soc=SOC, max_length=10, build=False)
    for each, count in ((bundle, 3), (package.path, 1)):
        with specc.Generator(each) as generator:
            assert generator._decoder.programs[0].manifest.decoder.span
            assert (
                generator.generate(inputs={"input_features": rows[:count]}, max_new_tokens=8).tokens == expected[:count]
            )
