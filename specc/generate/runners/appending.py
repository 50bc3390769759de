"""The runner of a package's step, whose models only read their state."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from specc.bundle.ports import tensor_named
from specc.generate.load import LoadedDecoder
from specc.generate.runners.base import Runner
from specc.generate.scheduler import Step
from specc.generate.slots import SlotCopy
from specc.runtime.backend import CopyRange
from specc.runtime.executor import RankValues
from specc.runtime.state import ShardedState, ShardedTensor


class AppendingRunner(Runner):
    """The models give the new tokens' keys and values, and the state that replaces a row's. Both are copied in.

    A bank's state has the rows of the largest batch that is needed. Each step gives a run of them to the variant with
    the smallest batch that holds its places.
    """

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        super().__init__(decoder, slots)
        is_apart, interface = self._decoder.has_independent_rows, decoder.interface
        self._batch = interface.row_pieces if is_apart else self._batch
        lanes = self._batch if is_apart else 1
        heights = [batch // lanes for batch in interface.batches] if is_apart else [1]
        heights = heights[: bisect.bisect_left(heights, slots / (lanes * self.limits.banks)) + 1]
        self._by_height = {height: interface.variants_for(height * self._batch)[::-1] for height in heights}
        widths = [variant.new or 1 for variant in reversed(self._variants)]
        self.limits = self.limits._replace(lanes=lanes, stacks=is_apart, reuses=is_apart, exact_heights=heights)
        self.limits = self.limits._replace(chunk=widths[-1], exact_widths=widths if self._replaced else ())
        self.slots = min(slots, lanes * heights[-1] * self.limits.banks)
        self._states: dict[int, ShardedState[Any]] = {}

    def _call(self, step: Step) -> RankValues[Any]:
        variant = next(variant for variant in self._by_height[len(step.places)] if (variant.new or 1) >= step.width)
        loaded, width, runner = self._programs[variant.number], variant.new or 1, self._backend.runner
        if step.bank not in self._states:
            self._states[step.bank] = self._largest_state()
        state, first = self._states[step.bank], step.places.start
        for copy in step.copies:
            self._copy(state, copy)
        for name, rank, piece, source, target in self._encoded_rows(step):
            self._copy_row(state.piece(name, rank), first + target, piece, source)
        self._start_states(step, state)
        values = self._rows(state, step.places).run(loaded, self._feeds(step, width), loaded.replay({}))
        for each in self._decoder.caches:
            for rank, held in state.tensors[each.past].pieces.items():
                present, rows = values[rank].pop(each.present), self._held_rows(step, each.past, rank)
                if each.is_replaced:
                    for _, place in rows:
                        self._copy_row(held, first + place, present, place)
                else:
                    runner.copy(held, present, _new_rows(runner.shape(held) or (), each.axis, width, step, rows))
        return values

    def _largest_state(self) -> ShardedState[Any]:
        height = self.limits.exact_heights[-1]
        loaded = self._programs[self._by_height[height][0].number]
        state = self._empty_state(loaded, {})
        for name in (encoding.tensor.name for encoding in self._decoder.encoder.encodings):
            shape = [length.size for length in tensor_named(loaded.manifest.inputs, name).shape]
            state.put(name, np.zeros(shape, self._dtypes[name]), loaded.consumers[name], loaded.ranks)
        return state

    def _rows(self, state: ShardedState[Any], places: range) -> ShardedState[Any]:
        """Returns the state of those places, to be read."""
        if len(places) == self.limits.exact_heights[-1]:
            return state
        part = ShardedState(self._backend, {})
        for name, (holders, pieces) in state.tensors.items():
            rows = {rank: self._backend.runner.rows(state.piece(name, rank), places) for rank in list(pieces)}
            part.tensors[name] = ShardedTensor(holders, rows)
        return part

    def _copy(self, state: ShardedState[Any], copy: SlotCopy) -> None:
        runner, height = self._backend.runner, self.limits.exact_heights[-1]
        for each in self._decoder.caches:
            for rank in self._copied_ranks(copy, each.past):
                held = state.piece(each.past, rank)
                if copy.source is not None:
                    share = 1 if each.is_replaced else Fraction(copy.length, (runner.shape(held) or ())[each.axis])
                    self._copy_row(held, copy.target.place, held, copy.source, share)
                    continue
                repeats = (runner.shape(held) or ())[0] // height  # where rows are not apart, all have the one text
                for place in range(copy.target.place * repeats, (copy.target.place + 1) * repeats):
                    self._clear_row(each.past, held, place)

    def _start_states(self, step: Step, state: ShardedState[Any]) -> None:
        """Gives zeros to the replaced state of each text that starts."""
        for name in () if all(step.cached) else (each.past for each in self._replaced):
            for rank in list(state.tensors[name].pieces):
                for place in (place for row, place in self._held_rows(step, name, rank) if not step.cached[row]):
                    self._clear_row(name, state.piece(name, rank), step.places.start + place)

    def _clear_row(self, name: str, held: Any, place: int) -> None:
        zeros = np.zeros((1, *(self._backend.runner.shape(held) or ())[1:]), self._dtypes[name])
        self._copy_row(held, place, self._backend.runner.to_device(zeros), 0)

    def _copy_row(self, target: Any, place: int, source: Any, row: int, share: Fraction | int = 1) -> None:
        """Copies a row, or that share of it from its start."""
        if size := math.prod((self._backend.runner.shape(target) or ())[1:]):
            self._backend.runner.copy(target, source, [CopyRange(place * size, row * size, int(size * share))])


def _new_rows(
    shape: Sequence[int], axis: int, width: int, step: Step, rows: Iterable[tuple[int, int]]
) -> Iterator[CopyRange]:
    """Says where each row's new tokens go. That is one copy a row, or in a package of format 2 one for each head."""
    lines, slots, slot = math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :])
    for row, place in rows if slot else ():
        for line in range(place * lines, (place + 1) * lines):
            target = (step.places.start * lines + line) * slots + step.cached[row]
            yield CopyRange(target * slot, line * width * slot, len(step.new[row]) * slot)
