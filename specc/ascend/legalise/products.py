"""Matrix products and convolutions, which a chip computes on its cube unit, as sums over pairs of vectors."""

import math
from typing import NamedTuple

from specc.ir.graph import Node, Value
from specc.passes.rewrite import lengths


class ProductOperand(NamedTuple):
    """An operand of a product. Each element of the result reads it only within one slice along `axes`.

    `shape` is that of one number for each such slice, as it broadcasts to the result.
    """

    value: Value
    axes: list[int]
    shape: list[int]


class Product(NamedTuple):
    """Each element of the result is `alpha` times a sum of at most `terms` products of one element of each factor."""

    factors: list[ProductOperand]
    terms: int
    alpha: float = 1
    bias: Value | None = None  # added `beta` times
    beta: float = 1


def product_of(node: Node) -> Product:
    """Describes a node of `PRODUCTS` whose shapes are static."""
    if node.op == "Einsum":
        return Product([whole(value) for value in node.operands], _einsum_terms(node))
    left, right, bias = node.input(0), node.input(1), node.input(2) if node.has_input(2) else None
    if node.op == "MatMul":
        is_matrices = min(left.rank, right.rank) > 1
        factors = [along(left, -1), along(right, -2)] if is_matrices else [whole(left), whole(right)]
        return Product(factors, lengths(left)[-1])
    if node.op == "Gemm":
        (rows, columns), inner = lengths(node.output()), 1 - node.attrs.get("transA", 0)
        factors = [
            ProductOperand(left, [inner], [rows, 1]),
            ProductOperand(right, [node.attrs.get("transB", 0)], [1, columns]),
        ]
        return Product(factors, lengths(left)[inner], node.attrs.get("alpha", 1), bias, node.attrs.get("beta", 1))
    channels, *window = lengths(right)[1:]
    if node.op == "ConvTranspose":
        channels = lengths(right)[0] // node.attrs.get("group", 1)
        return Product([by_sample(left), whole(right)], channels * math.prod(window), bias=bias)
    kernel = ProductOperand(right, list(range(1, right.rank)), [lengths(right)[0], *[1] * len(window)])
    return Product([by_sample(left), kernel], channels * math.prod(window), bias=bias)


def along(value: Value, *axes: int) -> ProductOperand:
    positions = [axis % value.rank for axis in axes]
    return ProductOperand(value, positions, [1 if axis in positions else n for axis, n in enumerate(lengths(value))])


def by_sample(value: Value) -> ProductOperand:
    return along(value, *range(1, value.rank))


def whole(value: Value) -> ProductOperand:
    return ProductOperand(value, list(range(value.rank)), [])


def _einsum_terms(node: Node) -> int:
    """Counts the combinations of the letters that the result lacks. An ellipsis is taken to be summed over too."""
    terms, _, result = node.attrs["equation"].replace(" ", "").partition("->")
    summed: dict[str, int] = {}
    for term, value in zip(terms.split(","), node.operands, strict=True):
        (before, _, after), shape = term.partition("..."), lengths(value)
        end = len(shape) - len(after)
        spans = [*zip(before + after, shape[: len(before)] + shape[end:], strict=True)]
        spans.append((".", math.prod(shape[len(before) : end])))
        summed |= {letter: max(n, summed.get(letter, 0)) for letter, n in spans if letter not in result}
    return math.prod(summed.values())
