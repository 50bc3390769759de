"""Gradients of reductions, and of the losses that end in one."""

from collections.abc import Callable

from onnx import TensorProto

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.ir.builder import Builder
from specc.ir.graph import Node
from specc.layout.size import product
from specc.rules.reduction import reduced_axes

# Here `g` and `y` have kept the reduced dimensions.
_SLOPES: dict[str, Callable[[Term, Term, Term], Term]] = {
    "ReduceL1": lambda g, x, y: g * x.op("Sign"),
    "ReduceL2": lambda g, x, y: g / y.where(y > 0, 1) * x,
    "ReduceLogSumExp": lambda g, x, y: g * (x - y).op("Exp"),
    "ReduceSumSquare": lambda g, x, y: g * 2 * x,
}


def _kept(at: GradientContext, result: Term) -> Term:
    return result if at.node.parameter("keepdims", 1) else result.unsqueeze(reduced_axes(at.node))


@gradient_of(" ".join(_SLOPES))
def smooth(at: GradientContext) -> Term:
    return _SLOPES[at.node.op](_kept(at, at.g), at.x, _kept(at, at.y))


@gradient_of("ReduceSum")
def total(at: GradientContext) -> Term:
    return _kept(at, at.g).op("Expand", shape=at.shape)


@gradient_of("GlobalAveragePool ReduceMean")
def mean(at: GradientContext) -> Term:
    count = at.g.size(product(at.shape[axis] for axis in reduced_axes(at.node)))
    return (_kept(at, at.g) / count).op("Expand", shape=at.shape)


@gradient_of("GlobalMaxPool ReduceMax ReduceMin")
def extreme(at: GradientContext) -> Term:
    """Elements that tie share the gradient."""
    hits = at.x.constant(1).where(at.x.op("Equal", _kept(at, at.y)))
    return hits * (_kept(at, at.g) / hits.sum(reduced_axes(at.node)))


@gradient_of("ReduceProd")
def prod(at: GradientContext) -> Term:
    """The product of the others, which a zero among them must not turn into 0/0."""
    axes, is_other = reduced_axes(at.node), at.x.op("Abs") > 0
    safe, zeros = at.x.where(is_other, 1), at.x.constant(0).where(is_other, 1)
    others = (safe.op("ReduceProd", axes=axes) if axes else safe) / safe
    return _kept(at, at.g) * others.where(zeros.sum(axes).op("Equal", zeros))


@gradient_of("CumSum")
def cumulative_sum(at: GradientContext) -> Term:
    reverse = 1 - at.node.parameter("reverse", 0)
    return at.g.op("CumSum", at.input(1), exclusive=at.node.parameter("exclusive"), reverse=reverse)


def label_weights(emit: Builder, node: Node) -> tuple[Term, Term]:
    """Returns a classification loss's labels, with 0 for those that it ignores, and the weight of each."""
    labels = Term(emit, node.input(1).name, node.input(1).dtype).cast(TensorProto.INT64)
    weights = Term(emit, node.input().name, node.input().dtype).filled(1, node.input(1).dims)
    if (ignored := node.parameter("ignore_index")) is not None:
        counts = labels.op("Equal", ignored).op("Not")
        labels, weights = labels.where(counts), weights.where(counts)
    if node.has_input(2):
        weights = weights * weights.named(node.input(2).name).op("Gather", labels)
    return labels, weights


@gradient_of("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def classification(at: GradientContext) -> Term:
    node, (labels, weights) = at.node, label_weights(at.emit, at.node)
    if node.parameter("reduction", "mean") == "mean":
        weights = weights / weights.sum(range(len(at.shape) - 1))
    scale = (at.g * weights).unsqueeze([1])
    picked = at.x.filled(0, at.shape).op("ScatterElements", labels.unsqueeze([1]), scale, axis=1, reduction="add")
    return -picked if node.op == "NegativeLogLikelihoodLoss" else at.x.op("Softmax", axis=1) * scale - picked
