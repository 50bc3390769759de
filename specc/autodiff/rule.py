"""What a gradient rule is, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specc.autodiff.forward import Appender
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.layout.size import Shape, floor_divide


@dataclass(frozen=True)
class GradientContext:
    """A node, the gradients of its results, and the operand whose gradient is asked for."""

    emit: Appender
    node: Node
    incoming: Sequence[Term | None]
    index: int

    @property
    def g(self) -> Term:
        """The gradient of the first result, for a rule that knows of no others."""
        if self.incoming[0] is None or any(self.incoming[1:]):
            raise UnsupportedError("only its first result has a gradient")
        return self.incoming[0]

    @property
    def x(self) -> Term:
        return self.input(self.index)

    @property
    def y(self) -> Term:
        return self.output(0)

    @property
    def shape(self) -> Shape:
        """Of the operand, and so of what the rule returns."""
        return self.node.input(self.index).dims

    def input(self, index: int) -> Term:
        return Term(self.emit, self.node.input(index).name, self.node.input(index).dtype)

    def output(self, index: int) -> Term:
        return Term(self.emit, self.node.output(index).name, self.node.output(index).dtype)

    def number(self, attribute: str, default: float) -> float:
        return float(self.node.parameter(attribute, default))

    def unbroadcast(self, gradient: Term, shape: Shape | None = None, target: Shape | None = None) -> Term:
        """Sums a gradient of `shape` (the result's) over all that broadcasting added to `target` (the operand's)."""
        shape = self.node.output().dims if shape is None else shape
        target = self.shape if target is None else target
        added = len(shape) - len(target)
        stretched = [dim for dim, length in enumerate(target) if length == 1 != shape[added + dim]]
        gradient = gradient.sum(range(added), keep=False).sum(stretched)
        lengths = [1 if dim in stretched else length for dim, length in enumerate(shape[added:])]
        for dim, length in enumerate(target):
            if length != lengths[dim]:  # only running tells whether this is the same length or 1
                copies = [*lengths[:dim], floor_divide(lengths[dim], length), length, *lengths[dim + 1 :]]
                gradient, lengths[dim] = gradient.op("Reshape", shape=copies).sum([dim], keep=False), length
        return gradient


Gradient = Callable[[GradientContext], Term | None]


class GradientRule(NamedTuple):
    """The function that writes an operator's gradient, and the operands that it covers."""

    gradient: Gradient
    operands: Sequence[int] | None  # that it covers; `None` for all


RULES: dict[str, GradientRule] = {}


def gradient_of(ops: str, operands: Sequence[int] | None = (0,)) -> Callable[[Gradient], Gradient]:
    """Registers a rule for the standard operators named. It returns `None` where the gradient is zero."""

    def register(gradient: Gradient) -> Gradient:
        RULES.update(dict.fromkeys(ops.split(), GradientRule(gradient, operands)))
        return gradient

    return register
