"""A compiled training step with its state, behind `specc.Trainer`."""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from specc.api.backends import open_programs
from specc.api.export import export
from specc.api.planning import make_plan
from specc.api.training import TrainingOptions, make_step
from specc.ascend.device.libraries import soc_name
from specc.bundle.read import DTYPES
from specc.bundle.write import write_bundle
from specc.converters.model_file import refuse_own_files, save_with_weights
from specc.errors import OutsideError, SpeccError
from specc.files import PathLike
from specc.ir.batch import batch_dimensions, batch_of
from specc.ir.constant import Array
from specc.ir.source.model import ModelLike, Source, open_model
from specc.plan.plan import Plan
from specc.runtime.backend import Backend
from specc.spec.training import read_training
from specc.train.checkpoint import Checkpoint, Form, write_checkpoint
from specc.train.losses import LABELS, Loss
from specc.train.optimizers import Optimizer, check_number
from specc.train.parts import Division
from specc.train.precision import SCALE_STATE
from specc.train.ranks import Pieces, StepRanks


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
            step, weights, forward = make_step(open_model(model), loss, optimizer, {**options, "soc": self._soc})
            # Recomputing needs the passes apart too, or onnxruntime would merge the nodes that are alike.
            marks_phases = count > 1 or bool(options.get("recompute"))
            write_bundle(replace(plan := make_plan(step, soc=self._soc), marks_phases=marks_phases), folder / "step")
            (program,), description = open_programs(folder / "step"), read_training(step)
            assert description is not None
            self._ranks = StepRanks(program.manifest, description, backend, count if marks_phases else None)
            self._division = _division(forward, plan, count, loss)
            self._origins = weights.origins
            self._forms = {
                name: Form(it.dtype, tuple(n.size for n in it.shape)) for name, it in self._ranks.tensors.items()
            }
            for name, form in self._forms.items():
                first = weights.array(name) if name in weights.stored else np.zeros(form.shape, DTYPES[form.dtype])
                self._ranks.put(self._ranks.state, name, first)
            self._source = _hollow(weights.source, self._forms)
        self.parameters = {each.input: self._forms[each.input].shape for each in description.parameters}
        if not is_on_npus:
            self._ranks.load(program)

    def step(self, batch: Mapping[str, Any]) -> float:
        ranks, step = self._ranks, self._ranks.step
        with self._job.raise_on_all():
            settings: dict[str, Any] = {step.number: np.int64(self.steps)}
            if callable(rate := self._optimizer.learning_rate):
                settings[step.learning_rate] = np.float32(
                    check_number(f"the learning rate of step {self.steps}", rate(self.steps))
                )
            parts = []
            for feeds, first_row, share in self._division.parts(ranks.checked(batch)):
                own = settings | {step.first_row: np.int64(first_row), step.share: float(share)}
                parts.append(feeds | ranks.checked({name: it for name, it in own.items() if name}))
            lengths = list(map(ranks.lengths, parts))
        self._job.agree("their batches", parts)
        if ranks.loaded is None:
            self._build(lengths)
        loss = ranks.run(parts)
        self.steps += 1
        return loss

    def fetch(self, name: str) -> Array:
        return self._ranks.fetch(name)

    def save(self, path: PathLike) -> None:
        with self._job.raise_on_all():
            refuse_own_files(self._source, path)
        write_checkpoint(self._job, path, self.steps, self._ranks.step.optimizer, self._forms, self.fetch)

    def load(self, path: PathLike) -> None:
        ranks = self._ranks
        state: Pieces = {rank: dict(own) for rank, own in ranks.state.items()}
        with self._job.raise_on_all():
            checkpoint = Checkpoint(path)
            for name, source in checkpoint.sources(ranks.step.optimizer, self._forms, self._older()).items():
                if source:
                    ranks.put(state, name, checkpoint.tensor(source))
        self._job.agree("the checkpoints", checkpoint.checksum)
        ranks.state, self.steps = state, checkpoint.steps

    def save_model(self, path: Path) -> None:
        with self._job.raise_on_all():
            refuse_own_files(self._source, path, may_replace_model=True)
        step, file = self._ranks.step, self._folder / "weights"
        forms = {each.input: self._forms[each.input] for part in (step.parameters, step.statistics) for each in part}
        starts = write_checkpoint(self._job, file, self.steps, step.optimizer, forms, self.fetch)
        with self._job.raise_on_all():
            if self._job.rank == 0:
                save_with_weights(self._source, file, starts, path)
                file.unlink()

    def close(self) -> None:
        self._ranks.state.clear()
        self._ranks.loaded = None

    def _older(self) -> dict[str, str]:
        """What a checkpoint may lack, and what stands for it: a merged weight was trained as the one that it was."""
        older = dict.fromkeys([*SCALE_STATE, *(each.input for each in self._ranks.step.statistics)], "")
        for name, origin in self._origins.items():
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


def _division(forward: Plan, step: Plan, count: int, loss: Loss) -> Division:
    """Where the model fixes its batch, that is a part's."""
    graph, rows = forward.graph, batch_of(forward.graph)
    axes = {value.name: dim for value, dim in batch_dimensions(graph)}
    fixed = (value.name for value in graph.inputs if isinstance(rows, int) and value.dims[:1] == (rows,))
    axes |= {name: 0 for name in (*fixed, LABELS) if name not in axes}
    return Division(axes, rows if isinstance(rows, int) else step.requires.get(str(rows), 1), count, loss)


def _hollow(source: Source, trained: Container[str]) -> Source:
    """Without the elements of the weights that the ranks hold now."""
    for tensor in source.proto.graph.initializer:
        if tensor.name in trained and not tensor.external_data:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    return replace(source, proto=onnx.ModelProto.FromString(source.proto.SerializeToString()))  # which frees them
