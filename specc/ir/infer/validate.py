"""Finding the mistakes in a node that ONNX's inference lets through. Rules count on there being none."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from specc.errors import SpeccError, UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.huawei import HUAWEI, is_huawei
from specc.ir.schema import SPECC, runtime_operators, schema_of

# Their axes count the dimensions of something other than the first operand, or may be ignored.
_OTHER_AXES = frozenset(["DequantizeLinear", "Flatten", "OneHot", "QuantizeLinear", "Unsqueeze"])
_AXES = ("axis", "axes", "batch_axis", "time_axis")
_PER_SPATIAL_DIMENSION = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}
_LOSS_REDUCTIONS = ("none", "sum", "mean")


def check_node(node: Node) -> None:
    if not node.opset:
        raise SpeccError(f'node "{node.name}" is of the domain "{node.domain}", which the model does not import')
    if node.domain == SPECC:
        return
    if is_huawei(node):
        needs = HUAWEI[node.op]
        if not all(map(node.has_input, range(needs.operands))) or set(needs.attributes) - node.attrs.keys():
            raise invalid(node, ", ".join([f"it needs {needs.operands} operands", *needs.attributes]))
        return
    schema = schema_of(node.op, node.opset, node.domain) or runtime_operators().get((node.domain, node.op))
    if schema is None:
        raise SpeccError(
            f'{node!r} is an unknown operator of the domain "{node.domain or "ai.onnx"}", opset {node.opset}',
            "neither ONNX nor onnxruntime defines it, and the model has no function of that name",
        )
    for faults in (_signature(node, schema), _parameters(node), _axes(node), _windows(node, schema)):
        if fault := next(faults, None):
            raise invalid(node, fault)


def invalid(node: Node, cause: str) -> SpeccError:
    operands = ", ".join(f"{value!r} {value.type_name}" for value in node.operands)
    return SpeccError(f"{node!r} is not valid ONNX", f"its operands are {operands or 'none'}", cause)


def _signature(node: Node, schema: Any) -> Iterator[str]:
    """`schema` is ONNX's or onnxruntime's, which are alike."""
    for role, names, formals, most in (
        ("operand", node.inputs, schema.inputs, schema.max_input),
        ("result", node.writes, schema.outputs, schema.max_output),
    ):
        if len(names) > most:
            yield f"it has {len(names)} {role}s, but {most} at most are allowed"
        for index, formal in enumerate(formals):
            if formal.option.name == "Single" and not any(names[index : index + 1]):
                yield f'it lacks the {role} "{formal.name}"'
    formals, given = schema.attributes, {attribute.name: attribute.type for attribute in node.settings}
    for name, formal in formals.items():
        if name in given and given[name] != formal.type.value:
            yield f'its attribute "{name}" must be of type {formal.type.name}'
        if name not in given and formal.required:
            yield f'it lacks the attribute "{name}"'


def _parameters(node: Node) -> Iterator[str]:
    if len(numbers := _numbers(node, "axis", [0])) != 1 or isinstance(numbers[0], list):
        yield f'"axis" must be one number, not {numbers}'
    if node.op == "Einsum" and (terms := _einsum_terms(node)) != len(node.operands):
        yield f"its equation names {terms} operands"
    if node.op.endswith("Loss") and node.attrs.get("reduction", "mean") not in _LOSS_REDUCTIONS:
        yield f'"reduction" must be one of {", ".join(_LOSS_REDUCTIONS)}'


def _einsum_terms(node: Node) -> int:
    return len(node.attrs["equation"].partition("->")[0].split(","))


def _axes(node: Node) -> Iterator[str]:
    if node.domain or node.op in _OTHER_AXES or not node.has_input(0) or node.input().sizes is None:
        return
    if not (rank := node.input().rank) and node.op.startswith("Reduce"):  # ONNX lets a scalar be reduced over any
        return
    if node.op in ("DFT", "STFT") and rank < 2:  # onnxruntime aborts on it
        yield "a signal has at least two dimensions"
    for name in _AXES:
        for axis in _numbers(node, name, []):
            if isinstance(axis, int) and not -rank <= axis < rank:
                yield f"{node.input()!r} has no axis {axis}"


def _windows(node: Node, schema: Any) -> Iterator[str]:
    if node.domain or "kernel_shape" not in schema.attributes or node.input().sizes is None:
        return
    spatial = node.input().rank - 2
    for name, each in _PER_SPATIAL_DIMENSION.items():
        if (numbers := node.attrs.get(name)) and len(numbers) != each * spatial:
            yield f'"{name}" has {len(numbers)} numbers for {spatial} spatial dimensions'


def _numbers(node: Node, name: str, default: list[int]) -> list[Any]:
    """`default` where the parameter is absent, or only running tells."""
    with suppress(UnsupportedError):
        found = node.parameter(name, default)
        return found if isinstance(found, list) else [found]
    return default
