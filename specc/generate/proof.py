"""Comparing a package that is told spans with its source model, which reads the whole text in one call."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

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
from specc.verification.evidence import MARGIN, compiled_graph
from specc.verification.reference import Reference

_FLIPPED = 0.1  # how far logits may move where dynamic quantisation rounds some activations the other way
_MOST_TEXTS = 4
_MOST_TOKENS = 256
_STEPS = 20  # of one token each, after the prompt


def made_texts(interface: Interface, batch: int) -> list[Array]:
    """Returns several batches of random tokens, of which the teacher takes a steady one."""
    shape = batch, min(interface.decoder.longest, _MOST_TOKENS)
    return [np.random.default_rng(seed).integers(interface.vocabulary, size=shape) for seed in range(_MOST_TEXTS)]


def given_tokens(interface: Interface, feeds: Mapping[str, Array]) -> Array:
    name, longest = interface.decoder.tokens, interface.decoder.longest
    tokens = np.asarray(feeds.get(name, ()))
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size or tokens.shape[1] > longest:
        raise SpeccError(f'the inputs must have "{name}", as whole numbers of [rows, 1 to {longest} tokens]')
    if not 0 <= tokens.min() <= tokens.max() < interface.vocabulary:
        raise SpeccError(f'"{name}" has a token beyond the {interface.vocabulary} of the model')
    return tokens


class Lesson(NamedTuple):
    """What the source model makes of a text."""

    tokens: Array
    logits: Array  # of the last positions, from one call
    rounding: dict[int, float]  # how far the logits after so many tokens move if the source reads the text in steps


class Teacher:
    """The source model."""

    def __init__(self, source: Source, interface: Interface) -> None:
        manifest = interface.manifest
        self._graph = compiled_graph(source, Bundle(fixed=manifest.fixed))
        if not (decoder := interface_of(self._graph)) or decoder.obstacle:
            raise SpeccError("this is not the decoder that the package was made from", place=source.place)
        inputs = [Tensor(name=value.name) for value in self._graph.inputs]
        whole = Bundle(inputs=inputs, outputs=manifest.outputs, fixed=manifest.fixed)
        self._decoder = decoder
        self._reference = Reference(source, whole, Settings(len(usable_cores()), optimize=False))

    def steadiest(self, texts: Iterable[Array], tolerance: float) -> Lesson:
        """Reads texts until rounding stays well inside the tolerance. On some, a model magnifies it a hundredfold."""
        lessons: list[tuple[float, Lesson]] = []
        for lesson in map(self._lesson, texts):
            lessons.append((max(lesson.rounding.values()), lesson))
            if lessons[-1][0] * MARGIN <= tolerance:
                break
        return min(lessons, key=lambda pair: pair[0])[1]

    def _lesson(self, tokens: Array) -> Lesson:
        decoder, length, random = self._decoder, tokens.shape[1], np.random.default_rng(0)
        caches, rounding, ends = self._empty_caches(len(tokens)), {}, _ends(length)
        logits = np.array(self._run(tokens, 0, caches)[decoder.logits][:, -len(ends) :])
        for start, end in zip((0, *ends), ends, strict=False):
            values = self._run(tokens[:, :end], start, caches)
            caches = {cache.past: values[cache.present] for cache in decoder.caches}
            if not start:
                caches = {name: nudged(it, random.integers(-1, 2, it.shape)) for name, it in caches.items()}
            if length - end < logits.shape[1]:  # some models give only the last position's logits
                rounding[end] = gap(values[decoder.logits][:, -1:], logits[:, [end - length - 1]], 0).error
        return Lesson(tokens, logits, rounding)

    def _empty_caches(self, batch: int) -> dict[str, Array]:
        caches = {}
        for cache in self._decoder.caches:
            past, present = (self._graph.values[name].dims for name in (cache.past, cache.present))
            heads, features = (evaluate(past[dim] if isinstance(past[dim], int) else present[dim]) for dim in (1, 3))
            caches[cache.past] = np.zeros((batch, heads, cache.window, features))
        return caches

    def _run(self, text: Array, start: int, caches: Mapping[str, Array]) -> Mapping[str, Array]:
        """Runs the tokens from `start` on, after the `caches` of those before."""
        decoder, tokens = self._decoder, text[:, start:]
        feeds = {decoder.tokens: tokens, decoder.mask: np.ones(text.shape), **caches}
        feeds[decoder.positions] = np.broadcast_to(np.arange(start, text.shape[1]), tokens.shape)
        feeds = {it.name: feeds[it.name].astype(DTYPES[it.type_name]) for it in self._graph.inputs}
        return self._reference.run(feeds).values


def _ends(length: int) -> range:
    """Returns how many tokens have been read after the prompt, and after each step."""
    return range(length - min(_STEPS, length // 2), length + 1)


def compare_steps(
    interface: Interface,
    backend: Backend[Any],
    lesson: Lesson | None,
    tokens: Array,
    tolerance: float,
    is_strict: bool,
) -> tuple[float, list[str]]:
    """Gives the largest error, and what is not proved. Only process 0 has the lesson.

    The package reads most of the text as a prompt, and the rest a token at a time. `is_strict` makes any
    error beyond the tolerance a difference.
    """
    job, variants, length = backend.job, interface.variants_for(len(tokens)), tokens.shape[1]
    programs = [load_intact(program, backend) for program in interface.programs]
    ends, found = _ends(length), dict[int, tuple[Gap, int]]()
    with job.abort_on_error():
        wanted = job.broadcast(lesson and lesson.logits, 0)
        cache = AppendedCache(interface, programs, variants, len(tokens))
        for start, end in zip((0, *ends), ends, strict=False):
            values = cache.extend(tokens[:, start:end].tolist())
            if length - end < wanted.shape[1]:  # some models give only the last position's logits
                found[end] = max(_gaps(programs[variants[-1].number], values, wanted[:, [end - length - 1]], tolerance))
    fault, unsteady = "", []
    with job.raise_on_all():
        for end, ((error, cause), rank) in found.items():
            if lesson and cause and not fault:
                if not is_strict and error <= _FLIPPED and error <= ROUNDINGS * lesson.rounding[end]:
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
