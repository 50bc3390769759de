"""Gradients of Softmax and the norms."""

from collections.abc import Sequence

from onnx import TensorProto

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.ir.graph import Node, Value
from specc.layout.size import Shape, divide, product


@gradient_of("Softmax")
def softmax(at: GradientContext) -> Term:
    y = at.y.named(safe.name) if (safe := safe_softmax(at.node)) else at.y
    return y * (at.g - (at.g * y).sum([at.node.axis(-1)]))


def safe_softmax(node: Node | None) -> Value | None:
    """The result of `Where(IsNaN(y), 0, y)`, if only that reads a Softmax, as in PyTorch's attention.

    The two are differentiated as one, so that a row which is all masked has a gradient of 0 and not NaN.
    """
    if node is None or node.op != "Softmax" or (node.graph and node.output() in node.graph.outputs):
        return None
    readers = {use.node.op: use.node for use in node.output().uses()}
    if len(node.output().uses()) != 2 or readers.keys() != {"IsNaN", "Where"}:
        return None
    condition, zero, kept = (where := readers["Where"]).operands
    is_zero = zero.known is not None and zero.known.shape == () and zero.known == 0
    return where.output() if is_zero and condition.producer() is readers["IsNaN"] and kept is node.output() else None


@gradient_of("LogSoftmax")
def log_softmax(at: GradientContext) -> Term:
    return at.g - at.y.op("Exp") * at.g.sum([at.node.axis(-1)])


class _Norm:
    """`x` normalised over `axes`, with its statistics in at least 32 bits."""

    def __init__(self, at: GradientContext, x: Term, axes: Sequence[int], is_centred: bool = True) -> None:
        self.axes, self.is_centred, self.dtype = axes, is_centred, x.dtype
        x = x if x.dtype == TensorProto.DOUBLE else x.cast(TensorProto.FLOAT)
        x = x - x.mean(axes) if is_centred else x
        self._deviation = ((x * x).mean(axes) + at.number("epsilon", 1e-5)).op("Sqrt")
        self._normal = x / self._deviation

    @property
    def result(self) -> Term:
        return self._normal.cast(self.dtype)

    def gradient(self, g: Term) -> Term:
        g = g.cast(self._normal.dtype)
        along = self._normal * (g * self._normal).mean(self.axes)
        return (((g - g.mean(self.axes) if self.is_centred else g) - along) / self._deviation).cast(self.dtype)


@gradient_of("LayerNormalization RMSNormalization", operands=None)
def layer_norm(at: GradientContext) -> Term:
    if at.index == 2:
        return at.unbroadcast(at.g)
    axes = range(at.node.axis(-1), at.node.input().rank)
    norm = _Norm(at, at.input(0), axes, is_centred=at.node.op == "LayerNormalization")
    return norm.gradient(at.g * at.input(1)) if at.index == 0 else at.unbroadcast(at.g * norm.result.cast(at.g.dtype))


def _per_channel(at: GradientContext, index: int) -> Term:
    return at.input(index).cast(at.y.dtype).unsqueeze(range(1, at.node.input().rank - 1))


def _over_channel(at: GradientContext, gradient: Term) -> Term:
    return gradient.sum([0, *range(2, at.node.input().rank)], keep=False).cast(at.x.dtype)


@gradient_of("BatchNormalization InstanceNormalization", operands=(0, 1, 2))
def channel_norm(at: GradientContext) -> Term:
    x, image = at.input(0), range(2, at.node.input().rank)
    if at.index == 2:
        return _over_channel(at, at.g)
    if at.node.op == "BatchNormalization" and not at.node.parameter("training_mode"):
        g = at.g / (_per_channel(at, 4) + at.number("epsilon", 1e-5)).op("Sqrt")
        return g * _per_channel(at, 1) if at.index == 0 else _over_channel(at, g * (x - _per_channel(at, 3)))
    norm = _Norm(at, x, [0, *image] if at.node.op == "BatchNormalization" else image)
    return norm.gradient(at.g * _per_channel(at, 1)) if at.index == 0 else _over_channel(at, at.g * norm.result)


@gradient_of("GroupNormalization", operands=None)
def group_norm(at: GradientContext) -> Term:
    """Before opset 21, the scale and bias have one element for each group."""
    shape, groups = at.node.input().dims, at.node.parameter("num_groups")
    grouped: Shape = (shape[0], groups, divide(shape[1], groups), product(shape[2:]))
    scales = (groups, grouped[2] if at.node.opset >= 21 else 1, 1)
    g = at.g.reshape(grouped)
    if at.index == 2:
        return at.unbroadcast(g, grouped, scales).reshape(at.shape)
    norm = _Norm(at, at.input(0).reshape(grouped), [2, 3])
    if at.index == 1:
        return at.unbroadcast(g * norm.result, grouped, scales).reshape(at.shape)
    return norm.gradient(g * at.input(1).reshape(scales)).reshape(shape)


@gradient_of("LpNormalization")
def lp_norm(at: GradientContext) -> Term:
    axes, slope = [at.node.axis(-1)], at.y if at.node.parameter("p", 2) == 2 else at.y.op("Sign")
    norm = (at.x * slope).sum(axes)
    return ((at.g - slope * (at.g * at.y).sum(axes)) / norm).where(norm > 0)
