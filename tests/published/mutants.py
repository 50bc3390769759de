"""Bundles broken on purpose, in one place of one rank's graph. Their checksums are made to fit."""

import json
import random
from contextlib import contextmanager

import onnx
import xxhash
from onnx import helper, numpy_helper

from specc.source.walk import all_nodes

_OTHER_OPERATOR = {
    "Add": "Sub",
    "Cos": "Sin",
    "Div": "Mul",
    "Erf": "Tanh",
    "Mul": "Add",
    "ReduceMax": "ReduceMin",
    "ReduceMean": "ReduceMax",
    "Relu": "Identity",
    "Sigmoid": "Tanh",
    "Softmax": "LogSoftmax",
    "Sqrt": "Identity",
    "Sub": "Add",
    "Tanh": "Sigmoid",
}


def operators(graph, _):
    for node in all_nodes(graph.node):
        if node.op_type in _OTHER_OPERATOR:
            yield node.output[0], node, lambda it: setattr(it, "op_type", _OTHER_OPERATOR[it.op_type])


def shards(graph, neighbour):
    """A weight's slice is the neighbour's."""
    theirs = {tensor.name: tensor for tensor in neighbour.initializer}
    for tensor in graph.initializer:
        if (other := theirs.get(tensor.name)) and other != tensor and other.dims == tensor.dims:
            yield tensor.name, tensor, lambda it, other=other: it.CopyFrom(other)


def offsets(graph, neighbour):
    """An index that differs from rank to rank is off by one."""

    def shift(tensor):
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array((array + 1).astype(array.dtype), tensor.name))

    for name, tensor, _ in shards(graph, neighbour):
        if tensor.data_type == onnx.TensorProto.INT64 and not tensor.external_data:
            yield name, tensor, shift


def collectives(graph, _):
    """The rank takes part, and then goes on with its own partial sum."""

    def leave_out(node):
        skip = helper.make_node("Identity", node.input, node.output)
        node.output[0] += "/unused"
        graph.node.insert(list(graph.node).index(node) + 1, skip)

    yield from ((node.output[0], node, leave_out) for node in graph.node if node.op_type == "AllReduce")


KINDS = (operators, shards, offsets, collectives)


def mutants(bundle, most):
    """Up to `most` of each kind: a name, and a context in which the bundle is broken."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    for kind in KINDS:
        places = [(rank, index) for rank in (0, 1) for index, _ in enumerate(kind(*_graphs(bundle, rank)[1:]))]
        for rank, index in random.Random(0).sample(places, min(most, len(places))):
            model, graph, neighbour = _graphs(bundle, rank)
            name, part, change = list(kind(graph, neighbour))[index]
            change(part)
            yield f"{kind.__name__}: {name} on rank {rank}", _replaced(bundle, manifest, rank, model)


def _graphs(bundle, rank):
    own, neighbour = (onnx.load(bundle / f"rank{each}.onnx", load_external_data=False) for each in (rank, rank ^ 1))
    return own, own.graph, neighbour.graph


@contextmanager
def _replaced(bundle, manifest, rank, model):
    path, data = bundle / f"rank{rank}.onnx", model.SerializeToString()
    original, graphs = path.read_bytes(), list(manifest["graphs"])
    graphs[rank] = {"path": path.name, "bytes": len(data), "checksum": xxhash.xxh3_128_hexdigest(data)}
    path.write_bytes(data)
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"graphs": graphs}))
    try:
        yield
    finally:
        path.write_bytes(original)
        (bundle / "manifest.json").write_text(json.dumps(manifest))
