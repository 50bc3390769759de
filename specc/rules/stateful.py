"""Layers whose state has a fixed size. The batch `b` and the channels or heads pass through; the sequence stays whole.

In a recurrence, `g` counts the key heads and `r` the value heads that share one.
"""

import math
from collections.abc import Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.recurrence import delta_net_heads, linear_attention_heads
from specc.ir.schema import CONTRIB
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


@rule_for("CausalConvWithState")
@rule_for("CausalConvWithState", CONTRIB)
def causal_convolution(node: Node) -> Rule:
    if node.attrs.get("input_channels") or node.attrs.get("input_channel_offset"):
        raise UnsupportedError
    if node.attrs.get("state_channels_last", -1) not in (-1, node.attrs.get("channels_last", 0)):
        raise UnsupportedError
    rest = node.input().rank - 2
    channels = leading(rest if node.attrs.get("channels_last") else 1, "c")
    x = f"b _ {' '.join(channels)}" if node.attrs.get("channels_last") else "b c0" + " _" * rest
    flat, taps = "*".join(channels), " _" * (node.input(1).rank - 1)
    return loops(node, f"{x}, {flat}{taps}, {flat}, _ {x} -> {x}, _ {x}")


@rule_for("LinearAttention")
@rule_for("LinearAttention", CONTRIB)
def linear_attention(node: Node) -> Rule:
    heads = linear_attention_heads(node)
    groups = math.gcd(heads.queries, heads.keys)
    sizes = {"g": groups, "r": heads.values // groups, "u": max(heads.queries // heads.values, 1)}
    has_all_queries = heads.queries >= heads.values  # then `u` of them read each value head's state
    query = "g*r*u" if has_all_queries else f"g*{heads.queries // groups}"
    can_share = heads.keys == groups and (has_all_queries or heads.queries == groups)
    decay = "g*r" if not node.has_input(4) or node.input(4).dims[-1] == heads.values else "g*r*d"
    beta = "g*r" if not node.has_input(5) or node.input(5).dims[-1] == heads.values else "_"

    def localise(local: Local) -> Sequence[str]:
        values = local.size("g") * local.size("r")
        queries = values * local.size("u") if has_all_queries else local.size("g") * (heads.queries // groups)
        return local.again(q_num_heads=queries, kv_num_heads=values)

    return loops(
        node,
        f"b _ {query}*d, b _ g*{heads.keys // groups}*d, b _ g*r*e, _ b g*r _ _, b _ {decay}, b _ {beta}"
        " -> b _ g*r*u*e, _ b g*r _ _",
        sizes=sizes,
        free=["u"] if has_all_queries else [],
        whole=["d", "e"] if can_share else ["d", "e", "r"],
        localise=localise,
    )


@rule_for("GatedDeltaNet", CONTRIB)
def gated_delta_net(node: Node) -> Rule:
    """Rows of different lengths stay together, and so do the heads of a node that gives its state's updates."""
    heads, is_packed = delta_net_heads(node), not node.has_input(1)
    token_rank = node.input().rank - (1 if is_packed else 2)
    tokens, row = ("_", "_") if node.has_input(3) else ("b _" if token_rank == 2 else "b*t", "b")
    decay = "g*r _" if node.has_input(4) and node.input(4).rank > token_rank + 1 else "g*r"
    bias = "g*r _" if node.has_input(8) and node.input(8).rank > 1 else "g*r*f"
    has_updates = any(node.writes[2:]) and node.attrs.get("state_update_capacity")
    return loops(
        node,
        f"{tokens} {'_' if is_packed else 'g _'}, {tokens} g _, {tokens} g*r _, -, {tokens} {decay}, {tokens} g*r,"
        f" {row} g*r _ _, g*r, {bias}, {row}, - -> {tokens} g*r _, {row} g*r _ _, {row} _",
        sizes={"g": heads.keys, "r": heads.values // heads.keys},
        free=["g", "r"],
        whole=["t", "f", "g", "r"] if is_packed or has_updates else ["t", "f"],
    )


@rule_for("LinearAttentionGate", CONTRIB)
def linear_attention_gate(node: Node) -> Rule:
    return loops(node, "... h, h, h, ... h -> ... h, ... h")
