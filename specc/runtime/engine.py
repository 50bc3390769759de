"""Whole tensors in, whole tensors out, and state that stays on its ranks between calls."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Generic

import numpy as np

from specc.bundle.ports import whole_shape
from specc.errors import SpeccError, SpeccWarning, nearest
from specc.runtime.backend import Backend, HostValue, Value
from specc.runtime.executor import HostFunctions, RankValues, Replay
from specc.runtime.feeds import Form, check_inputs, choose, form_of, host_values
from specc.runtime.loaded import Holders, LoadedProgram, load_intact
from specc.runtime.rows import Rows
from specc.runtime.schedule import Program
from specc.runtime.segments import open_bundle
from specc.schemas.bundle_pb2 import Bundle


@dataclass(frozen=True)
class _Carried(Generic[Value]):
    """An output of the last call, where its ranks left it."""

    output: str
    form: Form
    holders: Holders
    values: Mapping[int, Mapping[str, Value]]


class Engine(Generic[Value]):
    """`carry` maps outputs to the inputs that they feed in the next call, unless that call feeds those itself."""

    def __init__(
        self,
        programs: Sequence[Program],
        backend: Backend[Value],
        carry: Mapping[str, str] | None = None,
        functions: HostFunctions | None = None,
    ) -> None:
        self.backend, self._carry = backend, dict(carry or {})
        self._manifests = [program.manifest for program in programs]
        self.inputs = {tensor.name: tensor for tensor in self._manifests[0].inputs}
        self.outputs = {tensor.name: tensor for tensor in self._manifests[0].outputs}
        self._check_carry()
        self.output_names = [tensor.name for tensor in self._manifests[0].outputs]  # one may be listed twice
        self._functions, self._folder = functions, programs[0].folder
        self.programs = [load_intact(program, self.backend, self._functions) for program in programs]
        self._with_defaults_fed: dict[frozenset[str], LoadedProgram[Value]] = {}
        # Replicas draw alike only while their generators go through the same calls, in the same order.
        is_stateless = not carry and not any(loaded.is_random for loaded in self.programs)
        self._lock = nullcontext() if backend.is_reentrant and is_stateless else threading.RLock()
        self._out_of_step: set[LoadedProgram[Value]] = set()  # random programs whose last call was cut short
        self._warn_of_moves()
        self._state: dict[str, _Carried[Value]] = {}
        self._lengths: Mapping[str, int] = {}
        self._bound: tuple[LoadedProgram[Value], dict[str, int], Replay[Value]] | None = None
        self._choose = lru_cache(maxsize=256)(partial(_choose, self._manifests))

    def run(
        self, names: Sequence[str] | None, feeds: Mapping[str, HostValue], microbatches: int = 1
    ) -> list[HostValue]:
        """With no `names`, gives every output that is not carried."""
        job = self.backend.job
        with self._lock:
            with job.raise_on_all():
                names, feeds = self._wanted(names), host_values(self._manifests[0], feeds, self._state)
                if microbatches != 1 and self._carry:
                    raise SpeccError("microbatches cannot be combined with carried state")
                carried = {name: state for name, state in self._state.items() if name not in feeds}
                forms = {name: state.form for name, state in carried.items()}
                forms.update((name, form_of(value)) for name, value in feeds.items())
                index, rows = self._choose(tuple(forms.items()), microbatches)
            job.agree(
                "their inputs, or the outputs that they ask for", [dict(sorted(feeds.items())), *names, microbatches]
            )
            loaded = self._taking(frozenset(feeds.keys() - self.inputs.keys())) or self.programs[index]
            with job.abort_on_error(), self._in_step(loaded):
                run = self._replay(loaded, rows.lengths).run if self._carry else loaded.executor.run
                # Outputs are joined only at the end, so that a stage goes straight on to its next part.
                parts = [self._run_part(loaded, run, rows.take(feeds, part), carried) for part in rows.parts]
                self._keep(loaded, parts[0], feeds, rows)
                results = [rows.join(n, [loaded.whole(n, loaded.givers[n], part) for part in parts]) for n in names]
            return [
                _own(result) if name in self._carry else result for name, result in zip(names, results, strict=True)
            ]

    def fetch(self, name: str) -> HostValue:
        """The whole of what is carried, under the input's name or the output's."""
        name = name if name in self._carry.values() else self._carry.get(name, name)
        with self._lock:
            self.backend.job.agree("what they fetch", name)
            if name not in self._carry.values():
                raise SpeccError(f'"{name}" is not carried from call to call', nearest(name, self._carry.values()))
            if name not in self._state:
                raise SpeccError(f'"{name}" has no value before the first call')
            with self.backend.job.abort_on_error():
                whole, shape = self._whole(self._state[name]), self._state[name].form.shape
            return _own(whole[tuple(map(slice, shape))] if shape else whole)

    def close(self) -> None:
        with self._lock:
            self._state.clear()
            self._bound = None
            self.programs.clear()
            self._out_of_step.clear()
            self._with_defaults_fed.clear()
            self.backend.close()

    @contextmanager
    def _in_step(self, loaded: LoadedProgram[Value]) -> Iterator[None]:
        """Loads a random program again after a call that failed, in which some ranks drew and others did not."""
        if loaded in self._out_of_step:
            self._bound = None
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

    def _whole(self, state: _Carried[Value]) -> HostValue:
        return self.programs[0].whole(state.output, state.holders, state.values)

    def _replay(self, loaded: LoadedProgram[Value], lengths: Mapping[str, int]) -> Replay[Value]:
        """The program bound to the lengths that have not changed since the last call, as a decoder's batch."""
        steady = {name: length for name, length in lengths.items() if self._lengths.get(name, length) == length}
        if self._bound is None or self._bound[:2] != (loaded, steady):
            self._bound = loaded, steady, loaded.bind(steady)
        self._lengths = lengths
        return self._bound[2]

    def _run_part(
        self,
        loaded: LoadedProgram[Value],
        run: Callable[[RankValues[Value]], None],
        feeds: Mapping[str, HostValue],
        carried: Mapping[str, _Carried[Value]],
    ) -> dict[int, dict[str, Value]]:
        in_place = {name: state for name, state in carried.items() if loaded.stays(state.holders, name)}
        moved = {name: self._whole(state) for name, state in carried.items() if name not in in_place}
        values = loaded.scatter({**feeds, **moved})
        for name, state in in_place.items():
            for rank in values.keys() & loaded.takers.get(name, {}).keys():
                values[rank][name] = state.values[rank][state.output]
        run(values)
        self.backend.runner.wait()
        return values

    def _keep(
        self,
        loaded: LoadedProgram[Value],
        values: Mapping[int, Mapping[str, Value]],
        feeds: Mapping[str, HostValue],
        rows: Rows,
    ) -> None:
        if not self._carry:
            return
        runner = self.backend.runner
        own = [
            (output, rank, runner.shape(values[rank][output]))
            for output in self._carry
            for rank in values
            if rank in loaded.givers[output]
        ]
        shapes = {(output, rank): shape for part in self.backend.job.gather(own) for output, rank, shape in part}
        for output, name in self._carry.items():
            holders, dtype = loaded.givers[output], self.outputs[output].dtype
            pieces = [(part, tuple(shapes[output, rank] or ())) for rank, part in holders.items()]
            kept = {rank: {output: values[rank][output]} for rank in values if rank in holders}
            if output in feeds:  # it may be the caller's own array
                kept = {rank: {output: runner.to_device(_own(runner.to_host(it[output])))} for rank, it in kept.items()}
            form = Form(dtype, rows.unpadded(output, whole_shape(output, pieces)) if dtype else None)
            self._state[name] = _Carried(output, form, holders, kept)

    def _check_carry(self) -> None:
        for output, name in self._carry.items():
            for role, key, tensors in (("output", output, self.outputs), ("input", name, self.inputs)):
                if key not in tensors:
                    raise SpeccError(f'cannot carry "{key}": the bundle has no such {role}', nearest(key, tensors))
        if len(set(self._carry.values())) < len(self._carry):
            raise SpeccError("two outputs are carried to the same input")

    def _warn_of_moves(self) -> None:
        first = self.programs[0]
        if moved := [pair for pair in self._carry.items() if not first.stays(first.givers[pair[0]], pair[1])]:
            (output, name), more = moved[0], f" and {len(moved) - 1} more" if len(moved) > 1 else ""
            text = f'"{output}"{more} will be gathered and split again on every call; give "{name}" the same layout'
            warnings.warn(text, SpeccWarning, stacklevel=2)


def _choose(manifests: Sequence[Bundle], forms: Iterable[tuple[str, Form]], microbatches: int) -> tuple[int, Rows]:
    index = choose(manifests, dict(forms))
    return index, Rows(manifests[index], check_inputs(manifests[index], dict(forms)), microbatches)


def _own(value: HostValue) -> HostValue:
    """A copy, so that the caller cannot change the state through it."""
    if isinstance(value, list):
        return [_own(element) for element in value]
    return value.copy() if isinstance(value, np.ndarray) else value
