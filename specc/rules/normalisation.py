"""Softmax and the norms. Rows pass through; over a split row, the ranks exchange its statistics."""

from collections.abc import Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.schema import CONTRIB
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.reduction import scaled_by_share
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, widened


def _row(node: Node, axes: Sequence[int]) -> tuple[list[str], str]:
    """The loops along a row, and the words of a statistic of each row."""
    return [f"d{axis}" for axis in axes], dims(node.input().rank, dict.fromkeys(axes, "1"))


def _softmax_axes(node: Node) -> Sequence[int]:
    """Before opset 13, everything from the axis on is one row."""
    return [node.axis(-1)] if node.opset >= 13 else range(node.axis(1), node.input().rank)


@rule_for("LogSoftmax Softmax")
def softmax(node: Node) -> Rule:
    axes, dtype = _softmax_axes(node), widened(node.input().dtype)
    row, statistic = _row(node, axes)

    def localise(local: Local) -> str | Sequence[str]:
        if not local.is_split(*row):
            return local.again()
        emit = local.emit
        peak = local.exchange(0, emit.op("ReduceMax", local.input(), axes=axes))
        shifted = emit.op("Sub", local.input(), peak)
        powers = emit.op("Exp", shifted)
        total = local.exchange(1, emit.op("ReduceSum", powers, axes=axes))
        if local.node.op == "Softmax":
            return emit.op("Div", powers, total)
        return emit.op("Sub", shifted, emit.op("Log", total))

    exchanges = [(statistic, dtype, "max"), (statistic, dtype, "sum")]
    return loops(node, "... -> ...", shared=row, exchanges=exchanges, localise=localise, in_float32=True)


@rule_for("Hardmax")
def hardmax(node: Node) -> Rule:
    return loops(node, "... -> ...", whole=_row(node, _softmax_axes(node))[0])


@rule_for("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(node: Node) -> Rule:
    axes, dtype = range(node.axis(-1), node.input().rank), node.input().dtype
    row, statistic = _row(node, axes)
    equation = f"..., ..., ... -> ..., {statistic}, {statistic}"
    if len(node.results) > 1 or node.input(1).dtype != dtype:
        return loops(node, equation, broadcast=True, whole=row)
    wide = widened(dtype)
    is_centred, epsilon = node.op == "LayerNormalization", node.parameter("epsilon", 1e-5)

    def localise(local: Local) -> str | Sequence[str]:
        if not local.is_split(*row):
            return local.again()
        emit = local.emit

        def mean(index: int, tensor: str) -> str:
            return local.exchange(index, scaled_by_share(local, emit.op("ReduceMean", tensor, axes=axes), row))

        x = local.input()
        x = emit.op("Sub", x, mean(1, x)) if is_centred else x
        deviation = emit.op("Sqrt", emit.op("Add", mean(0, emit.op("Mul", x, x)), emit.constant(epsilon, wide)))
        y = emit.op("Mul", emit.op("Div", x, deviation), local.input(1))
        return emit.op("Add", y, local.input(2)) if local.node.has_input(2) else y

    exchanges = [(statistic, wide, "sum")] * (1 + is_centred)
    return loops(node, equation, broadcast=True, shared=row, exchanges=exchanges, localise=localise, in_float32=True)


@rule_for("SkipLayerNormalization SkipSimplifiedLayerNormalization", CONTRIB)
def skip_layer_norm(node: Node) -> Rule:
    return loops(node, "... _, ... _, _, _, _ -> ... _, ... 1, ... 1, ... _", broadcast=True)


@rule_for("GatedRMSNorm", CONTRIB)
def gated_rms_norm(node: Node) -> Rule:
    """Each group of features, as many as the scale has, stays whole."""
    return loops(node, "... h*c, c, ... h*c -> ... h*c", whole=["c"])


@rule_for("BatchNormalization")
def batch_norm(node: Node) -> Rule:
    """In training, the ranks that split the batch or the image exchange each channel's statistics."""
    axes = [axis for axis in range(node.input().rank) if axis != 1]
    (batch, statistic), wide = _row(node, axes), widened(node.input().dtype)
    equation = "{0}, d1, d1, d1, d1 -> {0}, d1, d1, d1, d1".format(dims(node.input().rank))
    if not node.parameter("training_mode") or len({value.dtype for value in node.operands}) > 1:
        return loops(node, equation, whole=batch if node.parameter("training_mode") or len(node.results) > 1 else ())

    def localise(local: Local) -> Sequence[str]:
        if not local.is_split(*batch):
            return local.again()
        emit, momentum = local.emit, local.node.parameter("momentum", 0.9)

        def mean(index: int, tensor: str) -> str:
            return local.exchange(index, scaled_by_share(local, emit.op("ReduceMean", tensor, axes=axes), batch))

        def running(index: int, found: str) -> str:
            terms = (local.input(index), momentum), (emit.reshape(found, [local.size("d1")]), 1 - momentum)
            return emit.op("Add", *(emit.op("Mul", term, emit.constant(share, wide)) for term, share in terms))

        centred = emit.op("Sub", local.input(), centre := mean(0, local.input()))
        variance = mean(1, emit.op("Mul", centred, centred))
        deviation = emit.op(
            "Sqrt", emit.op("Add", variance, emit.constant(local.node.parameter("epsilon", 1e-5), wide))
        )
        scale, bias = (emit.reshape(local.input(it), [local.size("d1"), *[1] * len(axes[1:])]) for it in (1, 2))
        y = emit.op("Add", emit.op("Mul", centred, emit.op("Div", scale, deviation)), bias)
        return [y, running(3, centre), running(4, variance)]

    exchanges = [(statistic, wide, "sum")] * 2
    return loops(node, equation, shared=batch, exchanges=exchanges, localise=localise, in_float32=True)


@rule_for("InstanceNormalization")
def instance_norm(node: Node) -> Rule:
    return loops(node, "..., d1, d1 -> ...", whole=leading(node.input().rank)[2:])


@rule_for("GroupNormalization")
def group_norm(node: Node) -> Rule:
    words, scale = "n g*c" + " _" * (node.input().rank - 2), "g*c" if node.opset >= 21 else "g"
    return loops(
        node,
        f"{words}, {scale}, {scale} -> {words}",
        sizes={"g": node.parameter("num_groups")},
        whole=["c"],
        localise=lambda local: local.again(num_groups=local.size("g")),
    )


@rule_for("LRN LpNormalization MeanVarianceNormalization")
def over_whole_axes(node: Node) -> Rule:
    if not (rank := node.input().rank):
        raise UnsupportedError
    axes = {"LRN": [1], "LpNormalization": [node.axis(-1)]}.get(node.op) or node.parameter("axes", [0, 2, 3])
    return loops(node, "... -> ...", whole=[f"d{axis % rank}" for axis in axes or range(rank)])
