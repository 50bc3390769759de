"""Sampling from logits that are split among ranks, which exchange only their best candidates."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specc.errors import SpeccError
from specc.generate.sampler import TokenSampler
from specc.runtime.backend import Job
from specc.source.constant import Array

_WIDENING = 16

_SATURATED = float(np.finfo(np.float16).max)  # what an overflow gives on a chip that has no infinity


class Logits(NamedTuple):
    """One rank's scores for the last position, and the id of each, as [rows, candidates]."""

    rows: Array
    ids: Array
    scores: Array


# Gives a rank's logits: for each row at least that many of the best, or all that the rank has.
FetchLogits = Callable[[int], Logits]


class PendingSample:
    """The exchange of candidates for one step, which starts at once.

    `pieces` has an entry for each rank of this process, which is `None` where the rank has no logits. `samplers` has
    the rows that get a token, or with `None` all their logits. `flag` travels along, for the ranks to agree on
    something at no cost.

    Each rank sends a table with a line for each of those rows: the best scores, their ids, the weight of all the
    rank's scores relative to its best, and the flag.
    """

    def __init__(
        self,
        job: Job,
        pieces: Sequence[FetchLogits | None],
        samplers: Mapping[int, TokenSampler | None],
        vocabulary: int,
        flag: bool,
    ) -> None:
        self._job, self._pieces, self._samplers, self._vocabulary, self._flag = job, pieces, samplers, vocabulary, flag
        self._start(max((it.candidates if it else vocabulary for it in samplers.values()), default=1))

    def wait(self) -> bool:
        """Completes the exchange, and tells whether any process raised its flag."""
        tables = self._finish()
        self._tables = tables.reshape(-1, *tables.shape[2:]).transpose(1, 2, 0)  # [line, column, rank]
        return any(self._tables[0, -1].tolist())

    def choose(self) -> dict[int, int | Array]:
        """Returns each row's token or logits after `wait`, and tells the samplers. It may exchange more candidates."""
        chosen: dict[int, Any] = {}
        while True:
            for table, (row, sampler) in zip(self._tables, self._samplers.items(), strict=False):
                if (
                    row not in chosen
                    and (found := self._token(table, sampler) if sampler else self._all(table)) is not None
                ):
                    chosen[row] = found
            if len(chosen) == len(self._samplers):
                break
            self._start(min(self._count * _WIDENING, self._vocabulary))
            self.wait()
        self._pieces = ()  # so that the next step can reuse the logits' buffers
        for row, sampler in self._samplers.items():
            if sampler:
                sampler.append(chosen[row])
        return {row: chosen[row] for row in self._samplers}

    def _start(self, count: int) -> None:
        tables = np.full((len(self._pieces), max(len(self._samplers), 1), 2 * count + 2), -np.inf)
        tables[..., -2:] = 0, self._flag
        adjusted = {row for row, sampler in self._samplers.items() if sampler and sampler.adjusts}
        needs_all = adjusted or any(sampler and sampler.needs_total for sampler in self._samplers.values())
        for table, fetch in zip(tables, self._pieces, strict=True):
            if fetch and (logits := fetch(self._vocabulary if needs_all else count)).scores.size:
                lines = dict(zip(self._samplers, table, strict=False))
                for row, ids, scores in zip(logits.rows.tolist(), logits.ids, logits.scores, strict=True):
                    if row in lines and (sampler := self._samplers[row]) is None:
                        lines[row][ids] = scores
                    elif row in lines and sampler:
                        _fill(lines[row], ids, sampler.adjust(ids, scores) if row in adjusted else scores, sampler)
        self._count, self._finish = count, self._job.start_gather(tables)

    def _all(self, table: Array) -> Array:
        """Returns the logits of a row for which each rank has sent all of its own, in their places."""
        logits: Array = table[: self._vocabulary].max(1).astype(np.float32)
        _checked(logits.max())
        return logits

    def _token(self, table: Array, sampler: TokenSampler) -> int | None:
        count = self._count
        if count == 1:  # each NumPy call is a measurable part of a small model's token
            best, tokens = table[:2].tolist()
            top = _checked(math.nan if any(map(math.isnan, best)) else max(best))
            return int(min(token for score, token in zip(best, tokens, strict=True) if score == top))
        scores, ids = table[:count].ravel(), table[count:-2].ravel()
        top, order = _checked(scores.max()), np.lexsort((ids, -scores))[:count]
        is_all = count == self._vocabulary or scores[order[-1]] == -np.inf
        if not is_all:  # a score that ties with the last may have equals that were not sent
            order = order[scores[order] > scores[order[-1]]]
        total = (table[-2] * sampler.weights(table[:count].max(0), top)).sum() if sampler.needs_total else math.nan
        index = sampler.choose(scores[order], is_all, total) if len(order) else None
        return None if index is None else int(ids[order[index]])


def _fill(line: Array, ids: Array, scores: Array, sampler: TokenSampler) -> None:
    """Writes one rank's candidates for one row."""
    count = len(line) // 2 - 1
    if count == 1:
        line[0], line[1] = scores[index := scores.argmax()], ids[index]
        return
    best = scores.argpartition(-min(count, len(ids)))[-count:]
    line[: len(best)], line[count : count + len(best)] = scores[best], ids[best]
    if sampler.needs_total and math.isfinite(top := scores[best].max()):
        line[-2] = sampler.weights(scores, top).sum()


def _checked(top: float) -> float:
    if top == -math.inf:
        raise SpeccError("no token can follow: the model or its settings forbid every one")
    if not math.isfinite(top) or top == _SATURATED:
        raise SpeccError(f"the model's best logit is {top}", "it may overflow its type; `specc verify` can tell")
    return top
