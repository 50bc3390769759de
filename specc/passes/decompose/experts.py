"""onnxruntime's mixtures of experts as plain operators with static shapes.

A few tokens gather their experts' weights. More tokens go through every expert, which reads each weight once.
"""

import math

import numpy as np
from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.routing import ROUTER_WEIGHTS, has_plain_integers, route
from specc.ir.schema import CONTRIB
from specc.passes.decompose.codes import QuantisedBlocks, QuantisedRows, array_of, codes_of
from specc.passes.decompose.fused import gelu
from specc.passes.decompose.registry import decomposition, refuse_extras
from specc.passes.rewrite import Editor, lengths, optional_name

# For each layer, the positions of its weights, its bias, its scales and its zero points.
_LAYERS: dict[str, list[tuple[int, ...]]] = {
    "MoE": [(2, 3), (4, 5), (6, 7)],
    "QMoE": [(2, 4, 3, 11), (5, 7, 6, 12), (8, 10, 9, 13)],
}


@decomposition("MoE", "QMoE", domain=CONTRIB)
def _experts(emit: Editor, node: Node) -> str:
    extras = ["use_sparse_mixer", "swiglu_limit_after_activation", "weights_prepacked"]
    refuse_extras(node, inputs=range(ROUTER_WEIGHTS + 1, len(node.inputs)), attributes=extras)
    x, (tokens, experts), k = node.input(), lengths(node.input(1)), node.attrs.get("k", 1)
    width, given = lengths(x)[-1], optional_name(node, ROUTER_WEIGHTS)
    chosen, shares = route(emit, node, node.input(1).name, given, x.dtype)
    if tokens * k < experts:
        rows = QuantisedRows(emit.reshape(chosen, [tokens * k]), [tokens * k])
        copies = emit.op("Expand", emit.reshape(x.name, [tokens, 1, width]), shape=[tokens, k, width])
        results = _feed_forward(emit, node, emit.reshape(copies, [tokens * k, width, 1]), width, rows)
        weighted = emit.op("Mul", emit.reshape(results, [tokens, k, width]), emit.reshape(shares, [tokens, k, 1]))
        return emit.reshape(emit.op("ReduceSum", weighted, axes=[1], keepdims=0), x.dims)
    results = _feed_forward(emit, node, emit.transpose(emit.reshape(x.name, [tokens, width]), (1, 0)), width, None)
    is_chosen = emit.op("Equal", chosen, emit.constant(np.arange(experts).reshape(-1, 1, 1), TensorProto.INT64))
    spread = emit.op("ReduceSum", emit.op("Where", is_chosen, shares, emit.like(x, 0)), axes=[2], keepdims=0)
    spread = emit.reshape(spread, [experts, 1, tokens])
    # An expert may overflow on a token that is not its own.
    weighted = emit.op("Where", emit.op("Equal", spread, emit.like(x, 0)), spread, emit.op("Mul", results, spread))
    return emit.reshape(emit.transpose(emit.op("ReduceSum", weighted, axes=[0], keepdims=0), (1, 0)), x.dims)


def _feed_forward(emit: Editor, node: Node, columns: str, width: int, rows: QuantisedRows | None) -> str:
    """Tokens are columns, so that the weights are read as they are stored: [experts, out, in]."""
    first, second, third = _LAYERS[node.op]
    hidden, gate = lengths(node.input(first[0]))[1], _layer(emit, node, first, columns, width, rows)
    up = _layer(emit, node, third, columns, width, rows) if node.has_input(third[0]) else ""
    if (activation := node.attrs.get("activation_type", "relu")) != "swiglu":
        gate = _activated(emit, node, activation, gate)
        return _layer(emit, node, second, emit.op("Mul", gate, up) if up else gate, hidden, rows)
    if not up:
        hidden //= 2
        is_joined = node.attrs.get("swiglu_fusion") == 2
        places = np.arange(2 * hidden).reshape(2, -1) if is_joined else np.arange(2 * hidden).reshape(-1, 2).T
        gate, up = (emit.op("Gather", gate, emit.constant(half), axis=1) for half in places)
    like = node.input()
    if math.isfinite(limit := node.attrs.get("swiglu_limit", math.inf)):
        gate = emit.op("Min", gate, emit.like(like, limit))
        up = emit.op("Clip", up, emit.like(like, -limit), emit.like(like, limit))
    gate = emit.op("Mul", gate, emit.op("Sigmoid", emit.times(gate, like, node.attrs.get("activation_alpha", 1.0))))
    up = emit.op("Add", up, emit.like(like, node.attrs.get("activation_beta", 0.0)))
    return _layer(emit, node, second, emit.op("Mul", gate, up), hidden, rows)


def _activated(emit: Editor, node: Node, activation: str, x: str) -> str:
    if activation == "silu":
        return emit.op("Mul", x, emit.op("Sigmoid", x))
    if activation == "gelu":
        return gelu(emit, x, node.input(), by_tanh=True)
    if activation not in ("relu", "identity"):
        raise UnsupportedError(f"cannot be decomposed, as its activation is {activation}")
    return emit.op("Relu", x) if activation == "relu" else x


def _layer(
    emit: Editor, node: Node, operands: tuple[int, ...], columns: str, taken: int, rows: QuantisedRows | None
) -> str:
    def picked(index: int) -> str:
        return emit.op("Gather", node.input(index).name, rows.name, axis=0) if rows else node.input(index).name

    experts, made, stored = lengths(node.input(operands[0]))
    bits = node.attrs.get("expert_weight_bits", 4)
    if stored * (8 // bits if node.op == "QMoE" else 1) != taken:
        raise UnsupportedError("cannot be decomposed, as its weights are in an older order")
    weights = (
        picked(operands[0])
        if node.op == "MoE"
        else _blocks(node, operands, bits).floats(emit, node.input().dtype, rows)
    )
    total = emit.op("MatMul", weights, columns)
    if not node.has_input(operands[1]):
        return total
    return emit.op("Add", total, emit.reshape(picked(operands[1]), [*(rows.shape if rows else [experts]), made, 1]))


def _blocks(node: Node, operands: tuple[int, ...], bits: int) -> QuantisedBlocks:
    weights, _, scales, zeros = operands
    if not has_plain_integers(node):
        raise UnsupportedError("cannot be decomposed, as its weights are not plain integers", "export it for the CPU")
    codes = codes_of(node.input(weights), bits)
    factors = array_of(node.input(scales)).reshape(*codes.shape[:2], -1)
    points = codes_of(node.input(zeros), bits) if node.has_input(zeros) else 2 ** (bits - 1)
    if not isinstance(points, int) and points.ndim == 2:
        points = points[:, : codes.shape[1], None]
    return QuantisedBlocks(codes, bits, codes.shape[2] // factors.shape[2], factors, points)
