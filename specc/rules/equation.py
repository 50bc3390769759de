"""Reading a rule's equation, `"... m k, ... k n -> ... m n"`, against one node's shapes.

Each word is a dimension. `h*d` is a product of loops, major first; a number is a factor that stays whole, and `_` a
dimension that does. `...` stands for leading dimensions, `d0 d1` and so on. `-` is an operand that only configures the
operator. Words align at the right, so a tensor of lower rank leaves the first ones out.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node, Value
from specc.layout.size import Shape, Size, is_integral, product, quotient, terms
from specc.source.constant import numpy_type

Product = tuple[str, ...]  # the loops of one dimension


class EquationTerm(NamedTuple):
    """An operand or result, with the loops of each dimension."""

    shape: Shape
    dims: tuple[Product, ...]

    @property
    def loops(self) -> list[str]:
        return [name for dim in self.dims for name in dim]


def leading(rank: int, prefix: str = "d") -> list[str]:
    return [f"{prefix}{dim}" for dim in range(rank)]


def is_movable(dtype: int) -> bool:
    """Whether ONNX can slice and join tensors of this type, and collectives can carry them."""
    if dtype in (TensorProto.UNDEFINED, TensorProto.BFLOAT16):
        return dtype == TensorProto.BFLOAT16
    return numpy_type(dtype).isbuiltin == 1 and numpy_type(dtype).kind in "biuf"


class Equation:
    """A rule's equation for one node. An operand that is absent, or only configures the operator, has `None`."""

    def __init__(self, text: str, node: Node, sizes: Mapping[str, Size], broadcast: bool) -> None:
        left, right = text.split("->")
        written = [*_paired(left, node.inputs), *_paired(right, node.writes)]
        spare = max(
            (value.rank - len(words) + 1 for value, words in filter(None, written) if "..." in words), default=0
        )
        as_written = [_term(*pair, spare) if pair else None for pair in written]
        self.sizes = _measured(list(filter(None, as_written)), sizes)
        read = [self._without_broadcasts(term) if term and broadcast else term for term in as_written]
        self.operands, self.results = read[: len(node.inputs)], read[len(node.inputs) :]

    def _length(self, dim: Product) -> Size:
        return product(self.sizes[name] for name in dim)

    def _without_broadcasts(self, term: EquationTerm) -> EquationTerm:
        pairs = zip(term.dims, term.shape, strict=True)
        return term._replace(dims=tuple(() if n == 1 and self._length(dim) != 1 else dim for dim, n in pairs))

    def unsplittable(self, windowed: Collection[str]) -> set[str]:
        """The loops that the shapes do not let be split. Only a windowed loop may differ in length."""
        found = {name for name, size in self.sizes.items() if name.isdecimal() or size == 0}
        for dim, length in _dimensions(list(filter(None, self.operands + self.results))):
            if self._length(dim) != length and dim[0] not in windowed:
                found.update(dim)
            found.update(name for index, name in enumerate(dim) if not _can_be_outer(self._length(dim[:index])))
        return found


def _paired(side: str, values: Sequence[Value | None]) -> Iterator[tuple[Value, list[str]] | None]:
    texts = side.split(",")
    if any(values[len(texts) :]):
        raise UnsupportedError  # the rule does not know this operand, which might be per row or per head
    for index, value in enumerate(values):
        if value is None or texts[index].strip() == "-":
            yield None
        elif value.sizes is not None and (is_movable(value.dtype) or _is_sliced_while_compiling(value)):
            yield value, texts[index].split()
        else:
            raise UnsupportedError


def _is_sliced_while_compiling(value: Value) -> bool:
    return value.constant is not None and value.dtype != TensorProto.STRING


def _term(value: Value, words: list[str], spare: int) -> EquationTerm:
    words = [name for word in words for name in (leading(spare) if word == "..." else [word])]
    if len(words) < value.rank:
        raise UnsupportedError
    aligned = words[len(words) - value.rank :]
    return EquationTerm(value.dims, tuple(tuple(n for n in word.split("*") if n not in ("_", "1")) for word in aligned))


def _dimensions(tensors: Sequence[EquationTerm]) -> list[tuple[Product, Size]]:
    return [(dim, length) for term in tensors for dim, length in zip(term.dims, term.shape, strict=True) if dim]


def _measured(tensors: Sequence[EquationTerm], given: Mapping[str, Size]) -> dict[str, Size]:
    """Each loop takes its size from the first dimension in which it is the only unknown."""
    names = [name for term in tensors for name in term.loops]
    sizes = {**given, **{name: int(name) for name in names if name.isdecimal()}}
    # Results go first, since a windowed loop counts their positions. Lengths of 1 may be broadcast, so they go last.
    found = _dimensions(tensors)[::-1]
    for dim, length in sorted(found, key=lambda each: (each[1] == 1, len(each[0]))):
        if len(unknown := [name for name in dim if name not in sizes]) == 1:
            rest = quotient(length, product(sizes[name] for name in dim if name in sizes))
            sizes[unknown[0]] = rest if rest is not None and is_integral(rest) else length
    if not sizes.keys() >= set(names):
        raise UnsupportedError
    return sizes


def _can_be_outer(size: Size) -> bool:
    """Whether a cut can stand after a factor of this size."""
    (monomial, coefficient), *others = terms(size)
    return not others and coefficient > 0 and all(atom.kind == "input" for atom in monomial)
