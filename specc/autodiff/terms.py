"""Writing nodes as arithmetic: `g * (1 - y * y)`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from specc.ir.builder import Builder
from specc.layout.size import Size


@dataclass(frozen=True)
class Term:
    """A tensor of the graph that `emit` is writing. A number beside it becomes a constant of its type."""

    emit: Builder
    name: str
    dtype: int

    def op(self, op: str, *others: "TermLike", **parameters: Any) -> "Term":
        """A node with this as its first operand. The result is taken to be of the same type."""
        return self._node(op, self, *others, **parameters)

    def where(self, condition: "Term", otherwise: "TermLike" = 0) -> "Term":
        return self._node("Where", condition, self, otherwise)

    def constant(self, number: float) -> "Term":
        return self.named(self.emit.constant(number, self.dtype))

    def filled(self, number: float, shape: Sequence[Size]) -> "Term":
        return self.named(self.emit.filled(number, self.dtype, shape))

    def cast(self, dtype: int) -> "Term":
        return Term(self.emit, self.emit.cast(self.name, self.dtype, dtype), dtype)

    def reshape(self, shape: Sequence[Size], source: Sequence[Size] | None = None) -> "Term":
        return self.named(self.emit.reshape(self.name, shape, source))

    def transpose(self, order: Sequence[int]) -> "Term":
        return self.named(self.emit.transpose(self.name, order))

    def unsqueeze(self, axes: Iterable[int]) -> "Term":
        return self.op("Unsqueeze", axes=listed) if (listed := list(axes)) else self

    def sum(self, axes: Iterable[int], keep: bool = True) -> "Term":
        return self.op("ReduceSum", axes=listed, keepdims=int(keep)) if (listed := list(axes)) else self

    def mean(self, axes: Iterable[int], keep: bool = True) -> "Term":
        return self.op("ReduceMean", axes=listed, keepdims=int(keep)) if (listed := list(axes)) else self

    def size(self, size: Size) -> "Term":
        """A length, which may be symbolic, as a scalar of this type."""
        if isinstance(size, int):
            return self.constant(size)
        return self.named(self.emit.op("Cast", self.emit.scalar(size), to=self.dtype))

    def named(self, name: str) -> "Term":
        return Term(self.emit, name, self.dtype)

    def _node(self, op: str, *operands: "TermLike", **parameters: Any) -> "Term":
        names = [(each if isinstance(each, Term) else self.constant(each)).name for each in operands]
        return self.named(self.emit.op(op, *names, **parameters))

    def __neg__(self) -> "Term":
        return self.op("Neg")

    def __add__(self, other: "TermLike") -> "Term":
        return self.op("Add", other)

    def __sub__(self, other: "TermLike") -> "Term":
        return self.op("Sub", other)

    def __mul__(self, other: "TermLike") -> "Term":
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: "TermLike") -> "Term":
        return self.op("Div", other)

    def __rsub__(self, other: float) -> "Term":
        return self._node("Sub", other, self)

    def __rtruediv__(self, other: float) -> "Term":
        return self._node("Div", other, self)

    def __gt__(self, other: "TermLike") -> "Term":
        return self.op("Greater", other)

    def __lt__(self, other: "TermLike") -> "Term":
        return self.op("Less", other)

    __radd__ = __add__
    __rmul__ = __mul__


TermLike = Term | float
