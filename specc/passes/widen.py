"""A bfloat16 model as one that computes in float32, since onnxruntime's CPU provider has few kernels for bfloat16.

It works on protos, as segmenting does. Declared inputs and outputs keep their type, and a Cast still rounds.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from specc.ir.source.walk import read_names

_NARROW, _WIDE = TensorProto.BFLOAT16, TensorProto.FLOAT
_TYPE_ATTRIBUTES = ("dtype", "output_dtype")


def widen(model: onnx.ModelProto) -> bool:
    """Tells whether that changed anything."""
    widener = _Widener()
    widener.graph(model.graph, {}, is_main=True)
    for function in model.functions:
        widener.nodes(function.node, {}, {})
    return widener.is_changed


class _Widener:
    is_changed = False

    def cast(self, source: str, target: str, to: int) -> onnx.NodeProto:
        self.is_changed = True
        return helper.make_node("Cast", [source], [target], to=to)

    def graph(self, graph: onnx.GraphProto, outer: Mapping[str, str], is_main: bool = False) -> None:
        given = [tensor.name for tensor in graph.initializer if tensor.data_type == _NARROW]
        given += _narrow(graph.input) if is_main else ()
        results = [name for name in dict.fromkeys(_narrow(graph.output)) if name not in given] if is_main else []
        renamed = {**outer, **{name: f"{name}/float32" for name in (*given, *results)}}
        self.nodes(graph.node, renamed, {name: self.cast(name, renamed[name], _WIDE) for name in given})
        graph.node.extend(self.cast(renamed[name], name, _NARROW) for name in results)
        inner = [] if is_main else [*graph.input, *graph.output]
        for info in (info for info in (*graph.value_info, *inner) if info.type.tensor_type.elem_type == _NARROW):
            info.name, info.type.tensor_type.elem_type = renamed.get(info.name, info.name), _WIDE

    def nodes(self, nodes: Any, renamed: Mapping[str, str], casts: dict[str, onnx.NodeProto]) -> None:
        """Each of `casts` goes before the first node that needs it, and so into that node's segment."""
        written: list[onnx.NodeProto] = []
        for node in map(copy.copy, nodes):
            written += [casts.pop(name) for name in read_names(node) if name in casts]
            node.input[:], node.output[:] = (
                [renamed.get(it, it) for it in names] for names in (node.input, node.output)
            )
            written.append(node)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.graph(attribute.g, renamed)
                elif attribute.t.data_type == _NARROW and node.op_type != "Constant":
                    attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
                elif attribute.name in _TYPE_ATTRIBUTES and attribute.i == _NARROW:
                    attribute.i = _WIDE
                elif attribute.t.data_type == _NARROW or (attribute.name, attribute.i) == ("to", _NARROW):
                    written.append(self.cast(f"{node.output[0]}/bfloat16", node.output[0], _WIDE))
                    node.output[0] = written[-1].input[0]
        del nodes[:]
        nodes.extend([*written, *casts.values()])


def _narrow(infos: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return [info.name for info in infos if info.type.tensor_type.elem_type == _NARROW]
