"""ArgMax, TopK and running sums. Over a split axis, each rank gives its candidates or its total to the others.

Blocks are gathered in order, so the second round keeps ONNX's rule for ties.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from specc.ir.graph import FLOATS, Node
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, widened


@rule_for("ArgMax ArgMin")
def arg_extreme(node: Node) -> Rule:
    axis, rank, keepdims = node.axis(), node.input().rank, node.parameter("keepdims", 1)
    searched, one = f"d{axis}", dims(rank, {axis: "1"})

    def localise(local: Local) -> str | Sequence[str]:
        if not local.is_split(searched):
            return local.again()
        emit, place = local.emit, _place_in_block(local, axis)
        best = local.exchange(0, emit.op("GatherElements", local.input(), place, axis=axis))
        places = local.exchange(1, emit.op("Add", place, local.offset(searched)))
        winner = emit.op("GatherElements", places, local.again(best, keepdims=1)[0], axis=axis)
        return winner if keepdims else emit.op("Squeeze", winner, axes=[axis])

    return loops(
        node,
        f"... -> {one if keepdims else dims(rank, {axis: ''})}",
        shared=[searched] if node.opset >= 11 else (),  # for GatherElements
        in_blocks=[searched],
        exchanges=[(one, node.input().dtype, axis), (one, TensorProto.INT64, axis)],
        matrix=leading(rank),
        localise=localise,
    )


def _place_in_block(local: Local, axis: int) -> str:
    """Runs ArgMax or ArgMin on this rank's block as if the search had come through the blocks before it.

    onnxruntime keeps a NaN that it starts with, and passes over any other. So a later block starts with an infinity
    that loses to every number. Where nothing beats that, the block's first element stands for it, and loses again.
    """
    emit, x = local.emit, local.input()
    if local.dtype() not in FLOATS:
        return local.again(keepdims=1)[0]
    worst = emit.constant(np.inf if local.node.op == "ArgMin" else -np.inf, local.dtype())
    start = emit.op("Where", local.is_first(f"d{axis}"), emit.op("Slice", x, starts=[0], ends=[1], axes=[axis]), worst)
    (place,) = local.again(emit.op("Concat", start, x, axis=axis), keepdims=1)
    return emit.op("Where", emit.op("Equal", place, emit.scalar(0)), place, emit.op("Sub", place, emit.scalar(1)))


@rule_for("TopK")
def top_k(node: Node) -> Rule:
    axis, rank = node.axis(-1), node.input().rank
    searched, picked, k = f"d{axis}", dims(rank, {axis: "_"}), node.output().dims[axis]
    equation = f"..., - -> {picked}, {picked}"
    if not isinstance(k, int) or not k or not node.parameter("sorted", 1) or node.opset < 11 or None in node.writes:
        return loops(node, equation, matrix=leading(rank))

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split(searched):
            return local.again()
        values, places = local.again()
        values, winners = local.again(local.exchange(0, values))
        places = local.exchange(1, local.emit.op("Add", places, local.offset(searched)))
        return values, local.emit.op("GatherElements", places, winners, axis=axis)

    candidates = dims(rank, {axis: str(k)})
    return loops(
        node,
        equation,
        shared=[searched],
        in_blocks=[searched],
        least={searched: k},
        exchanges=[(candidates, node.input().dtype, axis), (candidates, TensorProto.INT64, axis)],
        matrix=leading(rank),
        localise=localise,
    )


@rule_for("CumSum")
def running_sum(node: Node) -> Rule:
    axis, rank = node.axis(), node.input().rank
    summed = f"d{axis}"

    def localise(local: Local) -> str | Sequence[str]:
        if not local.is_split(summed):
            return local.again()
        emit = local.emit
        # Not ReduceSum, which in onnxruntime rounds large integers.
        total = emit.op("Gather", local.again(exclusive=0, reverse=0)[0], emit.sizes([-1]), axis=axis)
        totals = local.exchange(0, total)
        before = emit.op("Gather", local.again(totals, exclusive=1)[0], local.block(summed), axis=axis)
        return emit.op("Add", local.again()[0], before)

    exchanges = [(dims(rank, {axis: "1"}), widened(node.input().dtype), axis)]
    return loops(
        node,
        "..., - -> ...",
        shared=[summed],
        in_blocks=[summed],
        exchanges=exchanges,
        localise=localise,
        in_float32=True,
    )


@rule_for("CumProd LogCumSumExp")
def other_scan(node: Node) -> Rule:
    return loops(node, "..., - -> ...", whole=[f"d{node.axis()}"])
