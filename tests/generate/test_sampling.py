"""The ranks' candidates give the token that all logits together would."""

import numpy as np
import pytest
import scipy.stats

from specc.errors import SpeccError
from specc.generate.candidates import Logits, PendingSample
from specc.generate.config import GenerationConfig
from specc.generate.sampler import TokenSampler, gumbel
from specc.runtime.backends.local import LocalJob

SCORES = np.random.default_rng(0).normal(0, 2, 3000).astype(np.float32)
COARSE = SCORES.round()  # with hundreds of ties


def choose(scores, *configs, ranks=3):
    """Row n has the nth config, and the first draw of the seeds (0, n). A rank gives no more logits than it must."""

    def piece(ids):
        def fetch(count):
            best = np.tile(ids[np.argsort(-np.nan_to_num(scores[ids], nan=np.inf), kind="stable")[:count]], (rows, 1))
            return Logits(np.arange(rows), best, scores[best])

        return fetch

    rows = len(configs)
    samplers = {row: TokenSampler(config, [0], len(scores), 0, row) for row, config in enumerate(configs)}
    pieces = list(map(piece, np.array_split(np.arange(len(scores)), ranks)))
    sample = PendingSample(LocalJob(), pieces, samplers, len(scores), False)
    sample.wait()
    return list(sample.choose().values())


def drawing(**settings):
    return GenerationConfig(do_sample=True, **settings)


def from_all_scores(scores, config, row):
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] >= scores[order[config.top_k - 1]]]
    weights = np.exp(scores[order].astype(np.float64) / config.temperature)
    weights = weights[np.cumsum(weights) - weights < config.top_p * weights.sum()]
    weights = weights[weights >= config.min_p * weights[0]]
    noise = gumbel(np.random.default_rng([0, row]).bit_generator.random_raw(), order[: len(weights)])
    return order[(np.log(weights) + noise).argmax() if config.do_sample else 0]


CONFIGS = [
    GenerationConfig(),
    drawing(),
    drawing(top_k=0),
    drawing(temperature=0.5, top_k=40),
    drawing(temperature=3, top_k=0, top_p=0.9),
    drawing(temperature=0.8, top_k=200, top_p=0.5),
    drawing(temperature=9, top_k=63),
    drawing(temperature=2, top_k=0, min_p=0.05),
]


@pytest.mark.parametrize("scores", [SCORES, COARSE], ids=["distinct", "tied"])
@pytest.mark.parametrize("configs", [*([config] * 40 for config in CONFIGS), CONFIGS * 5])
def test_each_row_draws_by_its_own_settings(scores, configs):
    assert choose(scores, *configs) == [from_all_scores(scores, config, row) for row, config in enumerate(configs)]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.75}, {0, 1, 2}),
        ({"top_p": 0}, {0}),
        ({"top_k": 3, "top_p": 0.75}, {0, 1}),  # which have 0.7 of the 0.85 that top-k leaves
        ({"min_p": 0.35}, {0, 1, 2}),
        ({"typical_p": 0.25}, {1}),  # the entropy is 1.39, and the surprises are 0.92, 1.20, 1.90, 2.30 and 3.00
        ({"epsilon_cutoff": 0.12}, {0, 1, 2}),
        ({"epsilon_cutoff": 0.9}, {0}),
        ({"eta_cutoff": 0.12}, {0, 1, 2, 3}),  # the root of 0.12 times e to the -1.39 is 0.086
        ({"temperature": 1e-320, "top_k": 0}, {0}),
    ],
    ids=str,
)
def test_which_tokens_can_be_drawn(settings, kept):
    assert set(choose(np.log(np.float32([0.4, 0.3, 0.15, 0.1, 0.05])), *[drawing(**settings)] * 100)) == kept


@pytest.mark.parametrize("config", [drawing(top_k=0, temperature=0.7), drawing(top_k=0, temperature=2), drawing()])
def test_tokens_are_drawn_as_often_as_they_are_likely(config):
    scores = np.log(np.float32([0.1, 0.4, 0.3, 0.15, 0.05]))
    chances = np.exp(scores.astype(np.float64) / config.temperature)
    counts = np.bincount(choose(scores, *[config] * 3000))
    assert scipy.stats.chisquare(counts, 3000 * chances / chances.sum()).pvalue > 0.01


@pytest.mark.parametrize("config", [drawing(top_k=0), drawing(top_k=0, top_p=0.95)])
def test_rounding_seldom_changes_a_draw_among_many_tokens(config):
    scores, rounding = np.random.default_rng(0).normal(0, [[1], [1e-4]], (2, 20_000)).astype(np.float32)
    assert choose(scores, *[config] * 20) == choose(scores + rounding, *[config] * 20)


def test_a_tie_goes_to_the_lowest_id():
    assert choose(np.float32([0, 7, 1, 7, 7, 2]), GenerationConfig()) == [1]


@pytest.mark.parametrize("config", [GenerationConfig(), drawing(top_k=2), drawing(top_k=0)])
def test_nan_is_no_token(config):
    (fault,) = choose(np.float32([0, 7, 1, np.nan, 3, 2]), config)
    assert isinstance(fault, SpeccError) and "best logit is nan" in fault.message


@pytest.mark.parametrize("config", [GenerationConfig(), drawing(top_k=0)])
def test_forbidden_tokens_are_never_chosen(config):
    assert choose(SCORES, config._replace(suppress_tokens=range(1, 3000))) == [0]
    fault, token = choose(SCORES, config._replace(suppress_tokens=range(3000)), GenerationConfig())
    assert "forbid every one" in fault.message and token == SCORES.argmax()
