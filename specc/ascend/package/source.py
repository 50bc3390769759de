"""The source model as a package computes it, for comparing the two."""

import copy
from dataclasses import replace

import onnx

from specc.ascend.package.aipp import preprocessing
from specc.ascend.package.read import PackagedProgram, shape_of
from specc.bundle.ports import tensor_named
from specc.ir.builder import Builder
from specc.ir.names import fresh
from specc.runtime.schedule import Program
from specc.schemas.aipp_pb2 import Aipp
from specc.schemas.bundle_pb2 import Bundle
from specc.source.model import Source
from specc.source.walk import all_nodes, renamed


def as_packaged(source: Source, program: Program) -> Source:
    """Returns the source with AIPP before it, where the package has that."""
    if not isinstance(program, PackagedProgram) or not program.package.HasField("aipp"):
        return source
    model = copy.deepcopy(source.proto)
    _take_images(model, program.package.aipp, program.manifest)
    return replace(source, proto=model)


def _take_images(model: onnx.ModelProto, aipp: Aipp, manifest: Bundle) -> None:
    graph, name = model.graph, aipp.related_input_name
    opset = next(it.version for it in model.opset_import if it.domain in ("", "ai.onnx"))
    taken = dict.fromkeys((it for node in all_nodes(graph.node) for it in (*node.input, *node.output)), 0)
    image, floats = next(info for info in graph.input if info.name == name), fresh(taken, name)
    result, shape = (
        onnx.helper.make_value_info(floats, image.type),
        shape_of(tensor_named(manifest.inputs, name)),
    )
    image.CopyFrom(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, shape))
    preprocessing(emit := Builder({"": opset}, taken), aipp, image, result)
    nodes = [*emit.proto.node, *(renamed(node, lambda it: floats if it == name else it) for node in graph.node)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(emit.proto.initializer)
    model.ir_version = max(model.ir_version, 4)
