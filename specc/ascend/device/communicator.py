"""Transfers over HCCL, from device memory to device memory."""

import itertools
import math
from collections.abc import Mapping, Sequence
from ctypes import byref, c_uint64, c_void_p
from typing import Any

import numpy as np

from specc.ascend.device.libraries import HCCL_REDUCTIONS, HCCL_TYPES, ROOT_INFO_BYTES, hccl, soc_name
from specc.ascend.device.memory import Buffer, Device
from specc.ascend.package.read import PackagedSchedule, PackagedTransfer, shape_of
from specc.errors import SpeccError
from specc.ir.collectives import POINT_TO_POINT, Collective
from specc.runtime.backend import Job, Posted
from specc.runtime.schedule import Schedule, Transfer
from specc.schemas.package_pb2 import Package
from specc.source.constant import Array

_Group = tuple[int, ...]


class HcclCommunicator:
    """One HCCL communicator for each group, made from root info. That needs no rank table and no configuration."""

    abandon = None  # HCCL's collectives carry nothing but their operands
    inlining = None  # ATC parses no collective

    def __init__(self, device: Device, job: Job) -> None:
        self._device, self._job = device, job
        self._handles: dict[_Group, c_void_p] = {}
        self._is_connected = False

    def connect(self, schedules: Mapping[int, Schedule]) -> None:
        """Connects the groups of all variants at once: some chips allow it only before memory is allocated."""
        if self._is_connected:
            return
        self._is_connected = True
        ((rank, schedule),) = schedules.items()
        with self._job.raise_on_all():
            if not isinstance(schedule, PackagedSchedule):
                raise SpeccError("the ascend backend runs a package, not a bundle", "`specc export` makes one")
            if (soc := soc_name()) and soc != schedule.package.soc:
                raise SpeccError(
                    f"the package is for {schedule.package.soc}, but this NPU is {soc}", f"export it with --soc {soc}"
                )
        for group in _groups(schedule.package):  # in one order everywhere, since each waits for all its members
            self._join(group, rank)

    def exchange(self, posted: Mapping[int, Posted[Buffer]]) -> Mapping[int, Buffer | None]:
        ((rank, (transfer, given)),) = posted.items()
        assert isinstance(transfer, PackagedTransfer)
        self._device.enter()
        operand = None if given is None else self._device.resident(given)
        result = self._device.empty(transfer.result.dtype, shape_of(transfer.result)) if transfer.outputs else None
        members = _members(transfer.op, transfer.group)
        if transfer.op in POINT_TO_POINT:
            buffer, peer = operand or result, 1 - members.index(rank)
            assert buffer is not None
            arguments = [buffer.address, buffer.size, _type_of(buffer, transfer), peer]
        else:
            assert operand is not None and result is not None
            arguments = _arguments(transfer, operand, result)
        function = getattr(hccl(), f"Hccl{transfer.op.replace('To', 'to')}")
        self._device.queue(function, *arguments, self._handles[members])
        return {rank: result}

    def bind(self, transfer: Transfer, buffer: Array) -> None:
        pass

    def close(self) -> None:
        self._device.close()

    def _join(self, group: _Group, rank: int) -> None:
        root_info = np.zeros(ROOT_INFO_BYTES, np.uint8)
        with self._job.raise_on_all():
            if rank == group[0]:
                hccl().HcclGetRootInfo(root_info.ctypes.data)
        with self._job.abort_on_error():
            root_info = self._job.broadcast(root_info, group[0])
            if rank in group:
                handle = self._handles[group] = c_void_p()
                hccl().HcclCommInitRootInfo(len(group), root_info.ctypes.data, group.index(rank), byref(handle))
                self._device.held.callback(hccl().HcclCommDestroy, handle)


def _members(op: str, group: Sequence[int]) -> _Group:
    """A pair's one communicator serves both directions."""
    return tuple(sorted(group) if op in POINT_TO_POINT else group)


def _groups(package: Package) -> list[_Group]:
    steps = (step for variant in package.variants for schedule in variant.schedules for step in schedule.steps)
    return sorted({_members(step.transfer.op, step.transfer.group) for step in steps if step.HasField("transfer")})


def _arguments(transfer: PackagedTransfer, operand: Buffer, result: Buffer) -> list[Any]:
    dtype, members, row = _type_of(operand, transfer), len(transfer.group), math.prod(operand.shape[1:])
    sizes: dict[str, tuple[int, int]] = {
        Collective.ALL_GATHER: (operand.size, operand.size * members),
        Collective.REDUCE_SCATTER: (result.size * members, result.size),
        Collective.ALL_TO_ALL_V: (row * sum(transfer.send_counts), row * sum(transfer.recv_counts)),
    }
    if (operand.size, result.size) != sizes.get(transfer.op, (operand.size,) * 2) or operand.dtype != result.dtype:
        raise SpeccError(f"the operand of {transfer} does not suit the result in the manifest")
    if transfer.op == Collective.ALL_TO_ALL_V:
        sent, received = _counts(transfer.send_counts, row), _counts(transfer.recv_counts, row)
        return [operand.address, *sent, dtype, result.address, *received, dtype]
    if transfer.op == Collective.ALL_TO_ALL:
        return [operand.address, operand.size // members, dtype, result.address, result.size // members, dtype]
    if transfer.op == Collective.ALL_GATHER:
        return [operand.address, result.address, operand.size, dtype]
    return [operand.address, result.address, result.size, dtype, HCCL_REDUCTIONS[transfer.reduction]]


def _counts(rows: Sequence[int], row: int) -> list[Any]:
    """The elements for each member, and where they start."""
    counts = [count * row for count in rows]
    return [(c_uint64 * len(rows))(*numbers) for numbers in (counts, itertools.accumulate(counts[:-1], initial=0))]


def _type_of(buffer: Buffer, transfer: PackagedTransfer) -> int:
    if buffer.dtype not in HCCL_TYPES:
        raise SpeccError(f"{transfer} has {buffer.dtype}, which HCCL does not take")
    return HCCL_TYPES[buffer.dtype]
