"""The runner of a decoder that could not be rewritten as the step."""

from typing import Any

import numpy as np

from specc.bundle.decoder_feeds import cache_shape, source_feeds
from specc.generate.load import LoadedDecoder
from specc.generate.runners.base import Runner
from specc.generate.scheduler import Step
from specc.runtime.executor import RankValues
from specc.runtime.state import ShardedState, ShardedTensor
from specc.schemas.bundle_pb2 import Bundle


class ReplacingRunner(Runner):
    """The slow way, for a decoder that is not the step: one text a call, whose outputs are its next call's state."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, 1)
        # GroupQueryAttention adds several tokens to a cache that has some only if it has a single row.
        if self._decoder.counts_tokens and self.limits.chunk > 1 and not decoder.interface.has_one_row_a_rank:
            self.limits = self.limits._replace(chunk=decoder.longest, reuses=False)
        if decoder.interface.is_package:  # which has no proof that its chunks do not matter
            self.limits = self.limits._replace(reuses=False)
        self.slots = self.limits.banks if decoder.interface.is_package else slots  # as `export` has counted them
        self._states: dict[tuple[int, range], ShardedState[Any]] = {}
        self._encodings: dict[tuple[int, range], dict[str, ShardedTensor]] = {}

    def _call(self, step: Step) -> RankValues[Any]:
        (cached,), (new,), slot = step.cached, step.new, (step.bank, step.places)
        encodings = self._encodings.setdefault(slot, {})
        for name, rank, piece, _, _ in self._encoded_rows(step):
            encodings.setdefault(name, ShardedTensor(self._programs[0].consumers[name], {})).pieces[rank] = piece
        while new:
            variant = next(variant for variant in self._variants if (variant.new or 1) <= len(new))
            loaded, width = self._programs[variant.number], variant.new or len(new)
            if not cached:
                self._states[slot] = self._empty_state(loaded, {it.present: it.past for it in self._decoder.caches})
                self._states[slot].tensors |= encodings
            elif variant.past is not None:
                self._fit(self._states[slot], loaded.manifest)
            feeds = source_feeds(loaded.manifest, np.array([new[:width]] * self._batch), cached)
            feeds |= self._embeddings(step, width, [cached])
            values = self._states[slot].run(loaded, feeds, loaded.replay(self._lengths(feeds[self._decoder.tokens])))
            cached, new = cached + width, new[width:]
        return values

    def _fit(self, state: ShardedState[Any], manifest: Bundle) -> None:
        """A cache of fixed length that each call makes longer loses padding at its start, or gains some."""
        runner = self._backend.runner
        for each in self._appended:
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
