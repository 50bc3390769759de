"""The heads of linear attention, and the shapes of its results and its state."""

from typing import NamedTuple

from specc.errors import UndecidableError, UnsupportedError
from specc.ir.graph import Node
from specc.layout.size import Shape, Size, maximum


class Heads(NamedTuple):
    """How many heads a recurrence has of each kind, and their features. Each value head has a state."""

    queries: int
    keys: int
    values: int
    key_size: int
    value_size: int


def linear_attention_heads(node: Node) -> Heads:
    """Returns the heads of a LinearAttention, whose keys may have fewer than its attributes say."""
    queries, values = node.attrs["q_num_heads"], node.attrs["kv_num_heads"]
    key_size = _exactly(node.input(0).dims[-1], queries)
    keys = _exactly(node.input(1).dims[-1], key_size)
    return _checked(Heads(queries, keys, values, key_size, _exactly(node.input(2).dims[-1], values)))


def delta_net_heads(node: Node) -> Heads:
    """Returns the heads of a GatedDeltaNet. Where its operands are packed, its state tells them."""
    if node.has_input(1):
        keys, key_size, values, value_size = map(_exactly, (*node.input(1).dims[-2:], *node.input(2).dims[-2:]))
    else:
        values, value_size, key_size = map(_exactly, node.input(6).dims[-3:])
        keys = _exactly(node.input().dims[-1] - values * value_size, 2 * key_size)
    return _checked(Heads(keys, keys, values, key_size, value_size))


def linear_attention_shapes(node: Node) -> list[Shape]:
    heads, (batch, tokens, _) = linear_attention_heads(node), node.input().dims
    window = [node.attrs["state_window"]] if node.attrs.get("state_window") else []
    state = (*window, batch, heads.values, heads.key_size, heads.value_size)
    return [(batch, tokens, max(heads.queries, heads.values) * heads.value_size), state]


def delta_net_shapes(node: Node) -> list[Shape]:
    heads, tokens = delta_net_heads(node), node.input().dims[: -2 if node.has_input(1) else -1]
    if len(tokens) == 2:
        batch = tokens[0]
    else:
        batch = node.input(6).dims[0] if node.has_input(6) else maximum(node.input(3).dims[0] - 1, 0)
    decays = heads.key_size if node.has_input(4) and node.input(4).rank > len(tokens) + 1 else 1
    update = heads.values * (decays + heads.value_size) + heads.keys * heads.key_size
    return [
        (*tokens, heads.values, heads.value_size),
        (batch, heads.values, heads.value_size, heads.key_size),
        (batch, node.attrs.get("state_update_capacity", 0) * update),
    ]


def _exactly(length: Size, parts: int = 1) -> int:
    if not isinstance(length, int):
        raise UndecidableError
    if min(length, parts) < 1 or length % parts:
        raise UnsupportedError  # onnxruntime will say what is wrong
    return length // parts


def _checked(heads: Heads) -> Heads:
    if heads.values % heads.keys or max(heads.queries, heads.values) % min(heads.queries, heads.values):
        raise UnsupportedError
    return heads
