"""Running the encoder, once for each text. Its results stay on the ranks that computed them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from specc.bundle.encoder import encoded_length
from specc.bundle.ports import take, unit_of
from specc.generate.interface import Interface
from specc.generate.slots import TextInputs
from specc.layout.formula import parse_size
from specc.layout.size import evaluate
from specc.runtime.buckets import rows_for
from specc.runtime.feeds import lengths_of
from specc.runtime.loaded import LoadedProgram

WHOLE = 2**31 - 1  # a length that hides nothing


class EncodedRow(NamedTuple):
    """One text's part of an encoding on one rank. It is row `source` of `piece`, and row `target` of the step there."""

    name: str
    rank: int
    piece: Any
    source: int
    target: int


class EncoderRunner:
    """Texts share a call only where the ranks need several rows, and only if their inputs have one shape."""

    def __init__(self, interface: Interface, loaded: LoadedProgram[Any]) -> None:
        assert interface.encoder is not None
        self._program, self._loaded, self._length = interface.encoder, loaded, encoded_length(interface.decoder)
        rows = self._program.manifest.inputs[0].shape[0]
        self._batch = rows.size or unit_of(self._program.manifest, rows.symbol)
        self._lengths: dict[tuple[Any, ...], int] = {}

    def length(self, inputs: TextInputs) -> int:
        """Returns the true length of a text's encodings, or `WHOLE` if they have a fixed one and so no padding."""
        if (shapes := _shapes(inputs)) not in self._lengths:
            lengths = lengths_of(self._program.signature, self._stacked([inputs] * self._batch))
            length = parse_size(self._length, lengths)
            self._lengths[shapes] = WHOLE if length is None else evaluate(length)
        return self._lengths[shapes]

    def run(self, texts: Mapping[int, TextInputs], count: int) -> Iterator[EncodedRow]:
        """Encodes the texts of some among a step's `count` rows. Each is computed by the ranks that have its row."""
        pending = dict(texts)
        while pending:
            first, lines = next(iter(pending.values())), dict[int, TextInputs]()
            alike = [(row, row * self._batch // count) for row, it in pending.items() if _shapes(it) == _shapes(first)]
            taken = {row: line for row, line in alike if lines.setdefault(line, pending[row]) is pending[row]}
            feeds = self._stacked([lines.get(line, first) for line in range(self._batch)])
            feeds = rows_for(self._program, lengths_of(self._program.signature, feeds)).pad(feeds)
            for rank, pieces in self._loaded.run(feeds).items():
                for name in (name for name, holders in self._loaded.producers.items() if rank in holders):
                    part = self._loaded.producers[name][rank][:1]
                    sources, targets = (take(name, np.arange(n), part).tolist() for n in (self._batch, count))
                    for row in taken.keys() & targets:
                        yield EncodedRow(name, rank, pieces[name], sources.index(taken[row]), targets.index(row))
            pending = {row: inputs for row, inputs in pending.items() if row not in taken}

    def _stacked(self, texts: list[TextInputs]) -> dict[str, Any]:
        return {name: np.stack([text[name] for text in texts]) for name in texts[0]}


def _shapes(inputs: TextInputs) -> tuple[Any, ...]:
    return tuple(array.shape for array in inputs.values())
