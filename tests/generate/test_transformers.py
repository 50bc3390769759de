"""Prompts, settings and text, compared with transformers 5 under `SPECC_TORCH_PYTHON`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import specc
from specc.generate.detokenizer import Detokenizer
from specc.generate.sampler import gumbel
from specc.generate.text import Text
from specc.source.text_files import files_in, with_tokenizer
from tests.generate.lookup import save_lookup
from tests.generate.pieces import CASES, UNIGRAM, ids, save_files, spelt
from tests.published.files import from_genai

pytestmark = [pytest.mark.opt_in, pytest.mark.filterwarnings("ignore::specc.SpeccWarning")]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For these, AutoTokenizer puts its class's pre-tokenizer in the place of the one that the model was trained with.
REBUILT = [SMOLLM, "google/flan-t5-small"]
REPOSITORIES = [
    *REBUILT,
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "facebook/bart-large-cnn",
    "openai/whisper-tiny",
]
USUAL = [
    "Hello, world!",
    " A leading space, 3.14159 and 2024",
    "It isn't so , is it ? They do n't say it 's Ann ' s .",
    "naïve cafe\u0301 ﬁn, 漢字 and 😀👩‍🔬 привет",
    "def f(x):\n\treturn x\r\n\n# done",
]
ODD = ["two  spaces,  12 and a last one ", "a<|endoftext|>b </s> c<s>d [SEP] <mask> e <extra_id_0> f<|im_end|> \x00"]
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Answer in French."}, {"role": "user", "content": "Name three colours 😀"}],
    [
        {"role": "user", "content": "Write a poem."},
        {"role": "assistant", "content": "About what?", "tool_calls": None},
        {"role": "user", "content": "The sea, in 4 lines."},
    ],
]


@pytest.fixture(scope="module")
def peer():
    if "SPECC_TORCH_PYTHON" not in os.environ:
        pytest.skip("SPECC_TORCH_PYTHON does not name a Python that has torch and transformers 5")
    command = [os.environ["SPECC_TORCH_PYTHON"], Path(__file__).with_name("transformers_peer.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(*question):
            print(json.dumps(question, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def decoded(text, tokens):
    stream = Detokenizer(text.tokenizer, [])
    return "".join(map(stream.add, tokens)) + stream.finish()


@pytest.mark.parametrize("repository", REPOSITORIES)
def test_published_tokenizers(peer, repository):
    files = with_tokenizer({}, f"hf://{repository}")
    text = Text(files, repository)
    prompts = [*USUAL, *(CHATS if text.template else ()), *ODD]
    encoded, random = list(map(text.encode, prompts)), np.random.default_rng(0)
    known = sorted({token for own in encoded for token in own})
    answers = [own[:end] for own in encoded for end in range(1, len(own) + 1)]
    answers += [*random.choice(known, (300, 12)).tolist(), *random.integers(30000, size=(100, 12)).tolist()]
    by_class, by_file = peer("tokenize", files["tokenizer.json"].parent, prompts, answers)
    alike = len(prompts) - len(ODD) * (repository in REBUILT)
    assert encoded == by_file["ids"]
    assert encoded[:alike] == by_class["ids"][:alike]
    assert [decoded(text, answer) for answer in answers] == by_class["texts"]


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_that_the_default_tests_expect(peer, tmp_path, name):
    config, files, prompt, tokens = CASES[name]
    assert peer("tokenize", save_files(tmp_path, config, **files), [prompt], [])[1]["ids"] == [ids(*tokens)]


@pytest.mark.parametrize("files", [{}, {"tokenizer": UNIGRAM}], ids=["bpe", "unigram"])
def test_text_with_bytes_and_cleaned_spaces(peer, tmp_path, files):
    text = Text(files_in(save_files(tmp_path, {"clean_up_tokenization_spaces": True}, **files)), "")
    parts = [*([token] for token in ids(*"▁▁▁x.''nt", "▁y", "<s>")), *map(spelt, "é😀\n")]
    answers = [
        [token for index in own for token in parts[index]]
        for own in np.random.default_rng(0).integers(len(parts), size=(3000, 9))
    ]
    assert [decoded(text, answer) for answer in answers] == peer("tokenize", tmp_path, [], answers)[1]["texts"]


SETTINGS = {
    "do_sample": [True, True, False],
    "temperature": [0.6, 2.0],
    "top_k": [0, 0, 5, 90],
    "top_p": [0.5, 0.95],
    "min_p": [0.02, 0.3],
    "typical_p": [0.3, 0.9],
    "epsilon_cutoff": [0.02],
    "eta_cutoff": [0.05],
    "repetition_penalty": [0.7, 1.5],
    "no_repeat_ngram_size": [1, 2, 3],
    "suppress_tokens": [list(range(20, 60))],
    "begin_suppress_tokens": [list(range(100, 300))],
    "bad_words_ids": [[[3], [8], *([a, b] for a in range(9, 15) for b in range(9, 15))]],
    "sequence_bias": [[[[9], 3.0], [[9, 10], 5.0], [[9, 10, 11], 9.0]]],
    "eos_token_id": [3, [3, 4, 5]],
    "min_length": [12],
    "min_new_tokens": [6],
    "max_new_tokens": [9, 40],
    "forced_bos_token_id": [7],
    "forced_eos_token_id": [4],
    "exponential_decay_length_penalty": [[5, 1.2]],
}


@pytest.mark.parametrize("seed", range(200))
def test_random_settings(peer, tmp_path, seed):
    random = np.random.default_rng(seed)
    table = (random.normal(0, 2, (300, 300)) + 3 * (np.arange(300) < 15)).astype(np.float32)
    settings = {"max_length": 30} | {
        name: choices[random.integers(len(choices))]
        for name, choices in SETTINGS.items()
        if name in ("do_sample", "eos_token_id") or random.random() < 0.3
    }
    file = "generation_config" if seed % 2 else "config"
    path = save_lookup(tmp_path, table, **{file: settings})
    prompt = random.integers(15, size=random.integers(1, 5)).tolist()
    spec = {"mesh": {"tp": 3}, "tensors": {"logits": [None, None, "tp"]}}
    with specc.Generator(specc.compile(path, tmp_path / "bundle", spec=spec)) as generator:
        (ours,) = generator.generate(prompt, seed=seed).tokens
    keys = np.random.default_rng([seed, 0]).bit_generator.random_raw(40).tolist()
    noise = [gumbel(key, np.arange(300)).tolist() for key in keys]
    assert ours == peer("look_up", tmp_path / "peer", f"{file}.json", settings, table.tolist(), prompt, noise)


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}], ids=str)
def test_smollm_gives_the_same_answers(peer, tmp_path, settings):
    settings = settings | {"max_new_tokens": 40}
    with specc.Generator(specc.compile(from_genai(SMOLLM, "fp32"), tmp_path / "bundle", tp=2)) as generator:
        ours = generator.generate(CHATS, settings=settings)
    theirs = [peer("answer", SMOLLM, chat, settings) for chat in CHATS]
    assert [list(pair) for pair in zip(ours.tokens, ours.text, strict=True)] == theirs
