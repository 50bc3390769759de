"""Choosing each row's next token from logits that stay on their ranks. Only the best candidates are exchanged."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from specc.errors import SpeccError, UsageError
from specc.ir.constant import Array
from specc.runtime.backend import Job

_FIRST_CANDIDATES = 64
_WIDENING = 16


class Sampling(NamedTuple):
    """As in transformers: the temperature applies first, then `top_k`, then `top_p`."""

    temperature: float = 1.0
    top_k: int | None = 1
    top_p: float = 1.0
    seed: int | None = None


def sampling_for(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Sampling:
    """Greedy, unless one of the first three is given."""
    checks: Sequence[tuple[str, Any, str, Callable[[Any], bool]]] = (
        ("the temperature", temperature, "0 or more", lambda x: isinstance(x, Real) and 0 <= float(x) < math.inf),
        ("top-k", top_k, "a whole number from 1 up", lambda x: isinstance(x, Integral) and int(x) >= 1),
        ("top-p", top_p, "above 0 and at most 1", lambda x: isinstance(x, Real) and 0 < float(x) <= 1),
        ("the seed", seed, "a whole number from 0 up", lambda x: isinstance(x, Integral) and int(x) >= 0),
    )
    for name, value, allowed, is_allowed in checks:
        if value is not None and not is_allowed(value):
            raise UsageError(f"{name} must be {allowed}, not {value!r}")
    if temperature == 0 or (temperature, top_k, top_p) == (None, None, None):
        return Sampling()
    return Sampling(float(temperature or 1), top_k and int(top_k), float(top_p or 1), seed and int(seed))


class Logits(NamedTuple):
    """One rank's scores for the last position, and the id of each, as [rows, candidates]."""

    rows: Array
    ids: Array
    scores: Array


class Ballot:
    """One exchange of candidates, which starts at once. Each process has a piece for each rank, or `None`.

    A table has a row for each row of the batch: the best scores, their ids, and the logarithm of all scores' weight.
    `flag` travels along, for the ranks to agree on something at no cost.
    """

    def __init__(
        self, job: Job, pieces: Sequence[Logits | None], batch: int, sampling: Sampling, vocabulary: int, flag: bool
    ) -> None:
        self._job, self._pieces, self._batch, self._sampling, self._flag = job, pieces, batch, sampling, flag
        self._most = min(sampling.top_k or vocabulary, vocabulary)
        self._start(self._most if sampling.top_k else min(_FIRST_CANDIDATES, vocabulary))

    def wait(self) -> bool:
        """Tells whether any process raised its flag."""
        tables = self._finish()
        self._tables = tables.reshape(-1, *tables.shape[2:]).transpose(1, 2, 0)  # [row, column, rank]
        return any(self._tables[0, -1].tolist())

    def choose(self, draws: Mapping[int, float]) -> dict[int, int]:
        """A token for each of these rows, from its uniform draw. Where the candidates are too few, more are fetched."""
        chosen = {row: self._token(self._tables[row], draw) for row, draw in draws.items()}
        if None in chosen.values():
            self._start(min(self._count * _WIDENING, self._most))
            self.wait()
            return self.choose(draws)
        return {row: token for row, token in chosen.items() if token is not None}

    def _start(self, count: int) -> None:
        tables = np.full((len(self._pieces), self._batch, 2 * count + 2), -np.inf)
        tables[..., -1] = self._flag
        for table, piece in zip(tables, self._pieces, strict=True):
            if piece and piece.scores.size:
                self._fill(table, piece, count)
        self._count, self._finish = count, self._job.start_gather(tables)

    def _fill(self, table: Array, piece: Logits, count: int) -> None:
        rows, ids, scores = piece
        if count == 1:  # each NumPy call is a measurable part of a small model's token
            for row, own, tokens in zip(rows.tolist(), scores, ids, strict=True):
                table[row, 0], table[row, 1] = own[index := own.argmax()], tokens[index]
            return
        best = scores.argpartition(-min(count, ids.shape[1]), 1)[:, -count:]
        table[rows, : best.shape[1]] = np.take_along_axis(scores, best, 1)
        table[rows, count : count + best.shape[1]] = np.take_along_axis(ids, best, 1)
        if not self._sampling.top_k:
            top = scores.max(1, keepdims=True).clip(np.finfo(scores.dtype).min)
            with np.errstate(all="ignore"):
                weight = np.exp((scores - top).astype(np.float64) / self._sampling.temperature).sum(1)
                table[rows, -2] = top[:, 0].astype(np.float64) / self._sampling.temperature + np.log(weight)

    def _token(self, table: Array, draw: float) -> int | None:
        count, (temperature, _, top_p, _) = self._count, self._sampling
        if count == 1:
            best, tokens = table[:2].tolist()
            top = _checked(math.nan if any(map(math.isnan, best)) else max(best))
            return int(min(token for score, token in zip(best, tokens, strict=True) if score == top))
        scores, ids = table[:count].ravel(), table[count:-2].ravel()
        top, order = _checked(scores.max()), np.lexsort((ids, -scores))[:count]
        weights = np.exp((scores[order] - top) / temperature).cumsum()
        is_complete = count == self._most
        whole = weights[-1] if is_complete else np.exp(table[-2] - top / temperature).sum()
        last = np.searchsorted(weights, top_p * whole)
        if top_p < 1 and last == count:
            return None
        index = np.searchsorted(weights, draw * (weights[last] if top_p < 1 else whole), "right")
        return int(ids[order[index]]) if index < count else None


def _checked(top: float) -> float:
    if not math.isfinite(top):
        raise SpeccError(f"the model's best logit is {top}", "it may overflow its type; `specc verify` can tell")
    return top
