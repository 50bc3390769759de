"""Rewrites of the step that change no result, and suit onnxruntime's kernels for a CPU."""

import numpy as np
from onnx import TensorProto

from specc.ir.graph import Graph, Node
from specc.passes.decompose.grouped import SINKS
from specc.passes.fold import fold_constants
from specc.passes.rewrite import Editor, has_static_shape, input_names, lengths, rewrite
from specc.source.constant import Constant

_MOST_SCORES = 8 << 20  # in float32, about what a processor's last cache holds


def keep_whole_scores(graph: Graph, pairs: int) -> None:
    """Makes GroupQueryAttention compute all its scores at once, if they are few for `pairs` of queries and keys.

    Its tiled kernel is then a fifth slower. A sink of -inf has no weight, but that kernel takes no sinks.
    """

    def rule(emit: Editor, node: Node) -> list[str] | None:
        if node.has_input(SINKS) or node.input().dtype != TensorProto.FLOAT:
            return None
        if (heads := node.attrs["num_heads"]) * pairs > _MOST_SCORES or node.attrs.get("smooth_softmax") == 1:
            return None
        operands = input_names(node) + [""] * (SINKS + 1 - len(node.inputs))
        operands[SINKS] = emit.constant(np.full(heads, -np.inf, np.float32))
        return emit.again(node, *operands)

    rewrite(graph, rule, ops={"GroupQueryAttention"})


def reshape_weights_in_place(graph: Graph) -> None:
    """Reads a weight from its file in the shape that a Reshape gives it. onnxruntime would keep a copy."""
    for node in graph.nodes:
        if node.op == "Reshape" and (weight := node.input().constant) and has_static_shape(node.output()):
            (tensor := TensorProto()).CopyFrom(weight.stored())
            tensor.dims[:] = lengths(node.output())
            node.output().store(Constant(tensor, weight.folder))
    fold_constants(graph)
