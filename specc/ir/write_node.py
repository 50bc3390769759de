"""Writing single nodes and types as ONNX's protos."""

from collections.abc import Callable, Iterable, Mapping

import onnx
from onnx import helper

from specc.ir.graph import Graph, Node, Value
from specc.layout.size import Size

_OLDEST_IR = 8


_METADATA = ("metadata_props", "device_configurations")


def write_type(dtype: int, shape: Iterable[Size] | None, name: Callable[[Size], str] = str) -> onnx.TypeProto:
    lengths = None if shape is None else [n if isinstance(n, int) else name(n) for n in shape]
    return helper.make_tensor_type_proto(dtype, lengths)


def value_info(value: Value) -> onnx.ValueInfoProto:
    """Returns the value's inferred type, or else the one that its file declares, if any."""
    kind = write_type(value.dtype, value.sizes) if value.dtype else value.container or value.declared
    info = onnx.ValueInfoProto(name=value.name, type=kind)
    helper.set_metadata_props(info, value.metadata_props)
    return info


def model_of(graph: onnx.GraphProto | None, opsets: Mapping[str, int], ir_version: int = 0) -> onnx.ModelProto:
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    ir_version = max(_OLDEST_IR, ir_version or helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return onnx.ModelProto(ir_version=ir_version, producer_name="specc", opset_import=imports, graph=graph)


def write_attributes(node: Node, renamed: Mapping[Value, str] | None = None) -> dict[str, onnx.AttributeProto]:
    """`renamed` gives other names to what its subgraphs read from outside."""
    return {
        it.name: it.proto or helper.make_attribute(it.name, _write_body(it.value, renamed or {}))
        for it in node.settings
    }


def write_node(node: Node, renamed: Mapping[Value, str] | None = None) -> onnx.NodeProto:
    proto = onnx.NodeProto(
        name=node.name,
        op_type=node.op,
        domain=node.domain or None,
        doc_string=node.doc_string,
        input=[(renamed or {}).get(value, value.name) if value else "" for value in node.inputs],
        output=[value.name if value else "" for value in node.writes],
        attribute=write_attributes(node, renamed).values(),
    )
    for field in _METADATA if node.source else ():
        getattr(proto, field).extend(getattr(node.source, field))
    return proto


def _write_body(graph: Graph, renamed: Mapping[Value, str]) -> onnx.GraphProto:
    """Writes a body with its constants inside it, and its types as they were declared: onnxruntime infers them anew."""
    proto = onnx.GraphProto(name=graph.name, node=[write_node(node, renamed) for node in graph])
    inner = [value for node in graph for value in node.results if value.declared and not value.is_graph_output()]
    for infos, values in ((proto.input, graph.inputs), (proto.output, graph.outputs), (proto.value_info, inner)):
        infos.extend(onnx.ValueInfoProto(name=value.name, type=value.declared) for value in values)
    for value in graph.values.values():
        if value.constant and not value.producer() and value.is_read:
            store_constant(proto, value, value.constant.embedded())
    return proto


def store_constant(graph: onnx.GraphProto, value: Value, tensor: onnx.TensorProto) -> None:
    """Adds the tensor to the initializers, under the value's name."""
    graph.initializer.append(tensor)
    graph.initializer[-1].name = value.name
    if value.metadata_props:
        helper.set_metadata_props(graph.initializer[-1], value.metadata_props)
