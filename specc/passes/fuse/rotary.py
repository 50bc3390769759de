"""Fusing `x * cos + rotate_half(x) * sin` into one RotaryEmbedding.

The graph still computes its own angles, once a call, since some models rescale them as the text grows.
"""

import numpy as np

from specc.ir.graph import Graph, Node, Value, made_by
from specc.ir.schema import BROADCASTING, CONTRIB, RESHAPING, UNARY
from specc.layout.size import evaluate
from specc.passes.fuse.heads import by_head, by_token
from specc.passes.rewrite import Editor, either_way, rewrite


def fuse_rotations(graph: Graph) -> None:
    graph.opsets.setdefault(CONTRIB, 1)
    tables: dict[tuple[Value, Value], list[str]] = {}

    def rule(emit: Editor, node: Node) -> str | None:
        if (found := _rotation(node)) is None:
            return None
        x, cos, sin = found
        if (angles := (_unshaped(cos), _unshaped(sin))) not in tables:
            if not (_has_equal_halves(cos) and _has_equal_halves(sin)):
                return None
            tables[angles] = _tables(emit, x, cos, sin)
        return by_head(emit, emit.op("RotaryEmbedding", by_token(emit, x), *tables[angles], domain=CONTRIB), x)

    rewrite(graph, rule)


def _rotation(node: Node) -> tuple[Value, Value, Value] | None:
    """Returns what the node rotates, and the cosines and sines, as [batch or 1, 1, tokens, features]."""
    for straight, crossed in either_way(node if node.op == "Add" else None):
        for x, cos in either_way(made_by(straight, "Mul")):
            for turned, sin in either_way(made_by(crossed, "Mul")):
                has_shapes = x.rank == cos.rank == 4 and cos.dims == sin.dims and cos.dims[1] == 1
                if has_shapes and cos.dims[3] == x.dims[3] and _is_rotated_half(turned, x):
                    return x, cos, sin
    return None


def _is_rotated_half(turned: Value, x: Value) -> bool:
    """Tells whether `turned` is the negated second half of the last dimension of `x`, and then its first half."""
    joined, features = made_by(turned, "Concat"), x.dims[3]
    if not (joined and len(joined.inputs) == 2 and joined.axis() == 3 and isinstance(features, int)):
        return False
    negated, half = made_by(joined.input(), "Neg"), features // 2
    parts = negated and (_features_of(joined.input(1), x), _features_of(negated.input(), x))
    return parts == (range(half), range(half, 2 * half)) and features == 2 * half


def _features_of(part: Value, x: Value) -> range | None:
    """Returns the indices along the last dimension of `x` that a Slice or a Split of it takes."""
    node = made_by(part, "Slice", "Split")
    if node is None or node.input() is not x or not all(it.constant for it in node.operands[1:]):
        return None
    if node.op == "Split":
        first = sum(evaluate(it.dims[3]) for it in node.results[: node.results.index(part)])
        return range(first, first + evaluate(part.dims[3])) if node.axis() == 3 else None
    if list(node.parameter("axes") or ()) not in ([3], [-1]):
        return None
    bounds = slice(node.parameter("starts")[0], node.parameter("ends")[0], node.parameter("steps", [1])[0])
    return range(evaluate(x.dims[3]))[bounds]


def _has_equal_halves(value: Value) -> bool:
    """Proves that the two halves of the last dimension are equal, since the fused operator reads only the first."""
    if value.dims[-1:] in ((), (1,)):
        return value.sizes is not None
    if value.constant:
        first, second = np.array_split(value.constant.array(), 2, -1)
        return np.array_equal(first, second)
    if (node := value.producer()) is None or node.domain:
        return False
    if node.op == "Concat":
        return len(node.inputs) == 2 and node.input(0) is node.input(1) and node.axis() == value.rank - 1
    if node.op in UNARY | BROADCASTING:
        return all(map(_has_equal_halves, node.operands))
    if node.op == "Transpose":
        is_kept = node.attrs.get("perm", [])[-1:] == [value.rank - 1]
    elif node.op == "Gather":
        is_kept = node.axis() < node.input().rank - 1
    else:
        is_kept = node.op in RESHAPING | {"Expand", "Slice"} and node.input().dims[-1:] == value.dims[-1:]
    return is_kept and _has_equal_halves(node.input())


def _unshaped(value: Value) -> Value:
    """Some exporters add the heads' dimension again in each layer."""
    return node.input() if (node := made_by(value, "Unsqueeze")) else value


def _tables(emit: Editor, x: Value, cos: Value, sin: Value) -> list[str]:
    """Tables with a row for each token of this call, after each token's number in them."""
    (rows, _, tokens, _), features = cos.dims, x.dims[3]
    assert isinstance(features, int)
    numbers = emit.op("Range", emit.scalar(0), emit.scalar(rows * tokens), emit.scalar(1))
    numbers = emit.op("Expand", emit.reshape(numbers, [rows, tokens]), shape=[x.dims[0], x.dims[2]])
    halves = (emit.op("Slice", it.name, starts=[0], ends=[features // 2], axes=[3]) for it in (cos, sin))
    return [numbers, *(emit.reshape(half, [rows * tokens, features // 2]) for half in halves)]
