"""What all runners share: the feeds of a step, and the way to its logits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from specc.bundle.decoder_feeds import cache_shape, embedding_feeds
from specc.bundle.ports import Part, take, tensor_named
from specc.bundle.read import DTYPES
from specc.generate.candidates import FetchLogits, Logits
from specc.generate.load import LoadedDecoder
from specc.generate.runners.encoder import WHOLE, EncodedRow, EncoderRunner
from specc.generate.scheduler import Limits, Step
from specc.generate.slots import SlotCopy, TextInputs, TokenSequence
from specc.runtime.executor import RankValues
from specc.runtime.loaded import LoadedProgram, first_holders
from specc.runtime.state import ShardedState
from specc.source.constant import Array

# For each rank of this process, what fetches its logits, or `None` if it has none that count.
RankLogits = Sequence[FetchLogits | None]


class Runner(ABC):
    """Where the decoder needs more rows than may hold different texts, a step's rows are repeated to fill them."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        self._backend, self._interface, self._programs = decoder.backend, decoder.interface, decoder.programs
        self._variants, first = decoder.interface.variants_for(1), decoder.programs[0]
        self._manifest, self._decoder = first.manifest, first.manifest.decoder
        self._batch = self._variants[-1].batch or decoder.interface.row_unit  # the rows of one place
        self._logit_places: dict[tuple[int, bool], dict[int, tuple[Array, Array]]] = {}
        stages = 1 if len(first.ranks) > 1 else 1 + max(rank.stage for rank in first.manifest.ranks)
        self._appended = [cache for cache in self._decoder.caches if not cache.is_replaced]
        self._replaced = [cache for cache in self._decoder.caches if cache.is_replaced]
        self._encoder = decoder.encoder and EncoderRunner(decoder.interface, decoder.encoder)
        self._encoded: dict[tuple[int, int, int], TextInputs] = {}  # for each slot, what its encodings were made of
        is_step = bool(self._decoder.span)
        limits = Limits(
            decoder.longest, decoder.chunk, banks=stages, switches=decoder.switches, reuses=not decoder.pools_tokens
        )
        self.limits, self.slots = limits._replace(knows_length=is_step, rewinds=is_step and not self._replaced), slots

    def run(self, step: Step, of_replicas: bool = False) -> RankLogits:
        """Reads the step's new tokens into its slots.

        Of ranks that have the same logits only the first gives them, unless those `of_replicas` are wanted.
        """
        values = self._call(step)
        if step.due:
            self._backend.runner.wait()
        if (key := (self._batch * len(step.places), of_replicas)) not in self._logit_places:
            self._logit_places[key] = self._places_of_logits(*key)
        places = self._logit_places[key]
        return [partial(self._logits, own, *places[it]) if it in places else None for it, own in values.items()]

    @abstractmethod
    def _call(self, step: Step) -> RankValues[Any]:
        """Returns the ranks' outputs."""

    def _feeds(self, step: Step, width: int) -> dict[str, Array]:
        """Returns the tokens, the span and any embeddings of a decoder that is the step."""
        copies, decoder = self._batch // self.limits.lanes, self._decoder
        tokens = np.array([new + [0] * (width - len(new)) for new in step.new] * copies, self._dtypes[decoder.tokens])
        lines = [
            (cached, len(new), len(row.tokens) if row else 0, self._encoded_length(row))
            for cached, new, row in zip(step.cached, step.new, step.rows, strict=True)
        ]
        span = np.array([line[: self._columns] for line in lines] * copies, np.int32)
        return {decoder.tokens: tokens, decoder.span: span} | self._embeddings(step, width, step.cached)

    @cached_property
    def _columns(self) -> int:
        """The columns of the span, of which a package of format 2 has two."""
        return tensor_named(self._manifest.inputs, self._decoder.span).shape[1].size

    def _encoded_length(self, row: TokenSequence | None) -> int:
        return self._encoder.length(row.inputs) if self._encoder and row and row.inputs else WHOLE

    def _embeddings(self, step: Step, width: int, cached: Sequence[int]) -> dict[str, Array]:
        if not self._decoder.embeddings:
            return {}
        rows = [(row.inputs if row else {}, count) for row, count in zip(step.rows, cached, strict=True)]
        return embedding_feeds(self._manifest, width, rows * (self._batch // self.limits.lanes))

    def _held_rows(self, step: Step, name: str, rank: int) -> Iterator[tuple[int, int]]:
        """Yields each row of the step that has new tokens, if the rank holds that input's, and its place there."""
        part = self._programs[0].consumers[name][rank][:1]
        for place, row in enumerate(_rows_of(self._batch * len(step.places), part)):
            if step.new[row % len(step.new)]:
                yield row % len(step.new), place

    def _copied_ranks(self, copy: SlotCopy, name: str) -> Iterator[int]:
        """Yields the ranks of this process that hold the copy's lane of a cache, of which each holds one lane."""
        first, lanes = self._programs[0], self.limits.lanes
        for rank in first.consumers[name].keys() & first.ranks:
            if any(row % lanes == copy.target.lane for row in _rows_of(self._batch, first.consumers[name][rank][:1])):
                yield rank

    def _encoded_rows(self, step: Step) -> Iterator[EncodedRow]:
        """Runs the encoder for the texts that start in this step, unless their slots have their encodings."""
        if not self._encoder or all(step.cached):
            return
        count, starting = self._batch * len(step.places), {}
        for index in range(count):
            row, own = step.rows[index % len(step.rows)], index % len(step.rows)
            slot = step.bank, index // len(step.places), step.places[index % len(step.places)]
            if row and step.new[own] and self._encoded.get(slot) is not row.inputs:
                starting[index] = self._encoded[slot] = row.inputs
        yield from self._encoder.run(starting, count)

    @cached_property
    def _dtypes(self) -> dict[str, np.dtype[Any]]:
        return {tensor.name: DTYPES[tensor.dtype] for tensor in self._manifest.inputs if tensor.dtype}

    def _lengths(self, tokens: Array) -> dict[str, int]:
        declared = zip(tensor_named(self._manifest.inputs, self._decoder.tokens).shape, tokens.shape, strict=True)
        return {length.symbol: size for length, size in declared if length.symbol}

    def _empty_state(self, loaded: LoadedProgram[Any], carry: Mapping[str, str]) -> ShardedState[Any]:
        """Returns zeros, since a slot that has no weight would still spread a NaN."""
        state = ShardedState(self._backend, carry)
        for each in self._decoder.caches:
            zeros = np.zeros(cache_shape(loaded.manifest, each, self._batch, each.window), self._dtypes[each.past])
            state.put(each.past, zeros, loaded.consumers[each.past], loaded.ranks)
        return state

    def _logits(self, own: Any, rows: Array, ids: Array, count: int) -> Logits:
        """Fetches a rank's logits. Only the best leave the device, where a package has ranked `count` or more."""
        runner, decoder = self._backend.runner, self._decoder
        ranked = (runner.shape(own[decoder.best_scores]) or [0])[-1] if decoder.best_scores in own else 0
        if ranked and count <= self._interface.vocabulary and min(count, len(ids)) <= ranked:
            scores, ids = runner.to_host(own[decoder.best_scores]), ids[runner.to_host(own[decoder.best_places])]
        else:
            scores = runner.to_host(own[decoder.logits])
        scores = (scores[:, -1] if scores.ndim == 3 else scores).astype(np.float32, copy=False)
        return Logits(rows, ids if ids.ndim > 1 else [ids] * len(scores), scores)

    def _places_of_logits(self, batch: int, of_replicas: bool) -> dict[int, tuple[Array, Array]]:
        """Returns the rows and ids that each rank has logits for."""
        name, ids = self._decoder.logits, np.arange(self._interface.vocabulary)
        parts = self._programs[0].producers[name]
        ranks = parts if of_replicas else first_holders(parts).values()
        return {it: (take(name, np.arange(batch), parts[it][:1]), take(name, ids, parts[it][-1:])) for it in ranks}


@lru_cache(maxsize=1024)
def _rows_of(count: int, part: Part) -> list[int]:
    return list(take("rows", np.arange(count), part).tolist())
