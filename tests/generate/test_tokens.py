"""Every plan and kind of cache gives the unsharded model's tokens."""

import itertools
import json

import pytest

import specc
from specc.cli import main
from tests.decoders import PROMPTS, assert_greedy, grouped, in_float16, plain
from tests.sweeps import some

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

DECODERS = {
    "plain": plain,
    "plain without positions": lambda: plain(has_positions=False),
    "plain with a window": lambda: plain(window=5, softcap=2.0),
    "grouped": grouped,
    "grouped with a window": lambda: grouped(window=5, sinks=True, head_norms=True),
}
PLANS = [
    {"devices": 1},
    {"tp": 2},
    {"tp": 3},
    {"tp": 4},
    {"dp": 2},
    {"pp": 2, "tp": 2},
    {"tp": 2, "sequence_parallel": True},
    {"auto": True, "devices": 4},
]


@pytest.mark.parametrize(("name", "plan"), some(itertools.product(DECODERS, PLANS), 25), ids=str)
def test_prompts_of_unequal_length(tmp_path, name, plan):
    bundle = specc.compile(source := DECODERS[name](), tmp_path / "bundle", **plan)
    for optimize in (True, False):
        with specc.Generator(bundle, optimize=optimize) as generator:
            for prompts in (PROMPTS, PROMPTS[1:2]):
                answers = generator.generate(prompts, max_new_tokens=9).tokens
                assert [len(answer) for answer in answers] == [9] * len(prompts)
                assert_greedy(source, prompts, answers)


@pytest.mark.parametrize("name", DECODERS)
def test_a_long_prompt_runs_in_chunks(tmp_path, name):
    prompts = [[n * n % 61 for n in range(300)], [7] * 130]
    with specc.Generator(specc.compile(source := DECODERS[name](), tmp_path / "bundle", tp=2)) as generator:
        assert_greedy(source, prompts, generator.generate(prompts, max_new_tokens=4).tokens)


def test_float16(tmp_path):
    with specc.Generator(specc.compile(source := in_float16(grouped()), tmp_path / "bundle", tp=2)) as generator:
        assert_greedy(source, PROMPTS, generator.generate(PROMPTS, max_new_tokens=6).tokens, slack=2e-2)


@pytest.mark.parametrize(("make", "plan"), [(plain, {"tp": 2}), (grouped, {"pp": 2}), (plain, {"dp": 2})])
def test_under_mpi(tmp_path, capfd, make, plan):
    bundle = specc.compile(source := make(), tmp_path / "bundle", **plan).path
    ids = [word for prompt in PROMPTS for word in ("--token-ids", ",".join(map(str, prompt)))]
    assert main(["generate", str(bundle), *ids, "--max-new-tokens", "7", "--backend", "mpi", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert_greedy(source, PROMPTS, result["tokens"])
    assert "text" not in result
    assert min(result["first_token_seconds"], result["seconds_per_token"]) > 0


def test_two_streams_do_not_disturb_each_other(tmp_path):
    with specc.Generator(specc.compile(source := plain(), tmp_path / "bundle", tp=2)) as generator:
        streams = [generator.stream(prompt, max_new_tokens=6) for prompt in PROMPTS]
        answers = [[token.id for token in own] for own in zip(*zip(*streams, strict=True), strict=True)]
    assert_greedy(source, PROMPTS, answers)


def test_bench_times_a_decoder_s_tokens(tmp_path, capsys):
    bundle = str(specc.compile(grouped(), tmp_path / "bundle", tp=2).path)
    assert main(["bench", bundle, "--runs", "1", "--backend", "local", "--prompt-tokens", "9", "--json"]) == 0
    timing = json.loads(capsys.readouterr().out)["generation"]
    assert (timing["prompt_tokens"], timing["new_tokens"]) == (9, 32)
    assert min(timing["first_token_seconds"], timing["tokens_per_second"]) > 0
