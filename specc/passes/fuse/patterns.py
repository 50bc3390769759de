"""What the fusions look for, and write, alike."""

from collections.abc import Iterator

from specc.ir.graph import FLOATS, Node, Value
from specc.passes.rewrite import Editor


def made_by(value: Value, *ops: str) -> Node | None:
    return value.owner if value.owner and not value.owner.domain and value.owner.op in ops else None


def either_way(node: Node | None) -> Iterator[tuple[Value, Value]]:
    """The two operands of a node, in both orders."""
    if node and len(node.operands) == 2:
        yield node.input(0), node.input(1)
        yield node.input(1), node.input(0)


def scalar_of(value: Value) -> float | None:
    is_scalar = value.constant and value.dtype in FLOATS and all(length == 1 for length in value.dims)
    return float(value.constant.array().item()) if value.constant and is_scalar else None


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
