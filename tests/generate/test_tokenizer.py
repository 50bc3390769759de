"""From a tokenizer's files to a prompt's ids, and from an answer's ids to its text."""

import os
import signal

import numpy as np
import pytest

import specc
from specc.generate.detokenizer import Detokenizer
from specc.generate.text import Text
from specc.source.text_files import files_in
from tests.generate.lookup import save_lookup
from tests.generate.pieces import ASK, CASES, ID, UNIGRAM, WORDS, ids, save_files, spelt

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


@pytest.fixture
def text(tmp_path):
    return lambda config, **files: Text(files_in(save_files(tmp_path, config, **files)), "bundle")


@pytest.mark.parametrize("name", CASES)
def test_prompts(text, name):
    config, files, prompt, tokens = CASES[name]
    assert text(config, **files).encode(prompt) == ids(*tokens)


@pytest.mark.parametrize(
    ("context", "tokens", "pieces"),
    [
        ([], ids("▁x", "▁y"), ["x", " y", ""]),
        (ids("x", "</s>"), ids("▁x", "<s>", "▁y"), [" x", "", " y", ""]),
        (spelt("é"), spelt("é!"), ["", "é", "!", ""]),
        ([], spelt("é€")[:-1], ["", "é", "", "", "\ufffd\ufffd"]),
        ([], [*spelt("é"), *ids("<0xFF>", "x")], ["", "é", "", "\ufffdx", ""]),
        ([len(WORDS) + 5], [len(WORDS) + 5, *ids("x")], ["", "x", ""]),
    ],
)
def test_text_comes_as_soon_as_it_is_certain(text, context, tokens, pieces):
    stream = Detokenizer(text({}).tokenizer, context)
    assert [*map(stream.add, tokens), stream.finish()] == pieces


@pytest.mark.parametrize(("files", "wanted"), [({"tokenizer": UNIGRAM}, "xn't y."), ({}, "x n ' t y .")])
def test_spaces_are_cleaned_across_tokens_except_for_bpe(text, files, wanted):
    stream = Detokenizer(text({"clean_up_tokenization_spaces": True}, **files).tokenizer, [])
    assert "".join(map(stream.add, ids(*"x▁n▁'▁t▁y▁."))) + stream.finish() == wanted


def test_only_a_chat_also_ends_at_the_tokenizer_s_end_token(tmp_path):
    table, cycle = np.zeros((len(WORDS), len(WORDS))), ids("▁x", "▁y", "<|turn|>", "z", "</s>")
    table[cycle[:-1], cycle[1:]] = 1
    config = {"chat_template": "{{ messages[0].content }}", "eos_token": "<|turn|>"}
    save_files(tmp_path, config, generation_config={"eos_token_id": ID["</s>"]}, config={"eos_token_id": ID["z"]})
    with specc.Generator(specc.compile(save_lookup(tmp_path, table), tmp_path / "bundle", devices=1)) as generator:
        result = generator.generate(["x", cycle[:1]])
        assert (result.tokens, result.text) == ([cycle[1:3], cycle[1:]], ["y", " yz"])
        assert [token.text for token in generator.stream("x", chat=False)] == [" y", "", "z", ""]


@pytest.mark.parametrize(
    ("hostile", "said"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "more than 1 seconds"),
        ("{{ 9 ** (9 ** (messages | length * 9)) }}", "more than 1 seconds"),
        ("{{ messages[0].content * 2 ** 30 }}", "more than 512 MiB"),
        ("{{ messages[0].content * 2 ** 20 }}", "more than 1,000,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_is_stopped_and_the_next_chat_works(text, monkeypatch, hostile, said):
    monkeypatch.setattr("specc.generate.chat._SECONDS", 1)
    own = text({"chat_template": "{% if messages[0].content == 'x' %}" + hostile + "{% endif %}y"})
    with pytest.raises(specc.SpeccError, match=f"the chat template fails: .*{said}"):
        own.encode(ASK)
    assert own.encode([{"role": "user", "content": "z"}]) == ids("▁y")


def test_the_template_s_process_is_kept_replaced_and_ended(text):
    own = text({"chat_template": "{{ messages[0].content }}"})
    own.encode(ASK)
    first = own.template._process
    assert (own.encode(ASK), own.template._process) == (ids("▁x"), first)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    assert own.encode(ASK) == ids("▁x")
    second = own.template._process
    own.close()
    assert second.returncode is not None


def test_templates_without_a_default_are_refused(text):
    with pytest.raises(specc.SpeccError, match='none of the chat templates is named "default"'):
        text({"chat_template": {"rag": "z"}}).encode(ASK)


def test_a_model_that_keeps_control_tokens_out_of_chats(text):
    own = text({"chat_template": "<s>{{ messages[0].content }}", "sanitize_control_tokens": True})
    assert own.encode(ASK) == ids("<s>", "x")
    with pytest.raises(specc.SpeccError, match="holds the control token </s>"):
        own.encode([{"role": "user", "content": "x</s>"}])
