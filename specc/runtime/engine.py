"""Running a bundle on whole tensors, which is what `Session` and `specc run` do."""

import copy
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Generic

from specc.bundle.ports import whole_shape
from specc.errors import SpeccError, SpeccWarning, nearest
from specc.runtime.backend import AbandonedError, Backend, HostValue, Value
from specc.runtime.buckets import choose, rows_for
from specc.runtime.executor import HostFunctions, RankValues
from specc.runtime.feeds import TensorType, host_values, type_of
from specc.runtime.loaded import LoadedProgram, load_intact
from specc.runtime.rows import Rows
from specc.runtime.schedule import Program
from specc.runtime.segments import open_bundle
from specc.runtime.state import ShardedState


class Engine(Generic[Value]):
    """Splits a call's inputs, runs the program that takes them, and joins its outputs.

    `carry` maps outputs to the inputs that they feed in the next call, unless that call feeds those itself.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        backend: Backend[Value],
        carry: Mapping[str, str] | None = None,
        functions: HostFunctions | None = None,
    ) -> None:
        self.backend, self._carry = backend, dict(carry or {})
        self._signature = programs[0].signature
        self.inputs = {tensor.name: tensor for tensor in self._signature.inputs}
        self.outputs = {tensor.name: tensor for tensor in self._signature.outputs}
        self._check_carry()
        self.output_names = [tensor.name for tensor in self._signature.outputs]  # one may be listed twice
        self._functions, self._folder = functions, programs[0].folder
        self.programs = [load_intact(program, self.backend, self._functions) for program in programs]
        self._with_defaults_fed: dict[frozenset[str], LoadedProgram[Value]] = {}
        # Replicas draw alike only while their generators go through the same calls, in the same order.
        is_stateless = not carry and not any(loaded.is_random for loaded in self.programs)
        self._lock = nullcontext() if backend.is_reentrant and is_stateless else threading.RLock()
        self._out_of_step: set[LoadedProgram[Value]] = set()  # random programs whose last call was cut short
        self._warn_of_moves()
        self._state = ShardedState(backend, self._carry)
        self._types: dict[str, TensorType] = {}  # of the state
        self._choose = lru_cache(maxsize=256)(partial(_choose, programs))

    def run(
        self, names: Sequence[str] | None, feeds: Mapping[str, HostValue], microbatches: int = 1
    ) -> list[HostValue]:
        """Runs one call. Returns the outputs in `names`, or else every one that is not carried."""
        job = self.backend.job
        with self._lock:
            with job.raise_on_all():
                names, feeds = self._wanted(names), host_values(self._signature, feeds, self._types)
                if microbatches != 1 and self._carry:
                    raise SpeccError("microbatches cannot be combined with carried state")
                types = self._types | {name: type_of(value) for name, value in feeds.items()}
                index, rows, lengths = self._choose(tuple(types.items()), microbatches)
            job.agree(
                "their inputs, or the outputs that they ask for", [dict(sorted(feeds.items())), *names, microbatches]
            )
            loaded = self._taking(frozenset(feeds.keys() - self.inputs.keys())) or self.programs[index]
            with self._in_step(loaded):
                parts = self._run_parts(loaded, feeds, rows, lengths)
            with job.abort_on_error():

                def whole(name: str) -> HostValue:
                    return rows.join(name, [loaded.whole(name, part) for part in parts])

                results = list(map(whole, names))
                if not rows.keeps_shapes:
                    self._keep_whole({name: whole(output) for output, name in self._carry.items()}, loaded)
            # The caller must not be able to change the state through a result.
            return [copy.deepcopy(it) if name in self._carry else it for name, it in zip(names, results, strict=True)]

    def fetch(self, name: str) -> HostValue:
        """The whole of what is carried, under the input's name or the output's."""
        name = name if name in self._carry.values() else self._carry.get(name, name)
        with self._lock:
            self.backend.job.agree("what they fetch", name)
            if name not in self._carry.values():
                raise SpeccError(f'"{name}" is not carried from call to call', nearest(name, self._carry.values()))
            if name not in self._types:
                raise SpeccError(f'"{name}" has no value before the first call')
            with self.backend.job.abort_on_error():
                whole, shape = self._state.fetch(name), self._types[name].shape
            return whole[tuple(map(slice, shape))] if shape else whole

    def close(self) -> None:
        with self._lock:
            self._state.tensors.clear()
            self._types.clear()
            self.programs.clear()
            self._out_of_step.clear()
            self._with_defaults_fed.clear()
            self.backend.close()

    def _run_parts(
        self, loaded: LoadedProgram[Value], feeds: Mapping[str, HostValue], rows: Rows, lengths: Mapping[str, int]
    ) -> list[RankValues[Value]]:
        """Returns the ranks' outputs for each part. They are joined later, so that a stage goes on to its next part.

        Inputs may make a kernel fail, as an index out of range does. That is raised in all processes, which can go on.
        """
        job, parts, failures = self.backend.job, list[RankValues[Value]](), []
        with job.abort_on_error():
            if self._carry and rows.keeps_shapes:
                parts.append(self._state.run(loaded, rows.take(feeds, rows.padded), loaded.replay(lengths)))
                self._types.update(self._carried_types(loaded, parts[0], rows))
                return parts
            given = {name: self.fetch(name) for name in self._types} | dict(feeds)
            for part in rows.parts:
                parts.append(loaded.scatter(rows.pad(rows.take(given, part))))
                failures.append(loaded.executor.attempt(parts[-1]))
        with job.raise_on_all():
            if causes := [error for error in failures if error and not isinstance(error, AbandonedError)]:
                raise causes[0]
        return parts

    def _keep_whole(self, state: Mapping[str, HostValue], loaded: LoadedProgram[Value]) -> None:
        """Keeps the state of a padded call at its true size, since the next call may run another variant."""
        for name, value in state.items():
            self._state.put(name, value, dict.fromkeys(range(len(loaded.manifest.ranks)), ()), loaded.ranks)
            self._types[name] = type_of(value)

    @contextmanager
    def _in_step(self, loaded: LoadedProgram[Value]) -> Iterator[None]:
        """Loads a random program again after a call that failed, in which some ranks drew and others did not."""
        if loaded in self._out_of_step:
            loaded.load(draws_afresh=True)
        elif loaded.is_random:
            self._out_of_step.add(loaded)
        yield
        self._out_of_step.discard(loaded)

    def _taking(self, defaults: frozenset[str]) -> LoadedProgram[Value] | None:
        """The ranks loaded again with these defaults as inputs. Only the latest are kept: each has all weights."""
        if not defaults:
            return None
        if (loaded := self._with_defaults_fed.get(defaults)) is None:
            with self.backend.job.raise_on_all():
                program = open_bundle(self._folder, fed=defaults)
            loaded = load_intact(program, self.backend, self._functions)
            self._with_defaults_fed = {defaults: loaded}
        return loaded

    def _wanted(self, names: Sequence[str] | None) -> Sequence[str]:
        if not self.programs:
            raise SpeccError("the session is closed")
        for name in names or ():
            if name not in self.outputs:
                raise SpeccError(f'the bundle has no output "{name}"', nearest(name, self.outputs))
        return [name for name in self.output_names if name not in self._carry] if names is None else names

    def _carried_types(
        self, loaded: LoadedProgram[Value], values: RankValues[Value], rows: Rows
    ) -> Iterator[tuple[str, TensorType]]:
        """Yields the type that each carried output has as a whole, without the rows that pad its batch."""
        runner, held = self.backend.runner, [(output, rank) for output in self._carry for rank in values]
        own = [(it, rank, runner.shape(values[rank][it])) for it, rank in held if rank in loaded.producers[it]]
        shapes = {(output, rank): shape for part in self.backend.job.gather(own) for output, rank, shape in part}
        for output, name in self._carry.items():
            pieces = [(part, tuple(shapes[output, rank] or ())) for rank, part in loaded.producers[output].items()]
            dtype = self.outputs[output].dtype
            yield name, TensorType(dtype, rows.unpadded(output, whole_shape(output, pieces)) if dtype else None)

    def _check_carry(self) -> None:
        for output, name in self._carry.items():
            for role, key, tensors in (("output", output, self.outputs), ("input", name, self.inputs)):
                if key not in tensors:
                    raise SpeccError(f'cannot carry "{key}": the bundle has no such {role}', nearest(key, tensors))
        if len(set(self._carry.values())) < len(self._carry):
            raise SpeccError("two outputs are carried to the same input")

    def _warn_of_moves(self) -> None:
        first = self.programs[0]
        if moved := [pair for pair in self._carry.items() if not first.stays(first.producers[pair[0]], pair[1])]:
            (output, name), more = moved[0], f" and {len(moved) - 1} more" if len(moved) > 1 else ""
            text = f'"{output}"{more} will be gathered and split again on every call; give "{name}" the same layout'
            warnings.warn(text, SpeccWarning, stacklevel=2)


def _choose(
    programs: Sequence[Program], types: Iterable[tuple[str, TensorType]], microbatches: int
) -> tuple[int, Rows, dict[str, int]]:
    """Returns the program that takes inputs of these types, how it divides their rows, and their padded lengths."""
    index, lengths = choose(programs, dict(types))
    rows = rows_for(programs[index], lengths, microbatches)
    batch = programs[index].signature.batch
    return index, rows, lengths if rows.padded is None else lengths | {batch: len(rows.padded)}
