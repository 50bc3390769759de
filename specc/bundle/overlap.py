"""Ports whose pieces overlap, which a manifest's factors cannot describe to other readers.

So in its file, a rank takes the overlapping factor of an input whole and picks its piece. Of an output it gives only
the plain uneven piece, which lies within its own. A Gather does each. specc drops those as it reads the graph and
follows the factor's `overlap`, so that a cache stays where it is from call to call.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from specc.bundle.ports import Part, Share, part_of, take
from specc.ir.names import fresh
from specc.schemas.bundle_pb2 import Bundle, Port, Rank

_MARK = "specc.overlap"


def with_plain_ports(data: bytes, rank: Rank, manifest: Bundle) -> bytes:
    """Returns a rank's serialised graph as its file has it."""
    sides = [[port for port in ports if _overlapping_dim(port) is not None] for ports in (rank.inputs, rank.outputs)]
    if not any(sides):
        return data
    graph = (model := onnx.load_model_from_string(data)).graph
    wholes = {tensor.name: tensor for tensor in (*manifest.inputs, *manifest.outputs)}
    taken = dict.fromkeys([*wholes, *(it.name for it in graph.initializer)], 0)
    taken |= {name: 0 for node in graph.node for name in (node.name, *node.output)}
    inner = {port.name: fresh(taken, f"{port.name}/held") for ports in sides for port in ports}
    _rename(graph, inner)
    for ports, infos, is_input in zip(sides, (graph.input, graph.output), (True, False), strict=True):
        for port in {port.name: port for port in ports}.values():
            name, dim = port.name, _overlapping_dim(port) or 0
            every = np.arange(wholes[name].shape[dim].size)
            held, plain = (take(name, every, (part[dim],)) for part in (part_of(port), _plain_part(port)))
            indices = np.searchsorted(plain, held) if is_input else np.searchsorted(held, plain)
            graph.initializer.append(numpy_helper.from_array(indices, picked := fresh(taken, f"{name}/piece")))
            source, target = (name, inner[name]) if is_input else (inner[name], name)
            node = onnx.helper.make_node("Gather", [source, picked], [target], picked, _MARK, axis=dim)
            graph.node.insert(0 if is_input else len(graph.node), node)
            declared = [info for info in infos if info.name == name]
            graph.value_info.add(name=inner[name], type=declared[0].type)
            for info in declared:
                info.type.tensor_type.shape.dim[dim].dim_value = len(plain)
    return model.SerializeToString()


def restore_ports(graph: onnx.GraphProto) -> None:
    """Undoes `with_plain_ports`."""
    marked = [index for index, node in enumerate(graph.node) if node.doc_string == _MARK and len(node.input) == 2]
    if not marked:
        return
    inputs, outer = {info.name for info in graph.input}, dict[str, str]()
    for node in (graph.node[index] for index in marked):
        for name in node.output:
            outer |= {name: node.input[0]} if node.input[0] in inputs else {node.input[0]: name}
    for index in reversed(marked):
        del graph.node[index]
    _rename(graph, outer)
    types = {outer[info.name]: info.type for info in graph.value_info if info.name in outer}
    for info in (info for info in (*graph.input, *graph.output) if info.name in types):
        info.type.CopyFrom(types[info.name])


def _overlapping_dim(port: Port) -> int | None:
    return next((at for at, dim in enumerate(port.dims) if any(it.HasField("overlap") for it in dim.factors)), None)


def _plain_part(port: Port) -> Part:
    """Returns the part as other readers see it."""
    return tuple(tuple(Share(it.size, it.count or 1, it.index) for it in dim.factors) for dim in port.dims)


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for operands in (operands for node in graph.node for operands in (node.input, node.output)):
        if not names.keys().isdisjoint(operands):
            operands[:] = [names.get(name, name) for name in operands]
