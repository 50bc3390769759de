"""The model's generation settings apply, and the caller's override them."""

import json
import shlex

import numpy as np
import pytest

import specc
from specc.cli import main
from tests.decoders import PROMPTS, grouped, logits_of, save_with_tokenizer
from tests.generate.lookup import save_lookup

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

# After token n the best is n + 1, then n + 2 and so on, round the 6 tokens. Their logits are 6, 5, ... 1.
TABLE = [np.roll(np.arange(6, 0, -1), token + 1) for token in range(6)]
SPLIT = {"mesh": {"tp": 2}, "tensors": {"logits": [None, None, "tp"]}}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookup")
    return specc.compile(save_lookup(folder, TABLE), folder / "bundle", spec=SPLIT).path


@pytest.fixture
def answer(bundle):
    def generate(files, prompts=([0],), **options):
        for name, fields in files.items():
            (bundle / f"{name}.json").write_text(json.dumps(fields))
        with specc.Generator(bundle) as generator:
            tokens = generator.generate(prompts, **{"max_new_tokens": 8} | options).tokens
        return " ".join("".join(map(str, own)) for own in tokens)

    yield generate
    for file in bundle.glob("*config.json"):
        file.unlink()


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, "12345012"),
        ({"temperature": 99, "top_k": -1, "num_beams": 1, "length_penalty": 2, "bad_words_ids": None}, "12345012"),
        ({"do_sample": True, "temperature": 0}, "12345012"),
        ({"suppress_tokens": [2, 3, 900]}, "14501450"),
        ({"begin_suppress_tokens": [1]}, "23450123"),
        ({"bad_words_ids": [[4], [0, 1, 2]]}, "13501350"),
        ({"bad_words_ids": [[2]], "eos_token_id": 2}, "12"),
        ({"sequence_bias": [[[2, 0], 3.5], [[1], -1.5]]}, "20202020"),
        ({"no_repeat_ngram_size": 2}, "12345024"),
        ({"repetition_penalty": 9, "suppress_tokens": [1], "sequence_bias": [[[2], -9.0]]}, "34503450"),
        ({"repetition_penalty": 0.25}, "10101010"),
        ({"eos_token_id": [0, 2], "min_new_tokens": 3}, "13450"),
        ({"eos_token_id": 2, "min_length": 2}, "12"),
        ({"eos_token_id": 2, "min_length": 3}, "1345012"),
        ({"forced_bos_token_id": 4, "begin_suppress_tokens": [5], "forced_eos_token_id": 3}, "40123453"),
        ({"eos_token_id": 0, "exponential_decay_length_penalty": [1, 1.5]}, "1230"),
    ],
    ids=str,
)
def test_each_setting(answer, settings, tokens):
    assert answer({"generation_config": settings}) == tokens


def test_which_file_counts(answer):
    files = {"config": {"suppress_tokens": [1], "text_config": {"eos_token_id": 3}}}
    assert answer(files) == "23"
    files["genai_config"] = {"model": {"eos_token_id": 4}, "search": {"min_length": 0}}
    assert answer(files) == "234"
    assert answer(files | {"generation_config": {}}) == "1234"
    assert answer(files | {"generation_config": {"eos_token_id": 5}}) == "12345"


def test_the_length_of_an_answer(answer):
    def lengths(files, **options):
        return list(map(len, answer(files, [[0], [0, 1, 2]], **{"max_new_tokens": None} | options).split()))

    assert lengths({"genai_config": {"model": {"context_length": 900}, "search": {"max_length": 900}}}) == [256, 256]
    assert lengths({"generation_config": {"max_length": 7}}) == [6, 4]
    assert lengths({"generation_config": {"max_length": 7, "max_new_tokens": 9}}) == [9, 9]
    assert lengths({}, settings={"max_length": 5}) == [4, 2]
    assert lengths({"generation_config": {"max_length": 3}}, max_new_tokens=5) == [5, 5]
    with pytest.raises(specc.SpeccError, match="a prompt of 3 tokens leaves no room within the max_length of 3"):
        lengths({})


def test_flags_override_the_model(answer):
    files = {"generation_config": {"do_sample": True, "temperature": 50, "top_k": 3, "suppress_tokens": [5]}}
    assert answer(files, seed=1) == answer({}, seed=1) != answer({}, seed=2)
    assert answer({}, temperature=0) == answer({}, top_k=1) == answer({}, settings={"do_sample": False}) == "12340123"
    assert answer({}, temperature=0, settings={"suppress_tokens": None}) == "12345012"
    greedy = {"generation_config": {"do_sample": False, "top_k": 1}}
    assert answer(greedy, temperature=50, seed=1) != "12345012"


def test_sampling_keeps_the_50_likeliest_unless_told_otherwise(tmp_path):
    path = save_lookup(tmp_path, np.tile(-np.arange(200) / 1000, (200, 1)), generation_config={"do_sample": True})
    with specc.Generator(specc.compile(path, tmp_path / "bundle", spec=SPLIT)) as generator:
        assert max(generator.generate([0], seed=0).tokens[0]) == 49
        assert max(generator.generate([0], seed=0, top_k=0).tokens[0]) > 150


@pytest.mark.parametrize(
    "settings",
    [{"num_beam_groups": 4}, {"max_time": 2}, {"repetition_penalty": "1.1"}, {"bad_words_ids": [[6]]}],
    ids=str,
)
def test_a_setting_that_cannot_apply_is_refused_with_its_override(answer, bundle, capsys, settings):
    with pytest.raises(specc.SpeccError, match=f"generation_config.json: {min(settings)} ") as refusal:
        answer({"generation_config": settings})
    override = shlex.split(refusal.value.details[0].partition("give ")[2])
    assert main(["generate", str(bundle), "--token-ids", "0", "--max-new-tokens", "3", *override]) == 0
    assert capsys.readouterr().out == "1,2,3\n"
    assert main(["bench", str(bundle), "--runs", "1", "--backend", "local", "--prompt-tokens", "2"]) == 0


def test_a_temperature_of_0_overrides_beams(answer):
    assert answer({"config": {"num_beams": 4}}, temperature=0) == "12345012"


@pytest.mark.parametrize("target", ["pipeline", "mpi", "package"])
def test_a_penalty_sees_each_prompt_s_own_text_on_any_target(tmp_path, capfd, target):
    settings = {"repetition_penalty": 3.0, "suppress_tokens": list(range(0, 61, 2))}
    path = save_with_tokenizer(source := grouped(), tmp_path / "source", generation_config=settings)
    folder = specc.compile(path, tmp_path / "bundle", tp=2, **{"pp": 2} if target == "pipeline" else {}).path
    if target == "package":
        specc.export(folder, folder := tmp_path / "package", soc="Ascend910B3", max_length=32, build=False)
    ids = [word for prompt in PROMPTS for word in ("--token-ids", ",".join(map(str, prompt)))]
    flags = ["--max-new-tokens", "9", "--json", "--backend", "mpi" if target == "mpi" else "local"]
    assert main(["generate", str(folder), *ids, *flags]) == 0
    for prompt, tokens in zip(PROMPTS, json.loads(capfd.readouterr().out)["tokens"], strict=True):
        text = prompt + tokens
        for length, row in list(enumerate(logits_of(source, text[:-1]), 1))[len(prompt) - 1 :]:
            row[text[:length]] = np.minimum(row[text[:length]] * 3, row[text[:length]] / 3)
            assert text[length] == 2 * row[1::2].argmax() + 1
