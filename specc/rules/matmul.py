"""Matrix products. Splitting the contraction leaves a partial sum."""

import re
from collections import Counter

from specc.ir.graph import FLOATS, Node
from specc.ir.schema import CONTRIB
from specc.rules.equation import Equation, leading
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


def _operands(node: Node, right: int) -> tuple[str, str, str]:
    """The words of both operands and the result. A vector has no `m`, or no `n`."""
    m, n = "m" * (node.input(0).rank > 1), "n" * (node.input(right).rank > 1)
    return f"... {m} k" if m else "k", f"... k {n}" if n else "k", f"... {m} {n}"


def _matrix(node: Node, right: int = 1) -> list[str]:
    return [*leading(max(node.input(0).rank, node.input(right).rank) - 2), "m", "k", "n"]


def _features(node: Node, right: int = 1) -> tuple[str, str]:
    """In `W @ x` the output features are the rows."""
    return "k", "m" if node.input(0).is_weight and not node.input(right).is_weight else "n"


def _per_row(node: Node, index: int) -> str:
    """A scale or zero point of the left operand: a vector of them runs along `m`."""
    return "m" if node.has_input(index) and node.input(index).rank == 1 else "... m k"


@rule_for("MatMul")
def matmul(node: Node) -> Rule:
    a, b, y = _operands(node, 1)
    return loops(
        node,
        f"{a}, {b} -> {y}",
        broadcast=True,
        reduced=["k"],
        reduction="sum",
        linear=((0,), (1,)),
        matrix=_matrix(node),
        features=_features(node),
    )


@rule_for("Gemm")
def gemm(node: Node) -> Rule:
    a, b = "k m" if node.parameter("transA") else "m k", "n k" if node.parameter("transB") else "k n"
    return loops(
        node,
        f"{a}, {b}, m n -> m n",
        broadcast=True,
        reduced=["k"],
        reduction="sum",
        linear=() if node.has_input(2) else ((0,), (1,)),
        bias_operands=(2,),
        matrix=_matrix(node),
        features=_features(node),
    )


@rule_for("MatMulInteger")
def matmul_integer(node: Node) -> Rule:
    a, b, y = _operands(node, 1)
    equation = f"{a}, {b}, {_per_row(node, 2)}, {b} -> {y}"
    return loops(
        node, equation, broadcast=True, reduced=["k"], reduction="sum", matrix=_matrix(node), features=_features(node)
    )


@rule_for("QLinearMatMul")
def qlinear_matmul(node: Node) -> Rule:
    """The result is rounded, so the contraction stays whole."""
    a, b, y = _operands(node, 3)
    equation = f"{a}, {_per_row(node, 1)}, {_per_row(node, 2)}, {b}, {b}, {b}, -, - -> {y}"
    return loops(node, equation, broadcast=True, matrix=_matrix(node, 3), features=_features(node, 3))


@rule_for("MatMulIntegerToFloat", CONTRIB)
def matmul_integer_to_float(node: Node) -> Rule:
    a, b, y = _operands(node, 1)
    equation = f"{a}, {b}, {_per_row(node, 2)}, {b}, {_per_row(node, 4)}, {b}, n -> {y}"
    return loops(
        node,
        equation,
        broadcast=True,
        reduced=["k"],
        reduction="sum",
        bias_operands=(6,),
        matrix=_matrix(node),
        features=("k", "n"),
    )


@rule_for("Einsum")
def einsum(node: Node) -> Rule:
    left, arrow, right = node.attrs["equation"].replace(" ", "").partition("->")
    operands = [re.findall(r"\.\.\.|\w", term) for term in left.split(",")]
    counts = Counter(word for words in operands for word in words)
    implicit = ["..."] * ("..." in counts) + sorted(word for word, n in counts.items() if n == 1 and word != "...")
    result = re.findall(r"\.\.\.|\w", right) if arrow else implicit
    summed = [word for word in counts if word not in result and word != "..."]
    weights = [words for words, value in zip(operands, node.operands, strict=True) if value.is_weight]
    made = [word for words in weights for word in words if word in result and counts[word] == 1]
    equation = f"{', '.join(map(' '.join, operands))} -> {' '.join(result)}"
    diagonal = [word for words in operands for word in words if words.count(word) > 1]
    # A product of integers wraps, in any order alike. A sum along one operand alone rounds and saturates instead.
    terms = [term.loops for term in Equation(equation, node, {}, broadcast=True).operands if term]
    alone = [word for word in summed if sum(word in term for term in terms) == 1]
    saturating = [] if node.input().dtype in FLOATS else alone
    return loops(
        node,
        equation,
        broadcast=True,
        reduced=summed,
        whole=diagonal + saturating,
        reduction="sum",
        linear=() if saturating else tuple((index,) for index in range(len(operands))),
        features=(summed[0], made[0]) if summed and made else None,
    )
