"""Fusing a root-mean-square norm, however it is spelled, into one SimplifiedLayerNormalization."""

import math

import numpy as np

from specc.ir.graph import Graph, Node, Value, made_by
from specc.passes.rewrite import Editor, either_way, rewrite, scalar_of

_NORM = "SimplifiedLayerNormalization"


def fuse_norms(graph: Graph) -> None:
    def rule(emit: Editor, node: Node) -> str | None:
        for normed, weight in _weighted(node):
            if (found := _norm(normed)) and isinstance(features := found[0].dims[-1], int):
                scale = weight.name if weight else emit.like(normed, np.ones(features))
                return emit.op(_NORM, found[0].name, scale, axis=-1, epsilon=found[1], stash_type=1)
        return None

    rewrite(graph, rule)


def _weighted(node: Node) -> list[tuple[Value, Value | None]]:
    """What the node may end: a norm with its weight, or one whose weight does not follow at once."""
    if node.op not in ("Mul", "Div") or node.domain:
        return []
    found: list[tuple[Value, Value | None]] = list(_scalings(node))
    readers = node.output().uses()
    return found if len(readers) == 1 and _scalings(readers[0].node) else [*found, (node.output(), None)]


def _scalings(node: Node) -> list[tuple[Value, Value]]:
    pairs = either_way(node) if node.op == "Mul" else ()
    return [(x, weight) for x, weight in pairs if weight.from_weights and x.rank and weight.dims == x.dims[-1:]]


def _norm(normed: Value) -> tuple[Value, float] | None:
    """Returns x and epsilon, if the value is x / sqrt(mean(x * x) + epsilon) along the last dimension."""
    for x, factor in either_way(node := made_by(normed, "Mul", "Div")):
        base, exponent = _as_power(factor)
        if node is None or exponent != (-0.5 if node.op == "Mul" else 0.5 if x is node.input() else None):
            continue
        sums = ((mean, scalar_of(addend)) for mean, addend in either_way(made_by(base, "Add")))
        mean, epsilon = next(((mean, number) for mean, number in sums if number is not None), (base, 0.0))
        if epsilon >= 0 and x.sizes == normed.sizes and _is_mean_square(mean, x):
            return x, epsilon
    return None


def _as_power(value: Value) -> tuple[Value, float]:
    """Returns the base and the exponent, through roots, reciprocals and powers."""
    node = made_by(value, "Div", "Pow", "Reciprocal", "Sqrt")
    if node is None or (node.op == "Div" and scalar_of(node.input()) != 1):
        return value, 1
    power = _exponent(node) if node.op == "Pow" else 0.5 if node.op == "Sqrt" else -1
    base, exponent = _as_power(node.input(int(node.op == "Div")))
    return (value, 1) if power is None else (base, exponent * power)


def _exponent(power: Node) -> float | None:
    exponent = power.input(1).constant
    return float(exponent.array().item()) if exponent and math.prod(exponent.shape) == 1 else None


def _is_mean_square(value: Value, x: Value) -> bool:
    mean = made_by(value, "ReduceMean")
    if not (mean and x.rank and all(it.is_fixed for it in mean.operands[1:]) and mean.parameter("keepdims", 1)):
        return False
    square = made_by(mean.input(), "Mul", "Pow")
    if square is None or square.input() is not x or list(mean.parameter("axes") or ()) not in ([-1], [x.rank - 1]):
        return False
    return square.input(1) is x if square.op == "Mul" else _exponent(square) == 2
