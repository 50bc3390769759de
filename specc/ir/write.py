"""Writing a graph, or some of its nodes, as an ONNX model."""

from collections.abc import Callable, Iterable, Sequence, Set

import onnx

from specc.ir.builder import Builder
from specc.ir.graph import Graph, Node, Value
from specc.ir.names import fresh
from specc.ir.read import GraphReader, identity
from specc.ir.write_node import model_of, store_constant, value_info, write_node
from specc.layout.size import Symbol
from specc.source.constant import Constant


def write_model(graph: Graph, typed: Callable[[Node], object] = lambda node: node.domain) -> onnx.ModelProto:
    """Writes the whole graph, after adding the nodes that compute its sizes. The results of `typed` nodes are declared:
    by default, those that ONNX cannot infer.
    """
    compute_sizes(graph)
    model = write_nodes(graph, graph.nodes, graph.inputs, graph.outputs, graph.kept)
    model.graph.value_info.extend(value_info(it) for node in graph if typed(node) for it in node.results if it.dtype)
    model.metadata_props.extend(graph.source.proto.metadata_props)
    return model


def write_nodes(
    graph: Graph,
    nodes: Sequence[Node],
    inputs: Iterable[Value],
    outputs: Sequence[Value],
    kept: Set[object] = frozenset(),
) -> onnx.ModelProto:
    """Writes some nodes as a model, with the constants that they read or that are `kept`. External data stays so."""
    model = model_of(None, graph.opsets, graph.source.proto.ir_version)
    model.graph.name = graph.name or "graph"
    model.graph.node.extend(map(write_node, nodes))
    model.graph.input.extend(map(value_info, inputs))
    model.graph.output.extend(map(value_info, outputs))
    others = (value for value in graph.values.values() if value in kept) if kept else ()
    for value in dict.fromkeys([*(value for node in nodes for value in node.operands), *outputs, *others]):
        if value.constant and not value.producer():
            store_constant(model.graph, value, value.constant.stored())
    return model


def name_nodes_apart(graph: Graph) -> None:
    """Renames each node whose name an earlier one has, which onnxruntime refuses. A pass names nodes after tensors."""
    for body in (graph, *graph.subgraphs()):
        names: set[str] = set()
        graph.taken |= {node.name: 0 for node in body if node.name not in graph.taken}
        for node in body:
            node.name = fresh(graph.taken, node.name) if node.name in names else node.name
            names.add(node.name)


def compute_sizes(graph: Graph) -> list[Node]:
    """Adds and returns the nodes that compute, at run time, each list of symbolic sizes that folding worked out."""

    def read_symbol(atom: Symbol) -> str:
        value, dim = origins[atom]
        return emit.length_of(value.name, dim)

    origins, emit, reader = graph.origins, Builder(graph.opsets, graph.taken, read_symbol), GraphReader(graph)
    emit.scope, added = "specc.shape", list[Node]()
    for user in (*graph.nodes, None):
        for value in user.operands if user else graph.outputs:
            if value.known is not None and not value.constant and not value.producer():
                emit.proto = onnx.GraphProto()
                computed = emit.folded(value.known, value.dtype)
                for tensor in emit.proto.initializer:
                    reader.define(tensor.name).store(Constant(tensor))
                nodes = reader.nodes(emit.proto.node)
                nodes.append(identity(graph, graph.values[computed], value))
                for node in nodes:
                    node.name = node.output().name
                graph.insert(nodes, before=user)
                added += nodes
    return added
