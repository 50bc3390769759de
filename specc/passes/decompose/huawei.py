"""Huawei's operators as plain ones, so that a CPU can run a model that has them. They follow Huawei's documentation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.huawei import is_integer_product
from specc.ir.write_node import write_attributes
from specc.passes.decompose.attention import keep_visible, scores_of
from specc.passes.decompose.codes import array_of
from specc.passes.decompose.normalisation import root_mean_square
from specc.passes.decompose.registry import refuse_extras, register
from specc.passes.decompose.rotary import half_turned
from specc.passes.rewrite import Editor, RewriteRule, lengths, optional_name

RMS_EPSILON = 1e-6  # NPURmsNorm's parser reads no other

_FLOAT = TensorProto.FLOAT
_BODIES: dict[tuple[str, str], RewriteRule] = {}


def plain_body(emit: Editor, node: Node) -> str | Sequence[str] | None:
    """A rewrite rule."""
    if is_integer_product(node):
        return _integer_product(emit, node)
    return _BODIES.get((node.domain, node.op), lambda *_: None)(emit, node)


def _factor(emit: Editor, node: Node, scale: Any) -> str:
    return emit.constant(scale * scale if node.attrs.get("sqrt_mode") else scale, _FLOAT)


@register(_BODIES, "AscendQuant")
def _quant(emit: Editor, node: Node) -> str:
    if node.attrs.get("quant_bit", 8) != 8 or node.attrs.get("round_mode", "Round") != "Round":
        raise UnsupportedError("does not round to the nearest int8")
    scaled = emit.op(
        "Mul", emit.cast(node.input().name, node.input().dtype, _FLOAT), _factor(emit, node, node.attrs["scale"])
    )
    rounded = emit.op("Round", emit.op("Add", scaled, emit.constant(node.attrs["offset"], _FLOAT)))
    clipped = emit.op("Min", emit.op("Max", rounded, emit.constant(-128, _FLOAT)), emit.constant(127, _FLOAT))
    return emit.op("Cast", clipped, to=TensorProto.INT8)


@register(_BODIES, "AscendAntiQuant")
def _anti_quant(emit: Editor, node: Node) -> str:
    centred = emit.op("Sub", emit.op("Cast", node.input().name, to=_FLOAT), emit.constant(node.attrs["offset"], _FLOAT))
    return emit.cast(emit.op("Mul", centred, _factor(emit, node, node.attrs["scale"])), _FLOAT, node.output().dtype)


@register(_BODIES, "AscendDequant")
def _dequant(emit: Editor, node: Node) -> str:
    """The low half of each uint64 is a channel's scale, as the bits of a float32."""
    x, scales = node.input(), array_of(node.input(1)).ravel()
    scales = scales.astype(np.uint32).view(np.float32) if scales.dtype == np.uint64 else scales
    is_image = x.rank == 4
    factors = _factor(emit, node, scales.reshape(-1, *[1] * (x.rank - 2) * is_image))
    scaled = emit.op("Mul", emit.op("Cast", x.name, to=_FLOAT), factors)
    return emit.cast(emit.op("Relu", scaled) if node.attrs.get("relu_flag") else scaled, _FLOAT, node.output().dtype)


def _integer_product(emit: Editor, node: Node) -> str:
    """A convolution pads with the code of zero, which is the offset of the AscendQuant before it."""
    x, weight, *bias = (emit.op("Cast", value.name, to=_FLOAT) for value in node.operands)
    own: dict[str, Any] = {name: it for name, it in write_attributes(node).items() if not name.startswith("offset")}
    before = node.input().producer()
    if node.op == "Conv" and before and before.op == "AscendQuant" and (offset := before.attrs["offset"]):
        x, axes = emit.op("Sub", x, emit.constant(offset, _FLOAT)), list(range(1, node.input(1).rank))
        sums = emit.op("Mul", emit.op("ReduceSum", weight, axes=axes, keepdims=0), emit.constant(offset, _FLOAT))
        bias = [emit.add_all(sums, *bias)]
    return emit.op("Cast", emit.op("Round", emit.op(node.op, x, weight, *bias, **own)), to=TensorProto.INT32)


@register(_BODIES, "BatchMultiClassNMS")
def _detections(emit: Editor, node: Node) -> list[str]:
    """Each class of each image is suppressed by itself. An image's best boxes come first, and zeros after them."""
    refuse_extras(node, inputs=(2, 3), attributes=["change_coordinate_frame", "transpose_box"])
    (batch, count, classes), most, dtype = node.input(1).dims, node.attrs["max_total_size"], node.input().dtype
    boxes = emit.transpose(emit.cast(node.input().name, dtype, _FLOAT), (0, 2, 1, 3))
    boxes = emit.reshape(emit.op("Expand", boxes, shape=[batch, classes, count, 4]), [batch * classes, count, 4])
    scores = emit.transpose(emit.cast(node.input(1).name, dtype, _FLOAT), (0, 2, 1))
    scores = emit.reshape(scores, [batch * classes, 1, count])
    limits = (emit.constant([node.attrs[name]], _FLOAT) for name in ("iou_threshold", "score_threshold"))
    kept = emit.op("NonMaxSuppression", boxes, scores, emit.sizes([node.attrs["max_size_per_class"]]), *limits)
    table = emit.filled(-np.inf, _FLOAT, [batch * classes, 1, count])
    table = emit.reshape(emit.op("ScatterND", table, kept, emit.op("GatherND", scores, kept)), [batch, classes * count])
    table = emit.op("Concat", table, emit.filled(-np.inf, _FLOAT, [batch, most]), axis=1)
    best, places = emit.ops(2, "TopK", table, K=[most], axis=1)
    is_found = emit.op("Greater", best, emit.constant(-np.inf, _FLOAT))
    places = emit.op("Where", is_found, places, emit.scalar(0))
    rows = emit.op("Expand", emit.op("Unsqueeze", places, axes=[2]), shape=[batch, most, 4])
    found = emit.op("GatherElements", emit.reshape(boxes, [batch, classes * count, 4]), rows, axis=1)
    labels = emit.op("Cast", emit.op("Div", places, emit.scalar(count)), to=_FLOAT)
    masks = emit.op("Unsqueeze", is_found, axes=[2]), is_found, is_found
    results = (
        emit.op("Where", *pair, emit.constant(0, _FLOAT)) for pair in zip(masks, (found, best, labels), strict=True)
    )
    number = emit.op("ReduceSum", emit.op("Cast", is_found, to=TensorProto.INT32), axes=[1], keepdims=0)
    return [*(emit.cast(result, _FLOAT, dtype) for result in results), number]


@register(_BODIES, "NPURmsNorm")
def _rms_norm(emit: Editor, node: Node) -> list[str]:
    x = node.input()
    wide = emit.cast(x.name, x.dtype, _FLOAT)
    root = root_mean_square(emit, wide, [x.rank - 1], emit.constant(RMS_EPSILON, _FLOAT))
    normalised = emit.cast(emit.op("Div", wide, root), _FLOAT, x.dtype)
    return [emit.op("Mul", normalised, node.input(1).name), emit.op("Reciprocal", root)]


@register(_BODIES, "NPURotaryMul")
def _rotary_mul(emit: Editor, node: Node) -> str:
    x, cos, sin = (value.name for value in node.operands)
    turned = half_turned(emit, x, lengths(node.input())[3])
    return emit.op("Add", emit.op("Mul", x, cos), emit.op("Mul", turned, sin))


@register(_BODIES, "NPUPromptFlashAttention")
def _prompt_attention(emit: Editor, node: Node) -> str:
    """Its mask is true where a key is hidden."""
    refuse_extras(node, inputs=range(5, len(node.inputs)), attributes=["sparse_mode"])
    (batch, heads, length, features), (_, kv_heads, keys, _) = lengths(node.input()), lengths(node.input(1))
    if node.attrs["input_layout"] != "BNSD" or min(node.attrs.get(f"{it}_tokens", 0) for it in ("pre", "next")) < keys:
        raise UnsupportedError("is not of the layout BNSD, with all tokens in reach")
    query = emit.times(node.input().name, node.input(), node.attrs.get("scale_value", 1.0))
    scores = scores_of(
        emit, emit.reshape(query, [batch, kv_heads, heads // kv_heads * length, features]), node.input(1).name
    )
    scores = emit.add_all(emit.reshape(scores, [batch, heads, length, keys]), optional_name(node, 3))
    if mask := optional_name(node, 4):
        scores = keep_visible(emit, emit.op("Not", mask), scores, node.input())
    weights = emit.reshape(emit.op("Softmax", scores, axis=3), [batch, kv_heads, heads // kv_heads * length, keys])
    return emit.reshape(emit.op("MatMul", weights, node.input(2).name), node.output().dims)


@register(_BODIES, "NPUWeightQuantBatchMatmulV2")
def _weight_quant_matmul(emit: Editor, node: Node) -> str:
    """An int32 holds eight signed 4-bit columns, lowest bits first."""
    refuse_extras(node, inputs=(4, 5))
    x, weight, (length, columns) = (
        node.input(),
        node.input(1).name,
        (lengths(node.input())[1], lengths(node.output())[1]),
    )
    if node.input(1).dtype == TensorProto.INT32:
        words = emit.op("Cast", emit.reshape(weight, [length, columns // 8, 1]), to=TensorProto.INT64)
        shifted = emit.op("Div", emit.op("Mod", words, emit.scalar(2**32)), emit.sizes(16**n for n in range(8)))
        weight = emit.op(
            "Sub", emit.op("Mod", emit.op("Add", shifted, emit.scalar(8)), emit.scalar(16)), emit.scalar(8)
        )
    weight = emit.reshape(emit.op("Cast", weight, to=x.dtype), [length, columns])
    groups = emit.constant(np.arange(length) // (node.attrs.get("antiquant_group_size") or length))

    def by_row(index: int) -> str:
        rows = emit.reshape(node.input(index).name, [math.prod(lengths(node.input(index))) // columns, columns])
        return emit.op("Gather", rows, groups, axis=0)

    weight = emit.op("Mul", emit.add_all(weight, by_row(3) if node.has_input(3) else ""), by_row(2))
    return emit.add_all(emit.op("MatMul", x.name, weight), optional_name(node, 6))
