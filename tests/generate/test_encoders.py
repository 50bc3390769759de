"""A folder with an encoder and its decoders is one model, whose answers are those of the graphs as exported."""

import itertools
import json

import numpy as np
import onnx
import pytest

import specc
from specc.api.backends import open_programs
from specc.cli import main
from specc.generate.loop import DecodeLoop
from specc.generate.request import make_requests, open_decoder
from specc.generate.runners.encoder import EncoderRunner
from tests import seq2seq
from tests.ascend.helpers import SOC
from tests.decoders import edited
from tests.seq2seq import BINS, FRAMES, LAYERS, NO_REPEATS, POSITIONS, START, TEXTS, VOCABULARY, Exported
from tests.sharding import model, values

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

FEATURES = values((3, BINS, FRAMES))
# Whisper's own tokens, at the end of the vocabulary. The timestamps come after them.
WHISPER = {"eos_token_id": 40, "lang_to_id": {"<|en|>": 41, "<|de|>": 42}, "task_to_id": {"transcribe": 43}}
WHISPER |= {"no_timestamps_token_id": 44, "forced_decoder_ids": [[1, None], [2, 43]]}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return seq2seq.save(tmp_path_factory.mktemp("text"), **NO_REPEATS)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return seq2seq.save(tmp_path_factory.mktemp("speech"), takes_speech=True, is_merged=False, **NO_REPEATS)


@pytest.fixture(scope="module")
def bundle(text, tmp_path_factory):
    return specc.compile(text, tmp_path_factory.mktemp("bundle") / "bundle", tp=2)


@pytest.fixture(scope="module")
def expected():
    return [Exported().greedy(prompt, 12) for prompt in TEXTS]


def answers(folder, *prompts, is_step=True, opening=None, **options):
    with specc.Generator(folder, **opening or {}) as generator:
        assert bool(generator._decoder.programs[0].manifest.decoder.span) == is_step
        return generator.generate(*prompts, **{"max_new_tokens": 12} | options).tokens


def test_the_plan_is_megatron_s_and_shared_weights_are_stored_once(text, bundle):
    assert len(bundle.plan.collectives) == 2 + 3 * LAYERS + 2  # the last two are the embeddings'
    weights = {it.name: len(it.raw_data) for path in text.glob("*.onnx") for it in onnx.load(path).graph.initializer}
    assert sum(path.stat().st_size for path in bundle.path.glob("weights*")) < sum(weights.values()) + 4096
    decoder = json.loads((bundle.path / "manifest.json").read_text())["decoder"]
    split = [port for port in decoder["encoder"]["ranks"][0]["encodings"] if "factors" in str(port)]
    assert len(split) == 2 * LAYERS and not specc.check(text, dp=2).collectives


@pytest.mark.parametrize("plan", [{"tp": 2}, {"tp": 8}, {"dp": 2, "pp": 2}, {"pp": 4}], ids=str)
def test_texts_of_different_lengths_share_the_steps(text, tmp_path, expected, plan):
    with specc.Generator(specc.compile(text, tmp_path / "bundle", **plan)) as generator:
        assert generator._decoder.programs[0].manifest.decoder.span
        assert generator.generate(TEXTS, max_new_tokens=12).tokens == expected
        assert generator.generate(TEXTS[1], max_new_tokens=12).tokens == expected[1:2]  # while other lanes are idle


def test_a_text_joins_others_and_takes_a_longer_one_s_slot(bundle, expected):
    with specc.Generator(bundle) as generator:
        requests = make_requests(generator._interface, generator._text, TEXTS, max_new_tokens=12)
        loop, order, found = DecodeLoop(generator._decoder, 2), [1, 2, 0, 1], [[], [], [], []]
        for turn in range(60):
            if turn in range(0, 12, 3):
                loop.add(turn // 3, requests[order[turn // 3]], 0)
            for number, token, *_ in loop.advance():
                found[number].append(token)
    assert found == [expected[index] for index in order]


def test_stages_without_encodings_bind_with_the_others_under_mpi(text, tmp_path, expected, capfd):
    made = specc.compile(text, tmp_path / "bundle", tp=2, pp=2)
    flags = ["--backend=mpi", "--max-new-tokens=12", "--json", *(f"--token-ids={it}" for it in TEXTS)]
    assert main(["generate", str(made.path), *flags]) == 0
    assert json.loads(capfd.readouterr().out)["tokens"] == expected


def test_graphs_that_are_not_wired_by_name_are_not_joined(tmp_path):
    onnx.save(model("g (float[b,4] x) => (float[b,4] code) { code = Relu(x) }"), tmp_path / "encoder.onnx")
    onnx.save(model("g (float[b,4] z) => (float[b,4] y) { y = Neg(z) }"), tmp_path / "decoder.onnx")
    with pytest.raises(specc.SpeccError, match="takes none of its results"):
        specc.check(tmp_path, tp=2)


def test_an_encoder_without_a_mask_hides_nothing(tmp_path, expected):
    folder, encoder = seq2seq.save(tmp_path / "model", **NO_REPEATS), seq2seq.encoder()
    del encoder.graph.input[1]
    onnx.save(edited(encoder, "kept = GreaterOrEqual(input_ids, origin)", origin=0), folder / "encoder_model.onnx")
    assert answers(specc.compile(folder, tmp_path / "bundle", tp=2), TEXTS) == expected


def test_a_decoder_that_is_not_the_step_gives_the_same(bundle, expected):
    assert answers(bundle, TEXTS, is_step=False, opening={"optimize": False}) == expected


def test_the_encoder_runs_once_for_each_text(bundle, monkeypatch):
    counts, run = [], EncoderRunner.run
    monkeypatch.setattr(
        EncoderRunner, "run", lambda self, texts, rows: counts.append(len(texts)) or run(self, texts, rows)
    )
    answers(bundle, TEXTS)
    assert sum(counts) == len(TEXTS)


def test_encodings_are_not_padded_for_a_decoder_that_would_read_the_padding(tmp_path):
    later = edited(seq2seq.decoder(True), "mean = ReduceMean(c0e, minus)  c0f = Max(c0e, mean)")
    folder = seq2seq.save(tmp_path / "model", is_merged=False)
    onnx.save(later, folder / "decoder_with_past_model.onnx")
    made = specc.compile(folder, tmp_path / "bundle", tp=2)
    assert answers(made, TEXTS, is_step=False) == [answers(made, [it], is_step=False)[0] for it in TEXTS]
    with pytest.raises(specc.SpeccError, match="would read the padding"):
        specc.export(made, tmp_path / "package", soc=SOC, max_length=20, build=False)
    with pytest.raises(specc.SpeccError, match="differs"):  # its first decoder is no longer the same model
        specc.verify(made, folder)


def test_rows_of_inputs_may_be_padded_or_ragged(bundle, expected):
    ids = np.array([TEXTS[0], [*TEXTS[1], 0, 0, 0, 0, 0]], np.int32)
    assert answers(bundle, inputs={"input_ids": ids, "attention_mask": ids > 0}) == expected[:2]
    assert answers(bundle, inputs={"input_ids": TEXTS}) == expected


def test_beam_search_finds_the_likeliest_answer_with_few_slots_too(bundle, tmp_path):
    def score(tokens):
        rows = (source.logits(TEXTS[0], [START, *tokens[:count]]) for count in range(len(tokens)))
        return sum(row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, tokens, strict=True))

    source, allowed = Exported(), [7, 20, 33]
    banned = [token for token in range(VOCABULARY) if token not in allowed]
    settings = {"num_beams": 9, "suppress_tokens": banned, "no_repeat_ngram_size": None}  # so that none is dropped
    best = list(max(itertools.product(allowed, repeat=3), key=score))
    package = specc.export(bundle, tmp_path / "package", soc=SOC, max_length=10, build=False).path
    assert answers(bundle, TEXTS[0], max_new_tokens=3, settings=settings) == [best]
    assert answers(package, TEXTS[0], max_new_tokens=3, settings=settings) == [best]


def test_speech_from_a_decoder_whose_later_calls_have_no_causal_mask(speech, tmp_path):
    made = specc.compile(speech, tmp_path / "bundle", tp=2, verify=True)
    wanted = [Exported(takes_speech=True).greedy(row, 12) for row in FEATURES]
    assert answers(made, inputs={"input_features": FEATURES}) == wanted
    with pytest.raises(specc.SpeccError, match=f"more than the {POSITIONS} that the model takes"):
        answers(made, inputs={"input_features": FEATURES}, max_new_tokens=POSITIONS)
    with pytest.raises(specc.UsageError, match="takes no text"):
        answers(made, TEXTS)
    assert specc.verify(made, speech, {"input_features": FEATURES}).error < 1e-5


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = seq2seq.save(tmp_path_factory.mktemp("whisper"), takes_speech=True, **WHISPER | NO_REPEATS)
    with specc.Generator(specc.compile(folder, tmp_path_factory.mktemp("bundle") / "bundle", tp=2)) as generator:
        yield generator


def test_the_language_is_detected_or_given(whisper):
    source, options = Exported(takes_speech=True), {"max_new_tokens": 6, "ignore_eos": True}
    languages = [41 + int(source.logits(row, [START])[41:43].argmax()) for row in FEATURES]
    wanted = [source.greedy(row, 6, [START, it, 43, 44]) for row, it in zip(FEATURES, languages, strict=True)]
    assert whisper.generate(inputs={"input_features": FEATURES}, **options).tokens == wanted
    other = whisper.generate(
        inputs={"input_features": FEATURES[:1]}, language=["de", "en"][languages[0] - 41], **options
    )
    assert other.tokens == [source.greedy(FEATURES[0], 6, [START, 83 - languages[0], 43, 44])]


def test_long_audio_is_read_to_its_end_one_window_at_a_time(whisper, monkeypatch):
    windows, run = [], EncoderRunner.run
    monkeypatch.setattr(
        EncoderRunner, "run", lambda self, texts, rows: windows.extend(texts.values()) or run(self, texts, rows)
    )
    samples = values((8000 * 7 // 2, 2)) / 4
    tokens = list(whisper.stream(audio=(samples, 8000), max_new_tokens=5, settings={"no_repeat_ngram_size": None}))
    assert [token.is_last for token in tokens] == [*[False] * (len(tokens) - 1), True]
    assert (
        tokens[0].id > 44 and len(windows) >= 4 and all(it["input_features"].shape == (BINS, FRAMES) for it in windows)
    )
    assert windows[0]["input_features"].all() and not windows[-1]["input_features"][:, -1].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one of"),
        ({"prompts": [[5, VOCABULARY]]}, "outside the vocabulary"),
        ({"prompts": [[5] * 8193]}, "longer than the 8192 that the model takes"),
        ({"prompts": [[5]], "language": "de"}, "--language and --task are for"),
        ({"prompts": [[5]], "settings": {"decoder_start_token_id": None}}, "which token its decoder starts with"),
        ({"prompts": [[5]], "temperature": 0.5, "settings": {"num_beams": 2}}, "cannot draw"),
        ({"audio": "speech.wav"}, "takes no audio"),
        ({"inputs": {"input_id": [[5]]}}, 'nearest: "input_ids"'),
        ({"inputs": {"input_ids": [[5.5]]}}, "is float64"),
        ({"inputs": {"input_ids": [[5]], "attention_mask": [[1], [1]]}}, "each as many"),
        ({"inputs": {"input_ids": [[5]], "attention_mask": [[1, 1]]}}, '"encoder_length" is 1'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_requests_are_refused(bundle, options, message):
    interface, files = open_decoder(open_programs(bundle))
    with pytest.raises(specc.SpeccError, match=message):
        make_requests(interface, files, **{"prompts": None} | options)


def test_a_converted_model_is_one_file_that_still_generates(text, tmp_path, expected):
    with pytest.raises(specc.UsageError, match="destroy the model"):
        specc.convert(text, text / "encoder_model.onnx", tp=2)
    specc.convert(text, tmp_path / "whole.onnx", tp=2)
    made = specc.compile(tmp_path / "whole.onnx", tmp_path / "bundle", verify=True)
    assert answers(made, TEXTS, settings={"decoder_start_token_id": START} | NO_REPEATS) == expected


def test_bench_times_a_call_and_the_tokens(bundle, capsys):
    flags = ["--backend=local", "--runs=1", "--prompt-tokens=9", "--max-new-tokens=3", "--json"]
    assert main(["bench", str(bundle.path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["generation"]["new_tokens"] == 3


def test_a_spec_reaches_every_graph(text):
    nodes = {"e[kv]_": {"column": "tp"}, "e[kv]?_": {"column": "tp"}, "c?o": {"row": "tp"}, "eao": {"row": "tp"}}
    assert len(specc.check(text, spec={"mesh": {"tp": 2}, "nodes": nodes}).collectives) == 1 + LAYERS
