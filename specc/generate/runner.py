"""The runners, which carry a step out on the ranks and keep each slot's state there.

There is one for each way that state is kept: written in place by the CPU's attention, appended to a package's caches by
a copy, or replaced by each call.
"""

import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from specc.bundle.decoder_feeds import cache_shape, source_feeds
from specc.bundle.ports import piece_shape, take, tensor_named
from specc.bundle.read import DTYPES
from specc.generate.candidates import FetchLogits, Logits
from specc.generate.load import LoadedDecoder
from specc.generate.scheduler import Limits, Step
from specc.runtime.backend import CopyRange
from specc.runtime.executor import RankValues, Replay
from specc.runtime.loaded import LoadedProgram, first_holders
from specc.runtime.state import ShardedState, ShardedTensor
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array

_CHUNK = 128  # tokens of a prompt in one call, whose activations then stay in the processor's caches
_KEPT_REPLAYS = 4

# For each rank of this process, what fetches its logits, or `None` if it has none that count.
RankLogits = Sequence[FetchLogits | None]


def runner_for(decoder: LoadedDecoder, slots: int) -> "Runner":
    """Returns a runner with state of its own, for that many texts at once or as many as the decoder takes."""
    if not decoder.programs[0].manifest.decoder.span:
        return _ReplacingRunner(decoder, slots)
    return (_AppendingRunner if decoder.interface.is_package else _InPlaceRunner)(decoder, slots)


class Runner(ABC):
    """Where the decoder needs more rows than may hold different texts, a step's rows are repeated to fill them."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        self._backend, self._interface, self._programs = decoder.backend, decoder.interface, decoder.programs
        self._variants, first = decoder.interface.variants_for(slots), decoder.programs[0]
        self._manifest, self._decoder = first.manifest, first.manifest.decoder
        self._batch = self._variants[-1].batch or decoder.interface.row_unit
        self._logit_places: dict[tuple[int, bool], dict[int, tuple[Array, Array]]] = {}
        stages = 1 if len(first.ranks) > 1 else 1 + max(rank.stage for rank in first.manifest.ranks)
        chunk = decoder.longest if decoder.pools_tokens else _CHUNK
        self.limits, self.slots = Limits(decoder.longest, chunk, banks=stages, switches=decoder.switches), slots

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
        """Returns the tokens and the span of a decoder that is the step."""
        copies, dtype = self._batch // self.limits.lanes, self._dtype(self._decoder.tokens)
        tokens = np.array([new + [0] * (width - len(new)) for new in step.new] * copies, dtype)
        span = np.array(list(zip(step.cached, map(len, step.new), strict=True)) * copies, np.int32)
        return {self._decoder.tokens: tokens, self._decoder.span: span}

    def _dtype(self, name: str) -> np.dtype[Any]:
        return DTYPES[tensor_named(self._manifest.inputs, name).dtype]

    def _lengths(self, tokens: Array) -> dict[str, int]:
        declared = zip(tensor_named(self._manifest.inputs, self._decoder.tokens).shape, tokens.shape, strict=True)
        return {length.symbol: size for length, size in declared if length.symbol}

    def _empty_state(self, loaded: LoadedProgram[Any], carry: Mapping[str, str]) -> ShardedState[Any]:
        """Returns zeros, since a slot that has no weight would still spread a NaN."""
        state = ShardedState(self._backend, carry)
        for each in self._decoder.caches:
            zeros = np.zeros(cache_shape(loaded.manifest, each, self._batch, each.window), self._dtype(each.past))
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
        return Logits(rows, np.broadcast_to(ids, scores.shape), scores)

    def _places_of_logits(self, batch: int, of_replicas: bool) -> dict[int, tuple[Array, Array]]:
        """Returns the rows and ids that each rank has logits for."""
        name, ids = self._decoder.logits, np.arange(self._interface.vocabulary)
        parts = self._programs[0].producers[name]
        ranks = parts if of_replicas else first_holders(parts).values()
        return {it: (take(name, np.arange(batch), parts[it][:1]), take(name, ids, parts[it][-1:])) for it in ranks}


class _InPlaceRunner(Runner):
    """A rank has one buffer for each cache and bank, with a row for each place. A step binds the rows of its places."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, slots)
        rows_are_apart = self._manifest.pads_batch and not decoder.pools_tokens
        # Lanes pad each other's prompts, and all have the behaviour of the longest text.
        has_lanes = rows_are_apart and decoder.switches.first is None and decoder.interface.gives_every_position
        self.limits = self.limits._replace(lanes=self._batch if has_lanes else 1, stacks=rows_are_apart)
        self._places = -(-slots // (self.limits.lanes * self.limits.banks))
        self._states = [ShardedState(self._backend, {}) for _ in range(self.limits.banks)]
        self._filled = np.zeros((self.limits.banks, self._places), int)  # the slots of each place that were written
        self._rooms = [0] * self.limits.banks
        self._replays: dict[tuple[int, range, int], Replay[Any]] = {}

    def _call(self, step: Step) -> RankValues[Any]:
        (loaded,), feeds, key = self._programs, self._feeds(step, step.width), (step.bank, step.places, step.width)
        if (needed := max(max(step.cached) + step.width, step.room)) > self._rooms[step.bank]:
            self._grow(step.bank, min(max(needed, 2 * self._rooms[step.bank]), self.limits.longest))
        for row, cached in enumerate(step.cached):
            place = step.bank, step.places[row % len(step.places)]
            self._filled[place] = max(self._filled[place], cached + step.width)
        replay = self._replays.pop(key, None) or self._bind(step, self._lengths(feeds[self._decoder.tokens]))
        self._replays = dict([*self._replays.items(), (key, replay)][-_KEPT_REPLAYS * self.limits.banks :])
        replay.run(values := loaded.scatter(feeds))
        return values

    def _bind(self, step: Step, lengths: Mapping[str, int]) -> Replay[Any]:
        buffers: dict[int, dict[str, Array]] = defaultdict(dict)
        for each in self._decoder.caches:
            for rank, buffer in self._states[step.bank].tensors[each.past].pieces.items():
                buffers[rank] |= dict.fromkeys((each.past, each.present), buffer[step.places.start : step.places.stop])
        return self._programs[0].bind(lengths, buffers)

    def _grow(self, bank: int, room: int) -> None:
        """Gives each place of the bank room for that many tokens. Only what a text has written takes memory."""
        (loaded,), tensors = self._programs, self._states[bank].tensors
        self._rooms[bank], self._replays = room, {}
        for each in self._decoder.caches:
            holders, pieces = loaded.consumers[each.past], {}
            whole = cache_shape(self._manifest, each, self._batch, room)
            for rank in holders.keys() & loaded.ranks:
                shape = self._places, *piece_shape(each.past, whole, holders[rank])[1:]
                pieces[rank] = _untouched_zeros(shape, self._dtype(each.past))
                for place, filled in enumerate(self._filled[bank]) if each.past in tensors else ():
                    pieces[rank][place, :, :filled] = tensors[each.past].pieces[rank][place, :, :filled]
            tensors[each.past] = ShardedTensor(holders, pieces)


def _untouched_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns zeros whose pages exist once they are written. NumPy's own would be huge pages, which span many rows."""
    memory = mmap.mmap(-1, max(math.prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    if sys.platform == "linux" and shape[0] > 1:
        with suppress(OSError):  # the kernel may have no huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)


class _AppendingRunner(Runner):
    """A package's models only read their caches, and give the new tokens' keys and values, which are copied in."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, slots if decoder.interface.decoder.has_independent_rows else 1)
        lanes = self._batch if self._decoder.has_independent_rows else 1
        self.limits = self.limits._replace(lanes=lanes, chunk=self._variants[0].new or 1)
        self.slots, self._states = lanes * self.limits.banks, dict[int, ShardedState[Any]]()

    def _call(self, step: Step) -> RankValues[Any]:
        variant, span, runner = self._variants[0 if step.width > 1 else -1], self._decoder.span, self._backend.runner
        loaded, width = self._programs[variant.number], variant.new or 1
        if step.bank not in self._states:
            self._states[step.bank] = self._empty_state(loaded, {})
        state, feeds = self._states[step.bank], self._feeds(step, width)
        values = state.run(loaded, feeds, loaded.replay({}))
        for each in self._decoder.caches:
            for rank, held in state.tensors[each.past].pieces.items():
                spans = take(span, feeds[span], loaded.consumers[span][rank]).tolist()
                ranges = _new_rows(runner.shape(held) or (), each.axis, width, spans)
                runner.copy(held, values[rank].pop(each.present), ranges)
        return values


def _new_rows(shape: Sequence[int], axis: int, width: int, spans: Sequence[Sequence[int]]) -> Iterator[CopyRange]:
    """Says where each row's new tokens go. That is one copy a row, or in a package of format 2 one for each head."""
    lines, slots, slot = math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :])
    for row, (start, count) in enumerate(spans):
        for line in range(row * lines, (row + 1) * lines) if count and slot else ():
            yield CopyRange((line * slots + start) * slot, line * width * slot, count * slot)


class _ReplacingRunner(Runner):
    """The slow way, for a decoder that is not the step: one text a call, whose outputs are its next call's state."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, 1)
        # GroupQueryAttention adds several tokens to a cache that has some only if it has a single row.
        if self._decoder.counts_tokens and not decoder.interface.has_one_row_a_rank:
            self.limits = self.limits._replace(chunk=decoder.longest)
        self.slots = self.limits.banks if decoder.interface.is_package else slots  # as `export` has counted them
        self._states: dict[tuple[int, range], ShardedState[Any]] = {}

    def _call(self, step: Step) -> RankValues[Any]:
        (cached,), (new,), slot = step.cached, step.new, (step.bank, step.places)
        while new:
            variant = next(variant for variant in self._variants if (variant.new or 1) <= len(new))
            loaded, width = self._programs[variant.number], variant.new or len(new)
            if not cached:
                self._states[slot] = self._empty_state(loaded, {it.present: it.past for it in self._decoder.caches})
            elif variant.past is not None:
                self._fit(self._states[slot], loaded.manifest)
            feeds = source_feeds(loaded.manifest, np.array([new[:width]] * self._batch), cached)
            values = self._states[slot].run(loaded, feeds, loaded.replay(self._lengths(feeds[self._decoder.tokens])))
            cached, new = cached + width, new[width:]
        return values

    def _fit(self, state: ShardedState[Any], manifest: Bundle) -> None:
        """A cache of fixed length that each call makes longer loses padding at its start, or gains some."""
        runner = self._backend.runner
        for each in self._decoder.caches:
            slots, (holders, pieces) = cache_shape(manifest, each, 1, 0)[each.axis], state.tensors[each.past]
            if any((runner.shape(piece) or ())[each.axis] != slots for piece in pieces.values()):
                arrays = {rank: runner.to_host(piece) for rank, piece in pieces.items()}
                kept = {
                    rank: it.take(np.arange(-slots, 0).clip(-it.shape[each.axis]), each.axis)
                    for rank, it in arrays.items()
                }
                state.tensors[each.past] = ShardedTensor(
                    holders, {rank: runner.to_device(it) for rank, it in kept.items()}
                )
