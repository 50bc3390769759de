"""Prompts, answers and errors, as a user meets them."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

import specc
from specc.cli import main
from tests.decoders import LONGEST, grouped, plain, save_with_tokenizer
from tests.sharding import model

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

TEMPLATE = "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} {% endfor %}{{ eos_token }}"


@pytest.fixture
def compiled(tmp_path):
    def make(source=None, **settings):
        path = save_with_tokenizer(source or grouped(), tmp_path / "source", **settings)
        return specc.compile(path, tmp_path / "bundle", tp=2).path

    return make


def test_text_in_and_out(compiled, capsys):
    bundle = compiled()
    with specc.Generator(bundle) as generator:
        ids = generator.generate([[5, 6], [7]], max_new_tokens=4).tokens
        texts = [" ".join(f"w{token}" for token in own) for own in ids]
        assert generator.generate(["w5 w6", "w7"], max_new_tokens=4).text == texts
        assert "".join(token.text for token in generator.stream("w7", max_new_tokens=4)) == texts[1]
    assert main(["generate", str(bundle), "--prompt", "w5 w6", "--token-ids", "7", "--max-new-tokens", "4"]) == 0
    assert capsys.readouterr().out == "\n\n".join(texts) + "\n"


def test_the_chat_template(compiled):
    with specc.Generator(compiled(tokenizer_config={"chat_template": TEMPLATE, "eos_token": "w60"})) as generator:

        def answer(prompt, **options):
            return generator.generate(prompt, max_new_tokens=5, ignore_eos=True, **options).tokens

        assert answer("w9") == answer([{"role": "user", "content": "w9"}]) == answer([1, 9, 60])
        assert answer("w9", system="w8") == answer([2, 8, 1, 9, 60])
        assert answer("w9", chat=False) == answer([9]) != answer("w9")


def test_a_template_cannot_reach_python(compiled):
    bundle = compiled(tokenizer_config={"chat_template": "{{ messages.__class__.__mro__[1].__subclasses__() }}"})
    with specc.Generator(bundle) as generator, pytest.raises(specc.SpeccError, match="the chat template fails"):
        generator.generate("w1")


def test_each_prompt_stops_at_its_own_end_token(compiled):
    with specc.Generator(compiled()) as generator:
        answers = generator.generate([[5], [6, 7]], max_new_tokens=12).tokens
    end = answers[0][2]
    with specc.Generator(compiled(generation_config={"eos_token_id": [end]})) as generator:
        result = generator.generate([[5], [6, 7]], max_new_tokens=12)
        assert generator.generate([[5], [6, 7]], max_new_tokens=12, ignore_eos=True).tokens == answers
    assert result.tokens == [own[: own.index(end) + 1] if end in own else own for own in answers]
    assert f"w{end}" not in result.text[0].split()


def test_a_seed_gives_the_same_tokens_on_any_plan(tmp_path):
    def drawn(seed, **plan):
        with specc.Generator(specc.compile(plain(), tmp_path / "bundle", **plan)) as generator:
            return generator.generate([[5], [5]], max_new_tokens=12, temperature=9, seed=seed).tokens

    first, second = drawn(0, tp=2)
    assert [first, second] == drawn(0, dp=2) != drawn(1, dp=2)
    assert first != second


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ([], 2, "give --prompt or --token-ids"),
        (["--prompt", ""], 1, "the prompt is empty"),
        (["--prompt", "w1", "--prompt", " "], 1, "prompt 2 is empty"),
        (["--token-ids", "1,61"], 1, "the id 61, outside the vocabulary of 0 to 60"),
        (["--token-ids", "1,2", "--max-new-tokens", str(LONGEST)], 1, f"give --max-new-tokens {LONGEST - 2} or less"),
        (["--prompt", "w1", "--chat"], 1, "no chat template"),
        (["--prompt", "w1", "--top-p", "1.5"], 2, "top-p must be"),
        (["--prompt", "w1", "--tokenizer", "nowhere"], 1, "nowhere"),
    ],
)
def test_bad_input_is_told_before_any_rank_starts(compiled, capfd, monkeypatch, flags, status, said):
    monkeypatch.setattr("specc.runtime.backends.launch.launch", pytest.fail)
    assert main(["generate", str(compiled()), "--backend", "mpi", *flags]) == status
    assert said in capfd.readouterr().err


def test_what_is_missing_is_named(tmp_path):
    bundle = specc.compile(grouped(), tmp_path / "bare", tp=2)
    with specc.Generator(bundle) as generator, pytest.raises(specc.SpeccError, match="there is no tokenizer"):
        generator.generate("w1")
    with specc.Generator(bundle, tokenizer=save_with_tokenizer(grouped(), tmp_path / "other").parent) as generator:
        assert generator.generate("w1", max_new_tokens=1).text
    with pytest.raises(specc.SpeccError, match="this is no decoder"):
        specc.Generator(specc.compile(model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "b", dp=2))


@pytest.mark.parametrize("backend", ["local", "mpi"])
def test_ctrl_c_keeps_the_text_so_far(compiled, backend):
    bundle = compiled(plain())
    flags = ["--prompt", "w5", "--max-new-tokens", "100000", "--backend", backend]
    command = [sys.executable, "-m", "specc", "generate", bundle, *flags]
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=heeding) as job:
        start = os.read(job.stdout.fileno(), 1)
        os.killpg(job.pid, signal.SIGINT)
        rest, errors = job.communicate(timeout=60)  # it returns once every rank has closed the pipes
    words = (start + rest).decode().split()
    with specc.Generator(bundle) as generator:
        assert words[:50] == generator.generate("w5", max_new_tokens=50).text[0].split()[: len(words)]
    assert (job.returncode, rest[-1:]) == (130, b"\n"), errors
    assert b"Traceback" not in errors


def test_a_bundle_takes_its_text_files_along(compiled):
    bundle = compiled(generation_config={"eos_token_id": 3})
    assert json.loads((bundle / "generation_config.json").read_text()) == {"eos_token_id": 3}
