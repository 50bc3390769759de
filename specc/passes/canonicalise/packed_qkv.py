"""One product that gives queries, keys and values side by side becomes three.

With grouped queries their widths differ, so the heads are no factor of the packed dimension, and no layout could
split it by head. Equal widths are three times a factor, and stay packed.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.recurrence import delta_net_heads
from specc.layout.size import evaluate
from specc.passes.canonicalise.parts import computed_part, last_axis_parts
from specc.passes.rewrite import Editor, rewrite


def split_packed_qkv(graph: Graph) -> bool:
    is_unpacked = rewrite(graph, _with_three_operands, ops={"GatedDeltaNet"})
    # The parts of a value are listed once, before the first of its readers is replaced.
    rule = partial(_from_three_products, cache(_parts_read))
    return rewrite(graph, rule, ops={"GroupQueryAttention", "Slice", "Split"}) or is_unpacked


def _with_three_operands(emit: Editor, node: Node) -> list[str] | None:
    if node.has_input(1) or node in emit.graph.kept:
        return None
    try:
        return emit.again(node, *unpacked_heads(emit, node), label="unpacked")
    except UnsupportedError:
        return None


def unpacked_heads(emit: Editor, node: Node) -> list[str]:
    """Returns the queries, keys and values of a packed GatedDeltaNet, each with a dimension for its heads."""
    heads, tokens = delta_net_heads(node), node.input().dims[:-1]
    shapes = [(heads.keys, heads.key_size), (heads.keys, heads.key_size), (heads.values, heads.value_size)]
    parts = emit.ops(3, "Split", node.input().name, axis=len(tokens), split=[count * size for count, size in shapes])
    return [emit.reshape(part, [*tokens, *shape]) for part, shape in zip(parts, shapes, strict=True)]


def _from_three_products(parts_read: Callable[[Value], list[range]], emit: Editor, node: Node) -> list[str] | None:
    try:
        if node.op == "GroupQueryAttention" and not node.has_input(1):
            heads, groups, packed = node.attrs["num_heads"], node.attrs["kv_num_heads"], node.input()
            size = evaluate(packed.dims[-1]) // (heads + 2 * groups)
            parts = [
                range(heads * size),
                *(range((heads + n) * size, (heads + n + groups) * size) for n in (0, groups)),
            ]
            return emit.again(node, *_products(emit, node, dict(zip("qkv", parts, strict=True))), label="unpacked")
        if node.op in ("Split", "Slice") and len(parts := parts_read(node.input())) == 3:
            labels = dict(zip(sorted(parts, key=lambda part: part.start), "qkv", strict=True))
            if len(set(map(len, parts))) == 2:
                return _products(emit, node, {labels[part]: part for part in last_axis_parts(node)})
    except UnsupportedError:
        pass
    return None


def _parts_read(value: Value) -> list[range]:
    return [part for reader, _ in value.uses() for part in last_axis_parts(reader)]


def _products(emit: Editor, node: Node, parts: Mapping[str, range]) -> list[str]:
    packed = node.input()
    if node in emit.graph.kept or packed.from_weights or (node.op != "Slice" and len(packed.uses()) > 1):
        raise UnsupportedError
    return [computed_part(emit, packed, packed.rank - 1, part, label) for label, part in parts.items()]
