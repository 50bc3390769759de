"""A root-mean-square norm, however it is spelled, as one SimplifiedLayerNormalization."""

import math

import numpy as np

from specc.ir.graph import Graph, Node, Value
from specc.passes.fuse.patterns import either_way, made_by, scalar_of
from specc.passes.fuse.trial import Trial, Trials
from specc.passes.rewrite import Editor, rewrite

_NORM = "SimplifiedLayerNormalization"


def fuse_norms(graph: Graph, trials: Trials) -> None:
    def rule(emit: Editor, node: Node) -> str | None:
        for normed, weight in _weighted(node):
            for x, factor in either_way(made_by(normed, "Mul", "Div")):
                if (epsilon := _epsilon(factor, x)) is None or not isinstance(x.dims[-1], int):
                    continue
                scale = weight.name if weight else emit.like(x, np.ones(x.dims[-1]))
                fused = emit.op(_NORM, x.name, scale, axis=-1, epsilon=epsilon, stash_type=1)
                sizes = [Trial(2, 3, 0, spread) for spread in (1.0, math.sqrt(epsilon) or 0.1)]
                operands = [x, *filter(None, [weight])]
                return fused if trials.agree({node.output(): emit.value(fused)}, operands, sizes) else None
        return None

    rewrite(graph, rule)


def _weighted(node: Node) -> list[tuple[Value, Value | None]]:
    """What the node may end: a norm with its weight, or one whose weight does not follow at once."""
    if node.op not in ("Mul", "Div") or node.domain:
        return []
    found: list[tuple[Value, Value | None]] = list(_scalings(node))
    readers = node.output().readers
    return found if len(readers) == 1 and _scalings(readers[0].node) else [*found, (node.output(), None)]


def _scalings(node: Node) -> list[tuple[Value, Value]]:
    pairs = either_way(node) if node.op == "Mul" else ()
    return [(x, weight) for x, weight in pairs if weight.from_weights and x.rank and weight.dims == x.dims[-1:]]


def _epsilon(factor: Value, x: Value) -> float | None:
    """What is added to the mean square of `x` on its way to becoming `factor`, if it does."""
    epsilon = 0.0
    while node := made_by(factor, "Add", "Div", "Pow", "Reciprocal", "Sqrt"):
        varying = [value for value in node.operands if scalar_of(value) is None]
        if len(varying) != 1:
            return None
        epsilon += sum(scalar_of(value) or 0 for value in node.operands) if node.op == "Add" else 0
        factor = varying[0]
    square = (mean := made_by(factor, "ReduceMean")) and made_by(mean.input(), "Mul", "Pow")
    return epsilon if square and square.input() is x and x.rank and epsilon >= 0 else None
