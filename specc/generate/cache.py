"""The KV cache of some rows, on the ranks that hold its heads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from specc.bundle.ports import piece_shape, take, tensor_named
from specc.bundle.read import DTYPES
from specc.generate.interface import Interface, Variant
from specc.ir.constant import Array
from specc.runtime.backend import Stretch
from specc.runtime.executor import Replay
from specc.runtime.loaded import LoadedProgram
from specc.schemas.bundle_pb2 import Decoder

_SLIDING_SLACK = 64  # slots beyond the window, so that the kernel moves the rest only once in so many tokens
_Held = dict[int, dict[str, Any]]
_Forms = dict[tuple[int, str], tuple[tuple[int, ...], np.dtype[Any]]]


class Cache:
    """Each call's present is the next one's past. `slots` is for shared caches, and `None` for those that grow."""

    def __init__(
        self,
        interface: Interface,
        programs: Sequence[LoadedProgram[Any]],
        variant: Variant,
        batch: int,
        slots: int | None,
    ) -> None:
        self._interface, self._programs, self._batch = interface, programs, batch
        self._caches, self._is_shared = interface.decoder.caches, slots is not None
        self._replays: dict[tuple[int, int | None], Replay[Any]] = {}
        self._held = self._empty(programs[variant.number], variant.past or slots or 0)

    def run(self, variant: Variant, feeds: Mapping[str, Array], group: int | None = None) -> _Held:
        """One call. Gives each rank's outputs."""
        loaded = self._programs[variant.number]
        values = loaded.scatter(feeds)
        for rank, own in values.items():
            own.update(self._fitted(self._held[rank], variant))
        self._replay(variant, feeds, group).run(values)
        loaded.backend.runner.wait()
        for cache in self._caches:
            holders = loaded.givers[cache.present]
            if loaded.stays(holders, cache.past):
                pieces = {
                    rank: {cache.past: values[rank][cache.present]}
                    for rank in values
                    if rank in loaded.takers[cache.past]
                }
            else:
                pieces = loaded.scatter({cache.past: loaded.whole(cache.present, holders, values)})
            for rank, own in pieces.items():
                self._held[rank].update(own)
        return values

    def _replay(self, variant: Variant, feeds: Mapping[str, Array], group: int | None) -> Replay[Any]:
        tokens, loaded = self._interface.decoder.tokens, self._programs[variant.number]
        if (key := (feeds[tokens].shape[1], group)) not in self._replays:
            declared = zip(tensor_named(loaded.manifest.inputs, tokens).shape, feeds[tokens].shape, strict=True)
            # Only the latest is kept: a prompt's buffers are not needed again.
            self._replays = {key: loaded.bind({it.symbol: n for it, n in declared if it.symbol}, self._buffers(group))}
        return self._replays[key]

    def _buffers(self, group: int | None) -> _Held:
        return {}

    def _empty(self, loaded: LoadedProgram[Any], slots: int) -> _Held:
        return loaded.scatter({it.past: np.zeros(*self._form(loaded, it, it.window or slots)) for it in self._caches})

    def _form(self, loaded: LoadedProgram[Any], cache: Decoder.Cache, slots: int) -> tuple[list[int], np.dtype[Any]]:
        """A length that the input leaves open, such as the size of a head, is the output's."""
        past, present = (
            tensor_named(loaded.manifest.inputs, cache.past),
            tensor_named(loaded.manifest.outputs, cache.present),
        )
        shape = [
            taken.size or given.size or self._batch for taken, given in zip(past.shape, present.shape, strict=True)
        ]
        shape[cache.axis] = past.shape[cache.axis].size or slots
        return shape, DTYPES[past.dtype]

    def _pieces(self, loaded: LoadedProgram[Any], cache: Decoder.Cache, slots: int) -> _Forms:
        """The shape and type that each rank of this process holds, by that rank and the cache's name."""
        (shape, dtype), parts = self._form(loaded, cache, slots), loaded.takers[cache.past]
        ranks = parts.keys() & loaded.ranks
        return {(rank, cache.past): (piece_shape(cache.past, tuple(shape), parts[rank]), dtype) for rank in ranks}

    def _fitted(self, held: Mapping[str, Any], variant: Variant) -> Mapping[str, Any]:
        """A growing cache of fixed length is a window, which loses or gains padding on its left."""
        if self._is_shared or variant.past is None:
            return held
        runner, fitted = self._programs[0].backend.runner, {}
        for cache in (cache for cache in self._caches if cache.past in held):
            array = runner.to_host(held[cache.past])
            kept = np.arange(-variant.past, 0).clip(-array.shape[cache.axis])
            fitted[cache.past] = runner.to_device(array.take(kept, cache.axis))
        return fitted


class CacheInPlace(Cache):
    """Shared caches in one block of the host's memory, where past and present are the same buffer.

    A `group` is one row on each rank, which lets a prompt run by itself.
    """

    def run(self, variant: Variant, feeds: Mapping[str, Array], group: int | None = None) -> _Held:
        values = self._programs[variant.number].scatter(feeds)
        self._replay(variant, feeds, group).run(values)
        return values

    def _buffers(self, group: int | None) -> _Held:
        rows, buffers = slice(None) if group is None else slice(group, group + 1), _Held()
        for rank, own in self._held.items():
            views = {cache.past: own[cache.past][rows] for cache in self._caches if cache.past in own}
            buffers[rank] = views | {it.present: views[it.past] for it in self._caches if it.past in own}
        return buffers

    def _empty(self, loaded: LoadedProgram[Any], slots: int) -> _Held:
        forms: _Forms = {}
        for cache in self._caches:
            own_slots = min(max(slots, cache.window), cache.window + _SLIDING_SLACK) if cache.window else slots
            forms |= self._pieces(loaded, cache, own_slots)
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms.values()]
        block, held = np.full(sum(sizes), 0, np.uint8), {rank: dict[str, Any]() for rank in loaded.ranks}
        for ((rank, name), (local, dtype)), memory in zip(
            forms.items(), np.split(block, np.cumsum(sizes, dtype=int)), strict=False
        ):
            held[rank][name] = memory.view(dtype).reshape(local)
        return held


class AppendedCache(Cache):
    """For a package with `Decoder.span`. Its models only read the cache, and the new rows are copied into it."""

    def __init__(
        self, interface: Interface, programs: Sequence[LoadedProgram[Any]], variants: Sequence[Variant], batch: int
    ) -> None:
        super().__init__(interface, programs, variants[-1], batch, variants[-1].past)
        self._variants, self._cached = variants, np.zeros(batch, np.int32)

    def extend(self, news: Sequence[Sequence[int]]) -> _Held:
        """Adds tokens to each row, in chunks that all end together. Gives each rank's outputs for the last chunk."""
        longest, decoder = max(map(len, news)), self._interface.decoder
        variant = self._variants[0 if longest > 1 else -1]
        width, dtype = variant.new or 1, DTYPES[tensor_named(self._interface.manifest.inputs, decoder.tokens).dtype]
        for later in reversed(range(0, longest, width)):
            values: _Held = {}  # the buffers of the chunk before are free again
            chunks = [new[max(len(new) - later - width, 0) : max(len(new) - later, 0)] for new in news]
            span = np.stack([self._cached, np.array(list(map(len, chunks)), np.int32)], 1)
            tokens = np.array([[*chunk, *[0] * (width - len(chunk))] for chunk in chunks], dtype)
            values = self.run(variant, {decoder.tokens: tokens, decoder.span: span})
            self._cached += span[:, 1]
        self._programs[0].backend.runner.wait()
        return values

    def run(self, variant: Variant, feeds: Mapping[str, Array], group: int | None = None) -> _Held:
        loaded, span = self._programs[variant.number], self._interface.decoder.span
        values, runner = loaded.scatter(feeds), loaded.backend.runner
        for rank, own in values.items():
            own.update(self._held[rank])
        self._replay(variant, feeds, group).run(values)
        for rank, held in self._held.items():
            rows = take(span, feeds[span], loaded.takers[span][rank]).tolist()
            for cache in (cache for cache in self._caches if cache.past in held):
                stretches = _new_rows(runner.shape(held[cache.past]) or (), cache.axis, variant.new or 1, rows)
                runner.copy(held[cache.past], values[rank].pop(cache.present), stretches)
        return values

    def _empty(self, loaded: LoadedProgram[Any], slots: int) -> _Held:
        """Zeros, since a slot that has no weight would still spread a NaN. No two ranks share an array."""
        held: _Held = {rank: {} for rank in loaded.ranks}
        for cache in self._caches:
            for (rank, name), form in self._pieces(loaded, cache, slots).items():
                held[rank][name] = loaded.backend.runner.to_device(np.zeros(*form))
        return held


def _new_rows(shape: Sequence[int], axis: int, width: int, spans: Sequence[Sequence[int]]) -> Iterator[Stretch]:
    """Says where each row's new tokens go. That is one copy a row, or in a package of format 2 one for each head."""
    lines, slots, slot = math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :])
    for row, (start, count) in enumerate(spans):
        for line in range(row * lines, (row + 1) * lines) if count and slot else ():
            yield Stretch((line * slots + start) * slot, line * width * slot, count * slot)
