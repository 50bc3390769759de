"""The arithmetic of collectives on host arrays. Every communicator uses it, so their results have the same bits."""

import itertools
from collections.abc import Sequence

import numpy as np

from specc.errors import SpeccError
from specc.ir.collectives import Collective
from specc.layout.size import shape_text
from specc.runtime.backend import HostValue
from specc.runtime.schedule import Transfer
from specc.source.constant import Array

_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def check_operand(transfer: Transfer, operand: HostValue) -> None:
    if not isinstance(operand, np.ndarray):
        raise SpeccError(f"the operand of {transfer} is no tensor")
    subject = f"the operand {shape_text(operand.shape)} of {transfer}"
    for axis in (
        (transfer.axis, transfer.split_axis, transfer.concat_axis) if transfer.op != Collective.ALL_REDUCE else ()
    ):
        if not -operand.ndim <= axis < operand.ndim:
            raise SpeccError(f"{subject} has no axis {axis}")
    if transfer.op == Collective.ALL_TO_ALL_V and sum(transfer.send_counts) != len(operand):
        raise SpeccError(f'{subject} does not have the {sum(transfer.send_counts)} rows of its "send_counts"')
    if transfer.op in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL) and operand.shape[_split_axis(transfer)] % len(
        transfer.group
    ):
        raise SpeccError(f"{subject} does not divide among {len(transfer.group)} ranks")


def outgoing(transfer: Transfer, operand: Array) -> list[Array]:
    """What a member sends to each member, itself included."""
    if transfer.op == Collective.ALL_TO_ALL_V:
        return np.split(operand, list(itertools.accumulate(transfer.send_counts[:-1])))
    if transfer.op in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL):
        return np.split(operand, len(transfer.group), _split_axis(transfer))
    return [operand] * len(transfer.group)


def combined(transfer: Transfer, arrived: Sequence[Array]) -> Array:
    """A member's result, from what each member sent to it."""
    if transfer.reduction:
        return reduced(transfer.reduction, arrived)
    return np.concatenate(arrived, transfer.concat_axis if transfer.op == Collective.ALL_TO_ALL else transfer.axis)


def reduced(reduction: str, operands: Sequence[Array], out: Array | None = None) -> Array:
    """Always in the group's order, so that all members, and all runs, round alike."""
    total = operands[0]
    out = np.empty(total.shape, total.dtype) if out is None else out
    is_half = total.dtype.name in ("float16", "bfloat16")  # a running total could overflow where the last does not
    running = np.empty(total.shape, np.float32) if is_half else out
    with np.errstate(all="ignore"):
        for operand in operands[1:]:
            total = _REDUCERS[reduction](total, operand, out=running, dtype=running.dtype)
        if total is not out:
            out[...] = total
    return out


def _split_axis(transfer: Transfer) -> int:
    return transfer.split_axis if transfer.op == Collective.ALL_TO_ALL else transfer.axis
