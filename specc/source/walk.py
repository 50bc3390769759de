"""Walking over protos, for the code that handles files and no graph.

Protobuf ends each loop over a repeated field by raising an exception, which takes longer than a short loop itself.
So the code that visits every node loops over a slice of the field, which is a list.
"""

from collections.abc import Callable, Iterable, Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute[:]:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs[:]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        if node.attribute:
            for graph in subgraphs(node):
                yield from all_nodes(graph.node)


def every_node(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Returns the nodes of the graph and of the functions, without those of their subgraphs."""
    return [*model.graph.node, *(node for function in model.functions for node in function.node)]


def node_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """The tensors stored in the nodes' attributes and subgraphs."""
    for node in all_nodes(nodes):
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
                yield attribute.t
        for graph in subgraphs(node):
            yield from graph.initializer


def read_names(node: onnx.NodeProto) -> list[str]:
    """Returns the names of a node's operands, and then of what its subgraphs read from outside."""
    return [*filter(None, node.input), *_captured_names(node)]


def _captured_names(node: onnx.NodeProto) -> list[str]:
    names: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in read_names(inner)]
        names.update((name, None) for name in (*read, *(out.name for out in graph.output)) if name and name not in own)
    return list(names)


def renamed(node: onnx.NodeProto, rename: Callable[[str], str]) -> onnx.NodeProto:
    """A copy of the node with every value's name changed, in its subgraphs too."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for inner in all_nodes([copy]):
        inner.input[:] = [name and rename(name) for name in inner.input]
        inner.output[:] = [name and rename(name) for name in inner.output]
        for graph in subgraphs(inner):
            for named in (*graph.input, *graph.output, *graph.value_info):
                named.name = rename(named.name)
            for tensor in graph.initializer:
                tensor.name = rename(tensor.name)
    return copy
