"""The result types of the operators that only ATC parses, for which neither ONNX nor onnxruntime has a schema."""

from collections.abc import Callable
from typing import NamedTuple

from onnx import TensorProto

from specc.ir.graph import Node
from specc.layout.size import Shape

_Types = list[tuple[int, Shape | None]]


class HuaweiOperator(NamedTuple):
    operands: int  # that it needs
    newest_opset: int  # that every release of ATC parses it in
    types: Callable[[Node], _Types]
    attributes: tuple[str, ...] = ()  # that it needs


def _same(node: Node) -> _Types:
    return [(node.input().dtype, node.input().sizes)]


def _floats(node: Node) -> _Types:
    """`dtype` is in GE's numbering."""
    return [(TensorProto.FLOAT16 if node.attrs.get("dtype") == 1 else TensorProto.FLOAT, node.input().sizes)]


def _detections(node: Node) -> _Types:
    dtype, rows = node.input().dtype, (node.input().dims[0], node.attrs["max_total_size"])
    return [(dtype, (*rows, 4)), (dtype, rows), (dtype, rows), (TensorProto.INT32, rows[:1])]


_LIMITS = ("iou_threshold", "max_size_per_class", "max_total_size", "score_threshold")

HUAWEI = {
    "AscendQuant": HuaweiOperator(1, 16, lambda node: [(TensorProto.INT8, node.input().sizes)], ("scale", "offset")),
    "AscendAntiQuant": HuaweiOperator(1, 16, _floats, ("scale", "offset")),
    "AscendDequant": HuaweiOperator(2, 16, _floats),
    "BatchMultiClassNMS": HuaweiOperator(2, 16, _detections, _LIMITS),
    "NPUPromptFlashAttention": HuaweiOperator(3, 16, _same, ("num_heads", "input_layout")),
    "NPURmsNorm": HuaweiOperator(2, 18, lambda node: [*_same(node), (TensorProto.FLOAT, (*node.input().dims[:-1], 1))]),
    "NPURotaryMul": HuaweiOperator(3, 18, _same),
    "NPUWeightQuantBatchMatmulV2": HuaweiOperator(
        3, 18, lambda node: [(node.input().dtype, (node.input().dims[0], node.input(2).dims[-1]))]
    ),
}


def is_huawei(node: Node) -> bool:
    return not node.domain and node.op in HUAWEI


def is_integer_product(node: Node) -> bool:
    """Between AscendQuant and AscendDequant, these take int8 and give int32, which ONNX does not allow."""
    is_product = not node.domain and node.op in ("Conv", "Gemm", "MatMul") and node.has_input(0)
    return is_product and node.input().dtype == TensorProto.INT8
