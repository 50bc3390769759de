"""Reductions. Over a split axis they leave a partial result, or exchange one statistic and finish."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from specc.ir.graph import FLOATS, Node
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, widened


def reduced_axes(node: Node) -> list[int]:
    rank = node.input().rank
    if node.op.startswith("Global"):
        return list(range(2, rank))
    axes = node.parameter("axes") or (() if node.parameter("noop_with_empty_axes") else range(rank))
    return sorted({axis % rank for axis in axes})


def _describe(node: Node) -> tuple[str, list[str], list[str]]:
    """The equation, the reduced loops, and all loops."""
    names, axes = leading(node.input().rank), reduced_axes(node)
    result = dims(len(names), dict.fromkeys(axes, "1" if node.parameter("keepdims", 1) else ""))
    return f"{' '.join(names)}, - -> {result}", [names[axis] for axis in axes], names


def scaled_by_share(local: Local, mean: str, loops_: Sequence[str]) -> str:
    """A mean of this rank's part, weighted so that the ranks' results add up to the mean of the whole."""
    share = local.share(*loops_)
    return mean if share == 1 else local.emit.op("Mul", mean, local.emit.constant(float(share), local.dtype()))


@rule_for("ReduceL1 ReduceProd ReduceSum ReduceSumSquare")
def sum_or_product(node: Node) -> Rule:
    """onnxruntime totals integers in float64 and saturates, so their reduced axes are split only by an annotation."""
    equation, reduced, names = _describe(node)
    described = partial(loops, node, equation, reduced=reduced, matrix=names)
    how = "prod" if node.op == "ReduceProd" else "sum"
    if node.input().dtype in FLOATS:
        return described(reduction=how, linear=((0,),) if node.op == "ReduceSum" else (), in_float32=True)

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split(*reduced):
            return local.again()
        return local.again(local.emit.cast(local.input(), local.dtype(), TensorProto.DOUBLE))

    return described(reduction=how, localise=localise, in_float64=True)


@rule_for("GlobalMaxPool ReduceMax ReduceMin")
def extreme(node: Node) -> Rule:
    """Over a split axis, a NaN is the result if it is the first element of the whole, and is otherwise passed over."""
    equation, reduced, names = _describe(node)
    axes, dtype = reduced_axes(node), node.input().dtype
    how, beats, worst = ("min", "Less", np.inf) if node.op == "ReduceMin" else ("max", "Greater", -np.inf)

    def localise(local: Local) -> str | Sequence[str]:
        if not local.is_split(*reduced) or dtype not in FLOATS:
            return local.again()
        emit, x, neutral = local.emit, local.input(), local.emit.constant(worst, dtype)
        (best,) = local.again(emit.op("Where", emit.op(beats, x, neutral), x, neutral))
        (first,) = local.again(emit.op("Slice", x, starts=[0] * len(axes), ends=[1] * len(axes), axes=axes))
        return emit.op(how.title(), best, emit.op("Where", local.is_first(*reduced), first, neutral))

    return loops(node, equation, reduced=reduced, reduction=how, matrix=names, localise=localise)


@rule_for("GlobalAveragePool ReduceMean")
def mean(node: Node) -> Rule:
    equation, reduced, names = _describe(node)
    if node.input().dtype not in FLOATS:
        return loops(node, equation, matrix=names)  # each part's mean would be rounded

    def localise(local: Local) -> str:
        return scaled_by_share(local, local.again()[0], reduced)

    return loops(
        node,
        equation,
        reduced=reduced,
        reduction="sum",
        is_mean=True,
        linear=((0,),),
        matrix=names,
        localise=localise,
        in_float32=True,
    )


@rule_for("ReduceL2 ReduceLogSum")
def function_of_sum(node: Node) -> Rule:
    equation, reduced, names = _describe(node)
    add, finish = ("ReduceSumSquare", "Sqrt") if node.op == "ReduceL2" else ("ReduceSum", "Log")
    axes, keepdims, dtype = reduced_axes(node), node.parameter("keepdims", 1), node.input().dtype

    def localise(local: Local) -> str | Sequence[str]:
        if not local.is_split(*reduced):
            return local.again()
        total = local.emit.op(add, local.input(), axes=axes, keepdims=keepdims)
        return local.emit.op(finish, local.exchange(0, total))

    exchanges = [(equation.split("->")[1], widened(dtype), "sum")]
    shared = reduced if dtype in FLOATS else ()
    return loops(node, equation, shared=shared, exchanges=exchanges, matrix=names, localise=localise, in_float32=True)


@rule_for("ReduceLogSumExp")
def log_sum_exp(node: Node) -> Rule:
    """The result for the whole is the same function of the results for the parts."""
    equation, reduced, names = _describe(node)
    axes, dtype = reduced_axes(node), node.input().dtype
    if dtype not in FLOATS or not axes:
        return loops(node, equation, matrix=names)

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split(*reduced):
            return local.again()
        return local.again(local.exchange(0, local.again(keepdims=1)[0]))

    exchanges = [(dims(len(names), dict.fromkeys(axes, "1")), widened(dtype), axes[0])]
    return loops(node, equation, shared=reduced, exchanges=exchanges, matrix=names, localise=localise, in_float32=True)


@rule_for("GlobalLpPool")
def over_whole_axes(node: Node) -> Rule:
    equation, _, names = _describe(node)
    return loops(node, equation, matrix=names)
