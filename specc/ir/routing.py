"""How MoE and QMoE route tokens, in plain operators, and how QMoE stores its weights."""

from onnx import TensorProto

from specc.ir.builder import Builder
from specc.ir.graph import Node

ROUTER_WEIGHTS = 14  # among QMoE's operands


def route(emit: Builder, node: Node, scores: str, weights: str, dtype: int) -> tuple[str, str]:
    """Each token's experts, and their shares of its result, as on the CPU: there QMoE always normalises a softmax.

    Of equal scores, the operator takes the later expert.
    """
    last, scores = node.input(1).dims[1] - 1, emit.cast(scores, node.input(1).dtype, TensorProto.FLOAT)
    backwards = emit.op("Slice", scores, starts=[-1], ends=[-last - 2], axes=[1], steps=[-1])
    chosen = emit.op("Sub", emit.scalar(last), emit.ops(2, "TopK", backwards, K=[node.parameter("k", 1)])[1])
    if weights:
        shares = emit.cast(weights, node.input(ROUTER_WEIGHTS).dtype, TensorProto.FLOAT)
    else:
        shares = emit.op("Softmax", scores, axis=1)
    shares = emit.op("GatherElements", shares, chosen, axis=1)
    if node.parameter("normalize_routing_weights") or (node.op == "QMoE" and not weights):
        shares = emit.op("Div", shares, emit.op("ReduceSum", shares, axes=[1]))
    return chosen, emit.cast(shares, TensorProto.FLOAT, dtype)


def has_plain_integers(node: Node) -> bool:
    """Of a QMoE. Weights for a GPU, which takes only 16-bit floats, are by default in its own order."""
    bits = node.attrs.get("expert_weight_bits", 4)
    is_raw = node.attrs.get("weights_prepacked", int(node.input().dtype != TensorProto.FLOAT)) == 0
    is_uniform = all(node.attrs.get(f"fc{layer}_expert_weight_bits", bits) == bits for layer in (1, 2, 3))
    return is_raw and is_uniform and node.attrs.get("quant_type", "int") == "int"
