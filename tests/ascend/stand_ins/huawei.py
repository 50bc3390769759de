"""Huawei's operators in NumPy, written from their documentation. They share no code with specc's own bodies."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def squared(scale, sqrt_mode):
    return scale * scale if sqrt_mode else scale


def quant(x, *, scale, offset, sqrt_mode=0, **_):
    return (
        np.rint(np.float32(x) * np.float32(squared(scale, sqrt_mode)) + np.float32(offset))
        .clip(-128, 127)
        .astype(np.int8)
    )


def anti_quant(x, *, scale, offset, sqrt_mode=0, dtype=0, **_):
    return ((np.float32(x) - offset) * squared(scale, sqrt_mode)).astype(np.float16 if dtype == 1 else np.float32)


def dequant(x, scales, *, sqrt_mode=0, relu_flag=0, dtype=0, **_):
    scales = scales.ravel().view(np.float32)[::2] if scales.dtype == np.uint64 else scales.ravel()
    y = np.float32(x) * squared(scales[:, None, None] if x.ndim == 4 else scales, sqrt_mode)
    return (y.clip(0) if relu_flag else y).astype(np.float16 if dtype == 1 else np.float32)


def overlap(first, second):
    sides = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0)
    return sides.prod() / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - sides.prod())


def detections(boxes, scores, *, iou_threshold, score_threshold, max_size_per_class, max_total_size, **_):
    table, counts = np.zeros((len(scores), max_total_size, 6), boxes.dtype), np.zeros(len(scores), np.int32)
    for image, (corners, own) in enumerate(zip(np.broadcast_to(boxes, (*scores.shape, 4)), scores, strict=True)):
        found = []
        for label in range(own.shape[1]):
            kept = []
            for index in np.argsort(-own[:, label], kind="stable"):
                box, score = np.float64(corners[index, label]), own[index, label]
                if score > score_threshold and all(overlap(box, np.array(it[:4])) <= iou_threshold for it in kept):
                    kept.append([*box, score, label])
            found += kept[:max_size_per_class]
        found = sorted(found, key=lambda row: -row[4])[:max_total_size]
        table[image, : len(found)], counts[image] = np.reshape(found, (-1, 6)), len(found)
    return table[..., :4], table[..., 4], table[..., 5], counts


def rms_norm(x, gain, **_):
    inverse = (np.square(np.float32(x)).mean(-1, keepdims=True) + 1e-6) ** -0.5
    return (x * inverse * gain).astype(x.dtype), inverse


def rotary_mul(x, cos, sin):
    first, second = np.split(np.float32(x), 2, -1)
    return (np.float32(x) * cos + np.concatenate([-second, first], -1) * sin).astype(x.dtype)


def prompt_attention(query, key, value, shift=None, hidden=None, *, input_layout, scale_value=1.0, **_):
    assert input_layout == b"BNSD"
    key, value = (np.float64(it).repeat(query.shape[1] // it.shape[1], 1) for it in (key, value))
    scores = query @ key.swapaxes(2, 3) * scale_value + (0 if shift is None else shift)
    scores = scores if hidden is None else np.where(hidden, -np.inf, scores)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).astype(query.dtype)


def weight_quant_matmul(x, weight, scales, offsets=None, _scale=None, _offset=None, bias=None, **settings):
    if weight.dtype == np.int32:  # eight signed columns of 4 bits, the lowest first
        nibbles = (weight[..., None] >> np.arange(0, 32, 4)) & 15
        weight = np.where(nibbles < 8, nibbles, nibbles - 16).reshape(len(weight), -1)

    def by_row(groups):
        groups = np.float64(groups).reshape(-1, weight.shape[1])
        return groups.repeat(settings.get("antiquant_group_size") or len(weight), 0)[: len(weight)]

    restored = (weight + (0 if offsets is None else by_row(offsets))) * by_row(scales)
    return (x @ restored + (0 if bias is None else bias)).astype(x.dtype)


OPERATORS = {
    "AscendQuant": quant,
    "AscendAntiQuant": anti_quant,
    "AscendDequant": dequant,
    "BatchMultiClassNMS": detections,
    "NPURmsNorm": rms_norm,
    "NPURotaryMul": rotary_mul,
    "NPUPromptFlashAttention": prompt_attention,
    "NPUWeightQuantBatchMatmulV2": weight_quant_matmul,
}


def integer_product(node, settings, operands, zero_code):
    """A convolution of codes pads with the code of zero."""
    x, *others = map(np.float64, operands)
    settings = {name: value for name, value in settings.items() if not name.startswith("offset")}
    if node.op_type == "Conv":
        x = np.pad(
            x, [(0, 0), (0, 0), *np.reshape(settings.pop("pads", [0] * 4), (2, -1)).T], constant_values=zero_code
        )
    plain = helper.make_node(node.op_type, node.input, node.output, **settings)
    return ReferenceEvaluator(plain).run(None, dict(zip(node.input, [x, *others], strict=True)))[0].astype(np.int32)


def evaluate(model, inputs):
    """Runs a model that has such operators. ONNX's reference implementation runs its other nodes."""
    graph, opsets, zero_codes = model.graph, {it.domain: it.version for it in model.opset_import}, {}
    values = {"": None} | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values |= {info.name: array for info, array in zip(graph.input, inputs, strict=True)}
    for node in graph.node:
        operands = [values[name] for name in node.input]
        settings = {it.name: helper.get_attribute_value(it) for it in node.attribute}
        if node.op_type in OPERATORS:
            results = OPERATORS[node.op_type](*operands, **settings)
            zero_codes[node.output[0]] = settings.get("offset", 0)
        elif node.op_type in ("Conv", "Gemm", "MatMul") and operands[0].dtype == np.int8:
            results = integer_product(node, settings, operands, zero_codes.get(node.input[0], 0))
        else:
            ports = (
                [helper.make_empty_tensor_value_info(it) for it in side if it] for side in (node.input, node.output)
            )
            alone = ReferenceEvaluator(helper.make_graph([node], "node", *ports), opsets)
            with np.errstate(all="ignore"):
                results = tuple(alone.run(None, {name: values[name] for name in node.input if name}))
        values.update(zip(node.output, results if isinstance(results, tuple) else [results], strict=False))
    return [values[info.name] for info in graph.output]
