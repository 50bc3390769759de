"""Decompositions of the operators that write into a KV cache, at positions known only at run time."""

import numpy as np
from onnx import TensorProto

from specc.errors import UndecidableError
from specc.ir.graph import Node
from specc.ir.schema import CONTRIB
from specc.passes.decompose.attention import keep_visible
from specc.passes.decompose.grouped import INDEX, LAST, PAST_KEY, PAST_VALUE, TOTAL, Grouped
from specc.passes.decompose.registry import decomposition, refuse_extras
from specc.passes.rewrite import Editor, is_empty, lengths


@decomposition("TensorScatter")
def _tensor_scatter(emit: Editor, node: Node) -> str:
    cache, update, depth = node.input(0), node.input(1), node.axis(-2) + 1
    if is_empty(update):
        return cache.name
    shape = lengths(update)[:depth]
    if node.has_input(2):
        starts = emit.cast(node.input(2).name, node.input(2).dtype, INDEX)
    else:
        starts = emit.constant(np.zeros(shape[0]), INDEX)
    places = _places(emit, shape, starts)
    if node.attrs.get("mode") == "circular":
        places = emit.op("Mod", places, emit.constant(lengths(cache)[:depth], INDEX))
    return emit.op("ScatterND", cache.name, emit.cast(places, INDEX, TensorProto.INT64), update.name)


def _places(emit: Editor, shape: list[int], starts: str) -> str:
    """The coordinates of each element of `shape`, moved along its last axis by the start of its row in the batch."""
    last_axis = emit.constant(np.eye(len(shape))[-1], INDEX)
    shifts = emit.op("Mul", emit.reshape(starts, [shape[0], *[1] * len(shape)]), last_axis)
    return emit.op("Add", emit.constant(np.stack(list(np.indices(shape)), -1), INDEX), shifts)


@decomposition("GroupQueryAttention", domain=CONTRIB)
def _group_query_attention(emit: Editor, node: Node) -> list[str]:
    refuse_extras(node, attributes=["sliding_window_cache"])
    if (total := node.input(TOTAL).known) is None:
        raise UndecidableError
    grouped = Grouped(emit, node)
    batch, length = grouped.batch, grouped.length
    slots = max(total.item(), lengths(node.input(PAST_KEY))[2] if node.has_input(PAST_KEY) else 0)

    # A prompt starts at 0, and may be padded at its end. Later tokens end at their row's last position.
    last = emit.reshape(node.input(LAST).name, [batch, 1, 1, 1])
    if length == total.item():
        starts = emit.constant(np.zeros((batch, 1, 1, 1)), INDEX)
    else:
        starts = emit.op("Sub", last, emit.constant(length - 1, INDEX))
    positions = emit.op("Add", emit.reshape(starts, [batch, 1]), emit.constant(np.arange(length), INDEX))
    query, key, value = grouped.operands(positions)
    shape = [batch, grouped.kv_heads, slots, grouped.features]
    key = _appended(emit, node, PAST_KEY, key, starts, shape)
    value = _appended(emit, node, PAST_VALUE, value, starts, shape)

    # A query sees no slot after its position, after its row's last token, or before its window.
    slot, own = emit.constant(np.arange(slots), INDEX), emit.op("Add", starts, emit.constant(grouped.offsets, INDEX))
    visible = emit.op("Not", emit.op("Or", emit.op("Greater", slot, own), emit.op("Greater", slot, last)))
    visible = grouped.in_window(visible, slot, own)
    weights = grouped.weights(keep_visible(emit, visible, grouped.scores(query, key), node.input()), slots)
    if grouped.window >= 0:  # padding may see no slot
        weights = emit.op("Where", visible, weights, emit.like(node.input(), 0))
    return [grouped.merged(emit.op("MatMul", weights, value)), key, value]


def _appended(emit: Editor, node: Node, past: int, new: str, starts: str, shape: list[int]) -> str:
    """A cache of `shape` that holds operand `past` up to each row's start, then `new`, then zeros."""
    like, (batch, heads, slots, _) = node.input(), shape
    length = lengths(like)[1]
    if length == slots:
        return new
    if node.has_input(past) and not is_empty(node.input(past)):
        cache = node.input(past).name
        if missing := slots - lengths(node.input(past))[2]:
            cache = emit.op("Pad", cache, pads=[0, 0, 0, 0, 0, 0, missing, 0])
        is_past = emit.op("Less", emit.constant(np.arange(slots)[:, None], INDEX), starts)
        cache = emit.op("Where", is_past, cache, emit.like(like, 0))
    else:
        cache = emit.filled(0, like.dtype, shape)
    places = emit.cast(_places(emit, [batch, heads, length], starts), INDEX, TensorProto.INT64)
    return emit.op("ScatterND", cache, places, new)
