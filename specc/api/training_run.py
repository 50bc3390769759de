"""A compiled training step with its state, behind `specc.Trainer`."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from specc.api.backends import open_programs
from specc.api.export import export
from specc.api.planning import make_plan
from specc.api.training import Step, TrainingOptions, make_step
from specc.ascend.device.libraries import soc_name
from specc.bundle.read import DTYPES
from specc.bundle.write import write_bundle
from specc.converters.model_file import refuse_own_files, save_with_weights
from specc.errors import OutsideError, SpeccError, warn
from specc.files import PathLike, check_writable
from specc.ir.batch import batch_dimensions, batch_of
from specc.ir.constant import Array
from specc.ir.source.model import ModelLike, Source, open_model
from specc.plan.plan import Plan
from specc.runtime.backend import Backend
from specc.spec.training import read_training
from specc.train.checkpoint import Checkpoint, Form, RunInfo, write_checkpoint
from specc.train.identity import model_fingerprint
from specc.train.labels import class_labels
from specc.train.losses import Loss
from specc.train.optimizers import Optimizer, check_number
from specc.train.parts import Division, Part
from specc.train.precision import SCALE_STATE
from specc.train.ranks import Pieces, StepRanks

_MOST_OVERFLOWS = 30  # in a row. The loss scale has then fallen so far that it cannot be their cause.


class TrainingRun:
    """All processes make the same calls. On NPUs the step is built at the first batch, whose shapes it then keeps."""

    def __init__(
        self,
        model: ModelLike,
        loss: Loss,
        optimizer: Optimizer,
        options: TrainingOptions,
        backend: Backend[Any],
        is_on_npus: bool,
        folder: Path,
    ) -> None:
        self._job, self._optimizer, self._folder, self.steps = backend.job, optimizer, folder, 0
        with self._job.raise_on_all():
            self._soc, count = options.get("soc") or (soc_name() if is_on_npus else None), options.get("accumulate", 1)
            made = make_step(open_model(model), loss, optimizer, {**options, "soc": self._soc})
            step, weights, graph = made.source, made.weights, made.forward.graph
            # Recomputing needs the passes apart too, or onnxruntime would merge the nodes that are alike.
            marks_phases = count > 1 or bool(options.get("recompute"))
            write_bundle(replace(plan := make_plan(step, soc=self._soc), marks_phases=marks_phases), folder / "step")
            (program,), description = open_programs(folder / "step"), read_training(step)
            assert description is not None
            self._ranks = StepRanks(program.manifest, description, backend, count if marks_phases else None)
            self._division = _division(made, plan, count)
            self._labels, self._inputs = class_labels(graph), {value.name: value.dims for value in graph.inputs}
            self._rows = {value.name: dim for value, dim in batch_dimensions(graph)}
            self._origins = weights.origins
            self._forms = {
                name: Form(it.dtype, tuple(n.size for n in it.shape)) for name, it in self._ranks.tensors.items()
            }
            for name, form in self._forms.items():
                first = weights.array(name) if name in weights.stored else np.zeros(form.shape, DTYPES[form.dtype])
                self._ranks.put(self._ranks.state, name, first)
            self._source = _hollow(weights.source, self._forms)
            self._fingerprint = model_fingerprint(self._source, self._forms)
        self._has_scale = SCALE_STATE[0] in self._forms
        self.skipped = 0  # the latest steps in a row that were not finite
        self.parameters = {each.input: self._forms[each.input].shape for each in description.parameters}
        if not is_on_npus:
            self._ranks.load(program)

    def step(self, batch: Mapping[str, Any]) -> float:
        with self._job.raise_on_all():
            parts = self._parts(self._ranks.checked(batch))
            lengths = list(map(self._ranks.lengths, parts))
        self._job.agree("their batches", parts)
        if self._ranks.loaded is None:
            self._build(lengths)
        loss, is_finite = self._ranks.run(parts)
        self.skipped = 0 if is_finite else self.skipped + 1
        if self.skipped > (_MOST_OVERFLOWS if self._has_scale else 0):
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
        return self._ranks.fetch(name)

    def save(self, path: PathLike) -> None:
        self.check_target(path)
        write_checkpoint(self._job, path, self._info(), self._forms, self.fetch)

    def load(self, path: PathLike) -> None:
        ranks = self._ranks
        state: Pieces = {rank: dict(own) for rank, own in ranks.state.items()}
        with self._job.raise_on_all():
            checkpoint = Checkpoint(path)
            for name, source in checkpoint.sources(self._info(), self._forms, self._older()).items():
                if source:
                    ranks.put(state, name, checkpoint.tensor(source))
        self._job.agree("the checkpoints", checkpoint.checksum)
        ranks.state, self.steps, self.skipped = state, checkpoint.steps, 0

    def save_model(self, path: Path) -> None:
        self.check_target(path, may_replace_model=True)
        step, file = self._ranks.step, self._folder / "weights"
        forms = {each.input: self._forms[each.input] for part in (step.parameters, step.statistics) for each in part}
        starts = write_checkpoint(self._job, file, self._info(), forms, self.fetch)
        with self._job.raise_on_all():
            if self._job.rank == 0:
                save_with_weights(self._source, file, starts, path)
                file.unlink()

    def close(self) -> None:
        self._ranks.state.clear()
        self._ranks.loaded = None

    def _info(self) -> RunInfo:
        return RunInfo(self.steps, self._ranks.step.optimizer, self._fingerprint)

    def _parts(self, batch: dict[str, Array]) -> list[dict[str, Array]]:
        """Returns all that each part of the batch is fed, apart from the state."""
        ranks, step = self._ranks, self._ranks.step
        if empty := [name for name, dim in self._rows.items() if np.shape(batch.get(name, 0))[dim : dim + 1] == (0,)]:
            raise SpeccError(f'the batch is empty: "{empty[0]}" has no rows')
        self._check_labels(batch)
        settings: dict[str, Any] = {step.number: np.int64(self.steps)}
        if callable(rate := self._optimizer.learning_rate):
            checked = check_number(f"the learning rate of step {self.steps}", rate(self.steps))
            settings[step.learning_rate] = np.float32(checked)
        parts = self._division.parts(batch) if self._division else [Part(batch, 0, 1.0)]
        feeds = []
        for part in parts:
            own = settings | {step.first_row: np.int64(part.first_row), step.share: float(part.share)}
            feeds.append(part.feeds | ranks.checked({name: it for name, it in own.items() if name}))
        if self._division and step.totals:
            for each in feeds:
                ranks.lengths(each, absent={total.input for total in step.totals})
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
        older = dict.fromkeys([*SCALE_STATE, *(each.input for each in self._ranks.step.statistics)], "")
        for name, origin in (scalars | self._origins).items():
            older |= {
                name + end: origin and origin + end for end in ("", *(f".{it}" for it in self._optimizer._moments))
            }
        return older

    def _build(self, lengths: list[dict[str, int]]) -> None:
        """Process 0 builds the package, in its temporary folder."""
        with self._job.raise_on_all():
            if any(each != lengths[0] for each in lengths):
                raise SpeccError(
                    "on NPUs all parts of a batch must have one shape", "give it a multiple of as many rows"
                )
            if self._job.rank == 0:
                assert self._soc is not None
                export(self._folder / "step", self._folder / "package", soc=self._soc, dim=lengths[0], weights="inputs")
        package = Path(self._job.gather(str(self._folder))[0], "package")
        with self._job.raise_on_all():
            if not package.is_dir():
                raise OutsideError(
                    "this host cannot see the step that process 0 built", "set TMPDIR to a shared folder"
                )
            (program,) = open_programs(package)
        self._ranks.load(program)


def _division(step: Step, plan: Plan, count: int) -> Division | None:
    """Where the model fixes its batch, that is a part's."""
    rows = batch_of(step.forward.graph)
    unit = rows if isinstance(rows, int) else plan.requires.get(str(rows), 1)
    return Division(step.reductions, unit, count, step.source.folder) if step.reductions else None


def _hollow(source: Source, trained: Container[str]) -> Source:
    """Without the elements of the weights that the ranks hold now."""
    for tensor in source.proto.graph.initializer:
        if tensor.name in trained and not tensor.external_data:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    return replace(source, proto=onnx.ModelProto.FromString(source.proto.SerializeToString()))  # which frees them
