"""Transfers between MPI processes.

MPI moves bytes from rank to rank and `arithmetic` reduces them. So every dtype works, and the results have the same
bits as the local backend's. A transfer that is bound to a buffer is one of MPI's own persistent requests instead.
"""

import dataclasses
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from specc.errors import SpeccError
from specc.ir.collectives import Collective
from specc.layout.cut import piece_range
from specc.runtime.backend import AbandonedError, HostValue, Posted
from specc.runtime.backends.arithmetic import check_operand, combined, outgoing, reduced
from specc.runtime.backends.mpi import MpiJob
from specc.runtime.backends.mpi_world import library, world
from specc.runtime.backends.ort import to_host
from specc.runtime.backends.shared.channels import Channels
from specc.runtime.backends.wire import allocate, is_last, memory, messages, outline
from specc.runtime.schedule import Schedule, Transfer
from specc.runtime.transfers import rehearse
from specc.source.constant import Array

_SMALL_BYTES = 1 << 14  # below it, one round of messages costs less than two rounds of fewer bytes
_EAGER_TRIES = 2000  # before a rank that waits offers its core to others, which costs microseconds
_SUMMED = ("float32", "float64", "int32", "int64")  # MPI has no 16-bit floats, and its max and min drop NaN
_OUTLINE, _ABANDONED = 1, 2  # the tags of a value's outline, and of the empty message that stands for a failure


def rehearse_job(job: MpiJob, schedule: Schedule) -> None:
    """Raises in every process if the ranks' schedules would deadlock."""
    everyone = job.gather([dataclasses.astuple(transfer) for transfer in schedule.transfers])
    with job.raise_on_all():
        if job.rank == 0:
            rehearse([[_restore(fields) for fields in own] for own in everyone])


class _Repeated:
    """A transfer on a fixed buffer. Each call starts it and waits for its end."""

    def __init__(self, start: Callable[[], Any], tries: int) -> None:
        self._start, self._tries = start, range(tries)

    def __call__(self) -> None:
        request = self._start()
        for _ in self._tries:
            if request.Test():
                return
        world().until(request.Test)


def _persistent(request: Any) -> Callable[[], Any]:
    """Returns a function that starts the request. The request is freed along with that function."""

    def start() -> Any:
        request.Start()
        return request

    weakref.finalize(start, request.free).atexit = False
    return start


class MpiCommunicator:
    """Carries out transfers between MPI processes, with one MPI communicator for each group.

    If it `inlines`, the ranks of a host add up float32 inside their segments, which must then run on a CPU.
    """

    def __init__(self, job: MpiJob, inlines: bool) -> None:
        self.inlining = Channels(job) if inlines else None
        self._job, self._world, self._rank = job, job.world, job.rank
        self._groups: dict[tuple[int, ...], Any] = {}
        self._tries = _EAGER_TRIES if job.cores >= 1 else 0

    def connect(self, schedules: Mapping[int, Schedule]) -> None:
        rehearse_job(self._job, schedules[self._rank])
        if self.inlining:
            with self._job.abort_on_error():
                self.inlining.open(schedules[self._rank].transfers)

    def exchange(self, posted: Mapping[int, Posted[Any]]) -> Mapping[int, HostValue]:
        transfer, operand = posted[self._rank]
        if transfer.op == Collective.SEND:
            self._send(to_host(operand), transfer.group[1])
            return {self._rank: None}
        if transfer.op == Collective.RECV:
            return {self._rank: self._receive(transfer.group[0])}
        return {self._rank: self._collective(transfer, to_host(operand))}

    def abandon(self, transfer: Transfer) -> None:
        """Sends the failure in place of each message of the transfer's first round, and drops those that arrive."""
        if self.inlining and transfer.is_inlined:
            self.inlining.abandon(transfer)
            return
        others = [member for member in transfer.group if member != self._rank]
        targets = [] if transfer.op == Collective.RECV else others
        requests = [self._world.Isend(b"", member, _ABANDONED) for member in targets]
        for member in [] if transfer.op == Collective.SEND else others:
            if self._next_from(member).tag == _OUTLINE:
                self._receive(member)
            else:
                self._message(member)
        self._finish(requests)

    def bind(self, transfer: Transfer, buffer: Array) -> Callable[[], None] | None:
        if transfer.op == Collective.SEND:
            return _Repeated(_persistent(self._world.Send_init(memory(buffer), transfer.group[1])), self._tries)
        if transfer.op == Collective.RECV:
            return _Repeated(_persistent(self._world.Recv_init(memory(buffer), transfer.group[0])), self._tries)
        if (transfer.op, transfer.reduction) != (Collective.ALL_REDUCE, "sum") or buffer.dtype.name not in _SUMMED:
            return None
        if (group := transfer.group) not in self._groups:
            self._groups[group] = self._world.Create_group(self._world.group.Incl(group))
        members, operands = self._groups[group], (library().IN_PLACE, buffer.reshape(-1))
        try:
            return _Repeated(_persistent(members.Allreduce_init(*operands)), self._tries)
        except NotImplementedError:  # Open MPI 4.1 has no persistent collectives
            return _Repeated(partial(members.Iallreduce, *operands), self._tries)

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].Free()

    def _collective(self, transfer: Transfer, operand: Array) -> Array:
        check_operand(transfer, operand)
        if operand.dtype == object:
            return combined(transfer, self._swap_text(transfer.group, outgoing(transfer, operand)))
        if transfer.op == Collective.ALL_REDUCE and operand.nbytes > _SMALL_BYTES:
            return self._all_reduce(transfer, operand)
        sent = outgoing(transfer, operand)
        shapes = [(rows, *operand.shape[1:]) for rows in transfer.recv_counts] or [piece.shape for piece in sent]
        arrived = [
            piece if member == self._rank else np.empty(shape, operand.dtype)
            for member, piece, shape in zip(transfer.group, sent, shapes, strict=True)
        ]
        self._swap(transfer, sent, arrived)
        return combined(transfer, arrived)

    def _all_reduce(self, transfer: Transfer, operand: Array) -> Array:
        """Each member reduces one piece, and then all gather the pieces."""
        members, own = len(transfer.group), transfer.group.index(self._rank)
        ranges = [piece_range(operand.size, members, index) for index in range(members)]
        result = np.empty(operand.shape, operand.dtype)
        sent, totals = ([flat[r.start : r.stop] for r in ranges] for flat in (operand.reshape(-1), result.reshape(-1)))
        arrived = [sent[own] if index == own else np.empty_like(sent[own]) for index in range(members)]
        self._swap(transfer, sent, arrived)
        reduced(transfer.reduction, arrived, totals[own])
        self._swap(transfer, [totals[own]] * members, totals)
        return result

    def _swap(self, transfer: Transfer, sent: Sequence[Array], arrived: Sequence[Array]) -> None:
        """Sends each other member its entry of `sent`, and fills its entry of `arrived`."""
        others = [(member, index) for index, member in enumerate(transfer.group) if member != self._rank]
        coming = [(member, messages(arrived[index])) for member, index in others]
        going = [(member, messages(sent[index])) for member, index in others]
        for turn in range(max((len(parts) for _, parts in coming + going), default=0)):
            self._swap_messages(
                transfer,
                {member: parts[turn] for member, parts in going if turn < len(parts)},
                {member: parts[turn] for member, parts in coming if turn < len(parts)},
            )

    def _swap_messages(self, transfer: Transfer, sent: Mapping[int, Array], arrived: Mapping[int, Array]) -> None:
        """Exchanges at most one message with each member, so that a wrong size shows before a rank waits for more."""
        requests = [self._world.Irecv(message, member) for member, message in arrived.items()]
        requests += [self._world.Isend(message, member) for member, message in sent.items()]
        mpi = library()
        statuses = [mpi.Status() for _ in requests]
        try:
            self._job.until(lambda: mpi.Request.Testall(requests, statuses))
            if any(status.tag == _ABANDONED for status in statuses[: len(arrived)]):
                raise AbandonedError
            if all(status.count == len(message) for status, message in zip(statuses, arrived.values(), strict=False)):
                return
        except mpi.Exception:
            if all(mpi.Get_error_class(status.error) != mpi.ERR_TRUNCATE for status in statuses):
                raise
        raise SpeccError(f"the operands of {transfer} differ in size from rank to rank")

    def _swap_text(self, group: Sequence[int], sent: Sequence[Array]) -> list[Array]:
        requests = [self._post(piece, member) for member, piece in zip(group, sent, strict=True)]
        arrived = []
        for member in group:
            with suppress(AbandonedError):
                arrived.append(self._receive(member))
        self._finish([request for own in requests for request in own])
        if len(arrived) < len(group):
            raise AbandonedError
        return arrived

    def _send(self, value: HostValue, peer: int) -> None:
        self._finish(self._post(value, peer))

    def _post(self, value: HostValue, peer: int) -> list[Any]:
        """The outline goes first: with symbolic dimensions, the receiver cannot know the shape."""
        buffers: list[Array] = []
        text = np.frombuffer(json.dumps(outline(value, buffers)).encode(), np.uint8)
        return [self._world.Isend(message, peer, _OUTLINE) for message in (*messages(text), *buffers)]

    def _receive(self, peer: int) -> HostValue:
        is_abandoned, text = self._next_from(peer).tag == _ABANDONED, bytearray()
        while True:
            text += (message := self._message(peer))
            if is_last(message):
                break
        if is_abandoned:
            raise AbandonedError
        buffers: list[Array] = []
        value = allocate(json.loads(text), buffers)
        self._finish([self._world.Irecv(buffer, peer) for buffer in buffers])
        return value

    def _next_from(self, peer: int) -> Any:
        """Waits for the peer's next message, and returns its status."""
        status = library().Status()
        self._job.until(lambda: self._world.Iprobe(peer, status=status))
        return status

    def _message(self, peer: int) -> bytearray:
        self._world.Recv(message := bytearray(self._next_from(peer).count), peer)
        return message

    def _finish(self, requests: list[Any]) -> None:
        self._job.until(lambda: library().Request.Testall(requests))


def _restore(fields: Sequence[Any]) -> Transfer:
    values: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
    return Transfer(*values)
