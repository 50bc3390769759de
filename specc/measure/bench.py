"""`specc bench`: how fast a bundle runs, and where each rank's time goes."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from specc.bundle.ports import tensor_named
from specc.bundle.read import rank_source
from specc.errors import SpeccError
from specc.generate.load import LoadedDecoder
from specc.generate.request import longest_of, make_requests, open_decoder
from specc.generate.transcript import Transcript
from specc.passes.load import load_graph
from specc.progress import progress
from specc.runtime.backend import Backend
from specc.runtime.backends.ort import Settings, provider_named, usable_cores
from specc.runtime.buckets import refuse_lengths
from specc.runtime.engine import Engine
from specc.runtime.feeds import lengths_of, named_lengths
from specc.runtime.inputs import Inputs, check_input_choice, given_inputs
from specc.runtime.schedule import Program
from specc.source.model import ModelLike
from specc.verification.evidence import compiled_graph, first_run
from specc.verification.reference import Reference, open_source
from specc.verification.samples import Feeds, Sampler
from specc.verification.sizes import sizes_to_try

_RUNS_A_TURN = 5
_PROMPT_TOKENS, _NEW_TOKENS, _TEXTS = 128, 32, 3


class Timing(NamedTuple):
    median_seconds: float
    least_seconds: float
    rows_per_second: float


class RankTime(NamedTuple):
    """Means over the calls. Communication includes waiting for other ranks."""

    compute_seconds: float
    communication_seconds: float


@dataclass(frozen=True)
class Benchmark:
    """The times of a bundle and of its unsharded model, and where each rank's time went."""

    runs: int
    dims: dict[str, int]
    sharded: Timing
    unsharded: Timing | None
    ranks: list[RankTime]


class GenerationTiming(NamedTuple):
    """How fast a decoder answers one prompt, as medians over several texts."""

    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float


@dataclass(frozen=True)
class Workload:
    """What `specc bench` is asked to run."""

    model: ModelLike | None
    inputs: Inputs | None
    dim: Mapping[str, int]
    input_shape: Mapping[str, Sequence[int]]
    provider: str | None
    microbatches: int
    runs: int


def bench(programs: Sequence[Program], backend: Backend[Any], work: Workload) -> Benchmark:
    """The two sides take turns, so that a change in the machine's load hits both. Only process 0 runs the source."""
    check_input_choice(work.inputs, {**work.dim, **work.input_shape})
    job = backend.job
    with job.raise_on_all():
        job.ranks(len(programs[0].manifest.ranks))
        index, feeds, reference = _prepare(programs, work) if job.rank == 0 else (0, {}, None)
    with job.abort_on_error():
        index, feeds = job.broadcast([index, feeds], 0)
    engine = Engine(programs[index : index + 1], backend)
    executor = engine.programs[0].executor

    def run_sharded() -> None:
        engine.run(None, feeds, work.microbatches)

    run_whole = reference and reference.timed(feeds)
    sharded: list[float] = []
    unsharded: list[float] = []
    spent = {rank: [0.0, 0.0] for rank in executor.schedules}
    with progress("timing", work.runs) as advance:
        for done in range(0, work.runs, _RUNS_A_TURN):
            count = min(_RUNS_A_TURN, work.runs - done)
            run_sharded()  # each turn starts with a call that is not timed
            executor.reset_clocks()
            sharded += _seconds(run_sharded, count)
            for rank, own in spent.items():
                own[0] += executor.computing[rank] / work.runs
                own[1] += executor.communicating[rank] / work.runs
            with job.raise_on_all():
                unsharded += _seconds(run_whole, count + 1)[1:] if run_whole else []
            advance(count)

    manifest = programs[index].signature
    dims = lengths_of(manifest, feeds)
    rows = dims.get(manifest.batch) or next((len(value) for value in feeds.values() if getattr(value, "ndim", 0)), 1)
    ranks = [RankTime(*times) for own in job.gather(list(spent.values())) for times in own]
    return Benchmark(work.runs, dims, _timing(sharded, rows), _timing(unsharded, rows) if unsharded else None, ranks)


def bench_generation(
    programs: Sequence[Program], backend: Backend[Any], prompt_tokens: int | None, new_tokens: int | None
) -> GenerationTiming | None:
    """`None` for what cannot generate from a prompt, unless a length is given."""
    with backend.job.raise_on_all():
        try:
            interface, text = open_decoder(programs)
        except SpeccError:
            if prompt_tokens or new_tokens:
                raise
            return None
        if interface.encoder and not interface.decoder.encoder.tokens and not (prompt_tokens or new_tokens):
            return None
        longest = longest_of(interface, text)
        new_tokens = max(2, new_tokens or min(_NEW_TOKENS, longest // 2))
        prompt = np.arange(prompt_tokens or max(1, min(_PROMPT_TOKENS, longest - new_tokens))) % interface.vocabulary
        unset = dict.fromkeys(text.settings) | {"decoder_start_token_id": 0}  # so that every model is timed alike
        requests = make_requests(
            interface, text, prompt.tolist(), max_new_tokens=new_tokens, ignore_eos=True, settings=unset
        )
    decoder, firsts, laters = LoadedDecoder(interface, backend, True, longest), [], []
    for _ in range(_TEXTS):
        tokens = Transcript(requests, text, streams=False).generate(decoder)
        first, *later = np.diff([perf_counter(), *(perf_counter() for _ in tokens)]).tolist()
        firsts.append(first)
        laters += later
    return GenerationTiming(len(prompt), new_tokens, statistics.median(firsts), 1 / statistics.median(laters))


def _prepare(programs: Sequence[Program], work: Workload) -> tuple[int, Feeds, Reference | None]:
    index, feeds = (0, None) if work.inputs is None else given_inputs(programs, work.inputs)
    dim = named_lengths(programs[index].signature, work.dim, work.input_shape)
    if feeds is None:  # the first variant that has those lengths is timed at its largest size
        sizes = ((index, it) for index, program in enumerate(programs) for it in sizes_to_try(program, dim))
        index, dim = next(sizes, None) or refuse_lengths(programs, dim)
    folder, manifest = programs[index].folder, programs[index].signature
    if work.model is not None:
        source = open_source(work.model, manifest)
        settings = Settings(len(usable_cores()), provider=provider_named(work.provider))
        reference = Reference(source, manifest, settings)
        if feeds is None:
            feeds = dict(
                first_run(Sampler(compiled_graph(source, manifest), manifest, dim), manifest, reference)[1].feeds
            )
        return index, feeds, reference
    if feeds is None:  # the first rank's graph shows most of what the inputs are for
        if manifest.decoder.counts_tokens:  # GroupQueryAttention adds only one token to several rows' caches
            new = tensor_named(manifest.inputs, manifest.decoder.tokens).shape[1].symbol
            dim = {new: 1, **dim} if new else dim
        first = manifest.ranks[0].model
        graph = load_graph(rank_source(folder, first)) if first else None
        _, feeds = next(iter(Sampler(graph, manifest, dim)))
    return index, feeds, None


def _seconds(call: Callable[[], object], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times


def _timing(seconds: Sequence[float], rows: int) -> Timing:
    return Timing(statistics.median(seconds), min(seconds), rows / statistics.median(seconds))
