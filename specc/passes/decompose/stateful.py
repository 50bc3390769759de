"""onnxruntime's operators with a convolution's or a recurrence's state, and their gates, as plain operators."""

import math

from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.recurrence import Heads, delta_net_heads, linear_attention_heads
from specc.ir.schema import CONTRIB
from specc.passes.canonicalise.packed_qkv import unpacked_heads
from specc.passes.decompose.normalisation import epsilon_of, root_mean_square
from specc.passes.decompose.recurrence import Recurrence, recur
from specc.passes.decompose.registry import decomposition, refuse_extras
from specc.passes.rewrite import Editor, lengths

_FLOAT = TensorProto.FLOAT
_V_MAJOR = (0, 1, 3, 2)
_BOUNDED_GATES = ("kda", "sigmoid")


@decomposition("CausalConvWithState")
@decomposition("CausalConvWithState", domain=CONTRIB)
def _causal_convolution(emit: Editor, node: Node) -> list[str]:
    """A few shifted products need no matrix unit, which on some chips has only float16."""
    refuse_extras(
        node, outputs=(2,), attributes=["state_window", "state_length", "input_channels", "input_channel_offset"]
    )
    x, is_last = node.input(), node.attrs.get("channels_last", 0)
    if node.input(1).rank != 3 or node.attrs.get("state_channels_last", -1) not in (-1, is_last):
        raise UnsupportedError("cannot be decomposed in this layout", "export the model without this fusion")
    shape, axis, taps, step = lengths(x), 1 if is_last else 2, lengths(node.input(1))[2], node.attrs.get("dilation", 1)
    tokens, kept, by_channel = shape[axis], (taps - 1) * step, shape[2:] if is_last else [shape[1], 1]

    def window(tensor: str, start: int, length: int) -> str:
        return emit.op("Slice", tensor, starts=[start], ends=[start + length], axes=[axis])

    joined, state = x.name, ""
    if kept:
        zeros = [*shape[:axis], kept, *shape[axis + 1 :]]
        past = node.input(3).name if node.has_input(3) else emit.filled(0, x.dtype, zeros)
        joined = emit.op("Concat", past, x.name, axis=axis)
        state = window(joined, tokens, kept)
    wide, weights = emit.cast(joined, x.dtype, _FLOAT), _wide(emit, node, 1)
    terms = [
        emit.op("Mul", window(wide, tap * step, tokens), emit.reshape(weight, by_channel))
        for tap, weight in enumerate(emit.ops(taps, "Split", weights, axis=2, split=[1] * taps))
    ]
    total = emit.add_all(*terms, emit.reshape(_wide(emit, node, 2), by_channel) if node.has_input(2) else "")
    if node.attrs.get("activation", "none") != "none":
        total = _silu(emit, total)
    return [emit.cast(total, _FLOAT, x.dtype), state]


@decomposition("LinearAttention")
@decomposition("LinearAttention", domain=CONTRIB)
def _linear_attention(emit: Editor, node: Node) -> list[str]:
    refuse_extras(node, attributes=["state_window"])
    heads, (rows, tokens, _) = linear_attention_heads(node), lengths(node.input())
    rule = node.attrs.get("update_rule", "gated_delta")
    query, key, value, state = (_wide(emit, node, index) for index in range(4))
    decay, size = (_wide(emit, node, 4), lengths(node.input(4))[2] // heads.values) if "gated" in rule else ("", 1)
    beta, betas = (_wide(emit, node, 5), lengths(node.input(5))[2]) if "delta" in rule else ("", 1)
    query = _scaled(emit, node, query, heads)
    result, state = recur(emit, Recurrence(rows, tokens, heads, query, key, value, state, decay, size, beta, betas))
    return _narrowed(emit, node, emit.reshape(result, node.output().dims), state)


@decomposition("GatedDeltaNet", domain=CONTRIB)
def _gated_delta_net(emit: Editor, node: Node) -> list[str]:
    refuse_extras(node, inputs=(3,), outputs=(2,))
    heads, token_dims = delta_net_heads(node), lengths(node.output())[:-2]
    rows = token_dims[0] if len(token_dims) == 2 else lengths(node.input(6))[0]
    given = [value.name for value in node.operands[:3]] if node.has_input(1) else unpacked_heads(emit, node)
    query, key, value = (emit.cast(tensor, node.input().dtype, _FLOAT) for tensor in given)
    if node.attrs.get("qk_l2_norm"):
        epsilon = 1e-6 if node.attrs.get("gate_activation") in _BOUNDED_GATES else 1e-12
        query, key = (_of_unit_length(emit, tensor, len(token_dims) + 1, epsilon) for tensor in (query, key))
    size = heads.key_size if node.has_input(4) and node.input(4).rank > len(token_dims) + 1 else 1
    decay = _delta_net_decay(emit, node, heads.values, size) if node.has_input(4) else ""
    beta = _wide(emit, node, 5)
    if beta and node.attrs.get("beta_activation") == "sigmoid":
        beta = emit.op("Sigmoid", beta)
    state = emit.transpose(node.input(6).name, _V_MAJOR) if node.has_input(6) else ""
    operands = _scaled(emit, node, query, heads), key, value, state, decay, size, beta, heads.values
    result, state = recur(emit, Recurrence(rows, math.prod(token_dims) // max(rows, 1), heads, *operands))
    return _narrowed(emit, node, emit.reshape(result, node.output().dims), emit.transpose(state, _V_MAJOR))


def _delta_net_decay(emit: Editor, node: Node, heads: int, size: int) -> str:
    decay, activation = _wide(emit, node, 4), node.attrs.get("gate_activation", "none")
    if activation == "none":
        return decay
    bias = emit.reshape(node.input(8).name, [heads, math.prod(lengths(node.input(8))) // heads])
    tokens = math.prod(lengths(node.input(4))) // (heads * size)
    shifted = emit.op("Add", emit.reshape(decay, [tokens, heads, size]), bias)
    rate = emit.op("Exp", emit.reshape(node.input(7).name, [heads, 1]))
    if activation in _BOUNDED_GATES:
        lowest = emit.constant(node.attrs.get("gate_lower_bound", -5.0), _FLOAT)
        return emit.op("Mul", emit.op("Sigmoid", emit.op("Mul", shifted, rate)), lowest)
    return emit.op("Mul", emit.op("Softplus", shifted), emit.op("Neg", rate))


@decomposition("LinearAttentionGate", domain=CONTRIB)
def _linear_attention_gate(emit: Editor, node: Node) -> list[str]:
    shifted = emit.op("Add", _wide(emit, node, 0), node.input(1).name)
    decay = emit.op("Mul", emit.op("Softplus", shifted), node.input(2).name)
    return _narrowed(emit, node, decay, emit.op("Sigmoid", _wide(emit, node, 3)) if node.has_input(3) else "")


@decomposition("GatedRMSNorm", domain=CONTRIB)
def _gated_rms_norm(emit: Editor, node: Node) -> list[str]:
    shape, (size,) = lengths(node.input()), lengths(node.input(1))
    groups = emit.reshape(_wide(emit, node, 0), [math.prod(shape) // size, size], shape)
    spread = root_mean_square(emit, groups, [1], emit.constant(epsilon_of(node), _FLOAT))
    scaled = emit.reshape(emit.op("Mul", emit.op("Div", groups, spread), _wide(emit, node, 1)), shape)
    gate = _wide(emit, node, 2)
    gate = emit.op("Sigmoid", gate) if node.attrs.get("activation") == "sigmoid" else _silu(emit, gate)
    return _narrowed(emit, node, emit.op("Mul", scaled, gate))


def _wide(emit: Editor, node: Node, index: int) -> str:
    """Returns an operand in float32, as the kernels compute, or nothing if it is absent."""
    return emit.cast(node.input(index).name, node.input(index).dtype, _FLOAT) if node.has_input(index) else ""


def _narrowed(emit: Editor, node: Node, *results: str) -> list[str]:
    pairs = zip(results, node.writes, strict=False)
    return [emit.cast(tensor, _FLOAT, value.dtype) if tensor and value else "" for tensor, value in pairs]


def _scaled(emit: Editor, node: Node, query: str, heads: Heads) -> str:
    scale = node.attrs.get("scale") or 1 / math.sqrt(heads.key_size)
    return query if scale == 1 else emit.op("Mul", query, emit.constant(scale, _FLOAT))


def _of_unit_length(emit: Editor, x: str, axis: int, epsilon: float) -> str:
    squares = emit.op("ReduceSum", emit.op("Mul", x, x), axes=[axis], keepdims=1)
    return emit.op("Div", x, emit.op("Sqrt", emit.op("Add", squares, emit.constant(epsilon, _FLOAT))))


def _silu(emit: Editor, x: str) -> str:
    return emit.op("Mul", x, emit.op("Sigmoid", x))
