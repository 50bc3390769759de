"""Gradients of fused attention, whose weights are worked out again, and of rotary embeddings."""

import math

from onnx import TensorProto

from specc.autodiff.gradients.matmul import swapped
from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError
from specc.layout.size import Shape, Size, divide, evaluate

_KNOWN = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softmax_precision"}
_HEAD_COUNTS = ("q_num_heads", "kv_num_heads")
_HEADS_LAST = (0, 3, 1, 2, 4)


@gradient_of("Attention", operands=(0, 1, 2, 3))
def attention(at: GradientContext) -> Term:
    """Every tensor is viewed as `[batch, key head, query head of that key, position, feature]`."""
    node = at.node
    if any(node.inputs[4:]) or any(value for name, value in node.attrs.items() if name not in _KNOWN):
        raise UnsupportedError("specc cannot differentiate Attention with a cache, a softcap or a window")
    is_flat = node.input().rank == 3
    heads, groups = (node.parameter(n) if is_flat else node.input(i).dims[1] for i, n in enumerate(_HEAD_COUNTS))

    def view(dims: Shape, count: Size) -> Shape:
        return dims[0], groups, divide(count, groups), dims[-2], divide(dims[-1], count if is_flat else 1)

    def by_head(tensor: Term, dims: Shape, count: Size) -> Term:
        shape = view(dims, count)
        if not is_flat:
            return tensor.reshape(shape, dims)
        return tensor.reshape([shape[dim] for dim in _HEADS_LAST], dims).transpose([0, 2, 3, 1, 4])

    counts = (heads, groups, groups)
    q, k, v = (by_head(at.input(index), node.input(index).dims, count) for index, count in enumerate(counts))
    g, queries = by_head(at.g, node.output().dims, heads), view(node.input().dims, heads)
    grouped = (*queries[:-1], node.input(1).dims[-2])
    plain, scale = (grouped[0], heads, *grouped[3:]), at.number("scale", 1 / math.sqrt(evaluate(queries[-1])))
    weights = _weights(at, (q.op("MatMul", swapped(k, 5)) * scale).reshape(plain), plain).reshape(grouped)
    spread = g.op("MatMul", swapped(v, 5))
    scores = weights * (spread - (spread * weights).sum([4]))
    if at.index == 3:
        return at.unbroadcast(scores.reshape(plain), plain)
    if at.index == 0:
        gradient = scores.op("MatMul", k) * scale
    else:
        left, right = (scores, q * scale) if at.index == 1 else (weights, g)
        gradient = swapped(left, 5).op("MatMul", right).sum([2])
    return (gradient.transpose(_HEADS_LAST) if is_flat else gradient).reshape(at.shape)


def _weights(at: GradientContext, scores: Term, shape: Shape) -> Term:
    """A query that may attend to nothing has no weights."""
    if at.node.has_input(3):
        mask, length = at.input(3), at.node.input(3).dims[-1]
        if isinstance(length, int) and isinstance(shape[-1], int) and length != shape[-1]:
            raise UnsupportedError("its mask is shorter than its keys")
        scores = scores.where(mask, -math.inf) if mask.dtype == TensorProto.BOOL else scores + mask
    if at.node.parameter("is_causal"):
        scores = scores.where(scores.filled(1, shape[2:]).op("Trilu", upper=0) > 0, -math.inf)
    return scores.op("Softmax", axis=3).where(scores > -math.inf)


@gradient_of("RotaryEmbedding")
def rotary_embedding(at: GradientContext) -> Term:
    """The same rotation, backwards."""
    positions = [at.input(3)] if at.node.has_input(3) else []
    return at.g.op("RotaryEmbedding", at.input(1), -at.input(2), *positions, **at.node.attrs)
