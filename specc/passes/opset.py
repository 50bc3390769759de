"""Moving nodes to another opset. For most operators, ONNX's two schemas say all that changed.

ONNX's version converter lacks most steps downwards, and stops at the first node that it cannot convert.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, defs, helper

from specc.errors import SpeccError, UndecidableError, UnsupportedError
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.huawei import is_integer_product
from specc.ir.infer.kernels import can_load
from specc.ir.infer.node import infer_node
from specc.ir.schema import input_positions, is_unchanged, schema_of
from specc.ir.write_node import write_attributes
from specc.layout.size import product
from specc.passes.decompose.registry import register
from specc.passes.rewrite import Editor, RewriteRule, input_names, rewrite

# These matter only to 8-bit floats, which older opsets refuse anyway.
_ALLOWZERO_OPSET = 14
_IRRELEVANT = frozenset(["saturate", "round_mode"])

# Values that came to an attribute later than the attribute itself.
_VALUE_SINCE = {
    ("Pad", "wrap"): 19,
    ("Resize", "half_pixel_symmetric"): 19,
    **{(op, reduction): 18 for op in ("ScatterND", "ScatterElements") for reduction in ("max", "min")},
}


class OpsetError(UnsupportedError):
    """The new opset cannot say what the node does."""


def change_opset(graph: Graph, opset: int) -> None:
    """Raises a `SpeccError` for a node that cannot be moved."""

    def rule(emit: Editor, node: Node) -> str | Sequence[str] | None:
        for body in node.subgraphs:
            change_opset(body, opset)
        if node.domain or (is_unchanged(node.op, node.opset, opset) and not node.subgraphs):
            node.opset = emit.opsets[node.domain]
            return None
        try:
            return CONVERSIONS.get(("", node.op), convert)(emit, node)
        except UnsupportedError as error:
            message = f"{node!r} cannot move to opset {opset}: it {error.reason}"
            raise SpeccError(message, "export the model again") from None

    rewrite(graph, rule, opsets := graph.opsets | {"": opset})
    graph.opsets = opsets


def raise_joined_opset(graph: Graph) -> None:
    """Gives a joined model an opset in which a Reshape can say plainly that a symbolic length may be 0.

    In an older one, the ranks' graphs would hide their lengths from the passes that make the step.
    """
    if graph.source.notes is not None and graph.opsets[""] < _ALLOWZERO_OPSET:
        change_opset(graph, _ALLOWZERO_OPSET)


def convert(emit: Editor, node: Node, inputs: Sequence[str] | None = None, **changes: Any) -> list[str]:
    """Emits the node in the new opset, with its default attributes written out, as several of ATC's parsers need.

    `inputs` replaces its operands and `changes` its parameters; `None` removes one.
    """
    old, new = schema_of(node.op, node.opset), schema_of(node.op, emit.opset)
    if old is None or new is None:
        raise OpsetError(f"is no operator of opset {emit.opset}")
    operands = input_names(node) if inputs is None else list(inputs)
    parameters: dict[str, Any] = {
        name: formal.default_value for name, formal in old.attributes.items() if formal.default_value.name
    }
    parameters |= write_attributes(node)
    parameters = {
        name: _carried_over(node, name, value, old, emit.opset)
        for name, value in parameters.items()
        if name not in changes
    }
    for formal, operand in list(zip(old.inputs, operands, strict=False))[new.max_input :]:
        if operand and formal.name not in changes:
            _require(formal.name in new.attributes, emit.opset, f"the operand {formal.name}")
            parameters[formal.name] = node.parameter(formal.name)
    if not is_integer_product(node):
        _check_types(node, new, emit.opset)
    for value in node.attrs.values():
        _require(not isinstance(value, str) or _VALUE_SINCE.get((node.op, value), 0) <= emit.opset, emit.opset, value)
    wanted = [index for index, value in enumerate(node.writes) if value and value.is_read]
    count = len(node.writes) if new.max_output > len(new.outputs) else max(new.min_output, max(wanted, default=0) + 1)
    return emit.ops(count, node.op, *operands[: new.max_input], **(parameters | changes))


def check_moved(emit: Editor, source: Node) -> None:
    """Infers the nodes that were written for `source`, and raises an `OpsetError` unless they can stand for it.

    They must be valid, and run wherever it ran: onnxruntime may have a type's kernel or function body only in other
    opsets than this one.
    """
    identity = schema_of("Identity", emit.opset)  # which gives a result that a rule only passes on
    for value in (value for value in source.results if value.dtype and not emit.added):
        _require(identity is not None and _type_text(value) in identity.inputs[0].types, emit.opset, value.type_name)
    for node in emit.added:
        is_standard = not (node.domain or node.subgraphs or is_integer_product(node))
        schema = schema_of(node.op, emit.opset) if is_standard else None
        if schema:
            _check_types(node, schema, emit.opset)
        infer_node(node)
        if schema and not can_load(node) and can_load(source):
            types = " and ".join(dict.fromkeys(value.type_name for value in node.operands))
            raise OpsetError(f"needs {node.op} of {types}, which onnxruntime cannot run in opset {emit.opset}")


def _carried_over(node: Node, name: str, attribute: Any, old: defs.OpSchema, opset: int) -> Any:
    if (new := schema_of(node.op, opset)) and name in new.attributes:
        return attribute
    value = helper.get_attribute_value(attribute)
    if name in input_positions(node.op, opset):
        return value
    default = old.attributes[name].default_value
    is_default = bool(default.name) and value == helper.get_attribute_value(default)
    _require(is_default or name in _IRRELEVANT, opset, f"the attribute {name}")
    return None


def _check_types(node: Node, schema: defs.OpSchema, opset: int) -> None:
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.writes)):
        for formal, value in zip(formals, values, strict=False):
            if value and value.dtype:
                _require(_type_text(value) in formal.types, opset, f"{value.type_name} as its {formal.name}")


def _type_text(value: Value) -> str:
    return f"tensor({TensorProto.DataType.Name(value.dtype).lower()})"


def _require(is_there: bool, opset: int, feature: str) -> None:
    if not is_there:
        raise OpsetError(f"uses {feature}, which opset {opset} lacks")


# The operators whose meaning changed in a way that their schemas do not show.
CONVERSIONS: dict[tuple[str, str], RewriteRule] = {}
_conversion = partial(register, CONVERSIONS)


@_conversion("Softmax", "LogSoftmax", "Hardmax")
def _softmax(emit: Editor, node: Node) -> str:
    """Before opset 13 these flatten from the axis on. All opsets agree about the last axis."""
    x, axis, last = node.input(), node.axis(1 if node.opset < 13 else -1), node.input().rank - 1
    if x.sizes is None:
        raise UndecidableError
    if axis == last or min(node.opset, emit.opset) >= 13:
        return emit.op(node.op, x.name, axis=axis)
    if node.opset < 13:
        rows = [product(x.dims[:axis]), product(x.dims[axis:])]
        return emit.reshape(emit.op(node.op, emit.reshape(x.name, rows), axis=1), x.dims)
    swap = [last if dim == axis else axis if dim == last else dim for dim in range(x.rank)]
    return emit.transpose(emit.op(node.op, emit.transpose(x.name, swap), axis=last), swap)


@_conversion("Clip")
def _clip(emit: Editor, node: Node) -> str | list[str]:
    bounds = {name: emit.like(node.input(), node.attrs[name]) for name in ("min", "max") if name in node.attrs}
    if not bounds and len(node.operands) == 1:
        return node.input().name
    return convert(emit, node) if node.opset >= 11 else emit.op("Clip", node.input().name, **bounds)


@_conversion("Pad")
def _pad(emit: Editor, node: Node) -> list[str]:
    if node.opset < 11:
        return convert(emit, node, value=None, constant_value=emit.like(node.input(), node.attrs.get("value", 0)))
    if not node.has_input(3):
        return convert(emit, node)
    pads = np.zeros((2, node.input().rank), np.int64)
    pads[:, node.parameter("axes")] = np.reshape(node.parameter("pads"), (2, -1))
    return convert(emit, node, pads=pads.ravel(), axes=None)


@_conversion("Scatter")
def _scatter(emit: Editor, node: Node) -> str:
    return emit.op("ScatterElements", *input_names(node), axis=node.axis())


@_conversion("TopK")
def _top_k(emit: Editor, node: Node) -> list[str]:
    return convert(emit, node, k=None, K=[node.attrs["k"]]) if "k" in node.attrs else convert(emit, node)


def is_training(dropout: Node) -> bool:
    """Tells whether a Dropout may drop anything."""
    return dropout.has_input(2) and (dropout.input(2).known is None or bool(dropout.parameter("training_mode")))


@_conversion("Dropout")
def _dropout(emit: Editor, node: Node) -> list[str]:
    if is_training(node):
        return convert(emit, node)
    mask = node.writes[1] if len(node.writes) > 1 else None
    return [node.input().name, emit.filled(1, mask.dtype, mask.dims) if mask and mask.is_read else ""]


@_conversion("RoiAlign")
def _roi_align(emit: Editor, node: Node) -> list[str]:
    """Opset 16 named the old behaviour `output_half_pixel`, and made another the default."""
    mode = node.attrs.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "output_half_pixel")
    _require(emit.opset >= 16 or mode != "half_pixel", emit.opset, "half_pixel")
    return convert(emit, node, coordinate_transformation_mode=mode if emit.opset >= 16 else None)


@_conversion("Resize", "Upsample")
def _resize(emit: Editor, node: Node) -> str | list[str]:
    """Before opset 11, onnxruntime rounds down where it enlarges and up where it shrinks."""
    if node.opset >= 11:
        return convert(emit, node)
    scales, mode = np.array(node.parameter("scales"), np.float32), node.attrs.get("mode", "nearest")
    _require(mode != "nearest" or scales.min() >= 1 or scales.max() <= 1, emit.opset, "two kinds of rounding")
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor" if scales.min() >= 1 else "ceil"}
    return emit.op("Resize", node.input().name, roi=np.empty(0, np.float32), scales=scales, mode=mode, **modes)
