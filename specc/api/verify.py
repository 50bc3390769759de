"""`specc.verify`, which compares a bundle or a package with its source model."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from specc.api.backends import open_backend, open_programs
from specc.ascend.package.emulate import ChipRunner, narrows, unemulated
from specc.ascend.package.read import is_package
from specc.ascend.package.source import as_packaged
from specc.errors import Faults, SpeccError, UnprovedError, UsageError, warning_once
from specc.files import PathLike
from specc.generate.interface import Interface
from specc.generate.load import LoadedDecoder
from specc.generate.request import longest_of, open_decoder
from specc.generate.text import Text
from specc.generate.verify import given_texts, is_for_encoder, step_gaps
from specc.report.text import counted
from specc.runtime.backend import Backend
from specc.runtime.backends.ort import OrtRunner, Settings, usable_cores
from specc.runtime.buckets import lengths_text, refuse_lengths
from specc.runtime.feeds import lengths_of, named_lengths
from specc.runtime.inputs import Inputs, check_input_choice, given_inputs
from specc.runtime.rows import row_unit
from specc.runtime.schedule import Program
from specc.source.model import ModelLike, Source
from specc.verification.compare import DifferenceError, Trial, compare
from specc.verification.edits import Edit
from specc.verification.equal import HALF_TOLERANCE, default_tolerance
from specc.verification.evidence import Coverage, compiled_graph, forced_runs, telling_runs
from specc.verification.reference import Reference, Run, open_source
from specc.verification.samples import Feeds, Sampler
from specc.verification.sizes import sizes_to_try
from specc.verification.steps import Expected, StepReference, judge_steps
from specc.verification.texts import Texts


@dataclass(frozen=True)
class Verification:
    """What `verify` measured.

    Errors are shares of the largest reference value. `dims` are the symbolic lengths of the first sample.
    """

    error: float
    tolerance: float
    outputs: dict[str, float]
    dims: dict[str, int]
    ranks: int
    samples: int = 1
    inner_tensors: int = 0  # that were compared too
    unproved: list[str] = field(default_factory=list)  # what the samples did not test

    def as_dict(self) -> dict[str, Any]:
        return {"equal": None if self.unproved else True, **asdict(self)}

    def __str__(self) -> str:
        at = f" at {lengths_text(self.dims)}" if self.dims else ""
        inner = f" and {counted(self.inner_tensors, 'inner tensor')}" if self.inner_tensors else ""
        more = f" and on {counted(self.samples - 1, 'more sample')}" if self.samples > 1 else ""
        return (
            f"{'compared' if self.unproved else 'verified'} {counted(len(self.outputs), 'output')}{inner} "
            f"on {counted(self.ranks, 'rank')}{at}{more}: "
            f"largest error {self.error:.2g}, tolerance {self.tolerance:g}"
        )


class _Tolerance(NamedTuple):
    given: float | None  # by the user
    is_narrowed: bool  # the chip computes in 16 bits what the model may have in 32

    def of(self, source: Source) -> float:
        if self.given is not None:
            return self.given
        return HALF_TOLERANCE if self.is_narrowed else default_tolerance(source.proto)

    def of_samples(self, source: Source) -> float:
        """Returns what rounding should move the source by less than. A chip's coarser rounding is magnified as much."""
        return min(self.of(source), default_tolerance(source.proto))


@warning_once()
def verify(
    bundle: PathLike,
    model: ModelLike | Source,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    *,
    dim: Mapping[str, int] | None = None,
    input_shape: Mapping[str, Sequence[int]] | None = None,
    microbatches: int = 1,
    backend: str = "local",
    emulate_float16: bool = False,
) -> Verification:
    """Runs a bundle and its source model, and returns only if every output on every rank is within the tolerance.

    A difference raises `SpeccError`, and what could not be proved `UnprovedError`. A package is run in the precision
    that its chip computes in.

    Args:
        inputs: Arrays by name, or an `.npz` file. By default they are made from the model's data flow.
        tolerance: For floats, as a share of the largest reference value. By default 1e-4, or 1e-2 for 16 bits.
        dim: Lengths for the symbolic dimensions of the inputs that are made.
        input_shape: Whole shapes for those inputs.
        microbatches: The parts that the bundle runs the batch in.
        emulate_float16: Runs even a package of the precision `origin` as a chip would that computes in float16.
    """
    if emulate_float16 and (backend == "ascend" or not is_package(bundle)):
        raise UsageError("float16 is emulated for an Ascend package that runs on onnxruntime")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"the tolerance must be a number from 0 up, not {tolerance}")
    opened = open_backend(backend, optimize=False, emulate_float16=emulate_float16, as_chip=is_package(bundle))
    with opened, _naming_overflow(opened):
        with opened.job.raise_on_all():
            programs = open_programs(bundle)
            programs = _variants_taking(programs, input_shape) if input_shape else programs
            lengths = named_lengths(programs[0].signature, dim or {}, input_shape)
        check_input_choice(inputs, {**(dim or {}), **(input_shape or {})})
        allowed = _Tolerance(tolerance, emulate_float16 or narrows(programs[0]))
        takes_span, found = bool(programs[0].manifest.decoder.span), list[Verification]()
        with opened.job.raise_on_all():
            has_only_texts = takes_span or bool(
                inputs and _generates(programs) and is_for_encoder(Interface(programs), inputs)
            )
        if not has_only_texts:
            found.append(_verify_programs(programs, opened, model, inputs, allowed, lengths, microbatches))
        elif dim or input_shape or microbatches != 1:
            raise UsageError("a package that --max-length made has its lengths", "--inputs can give it tokens")
        if has_only_texts or (inputs is None and not (dim or input_shape) and _generates(programs)):
            found += _verify_steps(programs, opened, model, inputs, allowed)
    return _proved(_joined(found), [] if backend == "ascend" else unemulated(programs[0]))


def _proved(found: Verification, unemulated: Sequence[str]) -> Verification:
    """Returns the verification, unless it or the emulation left something unproved."""
    if not (unproved := [*found.unproved, *unemulated]):
        return found
    remedies = ["inputs that the model is meant for may prove it: give them with --inputs"] if found.unproved else []
    remedies += ["--backend ascend compares the package on the chip itself"] if unemulated else []
    found = replace(found, unproved=unproved)
    error = UnprovedError(
        f"no fault was found, but not all is proved: {unproved[0]}", *unproved[1:], str(found), *remedies
    )
    error.verification = found
    raise error


@contextmanager
def _naming_overflow(backend: Backend[Any]) -> Iterator[None]:
    """Adds to a difference the node at which the emulated float16 first went wrong."""
    try:
        yield
    except DifferenceError as error:
        runner = backend.runner
        if not isinstance(runner, ChipRunner) or not any(backend.job.gather(runner.has_rounded)):
            raise
        rounding = ["the package was run in the chip's precision, in which nothing overflows"]
        found = next(filter(None, backend.job.gather(runner.overflow)), rounding)
        raise DifferenceError([*error.faults, SpeccError(*found)], error.first) from None


def _joined(found: Sequence[Verification]) -> Verification:
    outputs = {name: max(it.outputs.get(name, 0) for it in found) for name in found[0].outputs}
    unproved = list(dict.fromkeys(doubt for each in found for doubt in each.unproved))
    error, samples = max(outputs.values(), default=0.0), sum(each.samples for each in found)
    return replace(found[0], error=error, outputs=outputs, samples=samples, unproved=unproved)


def _generates(programs: Sequence[Program]) -> bool:
    try:
        Interface(programs)
    except SpeccError:
        return False
    return True


def _verify_steps(
    programs: Sequence[Program],
    backend: Backend[Any],
    model: ModelLike | Source,
    inputs: Inputs | None,
    tolerance: _Tolerance,
) -> Iterator[Verification]:
    """Verifies a decoder as it generates, at each batch size in turn. Only process 0 opens the model."""
    job, decoder = backend.job, None
    with job.raise_on_all():
        interface, text = open_decoder(programs)
    for batch in interface.batches:
        longest, expected, facts = longest_of(interface, text), dict[int, Expected](), None
        with job.raise_on_all():
            if job.rank == 0:
                source = open_source(model, interface.manifest)
                reference = StepReference(
                    Edit().source(source), interface.manifest, longest, tolerance.of_samples(source)
                )
                if inputs is not None or reference.takes_any_length or interface.decoder.span:
                    texts, expected = _read_texts(reference, interface, text, inputs, batch)
                wanted = list(expected), [each.logits for each in expected.values()]
                facts = (
                    [texts.tokens, list(texts.inputs), *wanted, tolerance.of(source), reference.pools_tokens]
                    if expected
                    else None
                )
        with job.abort_on_error():
            if (facts := job.broadcast(facts, 0)) is None:
                return
        tokens, rows, ends, logits, used, pools_tokens = facts
        # A fused operator rounds differently, which moves dynamically quantised activations by whole steps.
        decoder = decoder or LoadedDecoder(interface, backend, not pools_tokens, longest, Edit().program)
        with job.abort_on_error():
            gaps = step_gaps(decoder, Texts(tokens, rows), dict(zip(ends, logits, strict=True)), used)
        name, error, unproved = interface.decoder.logits, max(each.error for each, _ in gaps.values()), []
        with job.raise_on_all():
            if job.rank == 0:
                unproved = judge_steps(gaps, expected, name, tolerance.given is not None)
                unproved += reference.unreached() if inputs is None else []
        dims, ranks = {"tokens": tokens.shape[1]}, len(interface.manifest.ranks)
        yield Verification(error, used, {name: error}, dims, ranks, unproved=job.broadcast(unproved, 0))


def _read_texts(
    reference: StepReference, interface: Interface, text: Text, inputs: Inputs | None, batch: int
) -> tuple[Texts, dict[int, Expected]]:
    """Has the source read the user's texts. What those lack is made, within the lengths that the ranks take."""
    if inputs is not None:
        tokens, rows = given_texts(interface, text, inputs, batch)
        return (
            reference.read_random(rows, interface.vocabulary) if tokens is None else reference.read(Texts(tokens, rows))
        )
    shapes = interface.encoder.signature.inputs if interface.encoder else ()
    sizes = {it.name: [-1, *(length.size or -1 for length in it.shape[1:])] for it in shapes}
    return reference.read_random(reference.made_inputs(batch, sizes), interface.vocabulary)


def _variants_taking(programs: Sequence[Program], shapes: Mapping[str, Sequence[int]]) -> list[Program]:
    taking, faults = [], Faults()
    for program in programs:
        with faults.collect():
            named_lengths(program.signature, {}, shapes)
            taking.append(program)
    if not taking:
        faults.raise_any()
    return taking


def _verify_programs(
    programs: Sequence[Program],
    backend: Backend[Any],
    model: ModelLike | Source,
    inputs: Inputs | None,
    tolerance: _Tolerance,
    dim: Mapping[str, int],
    microbatches: int,
) -> Verification:
    """Verifies the program that takes the `inputs`, or else every one. Only process 0 opens the model."""
    job, ranks = backend.job, len(programs[0].manifest.ranks)
    trials: list[tuple[int, Trial]] = []
    unproved: list[str] = []
    with job.raise_on_all():
        has_all_ranks = len(job.ranks(ranks)) == ranks
        if job.rank == 0:
            is_on_cpu = isinstance(backend.runner, OrtRunner)
            chooser = _Trials(open_source(model, programs[0].manifest), programs, tolerance, has_all_ranks, is_on_cpu)
            trials = list(chooser.made(dim, microbatches) if inputs is None else chooser.given(inputs))
            unproved = chooser.unproved
    facts = [[index, it.tolerance, lengths_of(programs[index].signature, it.run.feeds)] for index, it in trials]
    facts, unproved = job.broadcast([facts, unproved], 0)
    outputs: dict[str, float] = {}
    damage: dict[tuple[str, str], SpeccError] = {}
    inner, previous = 0, 0
    for (index, *_), trial in itertools.zip_longest(facts, (trial for _, trial in trials)):
        if index != previous and isinstance(backend.runner, OrtRunner):
            backend.runner.close()  # or its sessions would hold the weights once for each variant
        previous = index
        outcome = compare(programs[index], backend, trial, microbatches)
        outputs |= {
            tensor.name: max(outcome.errors.get(tensor.name, 0.0), outputs.get(tensor.name, 0.0))
            for tensor in programs[index].manifest.outputs
        }
        inner, unproved = max(inner, outcome.inner), list(dict.fromkeys(unproved + outcome.unproved))
        damage |= {(message, place): SpeccError(message, place=place) for message, place in outcome.damage}
    if damage:  # only now, so that any difference that it makes is told with it
        raise DifferenceError(list(damage.values()), None)
    _, used, dims = facts[0]
    return Verification(max(outputs.values(), default=0.0), used, outputs, dims, ranks, len(facts), inner, unproved)


class _Trials:
    """Runs the source model. Each of its sessions is gone again before the ranks load their weights."""

    def __init__(
        self, source: Source, programs: Sequence[Program], tolerance: _Tolerance, has_all_ranks: bool, is_on_cpu: bool
    ) -> None:
        self.source, self.programs = Edit().source(source), programs
        self.has_all_ranks, self.is_on_cpu = has_all_ranks, is_on_cpu
        self.settings = Settings(len(usable_cores()), optimize=False)
        self.tolerance, self.is_strict = tolerance.of(source), tolerance.given is not None
        self.is_narrowed = tolerance.is_narrowed
        self.steady = tolerance.of_samples(source)
        self.unproved: list[str] = []

    def made(self, dim: Mapping[str, int], microbatches: int) -> Iterator[tuple[int, Trial]]:
        sizes = [sizes_to_try(program, dim) for program in self.programs]
        if not any(sizes):
            refuse_lengths(self.programs, dim)
        for index, program in ((index, program) for index, program in enumerate(self.programs) if sizes[index]):
            source, manifest = as_packaged(self.source, program), program.signature
            graph, reference = compiled_graph(source, manifest), Reference(source, manifest, self.settings)
            rows = (
                {manifest.batch: (microbatches + 1) * row_unit(manifest)} if microbatches > 1 and manifest.batch else {}
            )
            samplers = (Sampler(graph, manifest, rows | lengths) for lengths in sizes[index])
            coverage = Coverage(graph, manifest, reference)
            runs = [run for it in samplers for run in telling_runs(it, manifest, reference, coverage, self.steady)]
            yield from self._trials(index, source, runs, coverage)

    def given(self, inputs: Inputs) -> Iterator[tuple[int, Trial]]:
        index, feeds = given_inputs(self.programs, inputs)
        source, manifest = as_packaged(self.source, self.programs[index]), self.programs[index].signature
        reference = Reference(source, manifest, self.settings)
        try:
            run = reference.run(feeds)
        except SpeccError as error:
            error.place = self.source.place
            raise
        graph, made = compiled_graph(source, manifest), list[Run]()
        coverage = Coverage(graph, manifest, reference)
        coverage.seen |= coverage.shown_by(run)
        if coverage.has_rows and coverage.constant_outputs:
            with suppress(SpeccError):  # the source may run on nothing that is made for it
                sampler = Sampler(graph, manifest, lengths_of(manifest, feeds))
                made = telling_runs(sampler, manifest, reference, coverage, self.steady)
        yield from self._trials(index, source, [run, *made], coverage, given=feeds)

    def _trials(
        self, index: int, source: Source, runs: Sequence[Run], coverage: Coverage, given: Feeds | None = None
    ) -> Iterator[tuple[int, Trial]]:
        cases = [(source, Edit(), run) for run in runs]
        if self.is_on_cpu:  # an OM model cannot be edited
            cases += forced_runs(source, self.programs[index].signature, self.settings, coverage, runs)
        self.unproved += coverage.unproved()
        for edited, edit, run in cases:
            is_made = run.feeds is not given
            looks_inside = bool(coverage.constant_outputs) or (is_made and self.has_all_ranks)
            facts = self.settings, self.tolerance, self.is_strict, run, looks_inside, is_made
            yield index, Trial(edited, edit, *facts, self.is_narrowed, self.is_on_cpu)
