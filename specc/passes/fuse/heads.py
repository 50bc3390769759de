"""Turning a tensor between a dimension for each head and the merged form that fused operators take."""

from specc.ir.graph import Value
from specc.passes.rewrite import Editor


def by_token(emit: Editor, x: Value) -> str:
    """[batch, heads, tokens, features] as [batch, tokens, heads * features]."""
    batch, heads, tokens, features = x.dims
    turned = emit.transpose(x.name, (0, 2, 1, 3))
    return emit.reshape(turned, [batch, tokens, heads * features], [batch, tokens, heads, features])


def by_head(emit: Editor, merged: str, like: Value) -> str:
    """The reverse of `by_token`."""
    batch, heads, tokens, features = like.dims
    split = emit.reshape(merged, [batch, tokens, heads, features], [batch, tokens, heads * features])
    return emit.transpose(split, (0, 2, 1, 3))
