"""Computing a part of a linear layer's result from that part of its weights, in place of cutting it from the whole.

Where that cannot be done, these functions raise `UnsupportedError`.
"""

import itertools
from typing import Any

from specc.errors import UnsupportedError
from specc.ir.derived import ConstantPart
from specc.ir.graph import Node, Value
from specc.ir.infer.shapes import clamped, windows
from specc.layout.size import evaluate, is_static
from specc.passes.rewrite import Editor, input_names

_ELEMENTWISE = frozenset(["Add", "Cast", "Clip", "Div", "Identity", "Mul", "Sub"])
# With their other operands that may run along the result's last axis.
_PRODUCTS = {"DynamicQuantizeMatMul": (2, 3, 4), "MatMul": (), "MatMulInteger": (3,), "MatMulIntegerToFloat": (3, 5, 6)}


def last_axis_parts(node: Node) -> list[range]:
    """The indices that a Split or a Slice gives each result, where it cuts only the last axis."""
    last = node.input().rank - 1
    if node.op == "Split" and last >= 0 and node.axis() == last and is_static(it.dims[-1] for it in node.results):
        ends = itertools.accumulate((evaluate(value.dims[-1]) for value in node.results), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))
    if node.op == "Slice" and last >= 0 and list(taken := windows(node)) == [last]:
        window = clamped(taken[last], node.input().dims[-1])
        if is_static(window) and window.step > 0:
            return [range(*map(evaluate, window))]
    raise UnsupportedError


def computed_part(emit: Editor, value: Value, axis: int, part: range, label: str) -> str:
    """Nothing else may need the nodes between the weights and the value, or they would run twice."""
    node, kept = value.producer(), emit.graph.kept
    if (
        value in kept
        or value.is_graph_output()
        or value in emit.graph.defaults
        or not isinstance(value.dims[axis], int)
    ):
        raise UnsupportedError
    if value.constant:
        return emit.weight(f"{value.name}/{label}", ConstantPart(value.constant, axis, part))
    if node is None or node in kept or node.calls or len(node.results) > 1 or not part:
        raise UnsupportedError
    operands, (cuts, changes) = input_names(node), _cuts(node, axis, part)
    for index, (dim, indices) in cuts.items():
        if len(node.input(index).uses()) > 1 and not node.input(index).from_weights:
            raise UnsupportedError
        operands[index] = computed_part(emit, node.input(index), dim, indices, label)
    return emit.again(node, *operands, label=label, **changes)[0]


def _cuts(node: Node, axis: int, part: range) -> tuple[dict[int, tuple[int, range]], dict[str, Any]]:
    """The dimension to cut of each operand that has the result's `axis`, and the parameters that change."""
    result = node.output()
    is_last = axis == result.rank - 1

    def broadcast(*indices: int) -> dict[int, tuple[int, range]]:
        dims = {at: axis - result.rank + node.input(at).rank for at in indices if node.has_input(at)}
        return {at: (dim, part) for at, dim in dims.items() if dim >= 0 and node.input(at).dims[dim] != 1}

    if any(value.sizes is None for value in node.operands):
        raise UnsupportedError
    if node.op in _ELEMENTWISE:
        return broadcast(*range(len(node.inputs))), {}
    if node.op == "Transpose":
        return {0: (node.attrs.get("perm", range(result.rank)[::-1])[axis], part)}, {}
    if node.op == "Reshape" and is_last and node.input().dims[-1:] == result.dims[-1:]:
        return {0: (node.input().rank - 1, part)}, {"shape": [*result.dims[:-1], len(part)]}
    if node.op in ("Squeeze", "Unsqueeze") and is_last and node.input().dims[-1:] == result.dims[-1:] != (1,):
        return {0: (node.input().rank - 1, part)}, {}
    if node.op in _PRODUCTS and is_last and node.input(1).rank > 1:
        return {1: (node.input(1).rank - 1, part)} | broadcast(*_PRODUCTS[node.op]), {}
    if node.op == "DequantizeLinear":
        return {0: (axis, part)} | _scale_cuts(node, axis, part), {}
    if node.op == "Gemm" and is_last:
        return {1: (0 if node.attrs.get("transB") else 1, part)} | broadcast(2), {}
    if node.op == "MatMulNBits" and is_last and part.step == 1:
        rows = {at: evaluate(node.input(at).dims[0]) // node.attrs["N"] for at in (1, 2, 3, 5) if node.has_input(at)}
        return {at: (0, range(part.start * n, part.stop * n)) for at, n in rows.items()}, {"N": len(part)}
    raise UnsupportedError


def _scale_cuts(node: Node, axis: int, part: range) -> dict[int, tuple[int, range]]:
    """For DequantizeLinear's scale and zero point: one number, one for each index of an axis, or one for each block."""
    given, block = [index for index in (1, 2) if node.has_input(index)], node.attrs.get("block_size", 0)
    if not block:
        is_along = node.input(1).dims not in ((), (1,)) and node.axis(1) == axis
        return dict.fromkeys(given if is_along else (), (0, part))
    block = block if node.axis(1) == axis else 1
    if block > 1 and (part.step != 1 or part.start % block or part.stop % block):
        raise UnsupportedError
    return dict.fromkeys(given, (axis, range(part.start // block, part.stop // block, part.step)))
