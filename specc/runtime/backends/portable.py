"""Rewriting what onnxruntime has no kernels for: Huawei's operators, and bfloat16 on a CPU."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto

from specc.bundle.read import stored_tensors
from specc.errors import SpeccError, UnsupportedError
from specc.ir.graph import Graph, Node
from specc.ir.infer.huawei import HUAWEI, is_integer_product
from specc.ir.write import write_model
from specc.ir.write_node import value_info
from specc.passes.decompose.huawei import plain_body
from specc.passes.fold import infer_shapes
from specc.passes.inline import inline_functions
from specc.passes.load import load_graph
from specc.passes.rewrite import Editor, rewrite
from specc.passes.widen import widen
from specc.source.model import Source
from specc.source.walk import all_nodes, every_node


def portable(model: onnx.ModelProto, folder: Path | None, is_on_cpu: bool) -> tuple[onnx.ModelProto, bool]:
    """Returns a model that onnxruntime can load, and whether that computes in float32 what was bfloat16."""
    path = folder and folder / "model.onnx"
    if any(node.op_type in HUAWEI and not node.domain for node in model.graph.node):
        model = _written(load_graph(Source(model, path), passes=[inline_functions, infer_shapes, _decompose_huawei]))
    if is_on_cpu and TensorProto.BFLOAT16 in _types(model):
        graph = load_graph(Source(model, path), passes=[inline_functions])
        if widen(graph):
            return _written(graph), True
    return model, False


def _types(model: onnx.ModelProto) -> Iterator[int]:
    """Yields the types that values can start from."""
    yield from (info.type.tensor_type.elem_type for info in model.graph.input)
    yield from (tensor.data_type for tensor in stored_tensors(model))
    attributes = (attribute for node in all_nodes(every_node(model)) for attribute in node.attribute)
    yield from (attribute.i for attribute in attributes if attribute.name in ("dtype", "output_dtype", "to"))


def _written(graph: Graph) -> onnx.ModelProto:
    graph.kept.update(graph.defaults)
    model = write_model(graph)
    model.graph.input.extend(map(value_info, graph.defaults))
    return model


def _decompose_huawei(graph: Graph) -> None:
    # The products come first, since they look at the AscendQuant before them.
    rewrite(graph, lambda emit, node: _plain(emit, node) if is_integer_product(node) else None)
    rewrite(graph, _plain)


def _plain(emit: Editor, node: Node) -> str | Sequence[str] | None:
    try:
        return plain_body(emit, node)
    except UnsupportedError as error:
        raise SpeccError(f"{node!r} runs only on an NPU, since it {error.reason}") from None
