"""Huawei's fused operators. Their kernels differ by chip, type, shape and release, so ATC is asked about each use."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from specc.ascend.chips.operators import parsed_opsets
from specc.ascend.chips.target import Target
from specc.ir.graph import Node
from specc.ir.infer.node import infer_node
from specc.ir.schema import CONTRIB
from specc.ir.write_node import model_of, value_info, write_node
from specc.layout.size import product
from specc.passes.decompose.codes import stored
from specc.passes.decompose.grouped import PAST_KEY, PAST_VALUE, Grouped
from specc.passes.decompose.huawei import RMS_EPSILON
from specc.passes.decompose.normalisation import EMBEDDING_EPSILON, epsilon_of
from specc.passes.decompose.quantised import blocks_of
from specc.passes.decompose.rotary import rotation_of
from specc.passes.rewrite import Editor, input_names, lengths, optional_name

_ALL_TOKENS = 2**31 - 1
_GROUP_UNIT = 32

_Results = str | list[str] | None


def fused_form(emit: Editor, node: Node, target: Target) -> _Results:
    """What is written for a form that ATC refuses is left unread."""
    form = _FORMS.get((node.domain, node.op)) if target.accepts else None
    results = form(emit, node) if form else None
    return results if results and _is_accepted(emit, target) else None


def prompt_attention(
    emit: Editor, node: Node, grouped: Grouped, operands: Sequence[str], visible: Callable[[], str], target: Target
) -> str | None:
    """Writes NPUPromptFlashAttention, which needs the cached and the new keys in one tensor.

    That copy pays only for a chunk of a prompt. ATC's parser takes a mask only after a bias, so that is zeros.
    """
    if not target.accepts or grouped.length == 1 or grouped.has_sinks or node.attrs.get("softcap"):
        return None
    query, *new = operands
    keys = lengths(node.input(PAST_KEY))[2] + grouped.length
    joined = (
        emit.op("Concat", node.input(it).name, x, axis=2) for it, x in zip((PAST_KEY, PAST_VALUE), new, strict=True)
    )
    attended = emit.op(
        "NPUPromptFlashAttention",
        query,
        *joined,
        emit.filled(0, node.input().dtype, [1, grouped.heads, grouped.length, keys]),
        emit.op("Not", visible()),
        num_heads=grouped.heads,
        num_key_value_heads=grouped.kv_heads,
        input_layout="BNSD",
        scale_value=1.0,
        pre_tokens=_ALL_TOKENS,
        next_tokens=_ALL_TOKENS,
        inner_precise=0,
    )
    return attended if _is_accepted(emit, target) else None


def _is_accepted(emit: Editor, target: Target) -> bool:
    for node in emit.added:
        infer_node(node)
    (fused,) = (node for node in emit.added if node.op.startswith("NPU"))
    model = model_of(None, {"": target.opset})
    model.graph.node.append(write_node(fused))
    model.graph.input.extend(map(value_info, dict.fromkeys(fused.operands)))
    model.graph.output.extend(map(value_info, fused.results))
    if target.accepts and target.opset in parsed_opsets(fused.op) and target.accepts(model):
        return True
    emit.graph.remove(emit.added[(first := emit.added.index(fused)) :])
    del emit.added[first:]
    return False


def _rms_norm(emit: Editor, node: Node) -> _Results:
    """Scaling its input gives the operator another epsilon. Scaling it up could overflow."""
    adds, x = node.domain == CONTRIB, node.input()
    weight, epsilon = node.input(1 + adds), epsilon_of(node, EMBEDDING_EPSILON) if adds else epsilon_of(node)
    has_statistics = any(value and value.is_read for value in node.writes[1:3])
    is_plain = weight.dims == x.dims[node.axis(-1) :] == x.dims[-1:] and weight.dtype == x.dtype
    if has_statistics or not is_plain or epsilon < np.float32(RMS_EPSILON):
        return None
    total = emit.add_all(*input_names(node)[:2], optional_name(node, 3)) if adds else x.name
    factor = math.sqrt(float(np.float32(RMS_EPSILON)) / epsilon)
    normalised, _ = emit.ops(2, "NPURmsNorm", total if factor == 1 else emit.times(total, x, factor), weight.name)
    return [normalised, "", "", total] if adds else normalised


def _rotary(emit: Editor, node: Node) -> _Results:
    x, cos, sin, width, features = rotation_of(emit, node)
    if node.attrs.get("interleaved") or width != features:
        return None
    return emit.reshape(emit.op("NPURotaryMul", x, cos, sin), node.input().dims)


def _quantised_product(emit: Editor, node: Node) -> _Results:
    """The operator computes (weight + offset) * scale, on signed codes of [in, out]."""
    codes, bits, block, scales, zeros = blocks_of(node)
    x, (columns, length), middle = node.input(), codes.shape, 2 ** (bits - 1)
    if bits not in (4, 8) or block % _GROUP_UNIT or columns % 8:
        return None
    signed = np.ascontiguousarray((codes ^ np.uint8(middle)).T)
    weight = signed.view(np.int8) if bits == 8 else (signed[:, ::2] | signed[:, 1::2] << np.uint8(4)).view("<i4")
    offsets = (
        ""
        if isinstance(zeros, int)
        else stored(emit, (middle - zeros[:, : scales.shape[1]].astype(np.float32)).T.astype(scales.dtype))
    )
    rows = emit.reshape(x.name, [product(x.dims[:-1]), length], x.dims)
    operands = rows, stored(emit, weight), stored(emit, scales.T), offsets
    total = emit.op("NPUWeightQuantBatchMatmulV2", *operands, antiquant_group_size=block if block < length else 0)
    return emit.add_all(emit.reshape(total, lengths(node.output())), optional_name(node, 5))


_FORMS: dict[tuple[str, str], Callable[[Editor, Node], _Results]] = {
    ("", "SimplifiedLayerNormalization"): _rms_norm,
    (CONTRIB, "SkipSimplifiedLayerNormalization"): _rms_norm,
    (CONTRIB, "RotaryEmbedding"): _rotary,
    (CONTRIB, "MRotaryEmbedding"): _rotary,
    (CONTRIB, "MatMulNBits"): _quantised_product,
}
