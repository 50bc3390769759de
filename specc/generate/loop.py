"""The loop that generates. Every process runs it alike, and so all know every token."""

import math
import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from specc.bundle.ports import take, tensor_named, unit_of
from specc.bundle.read import DTYPES
from specc.generate.cache import AppendedCache, Cache, CacheInPlace
from specc.generate.interface import Interface, Variant
from specc.generate.ranks import load_ranks
from specc.generate.request import Request
from specc.generate.sampling import Ballot, Logits
from specc.ir.constant import Array
from specc.runtime.backend import Backend

_CHUNK = 128  # tokens of a prompt in one call, whose activations then stay in the processor's caches


class Choice(NamedTuple):
    prompt: int
    token: int
    is_last: bool


@dataclass(eq=False)
class _Row:
    """A prompt and what follows it, in the order of the cache's slots."""

    prompt: int | None  # `None` for a row that only fills a batch
    slots: list[int]
    left: int  # tokens still to be chosen
    random: np.random.Generator
    padding: int = 0
    cached: int = 0


class _Part(NamedTuple):
    """Rows that run together. `ballots` are for the rows of each call whose logits are still to be used."""

    rows: list[_Row]
    cache: Cache
    ballots: list[tuple[list[_Row], Ballot]]


class Loop:
    """All processes make one at the same point, and call `generate` with the same request."""

    def __init__(self, interface: Interface, backend: Backend[Any], fuses: bool, longest: int) -> None:
        self._interface, self._backend, self._decoder = interface, backend, interface.decoder
        self._programs, self._is_shared = load_ranks(interface, backend, fuses, longest)
        first, manifest = self._programs[0], interface.manifest
        stays = all(first.stays(first.givers[cache.present], cache.past) for cache in self._decoder.caches)
        self._is_in_place = self._is_shared and stays and backend.runner.bind is not None
        batch = tensor_named(manifest.inputs, self._decoder.tokens).shape[0].symbol
        self._unit = unit_of(manifest, batch)
        parts = (part for cache in self._decoder.caches for part in first.takers[cache.past].values())
        # Whether a batch of one unit is one row on each rank.
        self._is_dealt = all(math.prod(it.pieces for it in chain(*part[:1])) == self._unit for part in parts)
        self._stages = 1 if len(first.ranks) > 1 else 1 + max(rank.stage for rank in manifest.ranks)
        self._inputs = {tensor.name: (DTYPES[tensor.dtype], len(tensor.shape)) for tensor in manifest.inputs}
        self._places = lru_cache(self._logit_places)

    def generate(self, request: Request, is_stopped: Callable[[], bool] = bool) -> Iterator[Choice]:
        """`is_stopped` is asked once a token, and if it holds in any process the loop ends in all."""
        job, variants = self._backend.job, self._interface.variants_for(len(request.prompts))
        job.agree("their prompts or options", repr(request))
        seed = request.sampling.seed
        if seed is None:
            seed = 0 if request.sampling.top_k == 1 else job.broadcast(secrets.randbits(63), 0)
        waiting: deque[_Part] = deque()
        batches = deque(self._batches(request, variants[-1], seed))
        try:
            while waiting or batches:
                # While one part's tokens are on their way back to the first stage, that stage runs the other parts.
                with job.abort_on_error():
                    while batches and len(waiting) < self._stages:
                        waiting.append(self._prefill(batches.popleft(), variants, request, is_stopped()))
                    ballots, waiting[0].ballots[:] = list(waiting[0].ballots), []
                    stops = [ballot.wait() for _, ballot in ballots]
                yield from [choice for rows, ballot in ballots for choice in _chosen(rows, ballot, request)]
                if any(stops):
                    return
                part = waiting.popleft()
                if any(row.left for row in part.rows):
                    with job.abort_on_error():
                        part.ballots.append((part.rows, self._step(part, variants[-1], request, is_stopped)))
                    waiting.append(part)
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):  # which may have come in this process alone
                _settle(waiting)

    def _step(self, part: _Part, variant: Variant, request: Request, is_stopped: Callable[[], bool]) -> Ballot:
        """Its outputs end here, so that the next token gets the same buffers."""
        return self._ballot(self._call(part.rows, part.cache, variant, 1), len(part.rows), request, is_stopped())

    def _batches(self, request: Request, step: Variant, seed: int) -> Iterator[list[_Row]]:
        """One for each stage, or as many as a fixed batch size needs."""
        count = len(request.prompts)
        size = step.batch or self._unit * math.ceil(count / self._unit / self._stages)
        for start in range(0, count, size):
            numbers = range(start, min(start + size, count))
            rows = [
                _Row(n, list(request.prompts[n]), request.new_tokens, np.random.default_rng([seed, n])) for n in numbers
            ]
            missing = size - len(rows) if step.batch else -len(rows) % self._unit
            yield rows + [_Row(None, list(rows[-1].slots), 0, rows[-1].random) for _ in range(missing)]

    def _prefill(self, rows: list[_Row], variants: Sequence[Variant], request: Request, flag: bool) -> _Part:
        if self._decoder.span:
            cache = AppendedCache(self._interface, self._programs, variants, len(rows))
            return _Part(rows, cache, [(rows, self._ballot(_extend(rows, cache), len(rows), request, flag))])
        longest = max(len(row.slots) for row in rows)
        if self._interface.takes_left_padding and not self._is_shared:
            for row in rows:
                row.padding = longest - len(row.slots)
                row.slots[:0] = [0] * row.padding
        kind, slots = CacheInPlace if self._is_in_place else Cache, longest + request.new_tokens
        part = _Part(
            rows, kind(self._interface, self._programs, variants[-1], len(rows), slots if self._is_shared else None), []
        )
        count = len(rows) // self._unit if self._is_in_place and self._is_dealt and not variants[-1].batch else 1
        for number in range(count):
            group = rows[number::count]
            values = self._read_prompts(group, part.cache, variants, number if count > 1 else None)
            part.ballots.append((group, self._ballot(values, len(group), request, flag)))
        return part

    def _read_prompts(self, rows: list[_Row], cache: Cache, variants: Sequence[Variant], group: int | None) -> Any:
        """Rows of unequal length run to the end of the longest, where the shorter can take back what they wrote
        beyond their own. Elsewhere they run to the end of the shortest, and the rest follows a token at a time."""
        can_take_back = self._is_shared and not any(cache.window for cache in self._decoder.caches)
        end = (max if can_take_back else min)(len(row.slots) for row in rows)
        # GroupQueryAttention adds several tokens to a cache that has some only for a single row.
        counts = self._is_shared or self._decoder.counts_tokens
        chunk = end if counts and (len(rows) > self._unit or not self._is_dealt) else _CHUNK
        while left := end - rows[0].cached:
            variant = next(variant for variant in variants if (variant.new or 1) <= left)
            values = self._call(rows, cache, variant, variant.new or min(left, chunk), group, is_prompt=True)
        for row in (row for row in rows if row.cached > len(row.slots)):
            row.cached = len(row.slots) - 1
        return values

    def _call(
        self,
        rows: Sequence[_Row],
        cache: Cache,
        variant: Variant,
        width: int,
        group: int | None = None,
        is_prompt: bool = False,
    ) -> Any:
        if isinstance(cache, AppendedCache):
            return _extend(rows, cache)
        decoder, total = self._decoder, max(row.cached for row in rows) + width
        news = (row.slots[row.cached : row.cached + width] for row in rows)
        ids = [new + [0] * (width - len(new)) for new in news]
        feeds = {decoder.tokens: np.array(ids, self._inputs[decoder.tokens][0])}
        if decoder.mask:
            mask = feeds[decoder.mask] = np.zeros((len(rows), variant.total or total), self._inputs[decoder.mask][0])
            shift = 0 if self._is_shared else mask.shape[1] - total
            for index, row in enumerate(rows):
                mask[index, shift + row.padding : shift + row.cached + width] = 1
        if decoder.positions:
            dtype, rank = self._inputs[decoder.positions]
            positions = np.maximum(np.array([[row.cached - row.padding] for row in rows]) + np.arange(width), 0)
            feeds[decoder.positions] = (positions if rank == 2 else positions[0]).astype(dtype)
        for row in rows:
            row.cached += width if is_prompt or row.left or not self._is_shared else 0
        return cache.run(variant, feeds, group)

    def _ballot(self, values: Any, batch: int, request: Request, flag: bool) -> Ballot:
        places, top_k = self._places(batch), request.sampling.top_k
        pieces = [self._logits(own, *places[rank], top_k) if rank in places else None for rank, own in values.items()]
        return Ballot(self._backend.job, pieces, batch, request.sampling, self._interface.vocabulary, flag)

    def _logits(self, own: Any, rows: Array, ids: Array, top_k: int | None) -> Logits:
        """Only the best leave the device, where a package has ranked enough of them."""
        runner, decoder = self._backend.runner, self._decoder
        if (
            top_k
            and decoder.best_scores in own
            and min(top_k, len(ids)) <= (runner.shape(own[decoder.best_scores]) or [0])[-1]
        ):
            scores, ids = runner.to_host(own[decoder.best_scores]), ids[runner.to_host(own[decoder.best_places])]
        else:
            scores = runner.to_host(own[decoder.logits])
        scores = (scores[:, -1] if scores.ndim == 3 else scores).astype(np.float32, copy=False)
        return Logits(rows, np.broadcast_to(ids, scores.shape), scores)

    def _logit_places(self, batch: int) -> dict[int, tuple[Array, Array]]:
        """The rows and ids that each rank has logits for. Of replicas, only the first counts."""
        name, places = self._decoder.logits, {}
        for part, rank in {
            part: rank for rank, part in sorted(self._programs[0].givers[name].items(), reverse=True)
        }.items():
            places[rank] = (
                take(name, np.arange(batch), part[:1]),
                take(name, np.arange(self._interface.vocabulary), part[-1:]),
            )
        return places


def _extend(rows: Sequence[_Row], cache: AppendedCache) -> Any:
    news = [row.slots[row.cached :] if row.left else [] for row in rows]
    for row in rows:
        row.cached = len(row.slots)
    return cache.extend(news)


def _chosen(rows: Sequence[_Row], ballot: Ballot, request: Request) -> Iterator[Choice]:
    draws = {index: row.random.random() for index, row in enumerate(rows) if row.left and row.cached == len(row.slots)}
    for index, token in ballot.choose(draws).items():
        row = rows[index]
        assert row.prompt is not None
        row.slots.append(token)
        row.left = 0 if token in request.end_tokens else row.left - 1
        yield Choice(row.prompt, token, not row.left)


def _settle(parts: Iterable[_Part]) -> None:
    """Completes the exchanges under way, so that the job can go on to something else."""
    for _, ballot in (entry for part in parts for entry in part.ballots):
        ballot.wait()
