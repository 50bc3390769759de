"""A prompt reuses what a slot has read, and its answer is still the one that it would get alone."""

import numpy as np
import pytest
from onnx import numpy_helper

import specc
from specc.generate.loop import DecodeLoop, Failure
from specc.generate.request import make_requests
from specc.generate.slots import FreeSlots, Slot, SlotCopy, TokenSequence
from tests.ascend.helpers import compiled
from tests.decoders import VOCABULARY, assert_greedy, grouped, logits_of, plain
from tests.generate.test_layers import hybrid

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")

A, B, C = (Slot(place, 0, 0) for place in range(3))


def freed(texts, rewinds=True):
    """Returns free slots that have read these texts, in this order."""
    free = FreeSlots([], reuses=True, rewinds=rewinds, stacks=True)
    for turn, (slot, tokens) in enumerate(texts.items(), 1):
        free.give_back(slot, TokenSequence([*tokens, 0], 0, len(tokens), turn), is_spoiled=False)
    return free


@pytest.mark.parametrize(
    ("prompt", "rewinds", "slot", "cached"),
    [
        ([5, 6, 7, 8, 9], True, B, 4),
        ([5, 6, 7, 8], True, B, 3),
        ([5, 6, 7, 8], False, A, 0),
        ([5, 1, 1], True, A, 0),  # it would lose more of that text than it gains
        ([1, 9], True, A, 1),
    ],
)
def test_a_prompt_takes_the_slot_that_it_goes_on_with_or_else_the_oldest(prompt, rewinds, slot, cached):
    free, sequence = freed({A: [1, 2, 3, 4], B: [5, 6, 7, 8]}, rewinds), TokenSequence(prompt, 9)
    assert (free.take(sequence, []), sequence.cached) == (slot, cached)


def test_a_text_makes_way_so_that_the_running_ones_stay_together():
    free = freed({C: [1, 2], B: [5, 6]})
    assert free.take(TokenSequence([9], 9), [A]) == B and free.copies == {0: [SlotCopy(C, B.place, 2)]}
    assert (free.take(later := TokenSequence([5, 6, 7], 9), [A, B]), later.cached) == (C, 2)


def chat_in_turns(generator, slots, longest):
    """Five chats take turns at random times. Returns the loop, and each prompt with its answer."""
    loop, rng = DecodeLoop(generator._decoder, slots), np.random.default_rng(1)
    texts, prompts, answers, waiting = [[] for _ in range(5)], [], [], {}
    while len(prompts) < 30 or waiting:
        chat = int(rng.integers(5))
        if len(prompts) < 30 and chat not in waiting.values() and rng.random() < 0.3:
            kept = texts[chat][: None if rng.random() < 0.7 else -3] if len(texts[chat]) < longest - 20 else []
            prompts.append(kept + rng.integers(0, VOCABULARY, rng.integers(1, 10)).tolist())
            (request,) = make_requests(generator._interface, generator._text, prompts[-1], max_new_tokens=9)
            loop.add(len(answers), request, 0)
            waiting[len(answers)] = chat
            answers.append([])
        for number, token, is_last, _ in loop.advance():
            answers[number].append(token)
            if is_last:
                texts[waiting.pop(number)] = prompts[number] + answers[number]
    return loop, prompts, answers


@pytest.mark.parametrize(
    ("source", "plan", "batches"),
    [
        (grouped(), {"tp": 2}, None),
        (plain(window=6), {"dp": 2}, None),
        (plain(has_positions=False), {"devices": 1}, None),
        (grouped(), {"dp": 2}, [2, 4]),
        (hybrid(), {"devices": 1}, None),
        (hybrid(), {"devices": 1}, [1, 2, 6]),
    ],
    ids=["in place", "lanes", "slow way", "package", "replaced state", "replaced state in a package"],
)
def test_chats_that_take_turns_read_only_what_is_new(tmp_path, source, plan, batches):
    if batches:
        folder = compiled(tmp_path, source, plan, max_length=60, dim={"batch": batches})
    else:
        folder = specc.compile(source, tmp_path / "bundle", **plan)
    with specc.Generator(folder.path) as generator:
        loop, prompts, answers = chat_in_turns(generator, 6, 60)
    assert_greedy(source, prompts, answers)
    assert loop.reused > sum(map(len, prompts)) / 5


@pytest.mark.parametrize("is_package", [False, True])
def test_a_text_that_gives_nan_fails_alone_and_leaves_none_in_its_slot(tmp_path, is_package):
    source = grouped()
    table = next(it for it in source.graph.initializer if it.name == "table")
    spoiled = np.where(np.arange(VOCABULARY)[:, None] == 0, np.float32(np.nan), numpy_helper.to_array(table))
    table.CopyFrom(numpy_helper.from_array(np.roll(spoiled, 9, 0), "table"))
    folder = (
        compiled(tmp_path, source, max_length=20) if is_package else specc.compile(source, tmp_path / "b", devices=1)
    )
    with specc.Generator(folder.path) as generator:
        loop, events = DecodeLoop(generator._decoder, 1), []
        for number, prompt in enumerate([[1, 2, 3, 9, 9], [1, 2]]):
            loop.add(number, make_requests(generator._interface, generator._text, prompt, max_new_tokens=1)[0], 0)
        while loop.has_work:
            events += loop.advance()
    assert isinstance(events[0], Failure) and events[1].token == logits_of(source, [1, 2])[-1].argmax()
