"""The fingerprint by which a checkpoint knows its model: the graph and the weights that are not trained."""

from collections.abc import Container
from dataclasses import replace

import onnx

from specc.ir.graph import FLOATS
from specc.source.fingerprint import fingerprint
from specc.source.model import Source
from specc.train.exporters import traced_parameters


def model_fingerprint(source: Source, trained: Container[str]) -> str:
    """The values of the `trained` weights do not enter it, since a checkpoint replaces them."""
    graph, parameters = source.proto.graph, traced_parameters(source.proto)
    frozen = [tensor for tensor in graph.initializer if tensor.name not in trained]
    if parameters is None:
        outline = onnx.GraphProto(
            node=graph.node, initializer=frozen, sparse_initializer=graph.sparse_initializer, output=graph.output
        )
    else:
        outline = _traced_outline(graph, frozen, parameters)
    model = onnx.ModelProto(graph=outline, functions=source.proto.functions)
    return fingerprint(replace(source, proto=model))


def _traced_outline(graph: onnx.GraphProto, frozen: list[onnx.TensorProto], parameters: set[str]) -> onnx.GraphProto:
    """Leaves out what a trace owes to the mesh and to the first batch's shape: names, copies, shapes and scalars."""
    arrays = [it for it in frozen if it.name in parameters or (it.dims and it.data_type in FLOATS)]
    outline, data = onnx.GraphProto(), parameters | {it.name for it in graph.input} | {it.name for it in arrays}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.input):
            data.update(node.output)
            if node.op_type != "Identity":
                settings = [it for it in node.attribute if it.name != "seed"]  # which is made from a name
                outline.node.add(op_type=node.op_type, attribute=settings)
    for index, tensor in enumerate(arrays):
        outline.initializer.append(tensor)
        outline.initializer[-1].name = str(index)
    return outline
