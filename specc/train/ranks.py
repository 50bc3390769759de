"""A step's state on its ranks. A process holds only its ranks' pieces, and at times one whole tensor."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from specc.bundle.ports import take
from specc.errors import SpeccError
from specc.ir.constant import Array
from specc.runtime.backend import Backend
from specc.runtime.feeds import check_inputs, form_of, host_values
from specc.runtime.loaded import LoadedProgram, load_intact, ports_of, whole_of
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle
from specc.schemas.training_pb2 import TrainingStep
from specc.spec.training import carried
from specc.train.parts import in_part, unrolled

Pieces = dict[int, dict[str, Any]]


class StepRanks:
    """The state can be put and fetched before a program is loaded."""

    def __init__(self, manifest: Bundle, step: TrainingStep, backend: Backend[Any], parts: int | None) -> None:
        """`parts` is `None` for a step whose phases are not marked."""
        self.step, self.carried, self.backend, self._parts = step, carried(step), backend, parts
        self.tensors = {tensor.name: tensor for tensor in manifest.inputs if tensor.name in self.carried}
        self._holders = ports_of(rank.inputs for rank in manifest.ranks)
        self._ranks = backend.job.ranks(len(manifest.ranks))
        self.state: Pieces = {rank: {} for rank in self._ranks}
        self._batch = self._without_state(manifest)
        self.loaded: LoadedProgram[Any] | None = None

    def load(self, program: Program) -> None:
        self._batch = self._without_state(program.manifest)
        fed = {tensor.name for tensor in self._batch.inputs}
        self.loaded = load_intact(unrolled(program, self._parts, fed) if self._parts else program, self.backend)

    def put(self, pieces: Pieces, name: str, whole: Array) -> None:
        for rank in pieces.keys() & self._holders[name].keys():
            pieces[rank][name] = np.array(take(name, whole, self._holders[name][rank]), order="C")

    def fetch(self, name: str) -> Array:
        """The whole, in every process."""
        with self.backend.job.abort_on_error():
            return np.array(whole_of(self.backend, name, self._holders[name], self.state))

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Returns the inputs as the step takes them. Narrower integers, such as int32 labels, are widened."""
        if taken := feeds.keys() & self.carried.keys():
            raise SpeccError(f'"{min(taken)}" is part of the state, and cannot be given with a batch')
        values = host_values(self._batch, feeds)
        for name in (it.name for it in self._batch.inputs if it.dtype == "int64" and it.name in values):
            if values[name].dtype.kind in "biu" and np.can_cast(values[name].dtype, np.int64):
                values[name] = values[name].astype(np.int64, copy=False)
        return values

    def lengths(self, feeds: Mapping[str, Array], absent: Container[str] = ()) -> dict[str, int]:
        """Checks the inputs, apart from those that are still `absent`, and returns the lengths that they bind."""
        inputs = [tensor for tensor in self._batch.inputs if tensor.name not in absent]
        manifest = Bundle(inputs=inputs, requires=self._batch.requires, defaults=self._batch.defaults)
        return check_inputs(manifest, {name: form_of(value) for name, value in feeds.items()})

    def run(self, parts: Sequence[Mapping[str, Array]]) -> tuple[float, bool]:
        """Takes a step, and returns its loss and whether it was finite. After an error the state is as it was."""
        loaded, runner = self.loaded, self.backend.runner
        assert loaded is not None
        feeds = {
            in_part(name, at) if self._parts else name: it for at, part in enumerate(parts) for name, it in part.items()
        }
        with self.backend.job.abort_on_error():
            values = loaded.scatter(feeds)
            for rank, own in self.state.items():
                own.update((name, runner.to_device(it)) for name, it in own.items() if isinstance(it, np.ndarray))
                values[rank].update(own)
            loaded.executor.run(values)
            state: Pieces = {rank: {} for rank in self._ranks}
            for name, output in self.carried.items():
                if loaded.stays(loaded.givers[output], name):
                    for rank in state.keys() & self._holders[name].keys():
                        state[rank][name] = values[rank][output]
                else:
                    self.put(state, name, loaded.whole(output, loaded.givers[output], values))
            self.state = state
            loss, is_finite = (
                loaded.whole(it, loaded.givers[it], values) for it in (self.step.loss, self.step.is_finite)
            )
            return float(loss), bool(is_finite)

    def _without_state(self, manifest: Bundle) -> Bundle:
        inputs = [tensor for tensor in manifest.inputs if tensor.name not in self.carried]
        return Bundle(inputs=inputs, requires=manifest.requires, defaults=manifest.defaults)
