"""onnxruntime's attention operators as plain ones. The standard's come from their own function bodies."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from specc.errors import UndecidableError, UnsupportedError
from specc.ir.graph import Node, Value
from specc.ir.schema import CONTRIB
from specc.layout.size import Size, floor_divide
from specc.passes.decompose.registry import decomposition, refuse_extras
from specc.passes.rewrite import Editor, input_names, is_empty, lengths, optional_name
from specc.source.constant import limits_of, numpy_type

_HEADS_FIRST = (0, 2, 1, 3)


@decomposition("Attention", domain=CONTRIB)
def _attention(emit: Editor, node: Node) -> str:
    refuse_extras(node, inputs=(4, 6), outputs=(1,), attributes=["do_rotary"])
    (batch, length, _), heads = node.input().dims, node.attrs["num_heads"]
    widths = node.attrs.get("qkv_hidden_sizes") or [lengths(node.input(1))[1] // 3] * 3
    packed = emit.add_all(emit.op("MatMul", *input_names(node)[:2]), optional_name(node, 2))
    parts = zip(emit.ops(3, "Split", packed, axis=2, split=widths), widths, strict=True)
    query, key, value = (split_heads(emit, part, [batch, length, width], heads) for part, width in parts)
    return _attend(emit, node, (query, key, value), widths[0], length, mask=3)


@decomposition("MultiHeadAttention", domain=CONTRIB)
def _multi_head_attention(emit: Editor, node: Node) -> list[str]:
    refuse_extras(node, inputs=(8, 9), outputs=(3,))
    if node.has_input(2) and node.input(2).rank == 4:
        return [_cross_attention(emit, node)]
    if not all(node.has_input(index) and node.input(index).rank == 3 for index in range(3)):
        raise UnsupportedError("cannot be decomposed, as its operands are packed", "export the model without packing")
    widths = [_width(value) for value in node.operands[:3]]
    biases = emit.ops(3, "Split", node.input(3).name, axis=0, split=widths) if node.has_input(3) else [""] * 3
    parts, heads = zip(node.operands, biases, strict=False), node.attrs["num_heads"]
    query, key, value = (split_heads(emit, emit.add_all(x.name, bias), x.dims, heads) for x, bias in parts)
    keys = node.input(1).dims[1]
    if keys != node.input().dims[1]:
        refuse_extras(node, attributes=["unidirectional"])
    if len(node.results) < 3:  # onnxruntime would then pass over the cache
        refuse_extras(node, inputs=(6,))
    if node.has_input(6) and not is_empty(node.input(6)):
        keys += node.input(6).dims[2]
        key = emit.op("Concat", node.input(6).name, key, axis=2)
        value = emit.op("Concat", node.input(7).name, value, axis=2)
    return [_attend(emit, node, (query, key, value), widths[0], keys, mask=4), key, value]


def _cross_attention(emit: Editor, node: Node) -> str:
    """Keys and values that come by head have had their bias, and onnxruntime adds only that of the queries."""
    refuse_extras(node, inputs=(6, 7), outputs=(1, 2), attributes=["unidirectional"])
    (query, key, value), width = node.operands[:3], _width(node.input())
    bias = emit.op("Slice", node.input(3).name, starts=[0], ends=[width], axes=[0]) if node.has_input(3) else ""
    by_head = split_heads(emit, emit.add_all(query.name, bias), query.dims, node.attrs["num_heads"])
    return _attend(emit, node, (by_head, key.name, value.name), width, key.dims[2], mask=4)


def _width(value: Value) -> int:
    if not isinstance(width := value.dims[2], int):
        raise UndecidableError
    return width


def split_heads(emit: Editor, tensor: str, shape: Sequence[Size], heads: int) -> str:
    """From [batch, length, width] to [batch, heads, length, features]."""
    return emit.transpose(emit.reshape(tensor, [*shape[:2], heads, floor_divide(shape[2], heads)]), _HEADS_FIRST)


def merge_heads(emit: Editor, tensor: str, result: Value) -> str:
    return emit.reshape(emit.transpose(tensor, _HEADS_FIRST), result.dims)


def scaled_query(emit: Editor, node: Node, query: str, features: int) -> str:
    """Scaling the product would come too late for float16, which it overflows first."""
    return emit.times(query, node.input(), node.attrs.get("scale") or 1 / math.sqrt(features))


def scores_of(emit: Editor, query: str, key: str) -> str:
    return emit.op("MatMul", query, emit.transpose(key, (0, 1, 3, 2)))


def keep_visible(emit: Editor, visible: str, scores: str, like: Value) -> str:
    return emit.op("Where", visible, scores, emit.like(like, _lowest(like)))


def _lowest(like: Value) -> float:
    return float(limits_of(numpy_type(like.dtype)).min)


def _attend(emit: Editor, node: Node, operands: tuple[str, str, str], width: int, keys: Size, mask: int) -> str:
    """`width` is that of all heads' queries, `keys` their number, and `mask` the position of that operand."""
    (query, key, value), like, queries = operands, node.input(), node.input().dims[1]
    scores = scores_of(emit, scaled_query(emit, node, query, width // node.attrs["num_heads"]), key)
    if node.has_input(mask):
        filtered = emit.like(like, max(_lowest(like), node.attrs.get("mask_filter_value", -10000.0)))
        penalty = emit.op("Where", _attended(emit, node.input(mask), like, keys), emit.like(like, 0), filtered)
        scores = emit.op("Add", scores, penalty)
    if node.attrs.get("unidirectional") and queries != 1:
        ends = emit.op("Add", emit.reshape(emit.counting(queries), [queries, 1]), emit.scalar(keys - queries + 1))
        scores = keep_visible(emit, emit.op("Less", emit.counting(keys), ends), scores, like)
    weights = emit.op("Softmax", emit.add_all(scores, optional_name(node, 5)), axis=3)
    return merge_heads(emit, emit.op("MatMul", weights, value), node.output())


def _attended(emit: Editor, mask: Value, like: Value, keys: Size) -> str:
    """Which keys count, from their number in each row or from a mask of ones."""
    batch, shape = like.dims[0], list(mask.dims)
    if shape == [batch]:
        positions = emit.cast(emit.counting(keys), TensorProto.INT64, mask.dtype)
        return emit.op("Less", positions, emit.reshape(mask.name, [batch, 1, 1, 1]))
    if len(shape) not in (2, 3):
        raise UnsupportedError(f"cannot be decomposed with a mask of shape {shape}", "use a mask of [batch, keys]")
    ones = emit.reshape(mask.name, [shape[0], 1, shape[1] if len(shape) == 3 else 1, shape[-1]])
    return emit.op("Greater", ones, emit.like(mask, 0))
