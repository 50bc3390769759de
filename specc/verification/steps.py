"""Comparing what a decoder gives step by step with what its source gives for the same text, read whole."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from specc.bundle.ports import declared_tensor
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
from specc.verification.edits import Edit
from specc.verification.equal import Gap, gap, is_rounding, nudged
from specc.verification.evidence import MARGIN, compiled_graph
from specc.verification.reader import Reader
from specc.verification.texts import Texts, encoder_rows, random_texts

_LONGEST_CHECKED = 1 << 14  # tokens. The source's memory grows with the square of a text's length.

_USUAL_TOKENS = 160  # more than one chunk
_MOST_TEXTS = 4
_FLIPPED = 0.1  # how far logits may move where dynamic quantisation rounds some activations the other way
_STEPS, _STEPS_AT_A_LANDMARK = 20, 4  # of one token each
_SINGLE_CALLS = 4  # of a source that takes one token at a time. It runs its encoder again in each.
_MOST_SINGLE_CALLS = 12
_SPECIAL_TOKENS = 4  # the lowest ids. Some decoders pass over a padding token only in a text that they read whole.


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
        self._graph, self._uncached = graph, source.uncached and Edit().source(source.uncached)
        self._tolerance, self._reached = tolerance, _LONGEST_CHECKED
        self._source, self._longest, found = source, longest, DecoderInputs(graph, decoder)
        self.takes_any_length = found.counts_tokens(graph.values[decoder.tokens].dims) and not any(
            isinstance(length, int) for length in (found.mask.dims[1:] if found.mask else ())
        )
        self._switches, self.pools_tokens = SwitchFinder(found, longest).switches, found.pools_tokens()
        landmarks = {*self._switches.lengths, self._switches.unsteady, *(n + 1 for n in mask_constants(found))}
        self._landmarks = sorted(length for length in landmarks if _STEPS < length <= longest)

    def made_inputs(self, rows: int, shapes: Mapping[str, Sequence[int]]) -> list[dict[str, Array]]:
        """Makes each row's inputs for the encoder, if there is one."""
        return encoder_rows(self._graph, self._manifest, rows, shapes, self._longest)

    def read_random(self, inputs: Sequence[Mapping[str, Array]], vocabulary: int) -> tuple[Texts, dict[int, Expected]]:
        """Reads random texts that reach past every length at which the graph changes its behaviour."""
        needed = max((length + _STEPS // 2 for length in self._landmarks if length <= _LONGEST_CHECKED), default=0)
        length = min(max(needed, _USUAL_TOKENS), self._longest)
        if self._is_read_in_steps:
            self._reached = length = min(length, _MOST_SINGLE_CALLS)
        count = 1 if needed > _USUAL_TOKENS or self._manifest.decoder.encoder.inputs else _MOST_TEXTS
        ids = range(_SPECIAL_TOKENS if self._uncached and vocabulary > _SPECIAL_TOKENS else 0, vocabulary)
        texts = [random_texts(self._manifest, inputs, length, ids, seed) for seed in range(count)]
        with suppress(SpeccError):  # the source may have a limit that its graph does not show
            return self.read(*texts)
        self._reached = min(_STEPS, self._reached)
        return self.read(*(Texts(it.tokens[:, :_STEPS], it.inputs) for it in texts))

    @property
    def _is_read_in_steps(self) -> bool:
        """Whether only single tokens give the source's answer, since no graph of it reads a whole text alike."""
        return self._manifest.decoder.takes_one_token and (self.pools_tokens or self._uncached is None)

    def unreached(self) -> list[str]:
        """Returns a doubt if the graph changes its behaviour at a length that `read_random` has not reached."""
        beyond = [length for length in self._landmarks if length > self._reached]
        return [
            f"the decoder changes its behaviour at {length} tokens, which no sample reaches" for length in beyond[:1]
        ]

    def read(self, *texts: Texts) -> tuple[Texts, dict[int, Expected]]:
        """Returns the first texts on which rounding stays well inside the tolerance, or else the steadiest ones."""
        settings = Settings(len(usable_cores()), optimize=False)
        found: list[tuple[float, Texts, dict[int, Expected]]] = []
        stepping = Reader(self._source, self._manifest, settings)
        whole = Reader(self._uncached, self._manifest, settings) if self._uncached else stepping
        read_row = self._read_by_token if self._manifest.decoder.takes_one_token else self._read_row
        for each in texts:
            runs = [list(run) for _, run in itertools.groupby(self._ends(each.tokens.shape[1]), self._switches.latest)]
            rows = [
                dict(it for run in runs for it in read_row(whole, stepping, *row, run))
                for row in zip(*each, strict=True)
            ]
            expected = {
                end: Expected(np.stack([row[end].logits for row in rows]), max(row[end].moved for row in rows))
                for end in rows[0]
            }
            found.append((max(it.moved for it in expected.values()), each, expected))
            if found[-1][0] * MARGIN <= self._tolerance:
                break
        return min(found, key=lambda it: it[0])[1:]

    def _ends(self, length: int) -> list[int]:
        """Returns the lengths to stop at. Where tokens share statistics, only the whole text's logits are compared."""
        if self.pools_tokens:
            return sorted({max(length - 1, 1), length})
        steps = _STEPS_AT_A_LANDMARK if 0 < self._switches.unsteady < length else _STEPS
        near = (range(at - _STEPS_AT_A_LANDMARK // 2, at + _STEPS_AT_A_LANDMARK // 2) for at in self._landmarks)
        ends = {*range(length - min(steps, length // 2), length + 1), *itertools.chain(*near)}
        return sorted(end for end in ends if end <= length)

    def _read_row(
        self, reader: Reader, stepping: Reader, text: Array, inputs: Mapping[str, Array], ends: Sequence[int]
    ) -> Iterator[tuple[int, Expected]]:
        """No switch lies between the `ends`, so one call gives the logits after each of them."""
        random, caches = np.random.default_rng(0), dict[str, Array]()
        whole, _ = reader.run(text[: ends[-1]], inputs, 0, {})
        for start, end in zip((0, *ends), ends, strict=False):
            if end - start > 1 and stepping.rows > 1:  # GroupQueryAttention adds one token to several rows' caches
                start, caches = 0, {}
            stepped, caches = stepping.run(text[:end], inputs, start, caches)
            caches = {name: nudged(it, random.integers(-1, 2, it.shape) * (not start)) for name, it in caches.items()}
            if ends[-1] - end < (1 if self.pools_tokens else len(whole)):  # some models give only the last logits
                logits = np.array(whole[end - ends[-1] - 1])
                yield end, Expected(logits, gap(stepped[-1], logits, 0).error)

    def _read_by_token(
        self, reader: Reader, stepping: Reader, text: Array, inputs: Mapping[str, Array], ends: Sequence[int]
    ) -> Iterator[tuple[int, Expected]]:
        """Compares the source's two decoders on the first tokens, to see how far its logits move in steps."""
        stepped, caches = list[Array](), dict[str, Array]()
        for start in range(ends[-1] if self._is_read_in_steps else min(ends[-1], _SINGLE_CALLS)):
            logits, caches = stepping.run(text[: start + 1], inputs, start, caches)
            stepped.append(logits[-1])
        whole = reader.run(text[: ends[-1]], inputs, 0, {})[0] if self._uncached else np.stack(stepped)
        moved = max(gap(own, theirs, 0).error for own, theirs in zip(stepped, whole, strict=False))
        for end in ends:
            yield end, Expected(np.array((stepped if self._is_read_in_steps else whole)[end - 1]), moved)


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
