"""The `ai.specc` operators: reading them, and matching each with its partners on other ranks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper

from specc.errors import SpeccError
from specc.ir.collectives import COLLECTIVES, REDUCTIONS, Collective
from specc.ir.phases import MARKER
from specc.runtime.schedule import HostCall, Marker, Transfer

_ATTRIBUTES = {op: semantics.attributes for op, semantics in COLLECTIVES.items()} | {
    "HostCall": ("function",),
    MARKER: ("phase",),
}
_TYPES = dict.fromkeys(("group", "send_counts", "recv_counts"), AttributeProto.INTS) | dict.fromkeys(
    ("reduction", "function"), AttributeProto.STRING
)
_MOST_SHOWN = 8


def read_step(node: onnx.NodeProto, rank: int, ranks: int) -> Transfer | HostCall | Marker:
    op, inputs, outputs = node.op_type, tuple(node.input), tuple(node.output)
    name = node.name or next(iter(outputs + inputs), "")
    if op not in _ATTRIBUTES:
        raise SpeccError(f'node "{name}" ({op}) is no operator of specc', "upgrade specc")
    values = {key: _attribute(node, name, key) for key in _ATTRIBUTES[op]}
    if op == "HostCall":
        return HostCall(values["function"], inputs, outputs)
    if op == MARKER:
        return Marker(values["phase"], inputs, outputs)
    if "peer" in values:
        values = {"group": (rank, values["peer"]) if op == Collective.SEND else (values["peer"], rank)}
    transfer = Transfer(op, name, inputs, outputs, **values)
    check_transfer(transfer, rank, ranks)
    return transfer


def check_transfer(transfer: Transfer, rank: int, ranks: int) -> None:
    op, group = transfer.op, transfer.group
    if (len(transfer.inputs), len(transfer.outputs)) != (op != Collective.RECV, op != Collective.SEND):
        raise SpeccError(f"{transfer} has the wrong number of operands or results")
    if rank not in group or len(set(group)) < len(group) or not all(0 <= member < ranks for member in group):
        raise SpeccError(
            f"{transfer} on rank {rank} is between the ranks {list(group)}",
            f"they must differ, include this one, and be below {ranks}",
        )
    if "reduction" in _ATTRIBUTES[op] and transfer.reduction not in REDUCTIONS:
        raise SpeccError(f'{transfer} has the reduction "{transfer.reduction}", not one of {", ".join(REDUCTIONS)}')
    for counts in (transfer.send_counts, transfer.recv_counts) if op == Collective.ALL_TO_ALL_V else ():
        if len(counts) != len(group) or min(counts) < 0:
            raise SpeccError(f"{transfer} needs a count from 0 up for each member, not {list(counts)}")


def _ready(waiting: Mapping[int, Transfer]) -> list[tuple[int, ...]]:
    """The groups whose members all wait for each other. If there is none, no rank can ever go on."""
    groups = [
        transfer.group
        for rank, transfer in waiting.items()
        if rank == transfer.group[0] and all(_match(transfer, waiting.get(member)) for member in transfer.group)
    ]
    if not groups:
        states = [f"rank {rank} waits in {it} with the ranks {list(it.group)}" for rank, it in sorted(waiting.items())]
        raise SpeccError("deadlock: each rank has finished, or waits for one that will not come", *states[:_MOST_SHOWN])
    for group in groups:
        _check_agreement([waiting[member] for member in group])
    return groups


def meetings(transfers: Mapping[int, Sequence[Transfer]]) -> Iterator[tuple[int, ...]]:
    """The group of each transfer, in an order in which all ranks of a job can run them."""
    remaining = {rank: iter(own) for rank, own in transfers.items()}
    waiting: dict[int, Transfer] = {}
    resumed = list(transfers)
    while resumed:
        for rank in resumed:
            waiting.pop(rank, None)
            if transfer := next(remaining[rank], None):
                waiting[rank] = transfer
        yield from (groups := _ready(waiting) if waiting else [])
        resumed = [rank for group in groups for rank in group]


def rehearse(transfers: Sequence[Sequence[Transfer]]) -> None:
    """Goes through each rank's transfers with no data, so that a deadlock is an error before it can be a hang."""
    list(meetings(dict(enumerate(transfers))))


def _attribute(node: onnx.NodeProto, name: str, key: str) -> Any:
    kind = _TYPES.get(key, AttributeProto.INT)
    for attribute in node.attribute:
        if attribute.name == key and attribute.type == kind and not attribute.ref_attr_name:
            value = helper.get_attribute_value(attribute)
            if isinstance(value, bytes):
                return value.decode(errors="replace")
            return tuple(value) if isinstance(value, list) else value
    raise SpeccError(f'node "{name}" ({node.op_type}) needs "{key}", of type {AttributeProto.AttributeType.Name(kind)}')


def _match(first: Transfer, other: Transfer | None) -> bool:
    if other is None or other.group != first.group:
        return False
    return other is first or other.op == (Collective.RECV if first.op == Collective.SEND else first.op)


def _check_agreement(members: Sequence[Transfer]) -> None:
    first = members[0]
    for index, (rank, member) in enumerate(zip(first.group, members, strict=True)):
        for key in ("reduction", "axis", "split_axis", "concat_axis"):
            if getattr(member, key) != getattr(first, key):
                raise SpeccError(f'ranks {first.group[0]} and {rank} disagree on the "{key}" of {first}')
        if member.is_inlined != first.is_inlined:
            raise SpeccError(f"ranks {first.group[0]} and {rank} disagree on the type of {first}")
        if first.op == Collective.ALL_TO_ALL_V and member.recv_counts != tuple(
            other.send_counts[index] for other in members
        ):
            raise SpeccError(f'the "recv_counts" of {member} on rank {rank} are not what the others send')
