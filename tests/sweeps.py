"""Sweeps over many cases, of which a default run takes a seeded sample."""

import random

from hypothesis import settings


def some(cases, count):
    """All of them under `--hypothesis-profile explore`."""
    cases = list(cases)
    return random.Random(0).sample(cases, min(count, len(cases))) if settings.default.derandomize else cases


def examples(count):
    """Has Hypothesis draw that many, or 60 times as many under `--hypothesis-profile explore`."""
    return settings(max_examples=count if settings.default.derandomize else 60 * count)
