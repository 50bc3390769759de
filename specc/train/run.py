"""A compiled training step with its state, behind `specc.Trainer`."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from specc.bundle.read import DTYPES
from specc.bundle.write import write_bundle
from specc.converters.model_file import refuse_own_files, save_with_weights
from specc.errors import SpeccError, warn
from specc.files import PathLike, check_writable
from specc.ir.batch import batch_dimensions, batch_of
from specc.plan.plan import Plan
from specc.runtime.backend import Backend
from specc.runtime.loaded import LoadedProgram, load_intact, ports_of
from specc.runtime.schedule import Program
from specc.runtime.segments import open_bundle
from specc.runtime.state import ShardedState
from specc.signals import uninterrupted
from specc.source.constant import Array
from specc.source.model import Source
from specc.spec.training import carried, read_training
from specc.train.checkpoint import Checkpoint, Form, RunInfo, write_checkpoint
from specc.train.identity import model_fingerprint
from specc.train.in_place import InPlace
from specc.train.inputs import BatchInputs
from specc.train.labels import class_labels
from specc.train.optimizers import Optimizer, check_number
from specc.train.parts import BatchPart, Division, in_part, unrolled
from specc.train.precision import SCALE_STATE
from specc.train.step import BuiltStep

# Builds the package of a bundle for these lengths, and opens it in every process.
Export = Callable[[Path, Mapping[str, int]], Program]

_MOST_OVERFLOWS = 30  # in a row. The loss scale has then fallen so far that it cannot be their cause.


class TrainingRun:
    """Takes steps, and saves and restores their state. All processes make the same calls."""

    def __init__(
        self,
        made: BuiltStep,
        plan: Plan,
        optimizer: Optimizer,
        parts: int,
        backend: Backend[Any],
        folder: Path,
        export: Export | None,
    ) -> None:
        """`plan` is the step's. With `export` the step runs on NPUs, and is built for the shapes of the first batch."""
        self._backend, self._job, self._optimizer, self._folder = backend, backend.job, optimizer, folder
        self._export, self._unrolled_parts = export, parts if plan.marks_phases else None
        self.steps = 0
        self.skipped = 0  # the latest steps in a row that were not finite
        with self._job.raise_on_all():
            weights, graph, description = made.weights, made.forward.graph, read_training(made.source)
            assert description is not None
            write_bundle(plan, folder / "step")
            program, self._step = open_bundle(folder / "step"), description
            manifest, state = program.manifest, carried(description)
            self._batch, self._division = BatchInputs(manifest, state), _division(made, plan, parts)
            self._labels, self._inputs = class_labels(graph), {value.name: value.dims for value in graph.inputs}
            self._rows = {value.name: dim for value, dim in batch_dimensions(graph)}
            self._origins = weights.origins
            tensors = (tensor for tensor in manifest.inputs if tensor.name in state)
            self._forms = {it.name: Form(it.dtype, tuple(n.size for n in it.shape)) for it in tensors}
            self._holders = ports_of(rank.inputs for rank in manifest.ranks)
            self._ranks = self._job.ranks(len(manifest.ranks))
            self._state = ShardedState(backend, {output: name for name, output in state.items()})
            for name, form in self._forms.items():
                first = weights.array(name) if name in weights.stored else np.zeros(form.shape, DTYPES[form.dtype])
                self._state.put(name, first, self._holders[name], self._ranks)
            self._source = _hollow(weights.source, self._forms)
            self._fingerprint = model_fingerprint(self._source, self._forms)
        self._has_scale = SCALE_STATE[0] in self._forms
        self.parameters = {each.input: self._forms[each.input].shape for each in description.parameters}
        self._in_place = InPlace(description)
        self._loaded = None if export else self._load(self._in_place.rewritten(program))

    def step(self, batch: Mapping[str, Any]) -> float:
        with self._job.raise_on_all():
            parts = self._parts(self._batch.checked(batch))
            lengths = list(map(self._batch.lengths, parts))
        self._job.agree("their batches", parts)
        state = ShardedState(self._backend, self._state.carry)  # so that a step that is cut short changes nothing
        state.tensors |= self._state.tensors
        loss, is_finite = self._run(state, parts, lengths)
        with uninterrupted():
            self._state, self.skipped = state, 0 if is_finite else self.skipped + 1
            if is_finite:
                self._in_place.commit()
            elif self.skipped > (_MOST_OVERFLOWS if self._has_scale else 0):
                subject = "the gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}"
                raise SpeccError(
                    f"{subject} at step {self.steps + 1}, which has changed no weight",
                    "lower the learning rate, or look for NaN in the data and for a root, logarithm or division at 0",
                )
            self.steps += 1
        if self.skipped:
            warn(f"step {self.steps} overflowed in float16, so it changed no weight and halved the loss scale")
        return loss

    def check_data(self, data: Mapping[str, Array]) -> None:
        """Checks the labels of all samples, so that none stops the run later."""
        with self._job.raise_on_all():
            self._check_labels(data)
            given = [it for it in self._labels if it.name in data and data[it.name].dtype.kind in "iu"]
            if given and not any(it.counted(data[it.name]).any() for it in given):
                raise SpeccError(f'all of "{given[0].name}" marks padding, so there is nothing to learn from')

    def check_target(self, path: PathLike, *, may_replace_model: bool = False) -> None:
        """Raises if a checkpoint or the model cannot be saved there."""
        with self._job.raise_on_all():
            refuse_own_files(self._source, path, may_replace_model=may_replace_model)
            if self._job.rank == 0:
                check_writable(path)

    def fetch(self, name: str) -> Array:
        with self._job.abort_on_error():
            return np.asarray(self._state.fetch(name))

    def save(self, path: PathLike) -> None:
        self.check_target(path)
        write_checkpoint(self._job, path, self._info(), self._forms, self.fetch)

    def load(self, path: PathLike) -> None:
        state = ShardedState(self._backend, self._state.carry)  # so that a damaged file changes nothing
        with self._job.raise_on_all():
            checkpoint = Checkpoint(path)
            for name, source in checkpoint.sources(self._info(), self._forms, self._older()).items():
                if source:
                    state.put(name, checkpoint.tensor(source), self._holders[name], self._ranks)
        self._job.agree("the checkpoints", checkpoint.checksum)
        self._state.tensors |= state.tensors
        self.steps, self.skipped = checkpoint.steps, 0

    def save_model(self, path: Path) -> None:
        self.check_target(path, may_replace_model=True)
        step, file = self._step, self._folder / "weights"
        forms = {each.input: self._forms[each.input] for part in (step.parameters, step.statistics) for each in part}
        starts = write_checkpoint(self._job, file, self._info(), forms, self.fetch)
        with self._job.raise_on_all():
            if self._job.rank == 0:
                save_with_weights(self._source, file, starts, path)
                file.unlink()

    def close(self) -> None:
        self._state.tensors.clear()
        self._loaded, self._in_place = None, InPlace(self._step)

    def _info(self) -> RunInfo:
        return RunInfo(self.steps, self._step.optimizer, self._fingerprint)

    def _parts(self, batch: dict[str, Array]) -> list[dict[str, Array]]:
        """Returns all that each part of the batch is fed, apart from the state."""
        step = self._step
        if empty := [name for name, dim in self._rows.items() if np.shape(batch.get(name, 0))[dim : dim + 1] == (0,)]:
            raise SpeccError(f'the batch is empty: "{empty[0]}" has no rows')
        self._check_labels(batch)
        settings: dict[str, Any] = {step.number: np.int64(self.steps)}
        if callable(rate := self._optimizer.learning_rate):
            checked = check_number(f"the learning rate of step {self.steps}", rate(self.steps))
            settings[step.learning_rate] = np.float32(checked)
        parts = self._division.parts(batch) if self._division else [BatchPart(batch, 0, 1.0)]
        feeds = []
        for part in parts:
            own = settings | {step.first_row: np.int64(part.first_row), step.share: float(part.share)}
            feeds.append(part.feeds | self._batch.checked({name: it for name, it in own.items() if name}))
        if self._division and step.totals:
            for each in feeds:
                self._batch.lengths(each, absent={total.input for total in step.totals})
            totals = self._division.totals(parts)
            feeds = [each | {total.input: totals[total.value] for total in step.totals} for each in feeds]
        return feeds

    def _check_labels(self, batch: Mapping[str, Array]) -> None:
        shapes = (zip(dims, np.shape(batch.get(name, 0)), strict=False) for name, dims in self._inputs.items())
        lengths = {str(size): length for shape in shapes for size, length in shape}
        for labels in self._labels:
            labels.check(batch, lengths)

    def _older(self) -> dict[str, str]:
        """Returns what an earlier release's checkpoint may lack, each with the tensor that stands for it, if any.

        A merged weight was trained as the one that it was merged with, and a scalar was not trained.
        """
        scalars = {name: "" for name, shape in self.parameters.items() if not shape}
        older = dict.fromkeys([*SCALE_STATE, *(each.input for each in self._step.statistics)], "")
        for name, origin in (scalars | self._origins).items():
            older |= {
                name + end: origin and origin + end for end in ("", *(f".{it}" for it in self._optimizer._moments))
            }
        return older

    def _load(self, program: Program) -> LoadedProgram[Any]:
        self._batch, count = BatchInputs(program.manifest, self._forms), self._unrolled_parts
        program = unrolled(program, count, self._batch.names) if count else program
        return load_intact(program, self._backend, self._in_place.functions)

    def _run(
        self, state: ShardedState[Any], parts: Sequence[Mapping[str, Array]], lengths: list[dict[str, int]]
    ) -> tuple[float, bool]:
        """Runs a step up to its commit, and returns its loss and whether its gradient was finite."""
        if self._loaded is None:
            assert self._export is not None
            with self._job.raise_on_all():
                if any(each != lengths[0] for each in lengths):
                    advice = "give it a multiple of as many rows"
                    raise SpeccError("on NPUs all parts of a batch must have one shape", advice)
            self._loaded = self._load(self._export(self._folder / "step", lengths[0]))
        loaded, feeds = self._loaded, parts[0]
        if self._unrolled_parts:
            feeds = {in_part(name, index): it for index, part in enumerate(parts) for name, it in part.items()}
        with self._job.abort_on_error():
            self._in_place.start()
            values = state.run(loaded, feeds, loaded.executor.unbound)
            return float(loaded.whole(self._step.loss, values)), bool(loaded.whole(self._step.is_finite, values))


def _division(step: BuiltStep, plan: Plan, count: int) -> Division | None:
    """Returns what divides a batch into parts. A batch size that the model fixes is that of a part."""
    rows = batch_of(step.forward.graph)
    unit = rows if isinstance(rows, int) else plan.requires.get(str(rows), 1)
    return Division(step.reductions, unit, count, step.source.folder) if step.reductions else None


def _hollow(source: Source, trained: Container[str]) -> Source:
    """Returns the model without the elements of the weights that the ranks hold now."""
    for tensor in source.proto.graph.initializer:
        if tensor.name in trained and not tensor.external_data:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    return replace(source, proto=onnx.ModelProto.FromString(source.proto.SerializeToString()))  # which frees them
