"""Letting texts of different lengths share a step, with zeros after each row's encodings.

Each softmax over that length is told to pass over the padding. The rules prove that nothing else reads across it, apart
from the products of such weights with an encoding. So the answer does not rest on the model's own mask.
"""

from functools import cache

import numpy as np
from onnx import TensorProto

from specc.decoder.span import Column, column, indices
from specc.errors import UnsupportedError
from specc.ir.batch import depends_on
from specc.ir.graph import Graph, Node, Value, made_by
from specc.ir.schema import CONTRIB, REARRANGING
from specc.layout.size import Size, as_size
from specc.passes.fold import infer_shapes
from specc.passes.rewrite import Editor, input_names, optional_name
from specc.rules import rule_of
from specc.rules.rows import by_rows, keeps_rows_apart
from specc.schemas.bundle_pb2 import Decoder

# For each fused attention, the operand that it adds to its scores.
_ADDEND = {("", "Attention"): 3, (CONTRIB, "MultiHeadAttention"): 5}


def hide_padding(graph: Graph, encoder: Decoder.Encoder, span: str) -> None:
    """Raises `UnsupportedError` if padding the encodings could change the logits."""
    names = {encoding.tensor.name for encoding in encoder.encodings}
    encodings = [value for value in graph.inputs if value.name in names]
    if (length := next((it for value in encodings for it in value.dims[1:] if not isinstance(it, int)), None)) is None:
        return
    layouts = {it: by_rows(it, it.dims.index(length), length) for it in encodings if length in it.dims}
    attending = []
    for node in (node for node in graph if _has_length(node, length)):
        if node.op == "Softmax" and _is_over_last(node, length):
            attending.append(node)
            layouts[node.output()] = by_rows(node.output(), node.output().rank - 1, length)
        elif _is_cross_attention(node, length):
            attending.append(node)
        elif not _weighs_encoding(node, length) and not keeps_rows_apart(node, rule_of(node), length, layouts):
            raise UnsupportedError(f"{node.origin!r} would read the padding after a text's encodings")
    emit, rows = Editor(graph), graph.values[span].dims[0]

    @cache
    def is_true(rank: int) -> str:
        matrix = emit.op("Less", indices(emit, length), column(emit, span, Column.ENCODED))
        return emit.op("Unsqueeze", matrix, axes=range(1, rank - 1))

    for node in attending:
        if node.op != "Softmax":
            emit.start(node)
            _hide_from_attention(emit, node, is_true(4))
            continue
        # Some exporters merge the rows and the heads for the softmax.
        reader = node if node.input().dims[0] == rows else made_by(node.input(), "Reshape")
        if reader is None or (scores := reader.input()).dims[0] != rows or scores.dims[-1] != length:
            raise UnsupportedError(f"{node.origin!r} has no row for each text")
        emit.start(reader)
        hidden = emit.op("Where", is_true(scores.rank), scores.name, emit.like(scores, -np.inf))
        reader.replace_input_with(0, emit.value(hidden))
    infer_shapes(graph)


def _is_cross_attention(node: Node, length: Size) -> bool:
    """Tells whether the node is fused attention whose keys and values are encodings, with no causal mask or cache."""
    if (index := _ADDEND.get((node.domain, node.op))) is None or any(node.inputs[index + 1 :]):
        return False
    is_causal = node.attrs.get("is_causal") or node.attrs.get("unidirectional")
    others = (value for at, value in enumerate(node.inputs) if value and at not in (1, 2, index))
    is_apart = not any(depends_on(it, length) for value in (*others, *node.results) for it in value.dims)
    return is_apart and not is_causal and all(node.has_input(at) and node.input(at).is_graph_input() for at in (1, 2))


def _hide_from_attention(emit: Editor, node: Node, is_true: str) -> None:
    index, query = _ADDEND[node.domain, node.op], node.input()
    addend, lowest = optional_name(node, index) or emit.like(query, 0), emit.like(query, -np.inf)
    if node.has_input(index) and node.input(index).dtype == TensorProto.BOOL:
        addend = emit.op("Where", addend, emit.like(query, 0), lowest)
    addend = emit.op("Expand", emit.op("Where", is_true, addend, lowest), shape=[query.dims[-2], 1])
    operands = [*input_names(node), *[""] * index][:index]
    emit.replace(node, emit.again(node, *operands, addend))


def _has_length(node: Node, length: Size) -> bool:
    return any(depends_on(as_size(atom), length) for it in (*node.operands, *node.results) for atom in it.symbols)


def _is_over_last(softmax: Node, length: Size) -> bool:
    *others, last = softmax.input().dims
    is_last = softmax.axis(-1 if softmax.opset >= 13 else 1) == len(others)
    return is_last and last == length and len(others) > 1 and not any(depends_on(it, length) for it in others)


def _weighs_encoding(node: Node, length: Size) -> bool:
    """Tells whether the node multiplies a softmax's weights by an encoding, both of which are 0 in the padding."""
    is_kept = any(depends_on(it, length) for value in node.results for it in value.dims)
    if node.op != "MatMul" or node.input().dims[-1] != length or is_kept:
        return False
    weights = _unmoved(node.input())
    if (guard := made_by(weights, "Where")) and made_by(guard.input(), "IsNaN"):  # zeros for a row that sees no key
        weights = _unmoved(guard.input(2))
    return made_by(weights, "Softmax") is not None and _unmoved(node.input(1)).is_graph_input()


def _unmoved(value: Value) -> Value:
    while node := made_by(value, *REARRANGING, "Cast"):
        value = node.input()
    return value
