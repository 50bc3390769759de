"""Beam search over a table of logits. The answers are those of transformers 5 with the same table as its model."""

import numpy as np
import pytest

import specc
from specc.generate.beams import Beams

# The logits of the next token, by the text's length and its last token.
TABLE = 2 * np.sin(np.arange(13 * 12 * 12, dtype=np.float64).reshape(13, 12, 12) ** 2)
TABLE -= np.log(np.exp(TABLE).sum(-1, keepdims=True))
ANSWERS = [
    ((3, 10, [1], 1.0, False), [3, 2, 4, 8, 9, 11, 3, 7, 9, 6]),
    ((3, 10, [1], 1.0, True), [3, 2, 4, 8, 9, 11, 3, 7, 9, 6]),
    ((3, 10, [1], 0.0, False), [3, 6, 1]),
    ((2, 10, [1, 4], 2.0, False), [3, 2, 4]),
    ((2, 10, [1, 4], 2.0, True), [3, 2, 4]),
    ((2, 10, [1, 4], 2.0, "never"), [3, 2, 3, 3, 10, 0, 9, 5, 10, 8]),
    ((4, 10, [2, 5], -1.0, "never"), [2]),
    ((4, 3, [], 1.0, False), [2, 9, 3]),
]


@pytest.mark.parametrize(("settings", "answer"), ANSWERS)
def test_the_best_answer_is_that_of_transformers(settings, answer):
    beams = Beams([0, 3], *settings)
    while not beams.is_done:
        before = beams.running
        beams.advance(np.array([TABLE[len(text), text[-1]] for text in before]))
        assert [text[:-1] for text in beams.running] == [before[parent] for parent in beams.parents]
    assert beams.best == answer


def test_a_forced_token_leaves_one_beam():
    beams = Beams([0], 3, 5, [2])
    beams.advance(np.array([[-np.inf, 0, -np.inf]]))
    assert beams.running == [[0, 1]]


@pytest.mark.parametrize(("value", "said"), [(np.nan, "NaN"), (-np.inf, "forbid every one")])
def test_logits_that_allow_no_choice_are_refused(value, said):
    with pytest.raises(specc.SpeccError, match=said):
        Beams([0], 2, 5, [2]).advance(np.full((1, 4), value))
