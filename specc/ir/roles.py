"""What an input is for, judged by the operators that its elements reach."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import FLOATS, Node, Use, Value
from specc.ir.schema import BROADCASTING, CASTING, COMPARING, MOVING
from specc.layout.size import Size, evaluate

_PASSING = MOVING | CASTING | {"Clip"}  # their results hold elements of their first operand
_MERGING = frozenset(["Concat", "Where"])
_ARITHMETIC = BROADCASTING | {"Abs", "MatMul", "Neg", "ReduceMax", "ReduceMin", "ReduceSum", "Shape", "Sign"}
_POSITIVE = frozenset(["Log", "Sqrt"])

# For an operand that holds indices: the operand that they index, and its dimension if no attribute gives it.
_TABLES: dict[tuple[str, int], tuple[int, int | None]] = {
    ("Gather", 1): (0, None),
    ("GatherBlockQuantized", 1): (0, 0),
    ("GatherElements", 1): (0, None),
    ("Scatter", 1): (0, None),
    ("ScatterElements", 1): (0, None),
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
    ("EmbedLayerNormalization", 0): (2, 0),
    ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0),
    ("QEmbedLayerNormalization", 0): (2, 0),
    ("QEmbedLayerNormalization", 1): (4, 0),
}
_MASKS = frozenset(
    [
        ("Attention", 3),
        ("EmbedLayerNormalization", 7),
        ("GroupQueryAttention", 5),
        ("MultiHeadAttention", 4),
        ("QAttention", 5),
        ("QEmbedLayerNormalization", 7),
    ]
)


class Role(NamedTuple):
    """What an input's elements are used as, which tells what a valid sample of it is."""

    kind: Literal["index", "mask", "positive", "signed"]
    tables: tuple[Size, ...] = ()  # the lengths that an index must stay below

    def limit(self, lengths: Mapping[str, int]) -> int:
        return max(1, min(evaluate(table, lengths) for table in self.tables))


def role_of(value: Value) -> Role:
    ends = list(_ends(value))
    is_float = value.dtype in FLOATS
    if value.dtype == TensorProto.BOOL:
        return Role("mask")
    if tables := tuple(length - max(offset, 0) for use, offset in ends for length in _table_lengths(use)):
        return Role("index", tables)
    if any(_takes_mask(use, is_float) for use, _ in ends):
        return Role("mask")
    if is_float:
        return Role("positive" if any(_needs_positive(use) for use, _ in ends) else "signed")
    is_number = all(use.node.op in _ARITHMETIC and not _gives_floats(use.node) for use, _ in ends)
    return Role("signed" if is_number else "positive")  # any other integer may be a count or a position


def choices_of(value: Value) -> list[float]:
    """For an input of one element that steers the model: each number that it is compared with, and its neighbours."""
    if any(length != 1 for length in value.dims) or value.sizes is None:
        return []
    if value.dtype == TensorProto.BOOL:
        return [1, 0]
    compared = ((_other_constant(use), offset) for use, offset in _ends(value) if use.node.op in COMPARING)
    return [number - offset + step for number, offset in compared if number is not None for step in (0, 1, -1)]


def _ends(value: Value) -> Iterator[tuple[Use, int]]:
    """The uses that do more than move the value's elements, each with the constant that was added on the way."""
    pending, seen = [(value, 0)], {value}
    while pending:
        current, offset = pending.pop()
        for use in current.uses():
            node = use.node
            added = _other_constant(use) if node.op == "Add" and current.dtype not in FLOATS else None
            if node.op == "Sub" and not use.operand and current.dtype not in FLOATS and (taken := _other_constant(use)):
                added = -taken
            is_test = node.op == "Cast" and node.attrs.get("to") == TensorProto.BOOL
            moves = node.op in _MERGING or (node.op in _PASSING and use.operand == 0 and not is_test)
            if not moves and added is None:
                yield use, offset
                continue
            pending += [(result, offset + int(added or 0)) for result in node.results if result not in seen]
            seen.update(node.results)


def _table_lengths(use: Use) -> list[Size]:
    node = use.node
    try:
        if (node.op, use.operand) in _TABLES:
            table, dim = _TABLES[node.op, use.operand]
            return [node.input(table).dims[node.axis() if dim is None else dim]]
        if node.op in ("GatherND", "ScatterND") and use.operand == 1:
            depth = evaluate(node.input(1).dims[-1])
            return list(node.input().dims[node.attrs.get("batch_dims", 0) :][:depth])
        if node.op == "OneHot" and use.operand == 0 and (depth_value := node.input(1).known) is not None:
            return [int(evaluate(size)) for size in depth_value.astype(object).flat if not isinstance(size, float)]
        if node.op in ("MRotaryEmbedding", "RotaryEmbedding") and use.operand == (1 if node.domain else 3):
            return [node.input(2).dims[0]]
    except (UnsupportedError, IndexError):  # the table's shape is unknown
        pass
    return []


def _needs_positive(use: Use, steps: int = 2) -> bool:
    """Whether it goes under a root or a logarithm, perhaps as part of a running average such as Adam's variance."""
    node = use.node
    if steps and (node.op == "Add" or (node.op == "Mul" and (_other_constant(use) or 0) > 0)):
        return any(_needs_positive(later, steps - 1) for later in node.output().uses())
    return node.op in _POSITIVE


def _takes_mask(use: Use, is_float: bool) -> bool:
    node = use.node
    if node.op == "Cast" or (node.op == "Sub" and use.operand == 1 and _other_constant(use) == 1):
        return True
    if is_float:
        return False
    if node.op == "ReduceSum":  # a count of tokens, if it goes to attention
        return any((later.node.op, later.operand) in _MASKS for later, _ in _ends(node.output()))
    weighs = node.op == "Mul" and _gives_floats(node) and _other_constant(use) is None
    return weighs or (node.op, use.operand) in _MASKS or (node.op == "Equal" and _other_constant(use) in (0, 1))


def _gives_floats(node: Node) -> bool:
    return any(result.dtype in FLOATS for result in node.results)


def _other_constant(use: Use) -> float | None:
    """The other operand of a binary operator, if it is one known number."""
    other = use.node.inputs[1 - use.operand] if len(use.node.inputs) == 2 and use.operand < 2 else None
    if other is None or other.known is None or other.known.size != 1 or other.known.dtype == object:
        return None
    return float(other.known.item())
