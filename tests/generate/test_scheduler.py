"""The scheduler by itself, with no model."""

import itertools

import pytest

from specc.decoder.switches import Switches
from specc.generate.scheduler import Limits, Scheduler
from specc.generate.slots import TokenSequence


def started(lengths, slots=None, **limits):
    scheduler = Scheduler(Limits(**{"longest": 100, "chunk": 8} | limits), slots or len(lengths))
    sequences = [TokenSequence(list(range(length)), length + 5) for length in lengths]
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler, sequences


def take(scheduler, count, bank=0):
    """Returns each step's rows as (cached, new), and gives each row that is due a token."""
    steps = []
    for step in itertools.islice(iter(lambda: scheduler.schedule(bank), None), count):
        steps.append(list(zip(step.cached, map(len, step.new), strict=True)))
        for sequence in step.due.values():
            sequence.tokens.append(0)
    return steps


def test_a_long_prompt_is_read_in_chunks_between_the_tokens_of_the_others():
    scheduler, _ = started([2, 20, 3], stacks=True)
    assert take(scheduler, 7) == [
        *([(0, 2)], [(0, 8)], [(0, 3)]),
        *([(2, 1), (8, 0), (3, 1)], [(8, 8)]),
        *([(3, 1), (16, 0), (4, 1)], [(16, 4)]),
    ]


def test_lanes_share_a_step_and_no_padding_passes_the_longest_text():
    scheduler, _ = started([8, 17], lanes=2, longest=18)
    assert take(scheduler, 3) == [[(0, 8), (0, 8)], [(8, 1), (8, 8)], [(9, 1), (16, 1)]]
    scheduler, (first, second) = started([14, 2], lanes=2, longest=18)
    take(scheduler, 2)
    scheduler.remove(second)
    scheduler.add(TokenSequence([0] * 9, 12))
    assert (first.cached, take(scheduler, 1)) == (14, [[(14, 1), (0, 4)]])


def test_a_waiting_sequence_takes_the_slot_that_another_leaves():
    scheduler, (first, _, _) = started([1, 1, 4], slots=2, stacks=True)
    assert take(scheduler, 2) == [[(0, 1), (0, 1)], [(1, 1), (1, 1)]]
    scheduler.remove(first)
    assert take(scheduler, 2) == [[(0, 4)], [(4, 1), (2, 1)]]


def test_a_wide_gap_of_free_slots_is_not_carried_along():
    scheduler, sequences = started([1] * 12, stacks=True)
    take(scheduler, 1)
    for sequence in sequences[1:-1]:
        scheduler.remove(sequence)
    assert take(scheduler, 2) == [[(1, 1)], [(1, 1)]]


@pytest.mark.parametrize(
    ("length", "switches", "expected"),
    [
        (19, Switches([21]), [(0, 8), (8, 8), (16, 3), (19, 1), (0, 21), (21, 1)]),
        (30, Switches([21]), [(0, 21), (21, 8), (29, 1), (30, 1)]),
        (3, Switches([], 5), [(0, 3), (3, 1), (0, 5), (0, 6)]),
    ],
)
def test_a_text_is_read_again_at_a_switch(length, switches, expected):
    scheduler, _ = started([length], switches=switches)
    assert take(scheduler, len(expected)) == [[step] for step in expected]


def test_texts_on_two_sides_of_a_switch_share_no_step():
    scheduler, _ = started([2, 7, 2], stacks=True, switches=Switches([6]))
    assert take(scheduler, 6)[3:] == [[(2, 1)], [(7, 1)], [(2, 1)]]


def test_each_bank_has_its_own_steps():
    scheduler, _ = started([1, 2, 1, 2], banks=2, stacks=True)
    assert (take(scheduler, 1, 0), take(scheduler, 1, 1)) == ([[(0, 1), (0, 1)]], [[(0, 2)]])
