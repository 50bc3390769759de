"""What a rank does, step by step, and what a folder offers to be run."""

import copy
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from specc.bundle.read import DTYPES, MANIFEST, read_graph
from specc.errors import SpeccError
from specc.schemas.bundle_pb2 import Bundle
from specc.schemas.package_pb2 import Bucket
from specc.source.constant import Array


class StoredWeight(NamedTuple):
    """A file that holds a tensor's elements and nothing else."""

    path: Path
    dtype: str
    shape: tuple[int, ...]

    def array(self) -> Array:
        try:
            return np.asarray(np.memmap(self.path, DTYPES[self.dtype], "r", shape=self.shape))
        except (OSError, ValueError):
            raise SpeccError("the weight is missing or cut short", "copy it again", place=str(self.path)) from None


@dataclass(frozen=True, eq=False)
class Segment:
    """An ONNX model. By position, its graph takes `inputs` and then `weights`, and gives `outputs`."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    model: onnx.ModelProto | Path
    folder: Path  # what its external data is relative to
    weights: tuple[StoredWeight, ...] = field(default=(), kw_only=True)
    is_random: bool = field(default=False, kw_only=True)  # each use of it needs a generator of its own
    salt: int | None = field(default=None, kw_only=True)  # for its pinned seeds; with none, they stay as they are
    transfers: tuple["Transfer", ...] = field(default=(), kw_only=True)  # that are inlined in it, in their order

    def proto(self) -> onnx.ModelProto:
        """Returns the model. One that is a file is read anew, without its external data."""
        return read_graph(self.folder, self.model.name) if isinstance(self.model, Path) else self.model


@dataclass(frozen=True)
class Transfer:
    """A collective, a Send or a Recv. The `group` of the last two is the sender and then the receiver."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    group: tuple[int, ...]
    reduction: str = ""
    axis: int = 0
    split_axis: int = 0
    concat_axis: int = 0
    send_counts: tuple[int, ...] = ()
    recv_counts: tuple[int, ...] = ()
    is_inlined: bool = False  # it is a node of a segment, and no step of its own

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.op})'


@dataclass(frozen=True)
class HostCall:
    """A call of the Python function that the caller gives under the name `function`."""

    function: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Marker:
    """Where a phase of a training step starts. Only a schedule without any can run."""

    phase: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Declared(NamedTuple):
    """A tensor's type, with a formula for each length that is not a number."""

    dtype: int
    shape: tuple[int | str, ...]


ScheduleStep = Segment | Transfer | HostCall | Marker


def transfers_in(step: ScheduleStep) -> Sequence[Transfer]:
    return [step] if isinstance(step, Transfer) else step.transfers if isinstance(step, Segment) else ()


@dataclass(frozen=True, eq=False)
class Schedule:
    """The segments and transfers that one rank runs, in their order."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[ScheduleStep, ...]
    files: frozenset[Path] = frozenset()  # that it was read from, with the weights
    types: Mapping[str, Declared] = field(default_factory=dict)  # of the values that pass between its steps

    @cached_property
    def transfers(self) -> list[Transfer]:
        return [transfer for step in self.steps for transfer in transfers_in(step)]

    @property
    def is_random(self) -> bool:
        return any(isinstance(step, Segment) and step.is_random for step in self.steps)

    def salted(self, salt: int) -> "Schedule":
        steps = (replace(step, salt=salt) if isinstance(step, Segment) else step for step in self.steps)
        return replace(self, steps=tuple(steps))

    @cached_property
    def expiring(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {name: index for index, step in enumerate(self.steps) for name in (*step.inputs, *step.outputs)}
        names: list[list[str]] = [[] for _ in self.steps]
        for name in last.keys() - set(self.outputs):
            names[last[name]].append(name)
        return names


@dataclass(frozen=True, eq=False)
class Program:
    """One way to run a folder. A bundle offers one, and an Ascend package one for each set of input shapes."""

    folder: Path
    manifest: Bundle  # with `inputs` and `outputs` filled in
    # Takes a rank, and the neighbours whose AllReduces it may inline. It reads that rank's files and no others.
    schedule: Callable[[int, Set[int]], Schedule]
    bucket: Bucket | None = field(default=None, kw_only=True)  # the sizes that a package's variant is padded from

    @cached_property
    def signature(self) -> Bundle:
        """The manifest as a caller sees it, whose inputs and outputs are those before padding."""
        if self.bucket is None:
            return self.manifest
        signature = copy.deepcopy(self.manifest)
        del signature.inputs[:], signature.outputs[:]
        signature.MergeFrom(self.bucket.signature)
        return signature

    def exposed(self) -> "Exposed | None":
        """Returns a package's variant with its inner tensors as outputs. A bundle is opened again for that."""
        return None

    def checked_schedule(self, rank: int, neighbours: Set[int] = frozenset()) -> Schedule:
        """The rank's schedule, which must take and give what the manifest lists."""
        schedule = self.schedule(rank, neighbours)
        listed, place = self.manifest.ranks[rank], str(self.folder / MANIFEST)
        if missing := set(schedule.inputs) - {port.name for port in listed.inputs}:
            raise SpeccError(f'rank {rank} takes "{min(missing)}", which is not listed among its inputs', place=place)
        if missing := {port.name for port in listed.outputs} - set(schedule.outputs):
            raise SpeccError(f'rank {rank} does not give its output "{min(missing)}"', place=place)
        return schedule


class Exposed(NamedTuple):
    """A package's variant whose ranks give their inner tensors too."""

    program: Program
    dims: Mapping[str, int]  # that it was built for
    paddings: Sequence[Sequence[Bucket.Padding]]  # of each rank's tensors
