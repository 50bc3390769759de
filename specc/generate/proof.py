"""Comparing a package that is told spans with its source model, which reads the whole text in one call."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from specc.bundle.decoder import interface_of
from specc.bundle.ports import take
from specc.bundle.read import DTYPES
from specc.errors import SpeccError
from specc.generate.cache import AppendedCache
from specc.generate.interface import Interface
from specc.ir.constant import Array
from specc.ir.source.model import Source
from specc.layout.size import evaluate
from specc.runtime.backend import Backend
from specc.runtime.backends.ort import Settings, usable_cores
from specc.runtime.loaded import LoadedProgram, load_intact
from specc.schemas.bundle_pb2 import Bundle, Tensor
from specc.verification.compare import ROUNDINGS, DifferenceError
from specc.verification.equal import Gap, gap, nudged, scale_of
from specc.verification.evidence import compiled_graph
from specc.verification.reference import Reference

_FLIPPED = 0.1  # how far logits may move where dynamic quantisation rounds some activations the other way
_MOST_TOKENS = 256
_STEPS = 20  # of one token each, after the prompt


def made_tokens(interface: Interface, batch: int) -> Array:
    length = min(interface.decoder.longest, _MOST_TOKENS)
    return np.random.default_rng(0).integers(interface.vocabulary, size=(batch, length))


def given_tokens(interface: Interface, feeds: Mapping[str, Array]) -> Array:
    name, longest = interface.decoder.tokens, interface.decoder.longest
    tokens = np.asarray(feeds.get(name, ()))
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size or tokens.shape[1] > longest:
        raise SpeccError(f'the inputs must have "{name}", as whole numbers of [rows, 1 to {longest} tokens]')
    if not 0 <= tokens.min() <= tokens.max() < interface.vocabulary:
        raise SpeccError(f'"{name}" has a token beyond the {interface.vocabulary} of the model')
    return tokens


class Teacher:
    """The source model. `logits` are those of the last positions of `tokens`, from one call."""

    def __init__(self, source: Source, interface: Interface, tokens: Array) -> None:
        manifest = interface.manifest
        self._graph = compiled_graph(source, Bundle(fixed=manifest.fixed))
        if not (decoder := interface_of(self._graph)) or decoder.obstacle:
            raise SpeccError("this is not the decoder that the package was made from", place=source.place)
        self._source, self._decoder, self._tokens, self._empty = source, decoder, tokens, {}
        for cache in decoder.caches:
            past, present = (self._graph.values[name].dims for name in (cache.past, cache.present))
            heads, features = (evaluate(past[dim] if isinstance(past[dim], int) else present[dim]) for dim in (1, 3))
            self._empty[cache.past] = np.zeros((len(tokens), heads, cache.window, features))
        inputs = [Tensor(name=value.name) for value in self._graph.inputs]
        self._manifest = Bundle(inputs=inputs, outputs=manifest.outputs, fixed=manifest.fixed)
        self.logits = np.array(self._run(0, tokens.shape[1], self._empty)[decoder.logits][:, -_STEPS - 1 :])

    def rounding(self, end: int) -> float:
        """How far the logits after `end` tokens move if the last has a call of its own, and so rounds otherwise."""
        before, decoder, random = self._run(0, max(end - 1, 1), self._empty), self._decoder, np.random.default_rng(0)
        caches = {it.past: nudged(x := before[it.present], random.integers(-1, 2, x.shape)) for it in decoder.caches}
        again = self._run(end - 1, end, caches if end > 1 else self._empty)[decoder.logits]
        return gap(again, self.logits[:, [end - self._tokens.shape[1] - 1]], 0).error

    def _run(self, start: int, end: int, caches: Mapping[str, Array]) -> Mapping[str, Array]:
        decoder, tokens = self._decoder, self._tokens[:, start:end]
        feeds = {decoder.tokens: tokens, decoder.mask: np.ones((len(tokens), end)), **caches}
        feeds[decoder.positions] = np.broadcast_to(np.arange(start, end), tokens.shape)
        feeds = {it.name: feeds[it.name].astype(DTYPES[it.type_name]) for it in self._graph.inputs}
        return Reference(self._source, self._manifest, Settings(len(usable_cores()), optimize=False)).run(feeds).values


def compare_steps(
    interface: Interface,
    backend: Backend[Any],
    teacher: Teacher | None,
    tokens: Array,
    tolerance: float,
    is_strict: bool,
) -> tuple[float, list[str]]:
    """Gives the largest error, and what is not proved. Only process 0 has a teacher.

    The package reads most of the text as a prompt, and the rest a token at a time. `is_strict` makes any
    error beyond the tolerance a difference.
    """
    job, variants, length = backend.job, interface.variants_for(len(tokens)), tokens.shape[1]
    programs = [load_intact(program, backend) for program in interface.programs]
    ends, found = range(length - min(_STEPS, length // 2), length + 1), dict[int, tuple[Gap, int]]()
    with job.abort_on_error():
        wanted = job.broadcast(teacher and teacher.logits, 0)
        cache = AppendedCache(interface, programs, variants, len(tokens))
        for start, end in zip((0, *ends), ends, strict=False):
            values = cache.extend(tokens[:, start:end].tolist())
            if length - end < wanted.shape[1]:  # some models give only the last position's logits
                found[end] = max(_gaps(programs[variants[-1].number], values, wanted[:, [end - length - 1]], tolerance))
    fault, unsteady = "", []
    with job.raise_on_all():
        for end, ((error, cause), rank) in found.items():
            if teacher and cause and not fault:
                if not is_strict and error <= _FLIPPED and error <= ROUNDINGS * teacher.rounding(end):
                    unsteady.append(end)
                else:
                    fault = (
                        f'the output "{interface.decoder.logits}" differs on rank {rank} after {end} tokens: {cause}'
                    )
    fault, unsteady = job.broadcast([fault, unsteady], 0)
    if fault:
        raise DifferenceError([SpeccError(fault)], None)
    doubt = f"the logits differ at {len(unsteady)} of {len(found)} positions, as far as the source's own rounding goes"
    return max(each.error for each, _ in found.values()), [doubt] if unsteady else []


def _gaps(loaded: LoadedProgram[Any], values: Any, want: Array, tolerance: float) -> Iterator[tuple[Gap, int]]:
    decoder = loaded.manifest.decoder
    for rank, part in loaded.givers[decoder.logits].items():
        logits = loaded.piece(decoder.logits, rank, values)
        yield gap(logits, take(decoder.logits, want, part), tolerance, scale_of(want)), rank
        if logits.size:
            scores, places = (loaded.piece(it, rank, values) for it in (decoder.best_scores, decoder.best_places))
            own = logits[:, 0].astype(np.float64)
            best = -np.sort(-own)[:, : scores.shape[1]]
            for got in (scores.astype(np.float64), np.take_along_axis(own, places.clip(0, own.shape[1] - 1), 1)):
                if not np.array_equal(got, best):
                    yield Gap(np.inf, "its candidates are not its best logits"), rank
