"""The classification losses. Samples pass through, and the ranks add up their totals; the classes stay whole."""

from collections.abc import Sequence

from specc.ir.graph import Node
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, widened


@rule_for("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def classification(node: Node) -> Rule:
    samples, mode, dtype = leading(node.input(1).rank), node.parameter("reduction", "mean"), node.input().dtype
    scores, labels = " ".join([*samples[:1], "c", *samples[1:]]), " ".join(samples)
    equation = f"{scores}, {labels}, c -> {labels if mode == 'none' else ''}, {scores}"
    if mode == "none":
        return loops(node, equation, whole=["c"], matrix=scores.split())

    def localise(local: Local) -> Sequence[str]:
        emit, (total, *rest) = local.emit, local.again(reduction="sum")
        total = local.exchange(0, total)
        if mode == "sum":
            return [total, *rest]
        # With every score at -1, the likelihood loss adds up the weights of the samples that count.
        weight = emit.op(
            "NegativeLogLikelihoodLoss",
            emit.filled(-1, local.dtype(), local.operand_shape()),
            *(local.input(index) for index in (1, 2) if local.node.has_input(index)),
            reduction="sum",
            ignore_index=local.node.parameter("ignore_index"),
        )
        return [emit.op("Div", total, local.exchange(1, weight)), *rest]

    return loops(
        node,
        equation,
        free=samples,
        whole=["c"],
        exchanges=[("", widened(dtype), "sum")] * (2 if mode == "mean" else 1),
        matrix=scores.split(),
        localise=localise,
        in_float32=True,
    )
