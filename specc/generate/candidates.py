"""Sampling from logits that are split among ranks, which exchange only their best candidates."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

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
    ids: Array | Sequence[Array]
    scores: Array


# Gives a rank's logits: for each row at least that many of the best, or all that the rank has.
FetchLogits = Callable[[int], Logits]


class PendingSample:
    """The exchange of candidates for one step, which starts at once.

    `pieces` has an entry for each rank of this process, which is `None` where the rank has no logits. `samplers` has
    the rows that get a token, or with `None` all their logits. `flag` travels along, for the ranks to agree on
    something at no cost.

    Each rank sends a table with a line for each row that gets a token: the best scores, their ids, the weight of all
    the rank's scores relative to its best, and the flag. Whole rows of logits travel apart from it.
    """

    def __init__(
        self,
        job: Job,
        pieces: Sequence[FetchLogits | None],
        samplers: Mapping[int, TokenSampler | None],
        vocabulary: int,
        flag: bool,
    ) -> None:
        self._job, self._pieces, self._vocabulary, self._flag = job, pieces, vocabulary, flag
        self._samplers = {row: sampler for row, sampler in samplers.items() if sampler}  # that have not yet chosen
        self._whole_rows = [row for row, sampler in samplers.items() if not sampler]
        self._finish_whole = self._start_whole() if self._whole_rows else None
        self._start(max((sampler.candidates for sampler in self._samplers.values()), default=1))

    def wait(self) -> bool:
        """Completes the exchange, and tells whether any process raised its flag."""
        if self._finish_whole:
            self._whole, self._finish_whole = self._finish_whole().max((0, 1)), None
        tables = self._finish()
        self._tables = tables.reshape(-1, *tables.shape[2:]).transpose(1, 2, 0)  # [line, column, rank]
        return any(self._tables[0, -1].tolist())

    def choose(self) -> dict[int, int | Array | SpeccError]:
        """Returns each row's token, logits or fault after `wait`, and tells the samplers. It may exchange more."""
        chosen: dict[int, int | Array | SpeccError] = {
            row: fault_of(self._whole[line].max()) or self._whole[line] for line, row in enumerate(self._whole_rows)
        }
        while True:
            for table, (row, sampler) in zip(self._tables, self._samplers.items(), strict=False):
                if (found := self._token(table, sampler)) is not None:
                    chosen[row] = found
                if isinstance(found, int):
                    sampler.append(found)
            self._samplers = {row: sampler for row, sampler in self._samplers.items() if row not in chosen}
            if not self._samplers:
                break
            self._start(min(self._count * _WIDENING, self._vocabulary))
            self.wait()
        self._pieces = ()  # so that the next step can reuse the logits' buffers
        return dict(sorted(chosen.items()))

    def _start(self, count: int) -> None:
        tables = np.full((len(self._pieces), max(len(self._samplers), 1), 2 * count + 2), -np.inf)
        tables[..., -2:] = 0, self._flag
        adjusted = {row for row, sampler in self._samplers.items() if sampler.adjusts}
        needs_all = adjusted or any(sampler.needs_total for sampler in self._samplers.values())
        for table, fetch in zip(tables, self._pieces, strict=True):
            lines = dict(zip(self._samplers, table, strict=False))
            for row, ids, scores in _rows(fetch, self._vocabulary if needs_all else count, lines):
                sampler = self._samplers[row]
                _fill(lines[row], ids, sampler.adjust(ids, scores) if row in adjusted else scores, sampler)
        self._count, self._finish = count, self._job.start_gather(tables)

    def _start_whole(self) -> Callable[[], Array]:
        """Sends all of each rank's logits, in their places."""
        tables = np.full((len(self._pieces), len(self._whole_rows), self._vocabulary), -np.inf, np.float32)
        for table, fetch in zip(tables, self._pieces, strict=True):
            lines = dict(zip(self._whole_rows, table, strict=True))
            for row, ids, scores in _rows(fetch, self._vocabulary, lines):
                lines[row][ids] = scores
        return self._job.start_gather(tables)

    def _token(self, table: Array, sampler: TokenSampler) -> int | SpeccError | None:
        count = self._count
        if count == 1:  # each NumPy call is a measurable part of a small model's token
            best, tokens = table[:2].tolist()
            top = math.nan if any(map(math.isnan, best)) else max(best)
            return fault_of(top) or int(min(token for score, token in zip(best, tokens, strict=True) if score == top))
        scores, ids = table[:count].ravel(), table[count:-2].ravel()
        top, order = scores.max(), np.lexsort((ids, -scores))[:count]
        if fault := fault_of(top):
            return fault
        is_all = count == self._vocabulary or scores[order[-1]] == -np.inf
        # Unless all were sent, a score that ties with the last may have equals that were not.
        order = order[scores[order] > (-np.inf if is_all else scores[order[-1]])]
        total = (table[-2] * sampler.weights(table[:count].max(0), top)).sum() if sampler.needs_total else math.nan
        index = sampler.choose(ids[order], scores[order], is_all, total) if len(order) else None
        return None if index is None else int(ids[order[index]])


def _rows(fetch: FetchLogits | None, count: int, wanted: Collection[int]) -> Iterator[tuple[int, Array, Array]]:
    """Yields those of the wanted rows that a rank has, each with its ids and their scores."""
    if fetch and wanted and (logits := fetch(count)).scores.size:
        yield from (it for it in zip(logits.rows.tolist(), logits.ids, logits.scores, strict=True) if it[0] in wanted)


def _fill(line: Array, ids: Array, scores: Array, sampler: TokenSampler) -> None:
    """Writes one rank's candidates for one row."""
    count = len(line) // 2 - 1
    if sampler.draws_from_all and not fault_of(scores.max()):
        scores = sampler.with_noise(ids, scores)
    if count == 1:
        line[0], line[1] = scores[index := scores.argmax()], ids[index]
        return
    best = scores.argpartition(-min(count, len(ids)))[-count:]
    line[: len(best)], line[count : count + len(best)] = scores[best], ids[best]
    if sampler.needs_total and math.isfinite(top := scores[best].max()):
        line[-2] = sampler.weights(scores, top).sum()


def fault_of(top: float) -> SpeccError | None:
    """Says why no token can be chosen, given the best logit, if that is so."""
    if top == -math.inf:
        return SpeccError("no token can follow: the model or its settings forbid every one")
    if not math.isfinite(top) or top == _SATURATED:
        return SpeccError(f"the model's best logit is {top}", "it may overflow its type; `specc verify` can tell")
    return None
