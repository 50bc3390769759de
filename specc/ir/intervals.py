"""Proving bounds on a tensor's numbers from the nodes that compute it, whatever the inputs are."""

import math
import operator
from collections.abc import Iterator

import numpy as np
from onnx import numpy_helper

from specc.ir.graph import FLOATS, Graph, Node, Value
from specc.ir.schema import CASTING, MOVING
from specc.layout.size import product, quotient
from specc.source.constant import Array, limits_of, numpy_type

Interval = tuple[float, float]  # it holds zero and all of a tensor's numbers; NaN is no number

UNBOUNDED: Interval = -math.inf, math.inf

# The results of these hold only zeros and elements of their operands.
CHOOSING = (
    MOVING
    | CASTING
    | {"Clip", "Concat", "Max", "MaxPool", "Min", "OneHot", "ReduceMax", "ReduceMin", "Relu", "TopK", "Where"}
)

_SQUASHING: dict[str, Interval] = {
    **dict.fromkeys(["HardSigmoid", "Hardmax", "Sigmoid", "Softmax"], (0, 1)),
    **dict.fromkeys(["Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"], (-1, 1)),
}
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}
_DEEPEST = 32  # how many nodes back a bound is looked for


class Intervals:
    """The bounds of one graph's values, its branches' too. Each is worked out when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        while graph.parent:
            graph = graph.parent
        self._defaults = graph.defaults
        self._found: dict[Value, Interval] = {}
        self._depth = 0

    def of(self, value: Value) -> Interval:
        """Returns `UNBOUNDED` unless the value is proved finite."""
        if value not in self._found:
            self._depth += 1
            try:
                low, high = self._prove(value)
            finally:
                self._depth -= 1
            largest = float(limits_of(numpy_type(value.dtype)).max) if value.dtype in FLOATS else math.inf
            self._found[value] = (low, high) if -largest <= low and high <= largest else UNBOUNDED
        return self._found[value]

    def is_stored(self, value: Value) -> bool:
        """Tells whether the value is a constant that no caller can replace."""
        return value.constant is not None and (value.known is not None or value not in self._defaults)

    def _prove(self, value: Value) -> Interval:
        if value.dtype not in FLOATS:
            return _of_type(value)
        if self.is_stored(value):
            ends = [end.reduce(block, None, initial=0) for block in row_blocks(value) for end in (np.fmin, np.fmax)]
            return float(min(ends)), float(max(ends))
        node = value.producer()
        return self._of_result(node) if node and self._depth <= _DEEPEST else UNBOUNDED

    def _of_result(self, node: Node) -> Interval:
        if node.op in _SQUASHING:
            return _SQUASHING[node.op]
        if node.op == "ConstantOfShape":
            filling = float(numpy_helper.to_array(node.attrs["value"]).item()) if "value" in node.attrs else 0
            return min(filling, 0), max(filling, 0)
        if node.op == "Div":
            is_share = self.of(node.input(0))[0] == 0 and self._is_total_of(node.input(1), node.input(0))
            return (0, 1) if is_share else UNBOUNDED
        if node.op == "ReduceSum":
            return self._of_sum(node.input(), node.output())
        is_scatter = node.op.startswith("Scatter") and node.attrs.get("reduction", "none") == "none"
        if not (node.op in CHOOSING or node.op in _ARITHMETIC or is_scatter):
            return UNBOUNDED
        if any(isinstance(setting, float) and math.isinf(setting) for setting in node.attrs.values()):  # an old Pad's
            return UNBOUNDED
        data = node.operands[:1] if node.op.startswith("Cast") else [it for it in node.operands if it.dtype in FLOATS]
        bounds = [self.of(value) for value in data]
        if not bounds or UNBOUNDED in bounds:
            return UNBOUNDED
        if node.op in _ARITHMETIC:
            ends = [_ARITHMETIC[node.op](left, right) for left in bounds[0] for right in bounds[1]]
        else:
            ends = [end for pair in bounds for end in pair]
        return min(ends), max(ends)

    def _of_sum(self, terms: Value, total: Value) -> Interval:
        count = quotient(product(terms.dims), product(total.dims))
        if terms.sizes is None or total.sizes is None or not isinstance(count, int) or not count:
            return UNBOUNDED
        low, high = self.of(terms)
        return low * count, high * count

    def _is_total_of(self, total: Value, terms: Value) -> bool:
        """Tells whether `total` is a sum along the rows of `terms`, perhaps raised to keep it from zero."""
        while (node := total.producer()) and node.op not in ("ReduceL1", "ReduceSum"):
            has_no_ceiling = node.op == "Clip" and not node.has_input(2) and "max" not in node.attrs
            is_raised = node.op in ("Add", "Max") and all(self.of(it)[0] == 0 for it in node.operands[1:])
            if not (has_no_ceiling or is_raised or node.op == "Expand"):
                return False
            total = node.input()
        return node is not None and node.input() is terms and total.rank == terms.rank


def row_blocks(value: Value) -> Iterator[Array]:
    """Yields a constant's rows in float64, a few at a time."""
    assert value.constant is not None
    return (block.astype(np.float64) for _, block in value.constant.blocks())


def _of_type(value: Value) -> Interval:
    dtype = numpy_type(value.dtype) if value.dtype else None
    if dtype is not None and "int" in dtype.name:
        return limits_of(dtype).min, limits_of(dtype).max
    return (0, 1) if dtype == np.bool_ else UNBOUNDED
