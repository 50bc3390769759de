"""The backend that runs all ranks in this process, in turns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from specc.errors import SpeccError
from specc.ir.collectives import Collective
from specc.layout.size import shape_text
from specc.runtime.backend import HostValue, Posted
from specc.runtime.backends.arithmetic import check_operand, combined, outgoing
from specc.runtime.backends.ort import to_host
from specc.runtime.schedule import Schedule, Transfer
from specc.source.constant import Array


class LocalJob:
    """A job of one process, which has every rank and nothing to agree on."""

    rank = 0

    def ranks(self, count: int) -> Sequence[int]:
        return range(count)

    def broadcast(self, value: HostValue, rank: int) -> HostValue:
        return value

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def start_gather(self, array: Array) -> Callable[[], Array]:
        return lambda: array[None]

    def agree(self, subject: str, value: object) -> None:
        pass

    def raise_on_all(self) -> AbstractContextManager[None]:
        return nullcontext()

    def abort_on_error(self) -> AbstractContextManager[None]:
        return nullcontext()


class LocalCommunicator:
    """Carries out transfers on the arrays of ranks that share this process."""

    abandon = None  # no other process waits
    inlining = None  # the ranks take turns, so none can wait for another inside a segment

    def connect(self, schedules: Mapping[int, Schedule]) -> None:
        """Nothing to prepare: the executor sees every rank, and so sees a deadlock."""

    def exchange(self, posted: Mapping[int, Posted[Any]]) -> Mapping[int, HostValue]:
        transfers = [each.transfer for each in posted.values()]
        operands = [to_host(each.operand) for each in posted.values()]
        if transfers[0].op == Collective.SEND:  # the sender may use its buffer again
            return dict(zip(posted, [None, copy.copy(operands[0])], strict=True))
        return dict(zip(posted, _collective(transfers, operands), strict=True))

    def bind(self, transfer: Transfer, buffer: Array) -> None:
        pass

    def close(self) -> None:
        pass


def _collective(transfers: Sequence[Transfer], operands: Sequence[Array]) -> list[Array]:
    first, skipped = transfers[0], int(transfers[0].op == Collective.ALL_TO_ALL_V)
    for rank, transfer, operand in zip(first.group, transfers, operands, strict=True):
        check_operand(transfer, operand)
        if (operand.dtype, operand.shape[skipped:]) != (operands[0].dtype, operands[0].shape[skipped:]):
            raise SpeccError(
                f"{first} has {operands[0].dtype} {shape_text(operands[0].shape)} on rank {first.group[0]}, "
                f"but {operand.dtype} {shape_text(operand.shape)} on rank {rank}"
            )
    if first.op in (Collective.ALL_REDUCE, Collective.ALL_GATHER):
        return [combined(first, operands)] * len(operands)
    sent = [outgoing(transfer, operand) for transfer, operand in zip(transfers, operands, strict=True)]
    return [combined(first, arrived) for arrived in zip(*sent, strict=True)]
