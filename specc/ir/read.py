"""Reading ONNX's protos into the graph, just as they are written. Weights stay where they are stored."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import onnx
import onnx_ir
from onnx import AttributeProto, helper

from specc.errors import SpeccError
from specc.ir.graph import Attribute, Graph, Node, Value
from specc.ir.inputs import declared_inputs, default_inputs, fixed_arrays, settings
from specc.ir.names import fresh, module_path
from specc.ir.schema import OLDEST_OPSET, is_unchanged, normal_domain
from specc.layout.size import Size
from specc.source.constant import Constant, DataFiles, check_lengths, densified
from specc.source.model import Source
from specc.source.walk import all_nodes

_LIST_TYPES: dict[int, type] = {
    **dict.fromkeys([AttributeProto.FLOAT, AttributeProto.FLOATS], np.float32),
    **dict.fromkeys([AttributeProto.INT, AttributeProto.INTS], np.int64),
    **dict.fromkeys([AttributeProto.STRING, AttributeProto.STRINGS], object),
}


def read_model(
    source: Source, dims: Mapping[str, Size], fix: Mapping[str, str], variables: Collection[str] = ()
) -> Graph:
    """The symbols in `dims` are bound, the inputs in `fix` constant, and the initializers in `variables` inputs."""
    model = source.seeded
    graph, proto = Graph(source, _opsets(model), model.graph.name), model.graph
    inputs = [value for value in declared_inputs(proto, dims) if value.name not in fix]
    inputs += [Value(t.name, t.data_type, tuple(t.dims)) for t in proto.initializer if t.name in variables]
    for value in inputs:
        check_lengths(value.name, value.dims)
    for name, array in fixed_arrays(model, fix, dims).items():
        graph.define(Value(name).store(Constant.of(array)))
    GraphReader(graph).body(proto, inputs, skipped={*fix, *variables})
    graph.defaults = [graph.values[name] for name in default_inputs(model) if name not in fix and name not in variables]
    deciding = settings(all_nodes(proto.node), graph.opsets) if graph.defaults else ()
    for value in graph.defaults:
        value.known = value.known if value.name in deciding else None  # a caller may replace it
    return graph


@dataclass
class GraphReader:
    """Reads nodes into `graph`. For a function's body, `rename` scopes its names and `bound` has its attributes."""

    graph: Graph
    rename: Callable[[str], str] = str
    bound: Mapping[str, AttributeProto] = field(default_factory=dict)

    def body(self, proto: onnx.GraphProto, inputs: Sequence[Value], skipped: Container[str] = ()) -> None:
        graph, folder = self.graph, self.graph.source.folder
        graph.inputs.extend(map(graph.define, inputs))
        files: DataFiles = {}
        for tensor in (tensor for tensor in proto.initializer if tensor.name not in skipped):
            self.define(tensor.name).store(Constant(tensor, folder, files))
        for sparse in proto.sparse_initializer:
            self.define(sparse.values.name).store(densified(sparse, folder))
        graph.extend(self.nodes(proto.node))
        for name in dict.fromkeys(info.name for info in proto.output) if not graph.parent else ():
            graph.outputs.append(self.find(name, f'nothing gives the output "{name}"'))
        for info in proto.output if graph.parent else ():
            graph.outputs.append(self.own_result(info))
        for info in (*proto.value_info, *proto.output, *(proto.input if graph.parent else ())):
            if value := graph.values.get(self.rename(info.name)):
                value.declared = info.type

    def own_result(self, info: onnx.ValueInfoProto) -> Value:
        """A body may not hand on a value from outside as it is."""
        value = self.find(info.name, f'nothing gives "{info.name}", which a function or a branch names as its result')
        if value.name in self.graph.values:
            return value
        self.graph.append(
            copy := identity(self.graph, value, self.graph.define(Value(fresh(self.graph.taken, value.name))))
        )
        copy.output().declared = info.type
        return copy.output()

    def nodes(self, protos: Sequence[onnx.NodeProto]) -> list[Node]:
        """Reads nodes into an order that can run. ONNX asks for that order, but onnxruntime does not, so models lack
        it.
        """
        protos = protos[:]
        results = [[self.define(name) if name else None for name in proto.output[:]] for proto in protos]
        nodes, named = [], {proto.name: 0 for proto in protos}
        for index, (proto, writes) in enumerate(zip(protos, results, strict=True)):
            if proto.op_type == "Constant" and len(proto.attribute) == len(writes) == 1 and writes[0]:
                writes[0].store(self.constant(proto.attribute[0]))
            else:
                name = proto.name or fresh(named, f"{proto.op_type}_{index}")
                nodes.append(self.node(proto, self.rename(name), writes))
        return nodes if _is_sorted(nodes) else _sorted(nodes)

    def node(self, proto: onnx.NodeProto, name: str, writes: Sequence[Value | None]) -> Node:
        op, domain, find = proto.op_type, normal_domain(proto.domain), self.graph.find
        inputs: list[Value | None] = []
        for written in proto.input[:]:
            operand = written and self.rename(written)
            inputs.append(find(operand) if operand else None)
            if operand and not inputs[-1]:
                raise SpeccError(f'node "{proto.name}" ({op}) reads "{operand}", which nothing gives')
        attributes = list(filter(None, map(self.attribute, proto.attribute[:])))
        node = Node(name, op, domain, self.graph.opsets.get(domain, 0), inputs, writes, attributes)
        node.source, node.path = proto, module_path(proto, name)
        return node

    def attribute(self, proto: AttributeProto) -> Attribute | None:
        if proto.ref_attr_name:
            given = self.given(proto)
            return GraphReader(self.graph).attribute(given) if given else None  # a subgraph has the caller's names
        if proto.type == AttributeProto.GRAPH:
            return Attribute(proto.name, self.subgraph(proto.g))
        if (key := proto.SerializeToString()) not in self.graph.shared:
            if proto.t.data_location == onnx.TensorProto.EXTERNAL:
                proto = helper.make_attribute(proto.name, Constant(proto.t, self.graph.source.folder).embedded())
            value = helper.get_attribute_value(proto)
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            self.graph.shared[key] = Attribute(proto.name, value, proto)
        return cast(Attribute, self.graph.shared[key])

    def given(self, reference: AttributeProto) -> AttributeProto | None:
        """The call's attribute, under the name that the function's node has for it."""
        if reference.ref_attr_name not in self.bound:
            return None
        given = copy.copy(self.bound[reference.ref_attr_name])
        given.name = reference.name
        return given

    def subgraph(self, proto: onnx.GraphProto) -> Graph:
        graph = Graph(self.graph.source, self.graph.opsets, proto.name, self.graph)
        dataclasses.replace(self, graph=graph).body(proto, [Value(self.rename(info.name)) for info in proto.input])
        return graph

    def constant(self, attribute: AttributeProto) -> Constant:
        attribute = (attribute.ref_attr_name and self.given(attribute)) or attribute
        if attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name:
            return Constant(attribute.t, self.graph.source.folder)
        if attribute.type == AttributeProto.SPARSE_TENSOR and not attribute.ref_attr_name:
            return densified(attribute.sparse_tensor, self.graph.source.folder)
        if attribute.type not in _LIST_TYPES or attribute.ref_attr_name:
            raise SpeccError(f'the attribute "{attribute.name}" of a Constant holds no numbers or strings')
        return Constant.of(np.array(helper.get_attribute_value(attribute), _LIST_TYPES[attribute.type]))

    def define(self, name: str) -> Value:
        return self.graph.define(Value(self.rename(name)))

    def find(self, name: str, complaint: str) -> Value:
        if (value := self.graph.find(self.rename(name))) is None:
            raise SpeccError(complaint)
        return value


def identity(graph: Graph, source: Value, result: Value) -> Node:
    return Node(f"{result.name}/Identity", "Identity", "", graph.opsets[""], [source], [result])


def _is_sorted(nodes: Sequence[Node]) -> bool:
    later: set[Value] = set()
    for node in reversed(nodes):
        later.update(node.results)
        if not later.isdisjoint(node.reads):
            return False
    return True


def _sorted(nodes: Sequence[Node]) -> list[Node]:
    scratch = onnx_ir.Graph((), (), nodes=nodes)
    try:
        scratch.sort()
    except ValueError:
        raise SpeccError("the graph has a cycle: some of its nodes wait for each other") from None
    scratch.remove(ordered := list(scratch))
    return cast(list[Node], ordered)


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    imports = [*(opset for function in model.functions for opset in function.opset_import), *model.opset_import]
    opsets = {normal_domain(opset.domain): opset.version for opset in imports}
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= opsets.setdefault("", 17) <= newest:
        fix = "upgrade onnx, or export the model with an older opset"
        raise SpeccError(f"the model has opset {opsets['']}, but the newest that onnx knows is {newest}", fix)
    if opsets[""] < OLDEST_OPSET:
        ops = {node.op_type for node in all_nodes(model.graph.node) if not normal_domain(node.domain)}
        if not model.functions and all(is_unchanged(op, opsets[""], OLDEST_OPSET) for op in ops):
            opsets[""] = OLDEST_OPSET
    return opsets
