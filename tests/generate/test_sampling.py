import numpy as np
import pytest

from specc.errors import SpeccError
from specc.generate.sampling import Ballot, Logits, Sampling
from specc.runtime.backends.local import LocalJob

VOCABULARY = 3000
SCORES = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)


def choose(scores, sampling, draw, ranks=3):
    pieces = [
        Logits(np.arange(1), ids[None], scores[None, ids]) for ids in np.array_split(np.arange(len(scores)), ranks)
    ]
    ballot = Ballot(LocalJob(), pieces, 1, sampling, len(scores), False)
    ballot.wait()
    return ballot.choose({0: draw})[0]


def from_all_scores(temperature, top_k, top_p, draw):
    order = np.argsort(-SCORES, kind="stable")[:top_k]
    weights = np.exp(SCORES[order].astype(np.float64) / temperature)
    weights = weights[np.cumsum(weights) - weights < top_p * weights.sum()]
    return order[np.searchsorted(np.cumsum(weights), draw * weights.sum(), "right")]


@pytest.mark.parametrize("settings", [(1.0, None, 1.0), (0.5, 40, 1.0), (3.0, None, 0.9), (0.8, 200, 0.5)], ids=str)
def test_candidates_give_the_token_that_all_scores_would(settings):
    draws = np.linspace(0.001, 0.999, 41)
    assert [choose(SCORES, Sampling(*settings), draw) for draw in draws] == [
        from_all_scores(*settings, draw) for draw in draws
    ]


def test_a_tie_goes_to_the_lowest_id():
    assert choose(np.float32([0, 7, 1, 7, 7, 2]), Sampling(), 0.5) == 1


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(top_k=2), Sampling(top_k=None)])
def test_nan_is_no_token(sampling):
    with pytest.raises(SpeccError, match="best logit is nan"):
        choose(np.float32([0, 7, 1, np.nan, 3, 2]), sampling, 0.5)
