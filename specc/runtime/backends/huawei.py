"""A model with Huawei's operators, as onnxruntime can run it."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from specc.errors import SpeccError
from specc.ir.graph import Node
from specc.ir.huawei import HUAWEI, is_integer_product
from specc.ir.source.model import Source
from specc.ir.write import write_model
from specc.layout.size import UndecidableError
from specc.passes.decompose.huawei import plain_body
from specc.passes.fold import infer_shapes
from specc.passes.inline import inline_functions
from specc.passes.load import load_graph
from specc.passes.rewrite import Editor, UnsupportedError, rewrite


def with_plain_bodies(model: onnx.ModelProto, folder: Path | None) -> onnx.ModelProto | None:
    """`None` if it has no such operator."""
    if not any(node.op_type in HUAWEI and not node.domain for node in model.graph.node):
        return None
    graph = load_graph(Source(model, folder and folder / "model.onnx"), passes=[inline_functions, infer_shapes])
    # The products come first, since they look at the AscendQuant before them.
    rewrite(graph, lambda emit, node: _plain(emit, node) if is_integer_product(node) else None)
    rewrite(graph, _plain)
    return write_model(graph)


def _plain(emit: Editor, node: Node) -> str | Sequence[str] | None:
    try:
        return plain_body(emit, node)
    except (UnsupportedError, UndecidableError) as error:
        cause = error.args[0] if error.args else "has a shape or a parameter that only running tells"
        raise SpeccError(f"{node!r} runs only on an NPU, since it {cause}") from None
