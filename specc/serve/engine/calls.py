"""The calls on whole tensors that wait for the ranks, of which several share a run where rows are independent."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specc.errors import OutsideError, SpeccError
from specc.runtime.engine import Engine
from specc.runtime.feeds import batch_axes
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array

Outcome = list[Array] | SpeccError


class _Call(NamedTuple):
    names: Sequence[str]
    feeds: Mapping[str, Array]
    rows: int
    form: Hashable  # calls with the same one differ only in their rows


class Calls:
    """Runs the oldest call first, with the later ones of its form, up to `most_rows`. Nothing is padded to fit."""

    def __init__(self, signature: Bundle, engine: Callable[[], Engine[Any]], most_rows: int) -> None:
        self._engine, self._most_rows = engine, most_rows
        tensors = (*signature.inputs, *signature.outputs)
        counts = [sum(length.symbol == signature.batch for length in tensor.shape) for tensor in tensors]
        self._axes = batch_axes(signature) if signature.pads_batch and max(counts) == 1 else {}
        self._waiting: dict[int, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, number: int, names: Sequence[str], feeds: Mapping[str, Array]) -> None:
        """Adds a call whose inputs the model is known to take."""
        if not feeds or not self._axes.keys() >= {*feeds, *names}:
            self._waiting[number] = _Call(names, feeds, 0, number)
            return
        shapes = {name: list(array.shape) for name, array in sorted(feeds.items())}
        (rows,) = {shape.pop(self._axes[name]) for name, shape in shapes.items()}
        self._waiting[number] = _Call(names, feeds, rows, repr([names, shapes]) if rows else number)

    def cancel(self, number: int) -> None:
        self._waiting.pop(number, None)

    def next_batch(self) -> list[int]:
        """Returns the numbers of the calls that are to run next."""
        numbers, rows, first = list[int](), 0, next(iter(self._waiting.values()), None)
        for number, call in self._waiting.items():
            if first and call.form == first.form and (not numbers or rows + call.rows <= self._most_rows):
                numbers.append(number)
                rows += call.rows
        return numbers

    def run(self, numbers: Sequence[int]) -> dict[int, Outcome]:
        return dict(zip(numbers, self._outcomes([self._waiting.pop(number) for number in numbers]), strict=True))

    def _outcomes(self, calls: Sequence[_Call]) -> Sequence[Outcome]:
        """If the calls fail together, each runs alone, so that only those at fault fail."""
        engine, (names, feeds, *_) = self._engine(), calls[0]
        if len(calls) > 1:
            feeds = {name: np.concatenate([call.feeds[name] for call in calls], self._axes[name]) for name in feeds}
        try:
            results = engine.run(names, feeds)
        except OutsideError:
            raise
        except SpeccError as error:
            return [error] if len(calls) == 1 else [outcome for call in calls for outcome in self._outcomes([call])]
        if len(calls) == 1:
            return [results]
        ends = np.cumsum([call.rows for call in calls[:-1]])
        parts = [np.split(result, ends, self._axes[name]) for name, result in zip(names, results, strict=True)]
        return [list(own) for own in zip(*parts, strict=True)]
