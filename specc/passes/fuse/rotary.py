"""`x * cos + rotate_half(x) * sin` as one RotaryEmbedding.

The graph still computes its own angles, once a call, since some models rescale them as the text grows.
"""

from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import CONTRIB
from specc.passes.fuse.patterns import by_head, by_token, either_way, made_by
from specc.passes.fuse.trial import Trial, Trials
from specc.passes.rewrite import Editor, rewrite

_TRIALS = (Trial(2, 3, 5),)


def fuse_rotations(graph: Graph, trials: Trials) -> None:
    tables: dict[tuple[Value, Value], list[str]] = {}

    def rule(emit: Editor, node: Node) -> str | None:
        if (found := _rotation(node)) is None:
            return None
        x, cos, sin = found
        angles = _unshaped(cos), _unshaped(sin)
        shared = tables.get(angles) or _tables(emit, x, cos, sin)
        turned = emit.op("RotaryEmbedding", by_token(emit, x), *shared, domain=CONTRIB)
        fused = by_head(emit, turned, x)
        if not trials.agree({node.output(): emit.value(fused)}, [x], _TRIALS):
            return None
        tables[angles] = shared
        return fused

    rewrite(graph, rule)


def _rotation(node: Node) -> tuple[Value, Value, Value] | None:
    """What is rotated, and the cosines and sines, as [batch or 1, 1, tokens, features]."""
    for straight, crossed in either_way(node if node.op == "Add" else None):
        for x, cos in either_way(made_by(straight, "Mul")):
            for halves, sin in either_way(made_by(crossed, "Mul")):
                part = (joined := made_by(halves, "Concat")) and made_by(joined.operands[-1], "Slice", "Split")
                has_shapes = x.rank == cos.rank == sin.rank == 4 and isinstance(x.dims[3], int)
                if part and part.input() is x and has_shapes and cos.dims[1] == 1:
                    return x, cos, sin
    return None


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
