"""Comparing what a decoder gives step by step with what its source gives for the same text, read whole."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from specc.bundle.decoder_feeds import cache_shape, source_feeds
from specc.bundle.ports import declared_tensor, tensor_named
from specc.bundle.read import DTYPES
from specc.decoder.inputs import DecoderInputs
from specc.decoder.interface import interface_of
from specc.decoder.masks import mask_constants
from specc.decoder.switches import SwitchFinder
from specc.errors import SpeccError
from specc.runtime.backends.ort import Settings, usable_cores
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array
from specc.source.model import Source
from specc.verification.compare import DifferenceError
from specc.verification.equal import Gap, gap, is_rounding, nudged
from specc.verification.evidence import MARGIN, compiled_graph
from specc.verification.reference import Reference

_LONGEST_CHECKED = 1 << 14  # tokens. The source's memory grows with the square of a text's length.

_USUAL_TOKENS = 160  # more than one chunk
_MOST_TEXTS = 4
_FLIPPED = 0.1  # how far logits may move where dynamic quantisation rounds some activations the other way
_STEPS, _STEPS_AT_A_LANDMARK = 20, 4  # of one token each


class Expected(NamedTuple):
    """The source's logits after some tokens of each row, and how far they move if it reads the text in steps."""

    logits: Array
    moved: float


class StepReference:
    """The source model of a decoder. It reads each row alone."""

    def __init__(self, source: Source, manifest: Bundle, longest: int, tolerance: float) -> None:
        graph = compiled_graph(source, Bundle(fixed=manifest.fixed))
        if not (decoder := interface_of(graph)) or decoder.obstacle:
            raise SpeccError("this is not the decoder that was compiled", place=source.place)
        inputs, outputs = map(declared_tensor, graph.inputs), map(declared_tensor, graph.outputs)
        self._manifest = Bundle(inputs=inputs, outputs=outputs, fixed=manifest.fixed, decoder=decoder)
        self._tolerance, self._reached = tolerance, _LONGEST_CHECKED
        self._source, self._longest, found = source, longest, DecoderInputs(graph, decoder)
        self._rows = tensor_named(self._manifest.inputs, decoder.tokens).shape[0].size or 1
        self.takes_any_length = found.counts_tokens(graph.values[decoder.tokens].dims) and not any(
            isinstance(length, int) for length in (found.mask.dims[1:] if found.mask else ())
        )
        self._switches, self.pools_tokens = SwitchFinder(found, longest).switches, found.pools_tokens()
        landmarks = {*self._switches.lengths, self._switches.unsteady, *(n + 1 for n in mask_constants(found))}
        self._landmarks = sorted(length for length in landmarks if _STEPS < length <= longest)

    def read_random(self, rows: int, vocabulary: int) -> tuple[Array, dict[int, Expected]]:
        """Reads random texts that reach past every length at which the graph changes its behaviour."""
        needed = max((length + _STEPS // 2 for length in self._landmarks if length <= _LONGEST_CHECKED), default=0)
        shape = rows, min(max(needed, _USUAL_TOKENS), self._longest)
        count = 1 if needed > _USUAL_TOKENS else _MOST_TEXTS
        texts = [np.random.default_rng(seed).integers(vocabulary, size=shape) for seed in range(count)]
        with suppress(SpeccError):  # the source may have a limit that its graph does not show
            return self.read(*texts)
        self._reached = _STEPS
        return self.read(*(text[:, :_STEPS] for text in texts))

    def unreached(self) -> list[str]:
        """Returns a doubt if the graph changes its behaviour at a length that `read_random` has not reached."""
        beyond = [length for length in self._landmarks if length > self._reached]
        return [
            f"the decoder changes its behaviour at {length} tokens, which no sample reaches" for length in beyond[:1]
        ]

    def read(self, *texts: Array) -> tuple[Array, dict[int, Expected]]:
        """Returns the first text on which rounding stays well inside the tolerance, or else the steadiest one."""
        reference = Reference(self._source, self._manifest, Settings(len(usable_cores()), optimize=False))
        found: list[tuple[float, Array, dict[int, Expected]]] = []
        for text in texts:
            runs = [list(run) for _, run in itertools.groupby(self._ends(text.shape[1]), self._switches.latest)]
            rows = [dict(it for run in runs for it in self._read_row(reference, row, run)) for row in text]
            expected = {
                end: Expected(np.stack([row[end].logits for row in rows]), max(row[end].moved for row in rows))
                for end in rows[0]
            }
            found.append((max(each.moved for each in expected.values()), text, expected))
            if found[-1][0] * MARGIN <= self._tolerance:
                break
        return min(found, key=lambda each: each[0])[1:]

    def _ends(self, length: int) -> list[int]:
        """Returns the lengths to stop at. Where tokens share statistics, only the whole text's logits are compared."""
        if self.pools_tokens:
            return sorted({max(length - 1, 1), length})
        steps = _STEPS_AT_A_LANDMARK if 0 < self._switches.unsteady < length else _STEPS
        near = (range(at - _STEPS_AT_A_LANDMARK // 2, at + _STEPS_AT_A_LANDMARK // 2) for at in self._landmarks)
        ends = {*range(length - min(steps, length // 2), length + 1), *itertools.chain(*near)}
        return sorted(end for end in ends if end <= length)

    def _read_row(self, reference: Reference, text: Array, ends: Sequence[int]) -> Iterator[tuple[int, Expected]]:
        """No switch lies between the `ends`, so one call gives the logits after each of them."""
        decoder, random = self._manifest.decoder, np.random.default_rng(0)
        dtypes = {tensor.name: DTYPES[tensor.dtype] for tensor in self._manifest.inputs}
        shapes = {it.past: cache_shape(self._manifest, it, self._rows, it.window) for it in decoder.caches}
        caches = empty = {name: np.zeros(shape, dtypes[name]) for name, shape in shapes.items()}

        def run(start: int, end: int, caches: Mapping[str, Array]) -> tuple[Array, dict[str, Array]]:
            feeds = source_feeds(self._manifest, np.tile(text[start:end], (self._rows, 1)), start)
            values = reference.run({**feeds, **caches}).values
            logits = values[decoder.logits][0]
            return logits.reshape(-1, logits.shape[-1]), {it.past: values[it.present] for it in decoder.caches}

        whole, _ = run(0, ends[-1], empty)
        for start, end in zip((0, *ends), ends, strict=False):
            if end - start > 1 and self._rows > 1:  # GroupQueryAttention adds one token to several rows' caches
                start, caches = 0, empty
            stepped, caches = run(start, end, caches)
            caches = {name: nudged(it, random.integers(-1, 2, it.shape) * (not start)) for name, it in caches.items()}
            if ends[-1] - end < (1 if self.pools_tokens else len(whole)):  # some models give only the last logits
                logits = np.array(whole[end - ends[-1] - 1])
                yield end, Expected(logits, gap(stepped[-1], logits, 0).error)


def judge_steps(
    gaps: Mapping[int, tuple[Gap, int]], expected: Mapping[int, Expected], logits: str, is_strict: bool
) -> list[str]:
    """Raises for a difference, and returns what is not proved. `gaps` has the worst rank's for each length."""
    wrong = {end: found for end, found in gaps.items() if found[0].cause}
    for end, ((error, cause), rank) in wrong.items():
        if is_strict or error > _FLIPPED or not is_rounding(error, expected[end].moved):
            message = f'the output "{logits}" differs on rank {rank} after {end} tokens: {cause}'
            raise DifferenceError([SpeccError(message)], None)
    doubt = f"the logits differ at {len(wrong)} of {len(gaps)} positions, as far as the source's own do in steps"
    return [doubt] if wrong else []
