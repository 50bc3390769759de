"""Fused attention and its companions. The batch `b` and the heads pass through; a head and the sequence stay whole.

With grouped queries, `g` counts the key and value heads and `r` the query heads that share one.
"""

from collections.abc import Sequence

from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.schema import CONTRIB
from specc.layout.size import Size, product, quotient
from specc.rules.indexing import look_up
from specc.rules.local import Local
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


def _grouped(queries: Size, keys: Size) -> dict[str, Size]:
    if (shared := quotient(queries, keys)) is None:
        raise UnsupportedError
    return {"g": keys, "r": shared}


def _per_row(node: Node, index: int) -> str:
    """A mask or list of lengths that starts with the batch."""
    return "b" + " _" * (node.input(index).rank - 1) if node.has_input(index) else "-"


@rule_for("Attention")
def attention(node: Node) -> Rule:
    rest = "b g*r _ _, b g _ _, b g _ _, b -> {}, b g _ _, b g _ _, b g*r _ _"
    if node.input().rank == 4:
        sizes = _grouped(node.input(0).dims[1], node.input(1).dims[1])
        equation = "b g*r _ _, b g _ _, b g _ _, " + rest.format("b g*r _ _")
        return loops(node, equation, sizes=sizes, broadcast=True, free=["r"])
    return loops(
        node,
        "b _ g*r*d, b _ g*d, b _ g*e, " + rest.format("b _ g*r*e"),
        sizes=_grouped(node.parameter("q_num_heads"), node.parameter("kv_num_heads")),
        broadcast=True,
        free=["r"],
        whole=["d", "e"],
        localise=lambda local: local.again(q_num_heads=local.size("g") * local.size("r"), kv_num_heads=local.size("g")),
    )


@rule_for("GroupQueryAttention", CONTRIB)
def group_query_attention(node: Node) -> Rule:
    """Heads that are still packed in one operand are no product of factors, and stay whole."""
    is_packed = not node.has_input(1)
    cache = "b g _ _"

    def scale(index: int) -> str:
        """Of a quantized cache: one number, or one for each feature of each head."""
        shape = node.input(index).dims if node.has_input(index) else ()
        return "-" if product(shape) == 1 else {1: "g*d", 2: "g _"}.get(len(shape), "_ g _ _")

    return loops(
        node,
        f"b _ {'_' if is_packed else 'g*r*d'}, b _ g*d, b _ g*d, {cache}, {cache}, {_per_row(node, 5)}, -, -, -, b _,"
        f" b g*r _ _, g*r, {scale(12)}, {scale(13)}, -, -, b -> b _ g*r*d, {cache}, {cache}, b g*r _ _",
        sizes=_grouped(node.parameter("num_heads"), node.parameter("kv_num_heads")),
        broadcast=True,
        free=["r"],
        whole=["d", "g", "r"] if is_packed else ["d"],
        localise=lambda local: local.again(num_heads=local.size("g") * local.size("r"), kv_num_heads=local.size("g")),
    )


@rule_for("MultiHeadAttention", CONTRIB)
def multi_head_attention(node: Node) -> Rule:
    def heads(index: int, width: str) -> str:
        rank = node.input(index).rank if node.has_input(index) else 0
        return {3: f"b _ h*{width}", 4: f"b h _ {width}", 5: f"b _ h _ {width}"}.get(rank, "-")

    return loops(
        node,
        f"{heads(0, 'd')}, {heads(1, 'd')}, {heads(2, 'e')}, 3*h*d, {_per_row(node, 4)}, b h _ _, b h _ _, b h _ _"
        " -> b _ h*e, b h _ _, b h _ _, b h _ _",
        sizes={"h": node.parameter("num_heads")},
        broadcast=True,
        whole=["d", "e"],
        localise=lambda local: local.again(num_heads=local.size("h")),
    )


@rule_for("Attention", CONTRIB)
def projection_and_attention(node: Node) -> Rule:
    widths = node.parameter("qkv_hidden_sizes")
    if widths and len(set(widths)) > 1:
        return loops(node, f"b _ _, _ _, _, {_per_row(node, 3)} -> b _ _")

    def localise(local: Local) -> Sequence[str]:
        return local.again(num_heads=local.size("h"), qkv_hidden_sizes=widths and [local.result_shape()[-1]] * 3)

    return loops(
        node,
        f"b _ k, k 3*h*d, 3*h*d, {_per_row(node, 3)}, _ b h _ _, b h _ _, - -> b _ h*d, _ b h _ _",
        sizes={"h": node.parameter("num_heads")},
        broadcast=True,
        whole=["d"],
        features=("k", "h"),
        localise=localise,
    )


@rule_for("RotaryEmbedding")
@rule_for("MRotaryEmbedding RotaryEmbedding", CONTRIB)
def rotary_embedding(node: Node) -> Rule:
    heads = node.parameter("num_heads", 0)
    if node.domain == CONTRIB:
        # A single position is the offset of the sequence's start.
        tables, whole = "_ b s, -, -", ["d", "s"] if product(node.input(1).dims) == 1 else ["d"]
        heads = heads or quotient(node.input().dims[-1], 2 * node.input(2).dims[-1])
    else:
        tables, whole = "-, -, b s" if node.has_input(3) else "b s _, b s _", ["d"]
    x = "b h s d" if node.input().rank == 4 else "b s h*d"

    def localise(local: Local) -> Sequence[str]:
        return local.again(num_heads=local.size("h") if local.node.parameter("num_heads") else None)

    sizes = {"h": heads} if node.input().rank == 3 and heads else None
    return loops(node, f"{x}, {tables} -> {x}", sizes=sizes, broadcast=True, whole=whole, localise=localise)


@rule_for("EmbedLayerNormalization", CONTRIB)
def embed_layer_norm(node: Node) -> Rule:
    """With the vocabulary split, the ranks look the words up together, and the node reads them as its table."""
    width, dtype = node.input(2).dims[-1], node.input(2).dtype

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split("v"):
            return local.again()
        emit, shape = local.emit, local.operand_shape()
        words = local.exchange(0, look_up(local, table=2, indices=0))
        count = emit.op("Range", emit.scalar(0), emit.scalar(product(shape)), emit.scalar(1))
        in_order = emit.reshape(emit.cast(count, TensorProto.INT64, TensorProto.INT32), shape)
        segments = local.input(1) if local.node.has_input(1) else ""
        return local.again(in_order, segments, emit.reshape(words, [product(shape), width]))

    return loops(
        node,
        "b s, b s, v w, _ w, _ w, w, w, b s, b s -> b s w, b, b s w",
        broadcast=True,
        shared=["v"],
        in_blocks=["v"],
        whole=["s", "w"],
        exchanges=[("b s w", dtype, "sum")],
        localise=localise,
    )
