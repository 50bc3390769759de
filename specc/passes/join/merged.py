"""Taking apart Optimum's decoders: the two branches of a merged one, and the keys and values of an encoder."""

import copy
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from specc.errors import SpeccError
from specc.ir.write import write_model
from specc.passes.fold import remove_dead_nodes
from specc.passes.join.compose import pruned
from specc.passes.load import load_graph
from specc.source.model import Source
from specc.source.walk import renamed

_SWITCH = "use_cache_branch"


def switching_node(model: onnx.ModelProto) -> onnx.NodeProto | None:
    """Returns the If with which a merged decoder chooses between its first call and the later ones."""
    readers = [node for node in model.graph.node if _SWITCH in node.input]
    is_free = _SWITCH in {it.name for it in model.graph.input} - {it.name for it in model.graph.initializer}
    return readers[0] if is_free and [node.op_type for node in readers] == ["If"] else None


def with_cache_on(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a merged decoder whose switch is true by default."""
    model = copy.deepcopy(model)
    switch = next(info for info in model.graph.input if info.name == _SWITCH)
    model.graph.initializer.append(numpy_helper.from_array(np.ones([1] * len(switch.type.tensor_type.shape.dim), bool)))
    model.graph.initializer[-1].name, model.ir_version = _SWITCH, max(model.ir_version, 4)
    return model


def branch_of(model: onnx.ModelProto, side: str) -> onnx.ModelProto:
    """Returns a merged decoder with the nodes of one branch in place of its If."""
    model = copy.deepcopy(model)
    node, graph = switching_node(model), model.graph
    assert node is not None
    body = next((attribute.g for attribute in node.attribute if attribute.name == side), onnx.GraphProto())
    if len(body.output) != len(node.output):
        raise SpeccError(f"the decoder's If has {len(node.output)} results, but its {side} {len(body.output)}")
    made, names, copies = {name for inner in body.node for name in inner.output}, dict[str, str](), []
    for info, result in zip(body.output, node.output, strict=True):
        if info.name in made - names.keys():
            names[info.name] = result
        else:
            copies.append(onnx.helper.make_node("Identity", [names.get(info.name, info.name)], [result]))
    inlined = [*(renamed(inner, lambda name: names.get(name, name)) for inner in body.node), *copies]
    graph.initializer.extend(body.initializer)
    nodes = [copy.deepcopy(it) for each in graph.node for it in (inlined if each == node else [each])]
    del graph.node[:]
    graph.node.extend(nodes)
    return pruned(model, (info.name for info in graph.output))


def cross_attention_part(first: Source, outputs: Collection[str], encoded: Collection[str]) -> onnx.ModelProto:
    """Returns the nodes of a first decoder that compute these outputs from its `encoded` inputs.

    As exported they wait for whole layers of the decoder, only to read the batch from a shape. Folding ends that.
    """
    graph = load_graph(replace(first, proto=pruned(first.proto, outputs)))
    inputs = sorted(graph.inputs, key=lambda value: value.name not in encoded)  # lengths are read from the first
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    graph.note_edit()
    remove_dead_nodes(graph)
    if others := [value.name for value in inputs if value.uses() and value.name not in encoded]:
        raise SpeccError(f'the keys and values of its encoder depend on "{others[0]}"', place=first.place)
    return pruned(write_model(graph), outputs)
