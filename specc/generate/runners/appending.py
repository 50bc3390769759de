"""The runner of a package's step, whose models only read their state."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from specc.bundle.ports import tensor_named
from specc.generate.load import LoadedDecoder
from specc.generate.runners.base import Runner
from specc.generate.scheduler import Step
from specc.runtime.backend import CopyRange
from specc.runtime.executor import RankValues
from specc.runtime.loaded import LoadedProgram
from specc.runtime.state import ShardedState


class AppendingRunner(Runner):
    """The models give the new tokens' keys and values, and the state that replaces a row's. Both are copied in."""

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, slots if decoder.interface.decoder.has_independent_rows else 1)
        lanes = self._batch if self._decoder.has_independent_rows else 1
        widths = [variant.new or 1 for variant in reversed(self._variants)]
        self.limits = self.limits._replace(lanes=lanes, chunk=widths[-1], exact_widths=widths if self._replaced else ())
        self.slots, self._states = lanes * self.limits.banks, dict[int, ShardedState[Any]]()

    def _call(self, step: Step) -> RankValues[Any]:
        variant = next(variant for variant in reversed(self._variants) if (variant.new or 1) >= step.width)
        loaded, width, runner = self._programs[variant.number], variant.new or 1, self._backend.runner
        if step.bank not in self._states:
            self._states[step.bank] = self._empty_state(loaded, {})
            self._add_encodings(self._states[step.bank], loaded)
        state = self._states[step.bank]
        for name, rank, piece, source, target in self._encoded_rows(step):
            self._copy_row(state.piece(name, rank), target, piece, source)
        self._start_states(step, state)
        values = state.run(loaded, self._feeds(step, width), loaded.replay({}))
        for each in self._decoder.caches:
            for rank, held in state.tensors[each.past].pieces.items():
                present, rows = values[rank].pop(each.present), self._held_rows(step, each.past, rank)
                if each.is_replaced:
                    for _, place in rows:
                        self._copy_row(held, place, present, place)
                else:
                    runner.copy(held, present, _new_rows(runner.shape(held) or (), each.axis, width, step, rows))
        return values

    def _add_encodings(self, state: ShardedState[Any], loaded: LoadedProgram[Any]) -> None:
        for name in (encoding.tensor.name for encoding in self._decoder.encoder.encodings):
            shape = [length.size for length in tensor_named(loaded.manifest.inputs, name).shape]
            state.put(name, np.zeros(shape, self._dtype(name)), loaded.consumers[name], loaded.ranks)

    def _start_states(self, step: Step, state: ShardedState[Any]) -> None:
        """Gives zeros to the replaced state of each text that starts."""
        for name in () if all(step.cached) else (each.past for each in self._replaced):
            for rank in list(state.tensors[name].pieces):
                held, runner = state.piece(name, rank), self._backend.runner
                for place in (place for row, place in self._held_rows(step, name, rank) if not step.cached[row]):
                    zeros = np.zeros((1, *(runner.shape(held) or ())[1:]), self._dtype(name))
                    self._copy_row(held, place, runner.to_device(zeros), 0)

    def _copy_row(self, target: Any, place: int, source: Any, row: int) -> None:
        if size := math.prod((self._backend.runner.shape(target) or ())[1:]):
            self._backend.runner.copy(target, source, [CopyRange(place * size, row * size, size)])


def _new_rows(
    shape: Sequence[int], axis: int, width: int, step: Step, rows: Iterable[tuple[int, int]]
) -> Iterator[CopyRange]:
    """Says where each row's new tokens go. That is one copy a row, or in a package of format 2 one for each head."""
    lines, slots, slot = math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :])
    for row, place in rows if slot else ():
        for line in range(place * lines, (place + 1) * lines):
            yield CopyRange((line * slots + step.cached[row]) * slot, line * width * slot, len(step.new[row]) * slot)
