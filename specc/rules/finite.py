"""Proving that a partial sum may be scaled term by term.

An infinite factor, or a divisor of zero, turns terms of both signs into opposite infinities. Their sum is NaN where the
source has an infinity. So a divisor must be a constant, and a factor must be one too or have proved bounds, as the
shares that a router gives its experts do.
"""

import math
import operator
from collections.abc import Container, Iterator

import ml_dtypes
import numpy as np
from onnx import numpy_helper

from specc.ir.constant import Array, numpy_type
from specc.ir.graph import FLOATS, Node, Value
from specc.ir.roles import MOVING

_Bounds = tuple[float, float]  # an interval that holds zero and all of a tensor's numbers; NaN is no number

_ANY: _Bounds = -math.inf, math.inf
_SQUASHING: dict[str, _Bounds] = {
    **dict.fromkeys(["HardSigmoid", "Hardmax", "Sigmoid", "Softmax"], (0, 1)),
    **dict.fromkeys(["Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"], (-1, 1)),
}
# The results of these hold only zeros and elements of their operands.
_CHOOSING = MOVING | {"Concat", "Max", "Min", "OneHot", "ReduceMax", "ReduceMin", "Relu", "TopK", "Where"}
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}
_DEEPEST = 32  # how many nodes back a bound is looked for


def scales_safely(node: Node, partial: Container[int], is_training: bool = False) -> bool:
    """Tells whether the other operands of a linear node let those at the positions `partial` pass as partial sums.

    A training step's factors need no proof: it drops a gradient that is not finite, whether NaN or infinite.
    """
    others = [value for index, value in enumerate(node.inputs) if value and index not in partial]
    if node.op == "Div":
        return _is_stored(others[0], node) and all(block.all() for block in _blocks(others[0]))
    factors = (value for value in others if value.dtype in FLOATS and (value.constant or not is_training))
    return all(_bounds(value, node, _DEEPEST) != _ANY for value in factors)


def _is_stored(value: Value, reader: Node) -> bool:
    """Tells whether the value is a constant that no caller can replace."""
    graph = reader.graph
    while graph.parent:
        graph = graph.parent
    return value.constant is not None and (value.known is not None or value not in graph.defaults)


def _blocks(value: Value) -> Iterator[Array]:
    assert value.constant is not None
    return (block.astype(np.float64) for _, block in value.constant.blocks())


def _bounds(value: Value, reader: Node, depth: int) -> _Bounds:
    """Returns `_ANY` unless the value is proved finite."""
    known, key = reader.graph.shared, ("bounds", value)
    if key not in known:
        if value.dtype not in FLOATS:
            found = _type_bounds(value)
        elif _is_stored(value, reader):
            ends = [end.reduce(block, None, initial=0) for block in _blocks(value) for end in (np.fmin, np.fmax)]
            found = float(min(ends)), float(max(ends))
        else:
            found = _result_bounds(value.owner, depth - 1) if value.owner and depth else _ANY
        largest = float(ml_dtypes.finfo(numpy_type(value.dtype)).max) if value.dtype in FLOATS else math.inf
        known[key] = found if -largest <= found[0] and found[1] <= largest else _ANY
    return known[key]  # type: ignore[no-any-return]


def _type_bounds(value: Value) -> _Bounds:
    kind = numpy_type(value.dtype).kind if value.dtype else ""
    if kind in ("i", "u"):
        return np.iinfo(numpy_type(value.dtype)).min, np.iinfo(numpy_type(value.dtype)).max
    return (0, 1) if kind == "b" else _ANY


def _result_bounds(node: Node, depth: int) -> _Bounds:
    if node.op in _SQUASHING:
        return _SQUASHING[node.op]
    if node.op == "ConstantOfShape":
        filling = float(numpy_helper.to_array(node.attrs["value"]).item()) if "value" in node.attrs else 0
        return min(filling, 0), max(filling, 0)
    if node.op == "Div":
        is_share = _bounds(node.input(0), node, depth)[0] == 0 and _is_total_of(node.input(1), node.input(0), depth)
        return (0, 1) if is_share else _ANY
    is_scatter = node.op.startswith("Scatter") and node.attrs.get("reduction", "none") == "none"
    if not (node.op in _CHOOSING or node.op in _ARITHMETIC or is_scatter):
        return _ANY
    if any(isinstance(setting, float) and math.isinf(setting) for setting in node.attrs.values()):  # an old Pad's
        return _ANY
    data = node.operands[:1] if node.op.startswith("Cast") else [it for it in node.operands if it.dtype in FLOATS]
    bounds = [_bounds(value, node, depth) for value in data]
    if not bounds or _ANY in bounds:
        return _ANY
    if node.op in _ARITHMETIC:
        ends = [_ARITHMETIC[node.op](left, right) for left in bounds[0] for right in bounds[1]]
    else:
        ends = [end for pair in bounds for end in pair]
    return min(ends), max(ends)


def _is_total_of(total: Value, terms: Value, depth: int) -> bool:
    """Tells whether `total` is a sum along the rows of `terms`, perhaps raised to keep it from zero."""
    node = total.owner
    if node is None or not depth:
        return False
    if node.op in ("ReduceL1", "ReduceSum"):
        return node.input() is terms and total.rank == terms.rank
    has_no_ceiling = node.op == "Clip" and not node.has_input(2) and "max" not in node.attrs
    is_raised = node.op in ("Add", "Max") and all(_bounds(it, node, depth)[0] == 0 for it in node.operands[1:])
    return (has_no_ceiling or is_raised or node.op == "Expand") and _is_total_of(node.input(), terms, depth - 1)
