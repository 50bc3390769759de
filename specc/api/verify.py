"""`specc.verify`."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from specc.api.backends import open_backend, open_programs
from specc.api.run import Inputs, check_input_choice, given_inputs, read_inputs
from specc.ascend.package.emulate import FLOAT16_TOLERANCE, Float16Runner
from specc.ascend.package.read import is_package
from specc.ascend.package.source import as_packaged
from specc.bundle.ports import tensor_named
from specc.errors import Faults, SpeccError, UsageError, warn, warning_once
from specc.files import PathLike
from specc.generate.interface import Interface
from specc.generate.proof import Teacher, compare_steps, given_tokens, made_tokens
from specc.ir.source.model import ModelLike, Source, open_model
from specc.report.text import counted
from specc.runtime.backend import Backend
from specc.runtime.backends.ort import Settings, usable_cores
from specc.runtime.feeds import lengths_of, named_lengths
from specc.runtime.rows import row_unit
from specc.runtime.schedule import Program
from specc.verification.compare import DifferenceError, Trial, compare
from specc.verification.equal import default_tolerance
from specc.verification.evidence import Coverage, compiled_graph, telling_runs
from specc.verification.reference import Reference, Run, check_fingerprint
from specc.verification.samples import Sampler, lengths_text


@dataclass(frozen=True)
class Verification:
    """Errors are shares of the largest reference value. `dims` are the symbolic lengths of the first sample."""

    error: float
    tolerance: float
    outputs: dict[str, float]
    dims: dict[str, int]
    ranks: int
    samples: int = 1
    inner_tensors: int = 0  # that were compared too
    unproved: list[str] = field(default_factory=list)  # what the samples did not test

    def as_dict(self) -> dict[str, Any]:
        return {"equal": True, **asdict(self)}

    def __str__(self) -> str:
        at = f" at {lengths_text(self.dims)}" if self.dims else ""
        inner = f" and {counted(self.inner_tensors, 'inner tensor')}" if self.inner_tensors else ""
        more = f" and on {counted(self.samples - 1, 'more sample')}" if self.samples > 1 else ""
        doubt = ", but not all is proved" if self.unproved else ""
        return (
            f"verified {counted(len(self.outputs), 'output')}{inner} on {counted(self.ranks, 'rank')}{at}{more}: "
            f"largest error {self.error:.2g}, tolerance {self.tolerance:g}{doubt}"
        )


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
    """Runs a bundle and its source model, and raises `SpeccError` if any rank's output differs.

    Whatever the inputs leave untested is a `SpeccWarning`, and is listed in `unproved`.

    Args:
        inputs: Arrays by name, or an `.npz` file. By default they are made from the model's data flow.
        tolerance: For floats, as a share of the largest reference value. By default 1e-4, or 1e-2 for 16-bit models.
        dim: Lengths for the symbolic dimensions of the inputs that are made.
        input_shape: Whole shapes for those inputs.
        microbatches: The parts that the bundle runs the batch in.
        emulate_float16: Rounds and overflows a package's tensors as a chip would. The default tolerance is then 1e-2.
    """
    if emulate_float16 and (backend == "ascend" or not is_package(bundle)):
        raise UsageError("float16 is emulated for an Ascend package that runs on onnxruntime")
    tolerance = FLOAT16_TOLERANCE if emulate_float16 and tolerance is None else tolerance
    with open_backend(backend, optimize=False, emulate_float16=emulate_float16) as opened, _naming_overflow(opened):
        with opened.job.raise_on_all():
            programs = open_programs(bundle)
            lengths = named_lengths(programs[0].manifest, dim or {}, input_shape if len(programs) == 1 else None)
        if input_shape and len(programs) > 1:  # a package's variants have their shapes
            programs = _variants_taking(programs, input_shape)
        check_input_choice(inputs, {**(dim or {}), **(input_shape or {})})
        if programs[0].manifest.decoder.span:
            if dim or input_shape or microbatches != 1:
                raise UsageError("a package that --max-length made has its lengths", "--inputs can give it tokens")
            return _verify_steps(programs, opened, model, inputs, tolerance)
        return verify_programs(programs, opened, model, inputs, tolerance, lengths, microbatches)


@contextmanager
def _naming_overflow(backend: Backend[Any]) -> Iterator[None]:
    """A difference is told with the node at which emulated float16 first went wrong."""
    try:
        yield
    except DifferenceError as error:
        if not isinstance(backend.runner, Float16Runner):
            raise
        found = next(filter(None, backend.job.gather(backend.runner.overflow)), ["nothing overflows float16"])
        raise DifferenceError([*error.faults, SpeccError(*found)], error.first) from None


def _verify_steps(
    programs: Sequence[Program],
    backend: Backend[Any],
    model: ModelLike | Source,
    inputs: Inputs | None,
    tolerance: float | None,
) -> Verification:
    """Each batch size has its turn. Rows that are given are repeated to fill it."""
    _check_tolerance(tolerance)
    job, interface, errors, unproved = backend.job, Interface(programs), [], []
    name = interface.decoder.tokens
    for batch in sorted({tensor_named(program.manifest.inputs, name).shape[0].size for program in programs}):
        teacher, facts = None, None
        with job.raise_on_all():
            if job.rank == 0:
                check_fingerprint(source := open_model(model), interface.manifest)
                given = None if inputs is None else read_inputs(interface.manifest, inputs)
                tokens = made_tokens(interface, batch) if given is None else given_tokens(interface, given)
                tokens = tokens[np.arange(batch) % len(tokens)]
                teacher = Teacher(as_packaged(source, programs[0]), interface, tokens)
                facts = [tokens, default_tolerance(source.proto) if tolerance is None else tolerance]
        with job.abort_on_error():
            tokens, used = job.broadcast(facts, 0)
        error, doubts = compare_steps(interface, backend, teacher, tokens, used)
        errors.append(error)
        unproved += doubts
    _warn_unproved(unproved if job.rank == 0 else ())
    outputs, ranks = {interface.decoder.logits: max(errors)}, len(interface.manifest.ranks)
    return Verification(max(errors), used, outputs, {"tokens": tokens.shape[1]}, ranks, len(errors), unproved=unproved)


def _warn_unproved(texts: Sequence[str]) -> None:
    for text in texts:
        warn(f"not proved: {text}; give inputs that the model is meant for with --inputs")


def _check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"the tolerance must be a number from 0 up, not {tolerance}")


def _variants_taking(programs: Sequence[Program], shapes: Mapping[str, Sequence[int]]) -> list[Program]:
    taking, faults = [], Faults()
    for program in programs:
        with faults.collect():
            named_lengths(program.manifest, {}, shapes)
            taking.append(program)
    if not taking:
        faults.raise_any()
    return taking


def verify_programs(
    programs: Sequence[Program],
    backend: Backend[Any],
    model: ModelLike | Source,
    inputs: Inputs | None,
    tolerance: float | None,
    dim: Mapping[str, int],
    microbatches: int = 1,
) -> Verification:
    """Without `inputs`, every program has its turn. Only process 0 opens the model and the inputs."""
    _check_tolerance(tolerance)
    job, ranks = backend.job, len(programs[0].manifest.ranks)
    trials: list[tuple[int, Trial]] = []
    unproved: list[str] = []
    with job.raise_on_all():
        has_all_ranks = len(job.ranks(ranks)) == ranks
        if job.rank == 0:
            chooser = _Trials(open_model(model), programs, tolerance, has_all_ranks)
            trials = list(chooser.made(dim, microbatches) if inputs is None else chooser.given(inputs))
            unproved = chooser.unproved
    facts = [[index, it.tolerance, lengths_of(programs[index].manifest, it.run.feeds)] for index, it in trials]
    facts, unproved = job.broadcast([facts, unproved], 0)
    outputs: dict[str, float] = {}
    damage: dict[tuple[str, str], SpeccError] = {}
    inner = 0
    for (index, *_), trial in itertools.zip_longest(facts, (trial for _, trial in trials)):
        outcome = compare(programs[index], backend, trial, microbatches)
        outputs |= {
            tensor.name: max(outcome.errors.get(tensor.name, 0.0), outputs.get(tensor.name, 0.0))
            for tensor in programs[index].manifest.outputs
        }
        inner, unproved = max(inner, outcome.inner), list(dict.fromkeys(unproved + outcome.unproved))
        damage |= {(message, place): SpeccError(message, place=place) for message, place in outcome.damage}
    if damage:  # only now, so that any difference that it makes is told with it
        raise DifferenceError(list(damage.values()), None)
    _warn_unproved(unproved if job.rank == 0 else ())
    _, used, dims = facts[0]
    return Verification(max(outputs.values(), default=0.0), used, outputs, dims, ranks, len(facts), inner, unproved)


class _Trials:
    """Runs the source model. Each of its sessions is gone again before the ranks load their weights."""

    def __init__(
        self, source: Source, programs: Sequence[Program], tolerance: float | None, has_all_ranks: bool
    ) -> None:
        check_fingerprint(source, programs[0].manifest)
        self.source, self.programs, self.has_all_ranks = source, programs, has_all_ranks
        self.settings = Settings(len(usable_cores()), optimize=False)
        self.tolerance = default_tolerance(source.proto) if tolerance is None else tolerance
        self.unproved: list[str] = []

    def made(self, dim: Mapping[str, int], microbatches: int) -> Iterator[tuple[int, Trial]]:
        for index, program in enumerate(self.programs):
            source, manifest = as_packaged(self.source, program), program.manifest
            graph, reference = compiled_graph(source, manifest), Reference(source, manifest, self.settings)
            rows = (
                {manifest.batch: (microbatches + 1) * row_unit(manifest)} if microbatches > 1 and manifest.batch else {}
            )
            sampler, coverage = Sampler(graph, manifest, rows | dict(dim)), Coverage(graph, manifest, reference)
            runs = telling_runs(sampler, manifest, reference, coverage, self.tolerance)
            yield from ((index, trial) for trial in self._trials(source, runs, coverage, is_made=True))

    def given(self, inputs: Inputs) -> Iterator[tuple[int, Trial]]:
        index, feeds = given_inputs(self.programs, inputs)
        source, manifest = as_packaged(self.source, self.programs[index]), self.programs[index].manifest
        reference = Reference(source, manifest, self.settings)
        try:
            run = reference.run(feeds)
        except SpeccError as error:
            error.place = self.source.place
            raise
        coverage = Coverage(compiled_graph(source, manifest), manifest, reference)
        coverage.seen |= coverage.shown_by(run)
        yield from ((index, trial) for trial in self._trials(source, [run], coverage, is_made=False))

    def _trials(self, source: Source, runs: Sequence[Run], coverage: Coverage, is_made: bool) -> list[Trial]:
        self.unproved += coverage.unproved()
        is_weak = bool(coverage.constant_outputs)
        looks_inside = is_weak or (is_made and self.has_all_ranks)
        return [Trial(source, self.settings, self.tolerance, run, looks_inside, is_weak, is_made) for run in runs]
