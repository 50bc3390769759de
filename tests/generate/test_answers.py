"""An answer is the source's on that text alone, read whole, whatever short cuts the decoder forbids."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import specc
from specc.generate.loop import DecodeLoop
from specc.generate.request import make_requests
from tests.ascend.helpers import compiled
from tests.decoders import DEPTH, PROMPTS, assert_greedy, edited, grouped, logits_of, plain
from tests.sharding import model, values

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

TEXT = [n * n % 61 for n in range(200)]
SLOWER = {"switch": 140, "slower": np.float32(0.25), "same": np.float32(1)}


def by_mask():
    """As onnxruntime-genai's builder writes Phi-3: an If on the mask's length chooses the tables."""
    source = grouped()
    for tensor in (tensor for tensor in source.graph.initializer if tensor.name in ("cosines", "sines")):
        tensor.name = f"short_{tensor.name}"
    text = """is_long = Greater(width, switch)  cosines, sines = If(is_long) <
        then_branch = long () => (float[512,8] c, float[512,8] s) { c = Cos(angles)  s = Sin(angles) },
        else_branch = short () => (float[512,8] d, float[512,8] t) {
            d = Identity(short_cosines)  t = Identity(short_sines) }>
        total = Cast<to=6>(width)"""
    return edited(source, text, switch=140, angles=values((512, 8)).cumsum(0))


def by_positions():
    """As PyTorch's exporters write it."""
    text = """top = ReduceMax<keepdims=0>(position_ids)  count = Add(top, step)  is_long = Greater(count, switch)
        factor = Where(is_long, slower, same)  own_rates = Mul(rates, factor)  angles = Mul(tall, own_rates)"""
    return edited(plain(), text, **SLOWER)


def dynamically():
    text = """count = Cast<to=1>(last)  most = Max(count, limit)  ratio = Div(limit, most)  factor = Pow(ratio, power)
        own_rates = Mul(rates, factor)  angles = Mul(tall, own_rates)"""
    return edited(plain(), text, limit=np.float32(140), power=np.float32(30))


def in_one_slot(generator, prompts, count):
    """Returns the answers when each prompt follows the last in one slot, whose state it may reuse."""
    loop, answers = DecodeLoop(generator._decoder, 1), [[] for _ in prompts]
    for number, request in enumerate(
        make_requests(generator._interface, generator._text, prompts, max_new_tokens=count)
    ):
        loop.add(number, request, 0)
    while loop.has_work:
        for choice in loop.advance():
            answers[choice.prompt].append(choice.token)
    return answers


def assert_each_token_is_the_source_s(source, prompts, answers):
    for prompt, answer in zip(prompts, answers, strict=True):
        for count, token in enumerate(answer):
            assert_greedy(source, [prompt + answer[:count]], [[token]])


@pytest.mark.parametrize("plan", [{"tp": 2}, {"dp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("make", [by_mask, by_positions, dynamically])
def test_rotary_angles_that_follow_the_text_s_length(tmp_path, make, plan):
    prompts, bundle = [TEXT[:5], TEXT[:137], TEXT, TEXT[:9]], specc.compile(source := make(), tmp_path / "b", **plan)
    with specc.Generator(bundle) as generator:
        assert generator._decoder.switches.first == 141
        assert_each_token_is_the_source_s(source, prompts, generator.generate(prompts, max_new_tokens=7).tokens)
        assert_each_token_is_the_source_s(source, prompts, in_one_slot(generator, prompts, 7))


@pytest.mark.parametrize("make", [by_mask, by_positions])
def test_verify_reaches_past_the_switch(tmp_path, make, monkeypatch):
    bundle = specc.compile(source := make(), tmp_path / "bundle", tp=2)
    assert specc.verify(bundle, source).error < 1e-4
    monkeypatch.setattr("specc.generate.scheduler.Scheduler._switch_of", lambda *_: 0)
    with pytest.raises(specc.SpeccError, match="after 141 tokens"):
        specc.verify(bundle, source)


def test_a_switch_beyond_what_verify_can_read_is_unproved(tmp_path, monkeypatch):
    monkeypatch.setattr("specc.verification.steps._LONGEST_CHECKED", 100)
    with pytest.raises(specc.UnprovedError, match="changes its behaviour at 141 tokens"):
        specc.compile(by_mask(), tmp_path / "bundle", tp=2, verify=True)


@pytest.mark.parametrize("make", [by_mask, by_positions])
def test_a_package_follows_the_switch(tmp_path, make):
    package, prompts = compiled(tmp_path, source := make(), max_length=170), [TEXT[:136], TEXT[:150], TEXT[:5]]
    assert not package.on_host
    with specc.Generator(package.path) as generator:
        assert_each_token_is_the_source_s(source, prompts, generator.generate(prompts, max_new_tokens=10).tokens)


def test_a_package_must_end_before_dynamic_scaling_starts(tmp_path):
    with pytest.raises(specc.SpeccError, match=r"give --max-length 1\d\d or less"):
        compiled(tmp_path, dynamically(), max_length=170)


def chunked():
    return edited(plain(), "own = Div(column, size)  theirs = Div(slots, size)  near = Equal(own, theirs)", size=8)


def test_a_mask_that_padding_would_shift_is_never_padded(tmp_path):
    with pytest.raises(specc.SpeccError, match="padding would change its answer"):
        compiled(tmp_path, chunked(), max_length=20)
    lengths = {"batch": 1, "seq": 1, "past": 19, "total": 20}
    for folder in (
        compiled(tmp_path, chunked(), dim=lengths).path,
        specc.compile(chunked(), tmp_path / "fixed", devices=1, dim=lengths),
    ):
        with pytest.raises(specc.SpeccError, match="padding would change its answer"):
            specc.Generator(folder)
    with specc.Generator(specc.compile(plain(window=5), tmp_path / "fixed", tp=2, dim=lengths)) as generator:
        assert_greedy(plain(window=5), PROMPTS, generator.generate(PROMPTS, max_new_tokens=6).tokens)


@pytest.mark.parametrize("plan", [{"tp": 2}, {"dp": 2}], ids=str)
def test_dynamic_quantisation_sees_one_text_at_a_time(tmp_path, plan):
    text = """codes, unit, nought = DynamicQuantizeLinear(m0_)  m0 = DequantizeLinear(codes, unit, nought)"""
    prompts, source = [TEXT[:150], *PROMPTS], edited(plain(), text)
    with specc.Generator(specc.compile(source, tmp_path / "bundle", **plan)) as generator:
        assert generator._decoder.pools_tokens
        together = generator.generate(prompts, max_new_tokens=30).tokens
        assert together == [generator.generate(prompt, max_new_tokens=30).tokens[0] for prompt in prompts]
        assert in_one_slot(generator, [TEXT[:140], TEXT[:150]], 30)[1] == together[0]
    assert [answer[0] for answer in together] == [logits_of(source, prompt)[-1].argmax() for prompt in prompts]


@pytest.mark.parametrize(
    ("source", "plan"), [(grouped(), {"dp": 2}), (plain(has_positions=False), {"tp": 2})], ids=["step", "slow way"]
)
def test_requests_join_and_leave_between_steps(tmp_path, source, plan):
    """The late ones reuse slots, and the long one makes the caches grow."""
    prompts, options = [*PROMPTS, TEXT, TEXT[:3]], {"max_new_tokens": 9, "temperature": 1.5, "seed": 7}
    with specc.Generator(specc.compile(source, tmp_path / "bundle", **plan)) as generator:
        expected = generator.generate(prompts, **options).tokens
        requests = make_requests(generator._interface, generator._text, prompts, **options)
        loop, answers = DecodeLoop(generator._decoder, 3), [[] for _ in prompts]
        for turn in range(100):
            if turn in range(0, 10, 2):
                loop.add(turn // 2, requests[turn // 2], turn // 2)
            if turn == 5:
                loop.cancel(1)
            for number, token, *_ in loop.advance():
                answers[number].append(token)
    assert 0 < len(answers[1]) < 9 and not loop.has_work
    assert answers == [expected[0], expected[1][: len(answers[1])], *expected[2:]]


def test_one_long_prompt_among_short_ones_takes_memory_only_for_itself(tmp_path):
    def resident(array):
        with Path("/proc/self/pagemap").open("rb") as pages:
            pages.seek(array.ctypes.data // mmap.PAGESIZE * 8)
            return (np.frombuffer(pages.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64) >> 63).mean()

    with specc.Generator(specc.compile(grouped(), tmp_path / "bundle", devices=1)) as generator:
        prompts = [(TEXT * 3)[:500], *[[3, 4]] * 49]
        loop = DecodeLoop(generator._decoder, 50)
        for number, request in enumerate(
            make_requests(generator._interface, generator._text, prompts, max_new_tokens=4)
        ):
            loop.add(number, request, number)
        while loop.has_work:
            loop.advance()
    cache = loop._runner._states[0].tensors["past_k0"].pieces[0]
    assert cache.shape == (50, 2, 504, DEPTH) and resident(cache) < 0.2


def learned_positions(words, places, scores, names=("input_ids", "position_ids")):
    first, second = sorted(names, reverse=True)
    return model(
        f"""g (int64[b,s] {first}, int64[b,s] {second}, float[b,1,p,8] past)
            => (float[b,s,{scores}] logits, float[b,1,t,8] present) {{
            x = Gather(words, {names[0]})  y = Gather(places, {names[1]})  h = Add(x, y)
            new = Unsqueeze(h, one)  present = Concat<axis=2>(past, new)  logits = MatMul(h, head) }}""",
        words=(words, 8),
        places=(places, 8),
        head=(8, scores),
        one=[1],
    )


@pytest.mark.parametrize("sizes", [(32, 256, 32), (32, 32, 32), (40, 32, 32)], ids=str)
def test_tokens_are_told_from_learned_positions(tmp_path, sizes):
    with specc.Generator(specc.compile(source := learned_positions(*sizes), tmp_path / "bundle", dp=2)) as generator:
        assert_greedy(source, [[5, 17, 30]], generator.generate([5, 17, 30], max_new_tokens=9).tokens)


def test_tokens_and_positions_that_nothing_tells_apart_are_refused(tmp_path):
    specc.Generator(specc.compile(learned_positions(32, 256, 32, "ab"), tmp_path / "bundle", devices=1)).close()
    with pytest.raises(specc.SpeccError, match='name the one that has the positions "position_ids"'):
        specc.Generator(specc.compile(learned_positions(32, 32, 32, "ab"), tmp_path / "bundle", devices=1))
