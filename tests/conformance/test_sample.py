import random
from functools import partial

from tests.conformance.run import all_cases, check
from tests.sweeps import some


def test_a_sample_of_onnx_operator_tests_splits_correctly():
    outcomes = [check(case, partial(some, count=6)) for case in random.Random(0).sample(all_cases(), 40)]
    assert [failure for outcome in outcomes for failure in outcome.failures] == []
    assert sum(outcome.runs for outcome in outcomes) > 100
