"""Giving a float32 graph its results on a chip whose products, convolutions and pools take only float16.

Every other node keeps float32. A node that must be narrowed stays as it is where `Magnitudes` proves that its tensors
fit. Otherwise each row of its operand is divided by its own largest magnitude first, and the result multiplied by that.
A recurrent layer cannot be scaled, so the product of its input and weight is taken out of it.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from specc.ascend.chips.target import Target
from specc.ascend.legalise.kernels import can_keep
from specc.ascend.legalise.magnitudes import Magnitudes
from specc.ascend.legalise.products import Product, ProductOperand, by_sample, product_of
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.huawei import is_huawei
from specc.ir.intervals import CHOOSING
from specc.ir.schema import PRODUCTS, SPECC
from specc.passes.fold import remove_dead_nodes
from specc.passes.rewrite import Editor, is_empty, lengths, rewrite
from specc.source.constant import Constant, numpy_type

_HIGHEST = 2.0**15  # half of float16's range, which leaves room for rounding
_LOWEST = 2.0**-8  # in a tensor with no larger number, many would be subnormal
_LEAST_PEAK, _BEST_PEAK = 2.0**-4, 2.0**6  # of a row that is scaled
_LARGEST_BIAS = 64  # a larger addend would cost the sum its digits
_TINY = 1e-30  # the scale of a row of zeros

_WIDE = (TensorProto.FLOAT, TensorProto.BFLOAT16)  # the types that ATC narrows
_POOLS = ("AveragePool", "MaxPool")
# ATC fuses these into the product before them if they have constant operands, and would then keep its type too.
_FUSED = ("Add", "BatchNormalization", "Div", "Mul", "Sub")


def scale_into_float16(
    graph: Graph, spared: Collection[Node], target: Target, caches: Mapping[Value, Value] | None = None
) -> set[Node]:
    """Rewrites the graph and its branches, apart from the `spared` nodes. Returns the nodes that must keep float32."""
    kept = set[Node]()
    for body in (body for node in graph.nodes if node not in spared for body in node.subgraphs):
        kept |= scale_into_float16(body, spared, target)
    scaler = _Scaler(Magnitudes(graph, caches), spared, target)
    if rewrite(graph, scaler.project_input, {"": target.opset}):
        scaler = _Scaler(Magnitudes(graph, caches), spared, target)
    if rewrite(graph, scaler.rule, {"": target.opset}) and graph.parent is None:
        remove_dead_nodes(graph)
    nodes = [node for node in graph.nodes if node not in spared and node.domain != SPECC and not node.subgraphs]
    narrow = _with_neighbours(nodes, scaler.narrow)
    return kept | {node for node in nodes if node not in narrow and _wide([*node.operands, *node.results])}


def _with_neighbours(nodes: list[Node], narrow: set[Node]) -> set[Node]:
    """Adds the nodes that only choose among numbers which are in float16 already, or are about to be."""
    choosing, after, before = [node for node in nodes if node.op in CHOOSING], set(narrow), set(narrow)
    after.update(node for node in choosing if all(value.producer() in after for value in _wide(node.operands)))
    for node in reversed(choosing):
        readers = (reader for value in node.results for reader, _ in value.uses())
        is_inner = node.graph.parent is None and not any(value.is_graph_output() for value in node.results)
        if is_inner and node.op in ("Pad", "Reshape", "Transpose") and before.issuperset(readers):
            before.add(node)
    return after | before


def _wide(values: list[Value]) -> list[Value]:
    return [value for value in values if value.dtype in _WIDE]


class _Scaler:
    """`narrow` collects the nodes that are left to compute in float16."""

    def __init__(self, magnitudes: Magnitudes, spared: Collection[Node], target: Target) -> None:
        self._magnitudes, self._spared, self._target = magnitudes, spared, target
        self.narrow: set[Node] = set()

    def rule(self, emit: Editor, node: Node) -> str | None:
        if node in self._spared or node.domain or not _wide([*node.operands, *node.results]):
            return None
        is_scalable = node.op in PRODUCTS or node.op in _POOLS
        if not is_scalable or any(map(is_empty, node.operands)):
            self.narrow.update([node] if is_scalable or is_huawei(node) or not can_keep(node, self._target) else [])
            return None
        followers = [it for it, _ in node.output().uses() if it.op in _FUSED and _has_one_variable(it)]
        biases = [it for it in followers if it not in self._spared and self._is_bias(it)]
        is_fused_safely = node.op in _POOLS or biases == followers
        fits = all(map(self._fits, [*node.operands[:2], node.output()])) and all(map(self._is_small, node.operands[2:]))
        if is_fused_safely and fits:
            self.narrow.update([node, *biases])
            return None
        return self._pool(emit, node) if node.op in _POOLS else self._product(emit, node, product_of(node))

    def project_input(self, emit: Editor, node: Node) -> list[str] | None:
        """Gives a recurrent layer the product of its input and weight, which it then only selects from.

        The product is clipped to float16's range. Its gates have saturated long before that.
        """
        if node.op not in ("GRU", "LSTM") or node in self._spared or not _wide(node.operands[:1]):
            return None
        x, weight = node.operands[:2]
        (steps, rows, features), (directions, gates, _) = lengths(x), lengths(weight)
        reach = self._magnitudes.peak(x) * self._magnitudes.peak(weight) * features
        if can_keep(node, self._target) or is_empty(x) or (self._fits(x) and self._fits(weight) and reach <= _HIGHEST):
            return None
        width = directions * gates
        matrices = emit.reshape(x.name, [steps * rows, features]), emit.reshape(weight.name, [width, features])
        product = emit.op("Gemm", *matrices, transB=1)
        clipped = emit.op("Min", emit.op("Max", product, emit.like(x, -_HIGHEST)), emit.like(x, _HIGHEST))
        identity = np.eye(width, dtype=numpy_type(x.dtype)).reshape(directions, gates, width)
        selector = emit.weight(f"{weight.name}/identity", Constant.of(identity))
        return emit.again(node, emit.reshape(clipped, [steps, rows, width]), selector)

    def _fits(self, value: Value) -> bool:
        peak = self._magnitudes.peak(value)
        return peak == 0 or _LOWEST <= peak <= _HIGHEST

    def _is_small(self, addend: Value) -> bool:
        return self._fits(addend) and self._magnitudes.peak(addend) <= _LARGEST_BIAS

    def _is_bias(self, node: Node) -> bool:
        return node.op == "Add" and all(self._is_small(value) for value in node.operands if value.from_weights)

    def _pool(self, emit: Editor, node: Node) -> str:
        scaled, scale = _scaled_rows(emit, by_sample(node.input()), _BEST_PEAK)
        (pooled,) = emit.again(node, scaled)
        self.narrow.add(emit.added[-1])
        return emit.op("Mul", pooled, scale)

    def _product(self, emit: Editor, node: Node, product: Product) -> str:
        """One factor is scaled so that the result fits. The others are scaled only where they leave too little room."""
        last = next((factor for factor in product.factors if not factor.value.from_weights), product.factors[0])
        operands, scales = [factor.value.name for factor in product.factors], list[str]()
        root, multiplier = math.sqrt(product.terms), product.alpha
        room = _HIGHEST / (product.terms if len(operands) == 1 else root)
        for index, factor in (it for it in enumerate(product.factors) if it[1] is not last):
            length, peak = self._magnitudes.length(factor, product.terms), self._magnitudes.peak(factor.value)
            if self._fits(factor.value) and length * _LEAST_PEAK <= room:
                room /= length or 1
                continue
            if factor.value.from_weights and math.isfinite(peak):
                multiplier *= (power := 2.0 ** math.ceil(math.log2(peak)))
                operands[index] = _divided_weight(emit, factor.value, power)
            else:
                operands[index], scale = _scaled_rows(emit, factor, 1)
                scales.append(scale)
            room /= root
        index = next(index for index, factor in enumerate(product.factors) if factor is last)
        operands[index], scale = _scaled_rows(emit, last, min(2.0 ** math.floor(math.log2(room)), _BEST_PEAK))
        unit: dict[str, Any] = {"alpha": None, "beta": None} if node.op == "Gemm" else {}
        (result,) = emit.again(node, *operands, *[""] * bool(product.bias), **unit)
        self.narrow.add(emit.added[-1])
        for factor_scale in (scale if multiplier == 1 else emit.times(scale, last.value, multiplier), *scales):
            result = emit.op("Mul", result, factor_scale)
        return emit.op("Add", result, _addend(emit, node, product.bias, product.beta)) if product.bias else result


def _has_one_variable(node: Node) -> bool:
    return sum(not value.from_weights for value in node.operands) == 1


def _scaled_rows(emit: Editor, factor: ProductOperand, peak: float) -> tuple[str, str]:
    """Returns the factor with `peak` as each slice's largest magnitude, and what the result must be multiplied by."""
    value = factor.value
    largest = emit.op("Abs", value.name)
    largest = emit.op("ReduceMax", largest, axes=factor.axes, keepdims=1) if factor.axes else largest
    scale = emit.times(emit.op("Max", largest, emit.like(value, _TINY)), value, 1 / peak)
    shape = [1 if axis in factor.axes else length for axis, length in enumerate(lengths(value))]
    return emit.op("Div", value.name, scale), emit.reshape(scale, factor.shape, shape)


def _divided_weight(emit: Editor, value: Value, divisor: float) -> str:
    if value.constant is None:
        return emit.op("Div", value.name, emit.like(value, divisor))
    array = value.constant.array()
    return emit.weight(f"{value.name}/scaled", Constant.of((array.astype(float) / divisor).astype(array.dtype)))


def _addend(emit: Editor, node: Node, bias: Value, beta: float) -> str:
    """Returns the bias as it broadcasts to the product's result."""
    if node.op == "Gemm":
        return bias.name if beta == 1 else emit.times(bias.name, bias, beta)
    return emit.reshape(bias.name, [*lengths(bias), *[1] * (node.output().rank - 2)])
