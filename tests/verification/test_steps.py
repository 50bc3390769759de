"""How the logits of a decoder's steps are judged."""

import numpy as np
import pytest

from specc.verification.compare import DifferenceError
from specc.verification.equal import Gap
from specc.verification.steps import Expected, judge_steps


def judge(error, moved):
    return judge_steps({5: (Gap(error, "off"), 0)}, {5: Expected(np.ones(3), moved)}, "logits", is_strict=False)


def test_a_small_error_that_rounding_explains_is_unproved():
    assert judge(0.009, moved=0.001) == [
        "the logits differ at 1 of 1 positions, as far as the source's own do in steps"
    ]


@pytest.mark.parametrize(("error", "moved"), [(0.011, 0.001), (0.11, 0.1)])
def test_an_error_beyond_ten_roundings_or_a_tenth_of_the_logits_is_a_difference(error, moved):
    with pytest.raises(DifferenceError, match="differs on rank 0 after 5 tokens"):
        judge(error, moved)
