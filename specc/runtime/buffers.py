"""The buffers of one rank's values, for a replay. A buffer serves another value once its own has expired."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from specc.layout.formula import parse_size
from specc.runtime.schedule import Declared, HostCall, Schedule, Transfer
from specc.source.constant import Array, bits_of, numpy_type

# Binding saves microseconds. A larger value is better left to the runner's arena, which all shapes share.
_MOST_BYTES = 1 << 20


class BufferType(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class RankBuffers:
    """Gives out one rank's buffers.

    Follows a schedule from step to step. With no `lengths`, only the inputs and outputs `given` have buffers.
    """

    def __init__(self, schedule: Schedule, lengths: Mapping[str, int] | None, given: Mapping[str, Array]) -> None:
        self.held = dict(given)
        self._schedule, self._types = schedule, {} if lengths is None else schedule.types
        self._length = cache(partial(parse_size, known=lengths or {}))
        self._spare: defaultdict[object, list[Array]] = defaultdict(list)
        # What Python code gets, it may keep.
        called = (name for step in schedule.steps if isinstance(step, HostCall) for name in step.inputs)
        self._outside = {*schedule.inputs, *schedule.outputs, *called}

    def take(self, name: str) -> Array | None:
        """The buffer for a segment's result, if it is to have one."""
        if name not in self._outside and (buffer := self._fitting(name)) is not None:
            self.assign([name], buffer)
        return self.held.get(name)

    def for_transfer(self, transfer: Transfer, index: int) -> Array | None:
        """One that the transfer can work in: its operand's own, where that is not needed unchanged afterwards."""
        fitting = self._fitting((*transfer.outputs, *transfer.inputs)[0])
        for name in transfer.inputs if fitting is not None else ():
            is_free = name in self._schedule.expiring[index] and name not in self._outside
            if name in self.held and (is_free or not transfer.outputs):
                return self.held[name]
        return fitting

    def assign(self, names: Iterable[str], buffer: Array) -> None:
        for name in (name for name in names if name not in self._outside):
            spare = self._spare[buffer.dtype, buffer.shape]
            spare[:] = [other for other in spare if other is not buffer]
            self.held[name] = buffer

    def release(self, index: int) -> list[str]:
        """Ends a step. Gives the values that expire with it and have no buffer."""
        expiring = self._schedule.expiring[index]
        unbound = [name for name in expiring if name not in self.held]
        for name in (name for name in expiring if name in self.held and name not in self._outside):
            buffer = self.held.pop(name)
            if id(buffer) not in map(id, self.held.values()):
                self._spare[buffer.dtype, buffer.shape].append(buffer)
        return unbound

    def _fitting(self, name: str) -> Array | None:
        """A spare buffer of the value's type, which stays spare until it is assigned."""
        if (kind := buffer_type(self._types.get(name), self._length)) is None:
            return None
        if not (spare := self._spare[kind]):
            spare.append(np.empty(kind.shape, kind.dtype))
        return spare[-1]


def buffer_type(declared: Declared | None, length: Callable[[str], object]) -> BufferType | None:
    """Returns the type of a value's buffer, if it is to have one. `length` works a formula out."""
    if declared is None or bits_of(declared.dtype) < 8:
        return None
    lengths = [n if isinstance(n, int) else length(n) for n in declared.shape]
    dtype, shape = numpy_type(declared.dtype), tuple(n for n in lengths if isinstance(n, int))
    if len(shape) < len(lengths) or dtype.hasobject or not 0 < math.prod(shape) * dtype.itemsize <= _MOST_BYTES:
        return None
    return BufferType(dtype, shape)
