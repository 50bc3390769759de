"""From the graph back to ONNX's protos."""

from collections.abc import Callable, Iterable, Mapping

import onnx
from onnx import helper

from specc.ir.builder import Builder
from specc.ir.graph import Graph, Node, Value
from specc.layout.size import Size, Symbol

_OLDEST_IR = 8
_METADATA = ("metadata_props", "device_configurations")


def write_type(dtype: int, shape: Iterable[Size] | None, name: Callable[[Size], str] = str) -> onnx.TypeProto:
    lengths = None if shape is None else [n if isinstance(n, int) else name(n) for n in shape]
    return helper.make_tensor_type_proto(dtype, lengths)


def value_info(value: Value) -> onnx.ValueInfoProto:
    info = helper.make_value_info(value.name, value.container or write_type(value.dtype, value.sizes))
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
        input=[(renamed or {}).get(value, value.name) if value else "" for value in node.inputs],
        output=[value.name if value else "" for value in node.writes],
        attribute=write_attributes(node, renamed).values(),
    )
    for field in _METADATA if node.source else ():
        getattr(proto, field).extend(getattr(node.source, field))
    return proto


def write_model(graph: Graph, typed: Callable[[Node], object] = lambda node: node.domain) -> onnx.ModelProto:
    """External weights stay external. The results of `typed` nodes are declared: by default, those ONNX lacks."""

    def read_symbol(atom: Symbol) -> str:
        value, dim = graph.origins[atom]
        return emit.length_of(value.name, dim)

    source = graph.source.proto
    model, emit = model_of(None, graph.opsets, source.ir_version), Builder(graph.opsets, graph.taken, read_symbol)
    emit.proto, emit.scope, written = model.graph, "specc.shape", set()

    def write_fixed(values: Iterable[Value]) -> None:
        for value in (value for value in values if value.is_fixed and not value.owner and value not in written):
            written.add(value)
            if value.constant:
                _store(emit.proto, value, value.constant.stored())
            elif value.known is not None:
                emit.node("Identity", [emit.folded(value.known, value.dtype)], [value.name]).name = value.name

    for node in graph.nodes:
        write_fixed(node.operands)
        emit.proto.node.append(write_node(node))
        emit.proto.value_info.extend(value_info(value) for value in node.results if typed(node) and value.dtype)
    write_fixed([*graph.outputs, *(value for value in graph.values.values() if value in graph.kept)])
    emit.proto.name = graph.name or "graph"
    emit.proto.input.extend(map(value_info, graph.inputs))
    emit.proto.output.extend(map(value_info, graph.outputs))
    model.metadata_props.extend(source.metadata_props)
    return model


def _write_body(graph: Graph, renamed: Mapping[Value, str]) -> onnx.GraphProto:
    """With its constants inside it, and its types as they were declared: onnxruntime infers them anew."""
    proto = onnx.GraphProto(name=graph.name, node=[write_node(node, renamed) for node in graph])
    inner = [value for node in graph for value in node.results if value.declared and not value.is_graph_output()]
    for infos, values in ((proto.input, graph.inputs), (proto.output, graph.outputs), (proto.value_info, inner)):
        infos.extend(onnx.ValueInfoProto(name=value.name, type=value.declared) for value in values)
    for value in graph.values.values():
        if value.constant and not value.owner and value.is_read:
            _store(proto, value, value.constant.embedded())
    return proto


def _store(graph: onnx.GraphProto, value: Value, tensor: onnx.TensorProto) -> None:
    graph.initializer.append(tensor)
    graph.initializer[-1].name = value.name
    if value.metadata_props:
        helper.set_metadata_props(graph.initializer[-1], value.metadata_props)
