"""Making a bfloat16 graph compute in float32, since onnxruntime's CPU provider has few kernels for bfloat16.

The graph's inputs and outputs keep their type, and a Cast to bfloat16 still rounds. No inferred type is needed.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from specc.ir.graph import Graph, Node, Value, made_by
from specc.ir.write_node import value_info
from specc.passes.rewrite import Editor

_NARROW, _WIDE = TensorProto.BFLOAT16, TensorProto.FLOAT


def widen(graph: Graph) -> bool:
    """Returns whether that changed anything."""
    emit, is_changed = Editor(graph), False
    wide: dict[Value, Value] = {}

    def widened(value: Value) -> Value:
        if value not in wide:
            wide[value] = emit.value(emit.op("Cast", value.name, to=_WIDE))
            wide[value].declared = _declared_as(value, _WIDE)
        return wide[value]

    results = [value for value in graph.outputs if _declared_type(value) == _NARROW and not _stays_narrow(value)]
    for node in graph.nodes:
        emit.start(node)
        is_changed |= any([*map(widen, node.subgraphs), _widen_attributes(node)])
        for index, value in enumerate(node.inputs if node.op != "Cast" else ()):
            if value and _stays_narrow(value):
                node.replace_input_with(index, widened(value))
    for value in graph.values.values():
        if _declared_type(value) == _NARROW and not _stays_narrow(value):
            value.declared, is_changed = _declared_as(value, _WIDE), True
    emit = Editor(graph)
    if graph.parent:
        graph.outputs[:] = [widened(value) if _stays_narrow(value) else value for value in graph.outputs]
    for value in () if graph.parent else results:
        graph.replace_output(value, rounded := emit.value(emit.op("Cast", value.name, to=_NARROW)))
        rounded.declared = _declared_as(value, _NARROW)
    return is_changed or bool(wide)


def _stays_narrow(value: Value) -> bool:
    """Tells whether the value is a bfloat16 constant, input of the model, or result of a Cast."""
    return value.dtype == _NARROW or bool((cast := made_by(value, "Cast")) and cast.attrs.get("to") == _NARROW)


def _widen_attributes(node: Node) -> bool:
    changes: dict[str, Any] = {name: _WIDE for name in ("dtype", "output_dtype") if node.attrs.get(name) == _NARROW}
    for name, value in node.attrs.items():
        if isinstance(value, TensorProto) and value.data_type == _NARROW:
            changes[name] = numpy_helper.from_array(numpy_helper.to_array(value).astype(np.float32))
    for name, value in changes.items():
        node.set_attribute(name, value)
    return bool(changes)


def _declared_type(value: Value) -> int:
    return value.declared.tensor_type.elem_type if value.declared else TensorProto.UNDEFINED


def _declared_as(value: Value, dtype: int) -> onnx.TypeProto:
    declared = value_info(value).type
    declared.tensor_type.elem_type = dtype
    return declared
