"""The activations and matrix products that onnxruntime's optimiser fuses, as plain operators."""

import math
from typing import Any

from specc.ir.graph import Node, Value
from specc.ir.schema import CONTRIB
from specc.ir.write_node import write_attributes
from specc.passes.decompose.registry import decomposition
from specc.passes.rewrite import Editor, input_names, optional_name


@decomposition("Gelu", "BiasGelu", "FastGelu", domain=CONTRIB)
def _gelu(emit: Editor, node: Node) -> str:
    return gelu(emit, emit.add_all(*input_names(node)), node.input(), by_tanh=node.op == "FastGelu")


def gelu(emit: Editor, x: str, like: Value, *, by_tanh: bool) -> str:
    if by_tanh:
        cubic = emit.op("Add", x, emit.times(emit.op("Mul", x, emit.op("Mul", x, x)), like, 0.044715))
        gate = emit.op("Tanh", emit.times(cubic, like, math.sqrt(2 / math.pi)))
    else:
        gate = emit.op("Erf", emit.times(x, like, math.sqrt(0.5)))
    return emit.op("Mul", emit.times(x, like, 0.5), emit.op("Add", gate, emit.like(like, 1)))


@decomposition("QuickGelu", domain=CONTRIB)
def _quick_gelu(emit: Editor, node: Node) -> str:
    x = node.input()
    scaled = emit.times(x.name, x, node.attrs.get("alpha", 1.702))
    return emit.op("Mul", x.name, emit.op("Sigmoid", scaled))


@decomposition("FusedMatMul", domain=CONTRIB)
def _fused_matmul(emit: Editor, node: Node) -> str:
    def operand(value: Value, side: str) -> str:
        order = list(range(value.rank))
        if node.attrs.get(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if node.attrs.get(f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        return emit.transpose(value.name, order)

    product = emit.op("MatMul", operand(node.input(0), "A"), operand(node.input(1), "B"))
    alpha = node.attrs.get("alpha", 1.0)
    return product if alpha == 1 else emit.times(product, node.input(), alpha)


_PLAIN = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
_PARAMETERS = ("alpha", "beta", "gamma")


@decomposition(*_PLAIN, domain=CONTRIB)
def _with_activation(emit: Editor, node: Node) -> str:
    own: dict[str, Any] = {name: it for name, it in write_attributes(node).items() if not name.startswith("activation")}
    total = emit.add_all(emit.op(_PLAIN[node.op], *input_names(node)[:3], **own), optional_name(node, 3))
    activation, listed = node.attrs.get("activation"), node.attrs.get("activation_params", [])
    if activation == "Clip":
        lowest, highest = (emit.like(node.input(), bound) for bound in listed)
        return emit.op("Min", emit.op("Max", total, lowest), highest)
    parameters: dict[str, Any] = {name: node.attrs.get(f"activation_{name}") for name in _PARAMETERS}
    parameters.update(zip(_PARAMETERS, listed, strict=False))
    return emit.op(activation, total, **parameters) if activation else total
