"""Proving how large a tensor can get in a graph of static shapes, whatever the inputs are.

Plain intervals grow too fast through products. But a norm fixes the length of each row, and a product of two vectors
is at most the product of their lengths. That proves most of a transformer's products to stay within float16.
"""

import math
from collections.abc import Mapping

import numpy as np

from specc.ascend.legalise.products import Product, ProductOperand, product_of
from specc.ir.graph import FLOATS, Graph, Node, Value, made_by
from specc.ir.intervals import UNBOUNDED, Interval, Intervals, row_blocks
from specc.ir.schema import PRODUCTS
from specc.passes.rewrite import either_way, has_static_shape, lengths, scalar_of

_SHRINKING = frozenset(["Abs", "AveragePool", "GlobalAveragePool", "HardSwish", "Neg", "ReduceMean"])
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0}


class Magnitudes(Intervals):
    """Bounds on the numbers of one graph's values.

    `caches` gives, for inputs that hold only zeros and earlier rows of some output, that output.
    """

    def __init__(self, graph: Graph, caches: Mapping[Value, Value] | None = None) -> None:
        super().__init__(graph)
        self._rows: dict[Value, float] = {}
        if caches:
            first = Magnitudes(graph)
            self._found = {past: first.of(present) for past, present in caches.items()}
        for node in graph.nodes:  # in order, so that no proof has to look far back
            for value in (value for value in node.results if value.dtype in FLOATS):
                self._row_length(value)

    def peak(self, value: Value) -> float:
        """Returns a bound on the value's magnitude, which is infinite if there is no proof."""
        low, high = self.of(value)
        return max(-low, high)

    def length(self, factor: ProductOperand, terms: int) -> float:
        """Returns a bound on the Euclidean length of the `terms` elements of a factor that one sum reads."""
        value, bound = factor.value, self.peak(factor.value) * math.sqrt(terms)
        if self.is_stored(value) and value.rank:
            squares = [np.square(block).sum(tuple(factor.axes)) for block in row_blocks(value)]
            totals = [sum(squares)] if 0 in factor.axes else squares
            return min(bound, math.sqrt(max(np.max(total, initial=0) for total in totals)))
        return min(bound, self._row_length(value)) if factor.axes == [value.rank - 1] else bound

    def _of_result(self, node: Node) -> Interval:
        if node.domain or not all(map(has_static_shape, (*node.operands, *node.results))):
            return UNBOUNDED
        peak = self._peak_of(node)
        return super()._of_result(node) if peak is None else (-peak, peak)

    def _peak_of(self, node: Node) -> float | None:
        """Returns `None` for a node that plain intervals know best."""
        if node.op in PRODUCTS:
            return self._product_peak(product_of(node))
        if node.op in _SHRINKING:
            return self.peak(node.input())
        if node.op == "Clip" and node.has_input(1) and node.has_input(2):
            return max(map(self.peak, node.operands[1:]))
        if node.op == "LayerNormalization" and len(node.results) == 1:
            spread = math.sqrt(math.prod(lengths(node.input())[node.axis(-1) :]))
            return spread * self.peak(node.input(1)) + sum(map(self.peak, node.operands[2:]))
        if _normalises(node):
            return math.sqrt(lengths(node.output())[-1])
        if node.op == "Div" and (divisor := scalar_of(node.input(1))):
            return self.peak(node.input()) / abs(divisor)
        return None

    def _product_peak(self, product: Product) -> float:
        first, second = product.factors[:2], product.factors[2:]
        sums = math.prod(self.length(it, product.terms) for it in first) * math.prod(
            self.peak(it.value) for it in second
        )
        sums *= math.sqrt(product.terms) if len(first) == 1 else 1
        return abs(product.alpha) * sums + (abs(product.beta) * self.peak(product.bias) if product.bias else 0)

    def _row_length(self, value: Value) -> float:
        """Returns a bound on the Euclidean length of each vector along the last dimension."""
        if value not in self._rows:
            width = value.dims[-1] if value.rank and has_static_shape(value) else None
            plain = self.peak(value) * math.sqrt(width) if isinstance(width, int) else math.inf
            node = value.producer()
            proved = self._row_of_result(node, width) if node and isinstance(width, int) else plain
            self._rows[value] = min(plain, proved)
        return self._rows[value]

    def _row_of_result(self, node: Node, width: int) -> float:
        if node.domain or not node.operands or not all(map(has_static_shape, node.operands)):
            return math.inf

        def row(value: Value) -> float:
            return self._row_length(value) if value.dims[-1:] == (width,) else self.peak(value) * math.sqrt(width)

        if _normalises(node):
            return math.sqrt(width)
        if node.op == "LayerNormalization" and len(node.results) == 1 and node.axis(-1) == node.input().rank - 1:
            return math.sqrt(width) * self.peak(node.input(1)) + sum(map(row, node.operands[2:]))
        if node.op == "Softmax" and node.opset >= 13 and node.axis(-1) == node.input().rank - 1:
            return 1
        if node.op in ("Add", "Sub"):
            return sum(map(row, node.operands))
        if node.op == "Mul":
            return min(row(one) * self.peak(other) for one, other in either_way(node))
        if node.op in ("Slice", "Split"):
            return self._row_length(node.input())
        return row(node.input()) if node.op in ("Identity", "Reshape") else math.inf


def _normalises(node: Node) -> bool:
    """Tells whether the node divides each row by at least its root mean square, as a norm that is spelt out does."""
    if node.op == "Div":
        return _power_of_mean_square(node.input(1), node.input(0)) == 0.5
    return node.op == "Mul" and any(_power_of_mean_square(factor, x) == -0.5 for x, factor in either_way(node))


def _power_of_mean_square(value: Value, x: Value) -> float:
    """Returns p if the value is (the mean square of each row of `x`, plus some epsilon) ** p, and otherwise 0."""
    if (node := made_by(value, "Add", "Div", "Pow", "ReduceMean", *_POWERS)) is None:
        return 0
    if node.op == "ReduceMean":
        square = made_by(node.input(), "Mul", "Pow")
        is_square = square and (square.input(1) is x if square.op == "Mul" else scalar_of(square.input(1)) == 2)
        return float(bool(square and is_square and square.input() is x and value.dims == (*x.dims[:-1], 1)))
    if node.op == "Div":
        return -_power_of_mean_square(node.input(1), x) if scalar_of(node.input(0)) == 1 else 0
    if node.op == "Add":
        is_raised = (scalar_of(node.input(1)) or 0) > 0 and made_by(node.input(), "ReduceMean")
        return _power_of_mean_square(node.input(), x) if is_raised else 0
    return (_POWERS.get(node.op) or scalar_of(node.input(1)) or 0) * _power_of_mean_square(node.input(), x)
