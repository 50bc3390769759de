"""A program whose ranks are ready to run, and the way between whole tensors and its ranks' pieces."""

import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Generic, Self

import numpy as np

from specc.bundle.ports import Part, join, part_of, take
from specc.bundle.read import damaged_files
from specc.errors import Faults
from specc.layout.formula import parse_size
from specc.runtime.backend import Backend, HostValue, Value
from specc.runtime.buffers import BufferType, buffer_type
from specc.runtime.executor import Executor, HostFunctions, RankValues, Replay
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Port
from specc.source.constant import Array

# The part of one tensor that each rank holds. Ranks that hold none are absent.
Holders = dict[int, Part]


class LoadedProgram(Generic[Value]):
    """A program with this process's ranks loaded.

    All processes of the job make and `load` one at the same point. `damage` is left to the caller to raise.
    """

    def __init__(self, program: Program, backend: Backend[Value], functions: HostFunctions | None = None) -> None:
        self.manifest, self.backend = program.manifest, backend
        self.consumers = ports_of(rank.inputs for rank in self.manifest.ranks)
        self.producers = ports_of(rank.outputs for rank in self.manifest.ranks)
        self._copies: dict[str, set[str]] = {}  # a default has a name for each layout that it is held in
        for stored in (stored for rank in self.manifest.ranks for stored in rank.defaults):
            self._copies.setdefault(stored.default, set()).add(stored.port.name)
        with backend.job.raise_on_all():
            self.ranks = backend.job.ranks(len(self.manifest.ranks))
            neighbours = backend.communicator.inlining.ranks if backend.communicator.inlining else frozenset()
            schedules = {rank: program.checked_schedule(rank, neighbours) for rank in self.ranks}
            files = {path for schedule in schedules.values() for path in schedule.files}
            self.damage = damaged_files(program.folder, self.manifest, files)
        backend.job.agree("their bundles", self.manifest.SerializeToString())
        backend.communicator.connect(schedules)
        self._schedules, self._functions = schedules, functions

    @cached_property
    def is_random(self) -> bool:
        return any(schedule.is_random for schedule in self._schedules.values())

    def load(self, draws_afresh: bool = False) -> Self:
        """Makes `executor`. Unless it `draws_afresh`, random operators keep the seeds that the compiler pinned."""
        backend, schedules = self.backend, self._schedules
        if draws_afresh:
            salt = backend.job.gather(secrets.randbits(32))[0]
            schedules = {rank: schedule.salted(salt) for rank, schedule in schedules.items()}
        with backend.job.raise_on_all():
            self.executor = Executor(schedules, backend.runner, backend.communicator, self._functions)
        self._lengths: Mapping[str, int] = {}
        self._bound: tuple[Mapping[str, int], Replay[Value]] | None = None
        return self

    def scatter(self, feeds: Mapping[str, HostValue]) -> dict[int, dict[str, Value]]:
        """The pieces of whole inputs that this process's ranks take."""
        values: dict[int, dict[str, Value]] = {rank: {} for rank in self.ranks}
        for name, whole in ((copy, it) for fed, it in feeds.items() for copy in self._copies.get(fed, [fed])):
            for rank, own in values.items():
                if (part := self.consumers.get(name, {}).get(rank)) is not None:
                    own[name] = self.backend.runner.to_device(take(name, whole, part))
        return values

    def run(self, feeds: Mapping[str, HostValue]) -> RankValues[Value]:
        """Runs one call and returns the ranks' outputs. It binds no buffer, so several threads may call it."""
        self.executor.run(values := self.scatter(feeds))
        return values

    def bind(self, lengths: Mapping[str, int], given: RankValues[Array] | None = None) -> Replay[Value]:
        """Binds buffers by `lengths`, if the ranks declare their transfers alike, as specc's own graphs do."""
        return self.executor.bind(lengths if self.manifest.graphs else None, given)

    def buffer_types(self, name: str, lengths: Mapping[str, int]) -> dict[int, BufferType]:
        """Returns, for each rank that can be given a buffer for that output, the buffer's type."""
        declared = {rank: own.types.get(name) for rank, own in self._schedules.items() if name in own.outputs}
        kinds = {rank: buffer_type(it, partial(parse_size, known=lengths)) for rank, it in declared.items()}
        return {rank: kind for rank, kind in kinds.items() if kind and self.manifest.graphs}

    def replay(self, lengths: Mapping[str, int]) -> Replay[Value]:
        """Returns the program bound to the lengths that have not changed since the last call, such as the batch."""
        steady = {name: length for name, length in lengths.items() if self._lengths.get(name, length) == length}
        if self._bound is None or self._bound[0] != steady:
            self._bound = steady, self.bind(steady)
        self._lengths = lengths
        return self._bound[1]

    def stays(self, holders: Holders, name: str) -> bool:
        """Whether each rank that takes the input is among the `holders` of just that part."""
        return all(holders.get(rank) == part for rank, part in self.consumers.get(name, {}).items())

    def piece(self, name: str, rank: int, values: RankValues[Value]) -> HostValue:
        """Returns what one rank holds of an output, in every process."""
        return _piece(self.backend, rank, _pieces(name, values))

    def whole(self, name: str, values: RankValues[Value]) -> HostValue:
        """Returns a whole output, in every process."""
        holders = self.producers[name]
        if len(holders) == len(self.manifest.ranks) and not any(holders.values()):
            return self.backend.runner.to_host(values[self.ranks[0]][name])
        return whole_of(self.backend, name, holders, _pieces(name, values))


def first_holders(holders: Holders) -> dict[Part, int]:
    """Returns the lowest rank that has each part."""
    return {part: rank for rank, part in sorted(holders.items(), reverse=True)}


def whole_of(backend: Backend[Value], name: str, holders: Holders, pieces: Mapping[int, Value]) -> HostValue:
    """Joins one replica of each piece, and returns the whole tensor in every process."""
    first = first_holders(holders)
    if () in first:
        return _piece(backend, first[()], pieces)
    return join(name, [(part, np.asarray(_piece(backend, rank, pieces))) for part, rank in first.items()])


def _piece(backend: Backend[Value], rank: int, pieces: Mapping[int, Value]) -> HostValue:
    return backend.job.broadcast(backend.runner.to_host(pieces[rank]) if rank in pieces else None, rank)


def _pieces(name: str, values: RankValues[Value]) -> dict[int, Value]:
    return {rank: own[name] for rank, own in values.items() if name in own}


def load_intact(
    program: Program, backend: Backend[Value], functions: HostFunctions | None = None
) -> LoadedProgram[Value]:
    loaded = LoadedProgram(program, backend, functions)
    with backend.job.raise_on_all():
        faults = Faults()
        for error in loaded.damage:
            faults.add(error)
        faults.raise_any()
    loaded.load(draws_afresh=True).executor.check()
    return loaded


def ports_of(ranks: Iterable[Iterable[Port]]) -> dict[str, Holders]:
    holders: dict[str, Holders] = {}
    for rank, ports in enumerate(ranks):
        for port in ports:
            holders.setdefault(port.name, {})[rank] = part_of(port)
    return holders
