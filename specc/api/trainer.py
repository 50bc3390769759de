"""`specc.Trainer`, which compiles a training step and runs it."""

import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, Unpack, runtime_checkable

import numpy as np
import onnx

from specc.api.backends import open_backend
from specc.api.export import export
from specc.api.planning import make_plan
from specc.api.training import TrainingOptions, make_step
from specc.ascend.device.libraries import soc_name
from specc.ascend.package.read import open_package
from specc.errors import OutsideError, SpeccError, UsageError, warning_once
from specc.files import PathLike
from specc.passes.join.model import open_model
from specc.progress import progress
from specc.runtime.backend import Backend, Job
from specc.runtime.schedule import Program
from specc.source.constant import Array
from specc.source.model import ModelLike
from specc.train.batches import batches_of
from specc.train.losses import Loss
from specc.train.optimizers import Optimizer
from specc.train.reductions import parts_refused
from specc.train.run import TrainingRun


@runtime_checkable
class _Traceable(Protocol):
    """What `specc.jit` gives."""

    def _for_training(self, batch: Mapping[str, Array], any_rows: bool) -> tuple[onnx.ModelProto, Mapping[str, Any]]:
        """Returns the model for such a batch, or for one with `any_rows`, and its `Parameter`s by name."""


class Trainer:
    """Compiles `training_step(model, loss, optimizer, **options)` and runs it, with the state on its ranks.

    With the backends `mpi` and `ascend`, each process of an `mpiexec` job is one rank, and all make the same calls.
    Process 0 writes the files; all read them.

    A function under `specc.jit` is traced on the first batch, whose keys name its arguments. Its `Parameter`s get their
    trained values from `fit`, `weights` and `close`.
    """

    @warning_once()
    def __init__(
        self,
        model: ModelLike | _Traceable,
        loss: Loss,
        optimizer: Optimizer,
        *,
        backend: str = "local",
        threads: int | None = None,
        **options: Unpack[TrainingOptions],
    ) -> None:
        if callable(model) and not isinstance(model, _Traceable):
            raise UsageError("a function must be traced to be trained", "give specc.jit(function)")
        with ExitStack() as stack:
            opened = stack.enter_context(open_backend(backend, threads=threads))
            self._job, folder = opened.job, Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._start = partial(_start, loss, optimizer, options, opened, backend == "ascend", folder)
            self._function = model if isinstance(model, _Traceable) else None
            self._has_parts = options.get("accumulate", 1) != 1
            self._parameters: Mapping[str, Any] = {}
            self._started = None if isinstance(model, _Traceable) else self._start(model)
            self._resources, self._is_closed = stack.pop_all(), False

    @property
    def steps(self) -> int:
        """How many have been taken, counting those of a checkpoint that was loaded."""
        return self._started.steps if self._started else 0

    def step(self, batch: Mapping[str, Any]) -> float:
        """Takes one step on the model's inputs and `labels`. Gives the loss from before the update.

        A step whose loss or gradient is not finite changes nothing, and raises. In float16 it lowers the loss scale.
        """
        return self._run(batch).step(batch)

    def fit(
        self,
        data: Mapping[str, Any],
        steps: int,
        *,
        batch_size: int | None = None,
        checkpoint: PathLike | None = None,
        save_every: int = 100,
    ) -> list[float]:
        """Trains until `steps` have been taken in all, and gives the losses of those taken now.

        Args:
            data: An array for each input, with one row for each sample.
            batch_size: By default, all the rows. The rows are shuffled for each pass, in the same way in every run.
            checkpoint: A file to resume from if it exists, and to save to every `save_every` steps and at the end.
        """
        arrays = {name: np.asarray(array) for name, array in data.items()}
        for name, count, least in (("steps", steps, 0), ("batch_size", batch_size, 1), ("save_every", save_every, 1)):
            if not (isinstance(count, int | np.integer) and count >= least) and (name, count) != ("batch_size", None):
                raise UsageError(f"{name} must be a whole number from {least} up, not {count!r}")
        run = self._run(next(batches_of(arrays, batch_size, 0)))
        run.check_data(arrays)
        if checkpoint is not None:
            run.check_target(checkpoint)
            if any(self._job.gather(Path(checkpoint).exists())):
                self.load(checkpoint)
        losses, batches = [], batches_of(arrays, batch_size, self.steps)
        with progress("training", steps - self.steps) as advance:
            while self.steps < steps:
                losses.append(self.step(next(batches)))
                is_last = self.steps == steps
                if not math.isfinite(losses[-1]):  # in float16, where `step` goes on
                    fix = "lower the learning rate, or look for NaN in the data"
                    raise SpeccError(f"the loss is {losses[-1]} at step {self.steps}, which has changed no weight", fix)
                if is_last and run.skipped >= len(losses):
                    raise SpeccError("every step overflowed in float16, so no weight has changed", "take more steps")
                if checkpoint is not None and (is_last or (self.steps % save_every == 0 and not run.skipped)):
                    self.save(checkpoint)
                if self._job.rank == 0:
                    advance(1)
        self._assign(self._run())
        return losses

    def weights(self) -> dict[str, Array]:
        """The whole of each parameter, under its name in the model."""
        run = self._run()
        weights = {name: run.fetch(name) for name in run.parameters}
        self._assign(run, weights.__getitem__)
        return weights

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What is trained: the shape of each parameter, under its name in the model."""
        return self._run().parameters

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint. An earlier one at `path` is replaced only by a whole one."""
        self._run().save(path)

    def load(self, path: PathLike) -> None:
        """Resumes from a checkpoint of the same model, parameters and kind of optimiser, on any mesh."""
        self._run().load(path)

    def save_model(self, path: PathLike) -> None:
        """Writes the source model with the trained weights in it."""
        self._run().save_model(Path(path))

    def close(self) -> None:
        with self._resources:
            if self._started and not self._is_closed:
                self._is_closed = True
                if sys.exception() is None:  # after an error the other processes may not come
                    self._assign(self._started)
                self._started.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, batch: Mapping[str, Any] | None = None) -> TrainingRun:
        if self._is_closed:
            raise SpeccError("the trainer is closed")
        if self._started is None:
            if self._function is None or batch is None:
                raise UsageError("a function has no parameters before it is traced", "call `step` or `fit` first")
            with self._job.raise_on_all():
                arrays = {name: np.asarray(it) for name, it in batch.items()}
                model, self._parameters = _traced(self._function, arrays, self._has_parts)
            self._started = self._start(model)
        return self._started

    def _assign(self, run: TrainingRun, fetch: Callable[[str], Array] | None = None) -> None:
        for name in (name for name in run.parameters if name in self._parameters):
            self._parameters[name].value = (fetch or run.fetch)(name)


def _traced(
    function: _Traceable, batch: Mapping[str, Array], has_parts: bool
) -> tuple[onnx.ModelProto, Mapping[str, Any]]:
    """Traces the function. For parts the number of rows is a symbol, so that the graph shows what is done with it."""
    if any(array.ndim for array in batch.values()) and not any(array.ndim and len(array) for array in batch.values()):
        raise SpeccError("the batch is empty")
    whole = function._for_training(batch, any_rows=False)
    try:
        return function._for_training(batch, any_rows=True) if has_parts else whole
    except (SpeccError, TypeError, ValueError) as error:
        raise parts_refused(f"the function needs a fixed number of rows: {error}") from error


def _start(
    loss: Loss,
    optimizer: Optimizer,
    options: TrainingOptions,
    backend: Backend[Any],
    is_on_npus: bool,
    folder: Path,
    model: ModelLike,
) -> TrainingRun:
    with backend.job.raise_on_all():
        soc, parts = options.get("soc") or (soc_name() if is_on_npus else None), options.get("accumulate", 1)
        step = make_step(open_model(model, options.get("dtype")), loss, optimizer, {**options, "soc": soc})
        # Recomputing needs the passes apart too, or onnxruntime would merge the nodes that are alike.
        plan = replace(make_plan(step.source, soc=soc), marks_phases=parts > 1 or bool(options.get("recompute")))
    build = partial(_export, backend.job, soc) if is_on_npus and soc else None
    return TrainingRun(step, plan, optimizer, parts, backend, folder, build)


def _export(job: Job, soc: str, bundle: Path, lengths: Mapping[str, int]) -> Program:
    """Process 0 builds the package beside its bundle, and all processes open that one."""
    with job.raise_on_all():
        if job.rank == 0:
            export(bundle, bundle.with_name("package"), soc=soc, dim=lengths, weights="inputs")
    package = Path(job.gather(str(bundle))[0]).with_name("package")
    with job.raise_on_all():
        if not package.is_dir():
            raise OutsideError("this host cannot see the step that process 0 built", "set TMPDIR to a shared folder")
        return open_package(package)[0]
