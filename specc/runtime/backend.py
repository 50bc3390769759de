"""What the executor needs from the hardware. `Value` is whatever a backend keeps on its device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from specc.errors import SpeccError
from specc.runtime.schedule import Schedule, Segment, Transfer
from specc.source.constant import Array

Value = TypeVar("Value")

# As onnxruntime takes and gives them: an array, a list for a sequence, a dict for a map, None for an empty optional.
HostValue = Any


class Posted(NamedTuple, Generic[Value]):
    """A transfer that a rank has reached."""

    transfer: Transfer
    operand: Value | None


# Takes the operands that are not bound to buffers, and gives the results that are not.
Call = Callable[[Sequence[Any]], Sequence[Any]]
# For each operand or result of a step, the host array that holds it in every run, if there is one.
Buffers = Sequence[Array | None]


class Bound(NamedTuple):
    """A segment that is tied to buffers. With all of them bound, `direct` runs it with no Python in between.

    It raises `RuntimeError` where `call` would raise `SpeccError`.
    """

    call: Call
    direct: Callable[[], object] | None = None


class CopyRange(NamedTuple):
    """Elements that follow each other in two tensors."""

    target: int
    source: int
    length: int


class SegmentRunner(Protocol[Value]):
    """Runs segments on one kind of device.

    Only a buffer or the target of `copy` changes once it is made. The executor drops a value after its last use.
    """

    @property
    def bind(self) -> Callable[[Any, Buffers, Buffers], Bound] | None:
        """Ties what `load` gave to buffers for its operands and results, which may be the same. `None` off the host."""

    def load(self, segment: Segment) -> Call:
        """Called once for each segment, a rank at a time, in the schedule's order."""

    def to_device(self, value: HostValue) -> Value: ...

    def to_host(self, value: Value) -> HostValue: ...

    def shape(self, value: Value) -> tuple[int, ...] | None:
        """`None` for what is no tensor."""

    def copy(self, target: Value, source: Value, ranges: Iterable[CopyRange]) -> None:
        """Writes into what `to_device` made of a contiguous array, after all earlier work."""

    def rows(self, value: Value, rows: range) -> Value:
        """Returns a run of a tensor's rows, to be read before the tensor changes."""

    def wait(self) -> None:
        """Work may only have been queued. This returns when it is done, or raises what went wrong."""

    def close(self) -> None: ...


class AbandonedError(SpeccError):
    """A transfer has no result, since the call has failed on another rank."""

    def __init__(self) -> None:
        super().__init__("the call has failed on another rank")


class Tally(NamedTuple):
    """How many inlined transfers a process has been through, and the time that they took."""

    transfers: int
    seconds: float


class Inlining(Protocol):
    """Lets segments run the AllReduces among some ranks themselves."""

    ranks: frozenset[int]

    def tally(self) -> Tally: ...


class Communicator(Protocol[Value]):
    """Moves tensors between ranks."""

    @property
    def inlining(self) -> Inlining | None:
        """`None` where every transfer must be a step of its own."""

    @property
    def abandon(self) -> Callable[[Transfer], None] | None:
        """Takes the place of `exchange` on a rank whose call has failed, so that the others do not wait for it.

        The members that would get something from it raise `AbandonedError`. `None` where that cannot be done.
        """

    def connect(self, schedules: Mapping[int, Schedule]) -> None:
        """Prepares a program's transfers. All processes call it at once with their own ranks, before any `load`."""

    def exchange(self, posted: Mapping[int, Posted[Value]]) -> Mapping[int, Value | None]:
        """Completes one transfer, which all its members in this process have posted, and gives their results."""

    def bind(self, transfer: Transfer, buffer: Array) -> Callable[[], None] | None:
        """The transfer from and into one buffer, if it can be done so. All its members ask at the same point."""

    def close(self) -> None: ...


class Job(Protocol):
    """The processes that run a program together. All of them call each method at the same point."""

    rank: int  # of this process. Process 0 reads the inputs and reports.

    def ranks(self, count: int) -> Sequence[int]:
        """The ranks that this process runs, of a program that has `count`."""

    def broadcast(self, value: HostValue, rank: int) -> HostValue:
        """The value that the process of `rank` gives."""

    def gather(self, value: Any) -> list[Any]:
        """Returns each process's value, which JSON must be able to hold."""

    def start_gather(self, array: Array) -> Callable[[], Array]:
        """Returns at once. Calling what it gives waits for each process's array, which are of one shape, stacked."""

    def agree(self, subject: str, value: object) -> None:
        """Raises in all processes unless their values have the same `repr`, or for host values the same bits."""

    def raise_on_all(self) -> AbstractContextManager[None]:
        """Raises in all processes an error that one meets inside the block, which must not communicate."""

    def abort_on_error(self) -> AbstractContextManager[None]:
        """Ends all processes if one meets an error inside the block, where the others would wait for ever."""


@dataclass(frozen=True)
class Backend(Generic[Value]):
    """All that a program runs on: the processes, the runner of segments and the communicator."""

    job: Job
    runner: SegmentRunner[Value]
    communicator: Communicator[Value]
    is_reentrant: bool = False  # several threads may run on it at once

    def close(self) -> None:
        try:
            self.communicator.close()
        finally:
            self.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
