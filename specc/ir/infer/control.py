"""The types of an If's, a Loop's or a Scan's results, from their bodies.

The shapes that a body declares are often stale, and onnxruntime does not hold it to them.
"""

from collections.abc import Callable, Sequence
from typing import cast

import onnx

from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.types import Type, element_of, read_type
from specc.layout.size import at_least, symbols

# The types of a body's outputs, given those of its inputs. `None` where the body is invalid for them.
BodyTypes = Callable[[Graph, Sequence[Type]], list[Type] | None]


def control_types(node: Node, declared: list[Type], body_types: BodyTypes) -> list[Type]:
    """`declared` is what ONNX's inference makes of the node. Only its element types are taken on trust."""
    infer = None if node.domain else _INFER.get(node.op)
    found = infer(node, declared, body_types) if infer else None
    if found is None or len(found) != len(declared):
        return [_unranked(kind) for kind in declared]
    outside = {atom for value in node.operands for atom in value.symbols}

    def visible(kind: Type) -> Type:
        lengths = kind.shape and [n if n is not None and outside.issuperset(symbols(n)) else None for n in kind.shape]
        return kind._replace(shape=lengths)

    return [visible(own) if own.dtype else _unranked(kind) for own, kind in zip(found, declared, strict=True)]


def _unranked(kind: Type) -> Type:
    if kind.container is None:
        return Type(kind.dtype)
    container = onnx.TypeProto()
    container.CopyFrom(kind.container)
    if (inner := element_of(container)).HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return Type(container=container)


def _either(first: Type, second: Type) -> Type:
    """What holds of a value that may have either type."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return _unranked(first if first.dtype or first.container else second)
    return Type(first.dtype, [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)])


def value_type(value: Value) -> Type:
    return Type(value.dtype, None if value.sizes is None else list(value.sizes), value.container)


def taken_branch(node: Node) -> Graph | None:
    """That of an If whose condition is known."""
    condition = node.input().known if (node.domain, node.op) == ("", "If") else None
    return None if condition is None else cast(Graph, node.attrs["then_branch" if condition.all() else "else_branch"])


def _if(node: Node, _: list[Type], body_types: BodyTypes) -> list[Type] | None:
    if branch := taken_branch(node):
        return body_types(branch, ())
    first, second = (body_types(node.attrs[name], ()) for name in ("then_branch", "else_branch"))
    return list(map(_either, first, second)) if first and second else None


def _iterate(
    node: Node, before: Sequence[Type], carried: list[Type], after: Sequence[Type], body_types: BodyTypes
) -> tuple[list[Type], list[Type]] | None:
    """The types that the carried values keep in every round, and those of one round's other outputs."""
    skipped = int(node.op == "Loop")  # the condition
    while (results := body_types(node.attrs["body"], [*before, *carried, *after])) is not None:
        if len(results) < skipped + len(carried):
            break
        if (widened := list(map(_either, carried, results[skipped:]))) == carried:
            return carried, results[skipped + len(carried) :]
        carried = widened
    return None


def _loop(node: Node, declared: list[Type], body_types: BodyTypes) -> list[Type] | None:
    counters = [read_type(it.declared or onnx.TypeProto(), lambda _: None) for it in node.attrs["body"].inputs[:2]]
    initial = [value_type(value) for value in node.inputs[2:] if value]
    if (found := _iterate(node, counters, initial, (), body_types)) is None:
        return None
    stacked = [kind._replace(shape=None if kind.shape is None else [None, *kind.shape]) for kind in found[1]]
    # After no round at all, onnxruntime makes the stacked results up from what the body declares.
    return found[0] + (stacked if _runs_once(node) else list(map(_either, stacked, declared[len(initial) :])))


def _runs_once(node: Node) -> bool:
    limits = [value.known for value in node.inputs[:2] if value]
    return all(known is not None and known.size == 1 and at_least(known.item() + 0, 1) for known in limits)


def _scan(node: Node, _: list[Type], body_types: BodyTypes) -> list[Type] | None:
    count, operands = node.attrs["num_scan_inputs"], [value for value in node.inputs if value]
    states, scanned = operands[:-count], operands[-count:]
    if node.opset < 9 or not all(value.rank for value in scanned):
        return None
    axes = [axis % v.rank for axis, v in zip(node.attrs.get("scan_input_axes", [0] * count), scanned, strict=False)]
    rows = [Type(v.dtype, [*v.dims[:axis], *v.dims[axis + 1 :]]) for axis, v in zip(axes, scanned, strict=False)]
    if not rows or (found := _iterate(node, (), list(map(value_type, states)), rows, body_types)) is None:
        return None

    def stacked(kind: Type, axis: int) -> Type:
        if kind.shape is None:
            return kind
        axis %= len(kind.shape) + 1
        return Type(kind.dtype, [*kind.shape[:axis], scanned[0].dims[axes[0]], *kind.shape[axis:]])

    return found[0] + list(map(stacked, found[1], node.attrs.get("scan_output_axes", [0] * len(found[1]))))


_INFER = {"If": _if, "Loop": _loop, "Scan": _scan}
