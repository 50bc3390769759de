"""Quantized tensors. Scales follow the axis that they run along, and a block is never cut."""

from collections.abc import Sequence

from onnx import TensorProto

from specc.ir.graph import Node
from specc.ir.schema import CONTRIB, SMALLEST_BLOCK
from specc.layout.size import Size, evaluate, product
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


@rule_for("DequantizeLinear QuantizeLinear")
@rule_for("DequantizeLinear QuantizeLinear", CONTRIB)
def linear(node: Node) -> Rule:
    if block := node.parameter("block_size", 0):
        data = dims(node.input().rank, {node.axis(1): f"d{node.axis(1)}*{block}"})
        return loops(node, f"{data}, ..., ... -> {data}")
    scale = "-" if node.input(1).dims in ((), (1,)) else f"d{node.axis(1)}"
    return loops(node, f"..., {scale}, {scale} -> ...")


RANGE = ("2", TensorProto.FLOAT, "max")  # the exchange that `quantize_together` makes


def quantize_together(local: Local) -> Sequence[str]:
    """DynamicQuantizeLinear of the first operand, with the range of the whole tensor, however it is split."""
    emit, signs = local.emit, local.emit.constant([-1, 1], TensorProto.FLOAT)
    ends = [emit.reshape(emit.op(op, local.input(), keepdims=0), [1]) for op in ("ReduceMin", "ReduceMax")]
    extremes = emit.op("Mul", local.exchange(0, emit.op("Mul", emit.op("Concat", *ends, axis=0), signs)), signs)
    _, scale, zero = emit.ops(3, "DynamicQuantizeLinear", extremes)
    return emit.op("QuantizeLinear", local.input(), scale, zero), scale, zero


@rule_for("DynamicQuantizeLinear")
def dynamic(node: Node) -> Rule:
    return loops(node, "... -> ..., , ", free=leading(node.input().rank), exchanges=[RANGE], localise=quantize_together)


@rule_for("MatMulNBits", CONTRIB)
def matmul_n_bits(node: Node) -> Rule:
    """`k` counts whole blocks; where zero points are packed, as many blocks as share a byte."""
    if node.parameter("weight_prepacked"):
        return loops(node, "... _, -, -, -, -, - -> ... _")  # the weights are in a GPU kernel's own order
    length, block, is_shuffled = node.parameter("K"), node.parameter("block_size"), node.has_input(4)
    is_packed = node.has_input(3) and product(node.input(3).dims) != product(node.input(2).dims)
    blocks = 8 // node.parameter("bits", 4) if is_packed and not is_shuffled else 1
    activations, weights, scales, zeros = f"k*{blocks * block}", f"k*{blocks}", f"k*{blocks}", "k"
    if length % (block * blocks):
        activations, weights = "_", "j"
    if activations == "_" or is_shuffled:
        scales, zeros = "s", "z"

    def per_block(index: int, word: str) -> str:
        return f"n {word}" if node.has_input(index) and node.input(index).rank == 2 else f"n*{word}"

    def localise(local: Local) -> Sequence[str]:
        if is_shuffled and local.is_split("k"):
            return _with_all_scales(local)
        return local.again(K=local.operand_shape()[-1], N=local.size("n"))

    operands = f"... {activations}, n {weights} _, {per_block(2, scales)}, {per_block(3, zeros)}, {activations}, n"
    return loops(
        node,
        f"{operands} -> ... n",
        sizes={"k": 1} if activations == "_" else None,
        reduced=["k"],
        reduction="sum",
        bias_operands=(5,),
        matrix=[*leading(node.input().rank - 1), "k", "n"],
        features=("k", "n"),
        localise=localise,
    )


def _with_all_scales(local: Local) -> Sequence[str]:
    """In act-order any feature may have any scale, and the operator wants a block for each scale.

    So a rank's features make as many smaller blocks, filled up with zeros.
    """
    emit, node, (*rows, length) = local.emit, local.node, local.operand_shape()
    blocks, bits, columns = evaluate(node.input(1).dims[1]), node.parameter("bits", 4), local.size("n")
    block = max(SMALLEST_BLOCK, 1 << (-(-evaluate(length) // blocks) - 1).bit_length())
    spare = block * blocks - evaluate(length)

    def filled_up(tensor: str, dtype: int, shape: Sequence[Size], count: int) -> str:
        return emit.op("Concat", tensor, emit.filled(0, dtype, [*shape, count]), axis=len(shape)) if count else tensor

    flat = emit.reshape(local.input(1), [columns, evaluate(length) * bits // 8])
    weights = filled_up(flat, TensorProto.UINT8, [columns], spare * bits // 8)
    return local.again(
        filled_up(local.input(), local.dtype(), rows, spare),
        emit.reshape(weights, [columns, blocks, block * bits // 8]),
        g_idx=filled_up(local.input(4), local.dtype(4), [], spare),
        K=block * blocks,
        N=columns,
        block_size=block,
    )


@rule_for("AscendQuant AscendAntiQuant AscendDequant")
def ascend(node: Node) -> Rule:
    """Only the batch: ATC fuses these with the product between them, so no collective may come there."""
    data = "n" + " _" * (node.input().rank - 1)
    return loops(node, f"{data}, - -> {data}")


@rule_for("BatchMultiClassNMS")
def detections(node: Node) -> Rule:
    return loops(node, "n _ _ _, n _ _, n _, n -> n _ _, n _, n _, n")
