"""Rules for what onnxruntime's optimiser and quantisers write. A sum that is then rounded is never split."""

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.shapes import joined_operands
from specc.ir.schema import CONTRIB
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.quantization import RANGE, quantize_together
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


def _along(node: Node, index: int, loop: str) -> str:
    """A scale or zero point, which is one number or runs along the loop."""
    return loop if node.has_input(index) and node.input(index).dims not in ((), (1,)) else "-"


@rule_for("FusedGemm QGemm", CONTRIB)
def gemm(node: Node) -> Rule:
    a, b = "k m" if node.parameter("transA") else "m k", "n k" if node.parameter("transB") else "k n"
    quantized = f"{a}, -, -, {b}, {_along(node, 4, 'n')}, {_along(node, 5, 'n')}, m n, -, -"
    operands = quantized if node.op == "QGemm" else f"{a}, {b}, m n"
    return loops(node, f"{operands} -> m n", broadcast=True, matrix=["m", "k", "n"], features=("k", "n"))


@rule_for("FusedMatMul TransposeMatMul", CONTRIB)
def fused_matmul(node: Node) -> Rule:
    def words(side: str, rows: str, columns: str) -> str:
        first, second = (columns, rows) if node.parameter(f"trans{side}") else (rows, columns)
        return f"{first} ... {second}" if node.parameter(f"transBatch{side}") else f"... {first} {second}"

    if min(node.input(0).rank, node.input(1).rank) < 2:
        raise UnsupportedError
    equation = f"{words('A', 'm', 'k')}, {words('B', 'k', 'n')} -> ... m n"
    return loops(node, equation, broadcast=True, reduced=["k"], reduction="sum", features=("k", "n"))


@rule_for("MatMulBnb4", CONTRIB)
def packed_matmul(node: Node) -> Rule:
    return loops(node, "... _, -, - -> ... _")


@rule_for("DynamicQuantizeMatMul", CONTRIB)
def dynamic_matmul(node: Node) -> Rule:
    """The scale comes from the range of all rows, so the ranks quantise together and then multiply."""
    if node.input(1).rank != 2:
        raise UnsupportedError

    def localise(local: Local) -> str:
        quantized, scale, zero = quantize_together(local)
        rest = [local.input(index) if local.node.has_input(index) else "" for index in range(1, 5)]
        operands = quantized, rest[0], scale, rest[1], zero, *rest[2:]
        return local.emit.op("MatMulIntegerToFloat", *operands, domain=CONTRIB)

    return loops(node, "... _, -, -, -, - -> ... _", exchanges=[RANGE], localise=localise)


@rule_for("QLinearLeakyRelu QLinearSigmoid", CONTRIB)
def quantized_unary(node: Node) -> Rule:
    return loops(node, "..., -, -, -, - -> ...")


@rule_for("QLinearAdd QLinearMul", CONTRIB)
def quantized_binary(node: Node) -> Rule:
    return loops(node, "..., -, -, ..., -, -, -, - -> ...", broadcast=True)


@rule_for("QLinearWhere", CONTRIB)
def quantized_where(node: Node) -> Rule:
    return loops(node, "..., ..., -, -, ..., -, -, -, - -> ...", broadcast=True)


@rule_for("QLinearSoftmax", CONTRIB)
def quantized_softmax(node: Node) -> Rule:
    names, axis = leading(node.input().rank), node.axis(-1)
    return loops(
        node, "..., -, -, -, - -> ...", whole=names[axis : axis + 1 if node.parameter("opset") >= 13 else None]
    )


@rule_for("QLinearConcat", CONTRIB)
def quantized_concat(node: Node) -> Rule:
    parts = joined_operands(node)
    words = dims(parts[0].rank, {node.attrs["axis"] % parts[0].rank: "_"})
    return loops(node, f"-, -{f', {words}, -, -' * len(parts)} -> {words}")


@rule_for("QLinearGlobalAveragePool", CONTRIB)
def quantized_global_pool(node: Node) -> Rule:
    image = " _" * (node.input().rank - 2)
    words = f"n{image} c" if node.parameter("channels_last") else f"n c{image}"
    return loops(node, f"{words}, -, -, -, - -> {words}")


@rule_for("QEmbedLayerNormalization", CONTRIB)
def quantized_embedding(node: Node) -> Rule:
    return loops(node, f"b _, b _{', -' * 5}, b _{', -' * 10} -> b _ _, b")


@rule_for("QAttention", CONTRIB)
def quantized_attention(node: Node) -> Rule:
    mask = "b" + " _" * (node.input(5).rank - 1) if node.has_input(5) else "-"
    return loops(node, f"b _ _, -, -, -, -, {mask}, -, -, _ b _ _ _ -> b _ _, _ b _ _ _")
