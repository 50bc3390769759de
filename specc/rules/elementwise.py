"""Elementwise operators: every dimension passes through, and operands broadcast."""

from collections.abc import Sequence

from specc.ir.graph import FLOATS, Node
from specc.ir.schema import BROADCASTING, CONTRIB, UNARY
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, widened
from specc.source.constant import bits_of


@rule_for(" ".join(sorted(UNARY - {"Cast"})))
def unary(node: Node) -> Rule:
    return loops(node, "..., -, - -> ...")


@rule_for(" ".join([*sorted(BROADCASTING), "GeGLU SwiGLU Neg"]))
@rule_for("BiasGelu FastGelu Gelu QuickGelu", CONTRIB)
def broadcasting(node: Node) -> Rule:
    return loops(node, ", ".join("..." for _ in node.inputs) + " -> ...", broadcast=True, linear=_linear(node))


def _linear(node: Node) -> tuple[tuple[int, ...], ...]:
    if node.op in ("Add", "Neg", "Sub", "Sum"):
        return (tuple(range(len(node.inputs))),)
    if node.op == "Mul":
        return (0,), (1,)
    return ((0,),) if node.op == "Div" and node.input().dtype in FLOATS else ()


@rule_for("Identity")
def identity(node: Node) -> Rule:
    return loops(node, "... -> ...", moves=True)


@rule_for("Cast")
def cast(node: Node) -> Rule:
    """A partial sum passes between floats, in at least the type that it came in."""
    source, target = node.input().dtype, node.output().dtype
    if not {source, target} <= FLOATS or bits_of(source) > bits_of(widened(target)):
        return unary(node)
    return loops(node, "... -> ...", linear=((0,),), localise=lambda local: local.again(to=local.result_dtype()))


@rule_for("CastLike")
def cast_like(node: Node) -> Rule:
    example = leading(node.input(1).rank, "e")  # only its type is read, so it may be split in any way
    return loops(node, f"..., {' '.join(example)} -> ...", free=example)


@rule_for("Dropout")
def dropout(node: Node) -> Rule:
    """In training each rank draws the whole mask from the same seed and keeps its part, so all meshes draw alike."""

    def localise(local: Local) -> Sequence[str]:
        ones = local.emit.filled(1, local.dtype(), local.node.input().dims)
        factors, *mask = (drawn and local.part_of(drawn, index) for index, drawn in enumerate(local.again(ones)))
        return [local.emit.op("Mul", local.input(), factors), *mask]

    return loops(node, "..., -, - -> ..., ...", localise=localise if node.parameter("training_mode", False) else None)
