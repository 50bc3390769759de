"""The runner of the step on a CPU, whose attention writes its cache in place."""

import math
import mmap
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from specc.bundle.decoder_feeds import cache_shape
from specc.bundle.ports import piece_shape
from specc.generate.load import LoadedDecoder
from specc.generate.runners.base import Runner
from specc.generate.scheduler import Step
from specc.generate.slots import SlotCopy
from specc.runtime.buffers import BufferType
from specc.runtime.executor import RankValues, Replay
from specc.runtime.state import ShardedState, ShardedTensor
from specc.source.constant import Array

# Binding takes as long as a small model's token. Steps of one token recur, and their buffers are small.
_KEPT_NARROW, _KEPT_WIDE = 32, 2  # the replays of each bank
_HEADROOM = 512  # tokens that a buffer has room for beyond a text, if its answer may be that long


class _BoundStep(NamedTuple):
    """The program bound to some places and a width, with each rank's buffers for its feeds and for its logits."""

    replay: Replay[Any]
    feeds: RankValues[Array]
    logits: RankValues[Array]


class InPlaceRunner(Runner):
    """A rank has one buffer for each cache and bank, with a row for each place. A step binds the rows of its places."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, slots)
        rows_are_apart = self._manifest.pads_batch and not decoder.pools_tokens
        # Lanes pad each other's prompts, and all have the behaviour of the longest text.
        has_lanes = rows_are_apart and decoder.switches.first is None and decoder.interface.gives_every_position
        self.limits = self.limits._replace(lanes=self._batch if has_lanes else 1, stacks=rows_are_apart)
        if self._replaced:
            self.limits = self.limits._replace(exact_widths=range(1, self.limits.chunk + 1))
        self._places = -(-slots // (self.limits.lanes * self.limits.banks))
        self._states = [ShardedState(self._backend, {}) for _ in range(self.limits.banks)]
        self._filled = np.zeros((self.limits.banks, self._places), int)  # the slots of each place that were written
        self._rooms = [0] * self.limits.banks
        self._replays: dict[tuple[int, bool], dict[tuple[range, int], _BoundStep]] = {}
        self._logit_buffers: dict[tuple[int, int, BufferType], Array] = {}  # for each bank and rank
        self._encodings = [encoding.tensor for encoding in self._decoder.encoder.encodings]
        self._encoded_rooms = [0] * self.limits.banks
        for state in self._states:
            for each in self._replaced:  # the new state has a buffer too, since only some rows are to take it
                shape = cache_shape(self._manifest, each, self._batch, 0)
                state.tensors |= {name: self._zeros(each.past, shape) for name in (each.past, each.present)}

    def _call(self, step: Step) -> RankValues[Any]:
        (loaded,), feeds = self._programs, self._feeds(step, step.width)
        if (needed := max(step.cached) + step.width) > self._rooms[step.bank]:
            foreseen = min(step.room, max(len(row.tokens) for row in step.rows if row) + _HEADROOM)
            self._grow(step.bank, min(max(needed, foreseen, 2 * self._rooms[step.bank]), self.limits.longest))
        for copy in step.copies:
            self._copy(copy)
        for row, cached in enumerate(step.cached):
            place = step.bank, step.places[row % len(step.places)]
            self._filled[place] = max(self._filled[place], cached + step.width)
        if self._encodings and not all(step.cached):
            self._encode(step)
        bound = self._replay(step, feeds)
        for rank, pieces in loaded.scatter(feeds).items():
            for name, piece in pieces.items():
                bound.feeds[rank][name][...] = piece
        states = list(self._replaced_rows(step))
        for past, _, row in states:
            if not step.cached[row]:
                past[...] = 0
        bound.replay.run(values := {rank: dict(own) for rank, own in bound.logits.items()})
        for past, present, _ in states:
            past[...] = present
        return values

    def _copy(self, copy: SlotCopy) -> None:
        (place, bank, _), source = copy.target, copy.source
        self._filled[bank, place] = max(self._filled[bank, place], copy.length)
        length = self._filled[bank, place] if source is None else copy.length
        for each in self._decoder.caches:
            for rank in self._copied_ranks(copy, each.past):
                piece = self._states[bank].tensors[each.past].pieces[rank]
                tokens = piece if each.is_replaced else piece[:, :, :length]
                tokens[place] = 0 if source is None else tokens[source]

    def _replaced_rows(self, step: Step) -> Iterator[tuple[Array, Array, int]]:
        """Yields the old and the new state of each row that has new tokens, and the row's number in the step."""
        tensors = self._states[step.bank].tensors
        for each in self._replaced:
            for rank, past in tensors[each.past].pieces.items():
                for row, place in self._held_rows(step, each.past, rank):
                    yield past[step.places[place]], tensors[each.present].pieces[rank][step.places[place]], row

    def _encode(self, step: Step) -> None:
        """Puts the encodings of each text that starts in its place, with zeros after them.

        All ranks grow their buffers at the same step, since they must bind them together.
        """
        tensors = self._states[step.bank].tensors
        if (room := max(self._encoded_length(row) for row in step.rows if row and row.inputs)) > self._encoded_rooms[
            step.bank
        ]:
            self._encoded_rooms[step.bank], self._replays = room, {}
            for tensor in self._encodings:
                grown = self._zeros(tensor.name, (self._batch, *(length.size or room for length in tensor.shape[1:])))
                for rank, piece in tensors[tensor.name].pieces.items() if tensor.name in tensors else ():
                    grown.pieces[rank][tuple(map(slice, piece.shape))] = piece
                tensors[tensor.name] = grown
        for name, rank, piece, source, target in self._encoded_rows(step):
            place = tensors[name].pieces[rank][step.places[target]]
            if place.shape != piece.shape[1:]:
                place[...] = 0
            place[tuple(map(slice, piece.shape[1:]))] = piece[source]

    def _replay(self, step: Step, feeds: Mapping[str, Array]) -> _BoundStep:
        """Returns the program bound to the step's places and width. The latest of each kind are kept."""
        kept, key = self._replays.setdefault((step.bank, step.width == 1), {}), (step.places, step.width)
        kept[key] = kept.pop(key) if key in kept else self._bind(step, feeds)
        if len(kept) > (_KEPT_NARROW if step.width == 1 else _KEPT_WIDE):
            del kept[next(iter(kept))]
        return kept[key]

    def _bind(self, step: Step, feeds: Mapping[str, Array]) -> _BoundStep:
        (loaded,), lengths = self._programs, self._lengths(feeds[self._decoder.tokens])
        fed = {rank: {name: it.copy() for name, it in own.items()} for rank, own in loaded.scatter(feeds).items()}
        logits: dict[int, dict[str, Array]] = {rank: {} for rank in fed}
        for rank, kind in loaded.buffer_types(self._decoder.logits, lengths).items():
            spare = np.empty(kind.shape, kind.dtype)
            logits[rank][self._decoder.logits] = self._logit_buffers.setdefault((step.bank, rank, kind), spare)
        buffers = {rank: fed[rank] | logits[rank] for rank in fed}
        tensors, places = self._states[step.bank].tensors, slice(step.places.start, step.places.stop)
        for each in self._decoder.caches:
            for rank, buffer in tensors[each.past].pieces.items():
                buffers[rank][each.past] = past = buffer[places]
                buffers[rank][each.present] = tensors[each.present].pieces[rank][places] if each.is_replaced else past
        for name in (tensor.name for tensor in self._encodings):
            for rank, buffer in tensors[name].pieces.items():
                buffers[rank][name] = buffer[places]
        return _BoundStep(loaded.bind(lengths, buffers), fed, logits)

    def _grow(self, bank: int, room: int) -> None:
        """Gives each place of the bank room for that many tokens. Only what a text has written takes memory."""
        tensors = self._states[bank].tensors
        self._rooms[bank], self._replays = room, {}
        for each in self._appended:
            grown = self._zeros(each.past, cache_shape(self._manifest, each, self._batch, room))
            for rank, piece in tensors[each.past].pieces.items() if each.past in tensors else ():
                for place, filled in enumerate(self._filled[bank]):
                    grown.pieces[rank][place, :, :filled] = piece[place, :, :filled]
            tensors[each.past] = grown

    def _zeros(self, name: str, whole: tuple[int, ...]) -> ShardedTensor:
        """Returns an input's buffers, with a row for each place. `whole` is its shape in a call of one place."""
        (loaded,), pieces = self._programs, {}
        for rank in loaded.consumers[name].keys() & loaded.ranks:
            shape = self._places, *piece_shape(name, whole, loaded.consumers[name][rank])[1:]
            pieces[rank] = _untouched_zeros(shape, self._dtypes[name])
        return ShardedTensor(loaded.consumers[name], pieces)


def _untouched_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns zeros whose pages exist once they are written. NumPy's own would be huge pages, which span many rows."""
    memory = mmap.mmap(-1, max(math.prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    if sys.platform == "linux" and shape[0] > 1:
        with suppress(OSError):  # the kernel may have no huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)
