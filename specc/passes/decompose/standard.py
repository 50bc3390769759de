"""Standard operators by ONNX's own definitions of them, as functions of plainer ones."""

from typing import Any

import onnx

from specc.ir.graph import Node
from specc.ir.schema import schema_of
from specc.ir.write_node import value_info, write_node
from specc.passes.inline import instantiate
from specc.passes.rewrite import Editor

# The first one's body is quantised too; the second one's does not pass ONNX's own shape inference.
_NOT_EXPANDED = ("DynamicQuantizeLinear", "AffineGrid")


def expand_function(emit: Editor, node: Node) -> list[str] | None:
    if (function := function_of(node)) is None:
        return None
    scope = emit.fresh(f"{node.name}/{node.op}()")
    body = instantiate(emit.graph, function, node, scope)
    for inner in body:
        inner.origin, inner.path = node.origin, node.path
    emit.insert(body)
    return [f"{scope}/{formal}" if value else "" for value, formal in zip(node.writes, function.output, strict=False)]


def function_of(node: Node) -> onnx.FunctionProto | None:
    schema: Any = schema_of(node.op, node.opset, node.domain)
    if schema is None or node.op in _NOT_EXPANDED or not all(it.dtype and it.sizes is not None for it in node.operands):
        return None
    if versions := [version for version in schema.function_opset_versions if version <= node.opset]:
        body = schema.get_function_with_opset_version(max(versions))
    elif versions := [version for version in schema.context_dependent_function_opset_versions if version <= node.opset]:
        types = [value_info(value).type.SerializeToString() if value else b"" for value in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), write_node(node).SerializeToString(), types
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function if function.node else None
