"""The loop that generates. Every process runs it alike, and so all know every token."""

import math
import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from specc.bundle.ports import take, tensor_named, unit_of
from specc.bundle.read import DTYPES
from specc.generate.cache import AppendedCache, Cache, CacheInPlace
from specc.generate.candidates import Logits, PendingSample
from specc.generate.interface import Interface, Variant
from specc.generate.ranks import load_ranks
from specc.generate.request import Request
from specc.generate.sampler import TokenSampler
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
    sampler: TokenSampler
    padding: int = 0
    cached: int = 0


class _Part(NamedTuple):
    """Rows that run together. `samples` are for the rows of each call whose logits are still to be used."""

    rows: list[_Row]
    cache: Cache
    samples: list[tuple[list[_Row], PendingSample]]


class Loop:
    """All processes make one at the same point, and call `generate` with the same requests."""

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
        self._places: dict[int, dict[int, tuple[Array, Array]]] = {}  # by the size of the batch

    def generate(self, requests: Sequence[Request], is_stopped: Callable[[], bool] = bool) -> Iterator[Choice]:
        """`is_stopped` is asked once a token, and if it holds in any process the loop ends in all."""
        job, variants = self._backend.job, self._interface.variants_for(len(requests))
        job.agree("their prompts or options", repr(requests))
        waiting: deque[_Part] = deque()
        batches = deque(self._batches(requests, variants[-1], job.broadcast(secrets.randbits(63), 0)))
        try:
            while waiting or batches:
                # While one part's tokens are on their way back to the first stage, that stage runs the other parts.
                with job.abort_on_error():
                    while batches and len(waiting) < self._stages:
                        waiting.append(self._prefill(batches.popleft(), variants, is_stopped()))
                    samples, waiting[0].samples[:] = list(waiting[0].samples), []
                    stops = [sample.wait() for _, sample in samples]
                yield from [choice for rows, sample in samples for choice in _chosen(rows, sample, requests)]
                if any(stops):
                    return
                part = waiting.popleft()
                if any(row.left for row in part.rows):
                    with job.abort_on_error():
                        part.samples.append((part.rows, self._step(part, variants[-1], is_stopped)))
                    waiting.append(part)
                del part  # a finished part's cache must be free before the next part makes its own
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):  # which may have come in this process alone
                _settle(waiting)

    def _step(self, part: _Part, variant: Variant, is_stopped: Callable[[], bool]) -> PendingSample:
        """Runs one token of each row, and keeps no output but through the sample."""
        return self._sample(self._call(part.rows, part.cache, variant, 1), part.rows, is_stopped())

    def _batches(self, requests: Sequence[Request], step: Variant, seed: int) -> Iterator[list[_Row]]:
        """Yields a batch for each stage, or as many as a fixed size needs. `seed` is for requests that have none."""
        vocabulary = self._interface.vocabulary
        rows = [
            _Row(n, list(it.prompt), it.new_tokens, TokenSampler(it.config, it.prompt, vocabulary, seed, n))
            for n, it in enumerate(requests)
        ]
        size = step.batch or self._unit * math.ceil(len(rows) / self._unit / self._stages)
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            missing = size - len(batch) if step.batch else -len(batch) % self._unit
            yield batch + [_Row(None, list(batch[-1].slots), 0, batch[-1].sampler) for _ in range(missing)]

    def _prefill(self, rows: list[_Row], variants: Sequence[Variant], flag: bool) -> _Part:
        if self._decoder.span:
            cache = AppendedCache(self._interface, self._programs, variants, len(rows))
            return _Part(rows, cache, [(rows, self._sample(_extend(rows, cache), rows, flag))])
        longest = max(len(row.slots) for row in rows)
        if self._interface.takes_left_padding and not self._is_shared:
            for row in rows:
                row.padding = longest - len(row.slots)
                row.slots[:0] = [0] * row.padding
        kind, slots = CacheInPlace if self._is_in_place else Cache, longest + max(row.left for row in rows)
        part = _Part(
            rows, kind(self._interface, self._programs, variants[-1], len(rows), slots if self._is_shared else None), []
        )
        count = len(rows) // self._unit if self._is_in_place and self._is_dealt and not variants[-1].batch else 1
        for number in range(count):
            group = rows[number::count]
            values = self._read_prompts(group, part.cache, variants, number if count > 1 else None)
            part.samples.append((group, self._sample(values, group, flag)))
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

    def _sample(self, values: Any, rows: Sequence[_Row], flag: bool) -> PendingSample:
        """Starts to choose a token for each row that has read all its text."""
        if len(rows) not in self._places:
            self._places[len(rows)] = self._logit_places(len(rows))
        places = self._places[len(rows)]
        pieces = [partial(self._logits, own, *places[rank]) if rank in places else None for rank, own in values.items()]
        due = {index: row.sampler for index, row in enumerate(rows) if row.left and row.cached == len(row.slots)}
        return PendingSample(self._backend.job, pieces, due, self._interface.vocabulary, flag)

    def _logits(self, own: Any, rows: Array, ids: Array, count: int) -> Logits:
        """Fetches a rank's logits. Only the best leave the device, where a package has ranked `count` or more."""
        runner, decoder = self._backend.runner, self._decoder
        if decoder.best_scores in own and min(count, len(ids)) <= (runner.shape(own[decoder.best_scores]) or [0])[-1]:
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


def _chosen(rows: Sequence[_Row], sample: PendingSample, requests: Sequence[Request]) -> Iterator[Choice]:
    for index, token in sample.choose().items():
        row = rows[index]
        assert row.prompt is not None
        row.slots.append(token)
        row.left = 0 if token in requests[row.prompt].end_tokens else row.left - 1
        yield Choice(row.prompt, token, not row.left)


def _settle(parts: Iterable[_Part]) -> None:
    """Completes the exchanges under way, so that the job can go on to something else."""
    for _, sample in (entry for part in parts for entry in part.samples):
        sample.wait()
