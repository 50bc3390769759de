"""Sweeps over many cases, of which a default run takes a seeded sample."""

import random

from hypothesis import settings


def some(cases, count):
    """All of them under `--hypothesis-profile explore`."""
    cases = list(cases)
    return random.Random(0).sample(cases, count) if settings.default.derandomize else cases
