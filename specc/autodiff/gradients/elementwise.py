"""Gradients of the elementwise operators."""

import math
from collections.abc import Callable

from onnx import TensorProto

from specc.autodiff.gradients.normalisation import safe_softmax
from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.ir.graph import Value

_UNARY: dict[str, Callable[[Term, Term, Term], Term]] = {
    "Abs": lambda g, x, y: g * x.op("Sign"),
    "Acos": lambda g, x, y: -g / (1 - x * x).op("Sqrt"),
    "Asin": lambda g, x, y: g / (1 - x * x).op("Sqrt"),
    "Atan": lambda g, x, y: g / (1 + x * x),
    "Cos": lambda g, x, y: -g * x.op("Sin"),
    "Cosh": lambda g, x, y: g * x.op("Sinh"),
    "Erf": lambda g, x, y: g * (-(x * x)).op("Exp") * (2 / math.sqrt(math.pi)),
    "Exp": lambda g, x, y: g * y,
    "HardSwish": lambda g, x, y: (g * (x / 3 + 0.5)).where(x < 3, g).where(x > -3),
    "Identity": lambda g, x, y: g,
    "Log": lambda g, x, y: g / x,
    "Neg": lambda g, x, y: -g,
    "Reciprocal": lambda g, x, y: -g * y * y,
    "Relu": lambda g, x, y: g.where(y > 0),
    "Sigmoid": lambda g, x, y: g * y * (1 - y),
    "Sin": lambda g, x, y: g * x.op("Cos"),
    "Sinh": lambda g, x, y: g * x.op("Cosh"),
    "Softplus": lambda g, x, y: g * x.op("Sigmoid"),
    "Softsign": lambda g, x, y: g * (1 - y.op("Abs")) * (1 - y.op("Abs")),
    "Sqrt": lambda g, x, y: g / (y * 2),
    "Tan": lambda g, x, y: g * (1 + y * y),
    "Tanh": lambda g, x, y: g * (1 - y * y),
}


@gradient_of(" ".join(_UNARY))
def unary(at: GradientContext) -> Term:
    return _UNARY[at.node.op](at.g, at.x, at.y)


@gradient_of("Cast CastLike", operands=None)
def cast(at: GradientContext) -> Term | None:
    return at.g.cast(at.x.dtype) if at.index == 0 else None


@gradient_of("LeakyRelu")
def leaky_relu(at: GradientContext) -> Term:
    return at.g.where(at.x > 0, at.g * at.number("alpha", 0.01))


@gradient_of("PRelu", operands=None)
def prelu(at: GradientContext) -> Term:
    x, slope = at.input(0), at.input(1)
    return at.g.where(x > 0, at.g * slope) if at.index == 0 else at.unbroadcast((at.g * x).where(x < 0))


@gradient_of("Elu")
def elu(at: GradientContext) -> Term:
    return at.g.where(at.x > 0, at.g * (at.y + at.number("alpha", 1.0)))


@gradient_of("HardSigmoid")
def hard_sigmoid(at: GradientContext) -> Term:
    return (at.g * at.number("alpha", 0.2)).where(at.y > 0).where(at.y < 1)


@gradient_of("Swish")
def swish(at: GradientContext) -> Term:
    alpha = at.number("alpha", 1.0)
    gate = (at.x * alpha).op("Sigmoid")
    return at.g * (gate + at.y * alpha * (1 - gate))


@gradient_of("Mish")
def mish(at: GradientContext) -> Term:
    gate = at.x.op("Softplus").op("Tanh")
    return at.g * (gate + at.x * at.x.op("Sigmoid") * (1 - gate * gate))


@gradient_of("Gelu")
def gelu(at: GradientContext) -> Term:
    """Gelu is `x * (1 + step) / 2`, and `rise` is `x` times the slope of `step`.

    Constant factors are gathered, since each is a pass over memory. onnxruntime folds that of `g` into its product.
    """
    x, scale, cubic = at.x, math.sqrt(2 / math.pi), 0.044715
    if at.node.parameter("approximate") == "tanh":
        step = (x * (x * x * (scale * cubic) + scale)).op("Tanh")
        rise = x * (1 - step * step) * (x * x * (3 * scale * cubic) + scale)
    else:
        z = x * math.sqrt(0.5)
        step, rise = z.op("Erf"), z * (math.log(2 / math.sqrt(math.pi)) - z * z).op("Exp")
    return at.g * 0.5 * (1 + step + rise)


@gradient_of("Clip")
def clip(at: GradientContext) -> Term:
    return at.g.where(at.x.op("Equal", at.y))


@gradient_of("Dropout")
def dropout(at: GradientContext) -> Term:
    if not at.node.parameter("training_mode", False):
        return at.g
    if len(at.node.results) < 2:
        at.node.write(1, at.emit.graph.define(Value(at.emit.fresh(f"{at.y.name}.mask"), TensorProto.BOOL, at.shape)))
    ratio = at.input(1).cast(at.x.dtype) if at.node.has_input(1) else at.x.constant(0.5)
    return at.g.where(at.output(1)) / (1 - ratio)


@gradient_of("Add Expand Sum", operands=None)
def add(at: GradientContext) -> Term:
    return at.unbroadcast(at.g)


@gradient_of("Mean", operands=None)
def mean(at: GradientContext) -> Term:
    return at.unbroadcast(at.g) / len(at.node.inputs)


@gradient_of("Sub", operands=None)
def sub(at: GradientContext) -> Term:
    return at.unbroadcast(at.g) if at.index == 0 else -at.unbroadcast(at.g)


@gradient_of("Mul", operands=None)
def mul(at: GradientContext) -> Term:
    return at.unbroadcast(at.g * at.input(1 - at.index))


@gradient_of("Div", operands=None)
def div(at: GradientContext) -> Term:
    quotient = at.g / at.input(1)
    return at.unbroadcast(quotient) if at.index == 0 else -at.unbroadcast(quotient * at.y)


@gradient_of("Mod", operands=None)
def mod(at: GradientContext) -> Term:
    return at.unbroadcast(at.g if at.index == 0 else at.g * ((at.y - at.input(0)) / at.input(1)).op("Round"))


@gradient_of("Pow", operands=None)
def power(at: GradientContext) -> Term:
    """Where the formulas would give 0 times infinity, the gradient is 0."""
    base, exponent, known = at.input(0), at.input(1).cast(at.y.dtype), at.node.input(1).known
    if at.index == 1:
        return at.unbroadcast(at.g * at.y * base.where(base > 0, 1).op("Log")).cast(at.x.dtype)
    if known is not None and known.tolist() == 2:
        return at.g * base * 2
    lowered = (exponent - 1).where(exponent.op("Abs") > 0)
    return at.unbroadcast(at.g * exponent * base.op("Pow", lowered))


@gradient_of("Max Min", operands=None)
def extreme(at: GradientContext) -> Term:
    """Operands that tie share the gradient."""
    hits = [at.y.constant(1).where(at.input(index).op("Equal", at.y)) for index in range(len(at.node.inputs))]
    return at.unbroadcast(at.g * hits[at.index] / sum(hits[1:], hits[0]))


@gradient_of("Where", operands=None)
def where(at: GradientContext) -> Term:
    if safe_softmax(at.node.input(at.index).producer()):
        return at.g
    return at.unbroadcast(at.g.where(at.input(0)) if at.index == 1 else at.g.constant(0).where(at.input(0), at.g))
