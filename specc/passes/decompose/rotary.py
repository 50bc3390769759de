"""onnxruntime's rotary position embedding as plain operators."""

from typing import NamedTuple

import numpy as np

from specc.errors import UndecidableError
from specc.ir.graph import Node, Value
from specc.ir.schema import CONTRIB
from specc.passes.decompose.registry import decomposition, refuse_extras
from specc.passes.rewrite import Editor, lengths
from specc.source.constant import Array


class Rotation(NamedTuple):
    """Each feature becomes `x * cos + partner * sin`, where the first of a pair negates its partner."""

    x: str  # with four axes
    cos: str  # as wide as the features that turn
    sin: str
    width: int
    features: int


def rotation_of(emit: Editor, node: Node) -> Rotation:
    has_streams = node.op == "MRotaryEmbedding"
    refuse_extras(node, attributes=[] if has_streams else ["is_packed_batching"])
    x, shape = node.input(), list(node.input().dims)
    if not isinstance(features := shape[-1], int):
        raise UndecidableError
    pairs = node.attrs.get("rotary_embedding_dim", 0) // 2 or lengths(node.input(2))[1]
    batch, length = shape[0], shape[-2]
    if x.rank == 3:
        heads = node.attrs.get("num_heads") or features // (2 * pairs)
        shape = [batch, length, heads, features := features // heads]
    positions, rows = node.input(1).name, batch
    if node.input(1).rank < 2:  # the first position
        positions, rows = emit.op("Add", positions, emit.counting(length)), 1
    layout, feature = [rows, length, 1] if x.rank == 3 else [rows, 1, length], np.arange(2 * pairs)

    def by_feature(table: Value) -> str:
        picked = emit.op("Gather", table.name, positions, axis=0)
        if has_streams:
            weights = _streams(node, lengths(table)[1]) * node.attrs.get("scale", 1.0)
            picked = emit.op("ReduceSum", emit.times(picked, table, weights), axes=[0], keepdims=0)
        if node.attrs.get("interleaved") or pairs != table.dims[1]:
            return _take(emit, picked, feature // 2 if node.attrs.get("interleaved") else feature % pairs)
        return emit.op("Concat", picked, picked, axis=-1)

    cos, sin = (emit.reshape(by_feature(table), [*layout, 2 * pairs]) for table in node.operands[2:])
    return Rotation(emit.reshape(x.name, shape, x.dims), cos, sin, 2 * pairs, features)


def _streams(node: Node, columns: int) -> Array:
    """Marks which of time, height and width gives each column of the tables its position, as [3, 1, 1, columns]."""
    sections, column = np.array(node.attrs["mrope_section"]), np.arange(columns)
    if node.attrs.get("mrope_layout"):
        stream = np.where(column // 3 < sections[column % 3], column % 3, 0)
    else:
        stream = np.searchsorted(sections.cumsum(), column, side="right")
    return np.asarray(stream == np.arange(3).reshape(3, 1, 1, 1))


def half_turned(emit: Editor, x: str, width: int) -> str:
    first, second = emit.ops(2, "Split", x, axis=3, split=[width // 2] * 2)
    return emit.op("Concat", emit.op("Neg", second), first, axis=3)


@decomposition("MRotaryEmbedding", "RotaryEmbedding", domain=CONTRIB)
def _rotary_embedding(emit: Editor, node: Node) -> str:
    x, cos, sin, width, features = rotation_of(emit, node)
    head, *rest = emit.ops(2, "Split", x, axis=3, split=[width, features - width]) if features > width else [x]
    if node.attrs.get("interleaved"):
        partners = emit.times(_take(emit, head, np.arange(width) ^ 1), node.input(), np.arange(width) % 2 * 2 - 1)
    else:
        partners = half_turned(emit, head, width)
    rotated = emit.op("Add", emit.op("Mul", head, cos), emit.op("Mul", partners, sin))
    rotated = emit.op("Concat", rotated, *rest, axis=3) if rest else rotated
    return emit.reshape(rotated, node.input().dims) if node.input().rank == 3 else rotated


def _take(emit: Editor, tensor: str, features: Array) -> str:
    return emit.op("Gather", tensor, emit.sizes(features.tolist()), axis=-1)
