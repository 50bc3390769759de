"""Prompts, answers and errors, as a user meets them."""

import gc
import os
import signal
import subprocess
import sys
from functools import partial

import onnx
import onnxruntime
import pytest

import specc
from specc.cli import main
from specc.gc_pause import gc_paused
from tests.decoders import LONGEST, grouped, plain, save_with_tokenizer
from tests.sharding import model, values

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
        texts = ["".join(f" w{token}" for token in own) for own in ids]
        assert generator.generate(["w5 w6", "w7"], max_new_tokens=4).text == texts
        assert "".join(token.text for token in generator.stream("w7", max_new_tokens=4)) == texts[1]
    assert main(["generate", str(bundle), "--prompt", "w5 w6", "--token-ids", "7", "--max-new-tokens", "4"]) == 0
    assert capsys.readouterr().out == "\n\n".join(texts) + "\n"


def test_the_chat_template(compiled):
    with specc.Generator(compiled(tokenizer_config={"chat_template": TEMPLATE, "eos_token": "w60"})) as generator:

        def answer(prompt, **options):
            return generator.generate(prompt, max_new_tokens=5, ignore_eos=True, **options).tokens

        assert answer("w9") == answer([{"role": "user", "content": "w9"}]) == answer([1, 9, 60])
        assert answer({"role": "user", "content": "w9"}) == answer("w9")
        assert answer("w9", system="w8") == answer([2, 8, 1, 9, 60])
        assert answer("w9", chat=False) == answer([9]) != answer("w9")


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
        (["--prompt", "w1", "--top-p", "1.5"], 2, "top_p must be"),
        (["--prompt", "w1", "--setting", "min_q=0.1"], 2, 'nearest: "min_p"'),
        (["--prompt", "w1", "--setting", "num_beam_groups=2"], 2, "num_beam_groups is 2, which specc cannot carry out"),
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


@pytest.mark.parametrize("prompt", [b"w1", {1, 2}, 5, [1.5], [{"content": "w1"}], [{"role": "user", "content": ...}]])
def test_what_is_no_prompt_is_refused(compiled, prompt):
    bundle = compiled(tokenizer_config={"chat_template": TEMPLATE})
    with specc.Generator(bundle) as generator, pytest.raises(specc.UsageError):
        generator.generate(prompt)


def test_a_switch_among_the_inputs_is_named_with_its_fix(tmp_path):
    source = model(
        """g (int64[b,s] ids, float[b,1,p,4] past, bool[1] cached) => (float[b,s,9] logits, float[b,1,t,4] present) {
            x = Gather(table, ids) new = Unsqueeze(x, one) logits = MatMul(x, head)
            present = If(cached) <
                then_branch = later () => (float[b,1,t,4] longer) { longer = Concat<axis=2>(past, new) },
                else_branch = first () => (float[b,1,s,4] same) { same = Identity(new) }>
        }""",
        table=values((9, 4)),
        head=values((4, 9)),
        one=[1],
    )
    onnx.save(source, path := tmp_path / "model.onnx")
    with pytest.raises(specc.SpeccError, match="compile it with --fix cached=true"):
        specc.Generator(specc.compile(path, tmp_path / "bundle", dp=2))
    assert main(["compile", str(path), "--dp", "2", "--fix", "cached=true", "-o", str(tmp_path / "bundle")]) == 0
    with specc.Generator(tmp_path / "bundle") as generator:
        assert generator.generate([3], max_new_tokens=1).tokens == [[(values((9, 4))[3] @ values((4, 9))).argmax()]]


@pytest.mark.parametrize("kind", ["Generator", "Session", "Trainer"])
def test_close_releases_the_weights_without_a_collection(tmp_path, kind):
    def sessions():
        return sum(isinstance(each, onnxruntime.InferenceSession) for each in gc.get_objects())

    layer = model("g (float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }", w=values((4, 2)))
    bundle, x = specc.compile(grouped() if kind == "Generator" else layer, tmp_path / "bundle", dp=2), values((2, 4))
    gc.collect()
    with gc_paused():
        before = sessions()
        with (
            specc.Trainer(layer, "squared_error", specc.SGD(), dp=2)
            if kind == "Trainer"
            else getattr(specc, kind)(bundle) as it
        ):
            if kind == "Generator":
                it.generate([1, 2], max_new_tokens=2)
            elif kind == "Session":
                it.run(None, {"x": x})
            else:
                it.step({"x": x, "labels": values((2, 2))})
            assert sessions() > before
        assert sessions() == before
