"""Collectives as HCCL has them: over flat buffers, and so along axis 0, in the types that it takes."""

import math

from onnx import TensorProto

from specc.ascend.chips.socs import ChipFamily
from specc.ascend.device.libraries import HCCL_TYPES
from specc.errors import UnsupportedError
from specc.ir.collectives import COLLECTIVES, Collective
from specc.ir.graph import Node, Value
from specc.ir.schema import SPECC
from specc.ir.write_node import write_type
from specc.passes.rewrite import Editor, is_empty, lengths

_NARROW = frozenset(["bool", "uint8", "int16", "uint16"])


def flatten(emit: Editor, node: Node, family: ChipFamily) -> list[str]:
    """Emits the collective, with the reshaping and casting around it."""
    value = node.output() if node.op == Collective.RECV else node.input()
    if is_empty(value) and node.op != Collective.ALL_TO_ALL_V:  # then it is empty on every member
        return []
    dtype, attributes = _wire_type(node, value, family), dict(node.attrs)
    members, shape = len(attributes.get("group", ())), lengths(value)
    if node.op == Collective.RECV:
        received = emit.op(Collective.RECV, domain=SPECC, **attributes)
        emit.value(received).declared = write_type(dtype, shape)
        return [emit.cast(received, dtype, value.dtype)]
    x = emit.cast(value.name, value.dtype, dtype)
    if node.op == Collective.SEND:
        return emit.ops(0, Collective.SEND, x, domain=SPECC, **attributes)

    split, concat = attributes.get(COLLECTIVES[node.op].split), attributes.get(COLLECTIVES[node.op].joined)
    attributes |= {name: 0 for name in attributes if name.endswith("axis")}
    if split is not None:
        shape[split] //= members
        x = _move_members(emit, x, shape, members, split % len(shape), to_front=True)
    x = emit.op(node.op, x, domain=SPECC, **attributes)
    if concat is not None:
        x = _move_members(emit, x, shape, members, concat % len(shape), to_front=False)
    return [emit.cast(x, dtype, value.dtype)] if node.output().is_read else []


def _move_members(emit: Editor, x: str, piece: list[int], members: int, axis: int, *, to_front: bool) -> str:
    """Between the members' pieces joined along `axis`, and joined along axis 0."""
    if axis == 0:
        return x
    outer, inner = math.prod(piece[:axis]), math.prod(piece[axis:])
    if outer > 1:
        x = emit.transpose(emit.reshape(x, [outer, members, inner] if to_front else [members, outer, inner]), (1, 0, 2))
    joined = 0 if to_front else axis
    return emit.reshape(x, [length * members if dim == joined else length for dim, length in enumerate(piece)])


def _wire_type(node: Node, value: Value, family: ChipFamily) -> int:
    name, reduction = value.type_name, node.attrs.get("reduction")
    if not family.reduced:  # it has no HCCL at all, which is told once
        return value.dtype
    if reduction is None and (name in HCCL_TYPES or name == "bool"):
        return TensorProto.INT8 if name == "bool" else value.dtype
    if reduction and name in _NARROW:
        return TensorProto.INT32
    if reduction and name == "bfloat16" and (reduction == "prod" or name not in family.reduced):
        return TensorProto.FLOAT
    if reduction and name in family.reduced:
        return value.dtype
    action = "reduce" if reduction else "send"
    raise UnsupportedError(
        f"has {name or 'a sequence'}, which HCCL cannot {action} on this chip",
        "cast it in the model, or do not split there",
    )
