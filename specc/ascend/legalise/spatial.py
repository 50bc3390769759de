"""Convolution, pooling and resizing, in the forms that ATC's parsers read correctly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from specc.ascend.legalise.standard import rule
from specc.errors import UndecidableError, UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.kernels import run_node
from specc.ir.infer.shapes import resized_axes
from specc.passes.opset import CONVERSIONS, convert
from specc.passes.rewrite import Editor, lengths
from specc.source.constant import Array

_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@rule("Conv")
def _conv(emit: Editor, node: Node) -> list[str]:
    kernel, ones = lengths(node.input(1))[2:], [1] * (node.input().rank - 2)
    strides, dilations = node.attrs.get("strides", ones), node.attrs.get("dilations", ones)
    pads = node.attrs.get("pads", [0] * 2 * len(kernel))
    return convert(emit, node, auto_pad=None, kernel_shape=kernel, strides=strides, dilations=dilations, pads=pads)


@rule("ConvTranspose")
def _conv_transpose(emit: Editor, node: Node) -> list[str]:
    return convert(emit, node, kernel_shape=lengths(node.input(1))[2:])


@rule("MaxPool", "AveragePool", "LpPool")
def _pool(emit: Editor, node: Node) -> str | list[str]:
    """Every SAME that numbers can express has been spelt out by now. ATC would read SAME_LOWER as SAME_UPPER."""
    if any(value.is_read for value in node.results[1:]):
        raise UnsupportedError("gives Indices, which ATC refuses")
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        raise UnsupportedError("has an auto_pad that comes out negative, which ATC cannot be told")
    if node.op == "MaxPool" and node.input().rank < 5 and max(node.attrs.get("dilations") or [1]) > 1:
        raise UnsupportedError("has dilations, which ATC would drop without a word")
    changes: dict[str, Any] = {
        "storage_order": None,
        "strides": node.attrs.get("strides", [1] * (node.input().rank - 2)),
    }
    if set(node.attrs.get("dilations", ())) == {1}:
        changes["dilations"] = None
    if (dtype := node.input().dtype) in (TensorProto.INT8, TensorProto.UINT8):  # no kernel has them; float16 is exact
        (pooled,) = convert(emit, node, [emit.op("Cast", node.input().name, to=TensorProto.FLOAT16)], **changes)
        return emit.op("Cast", pooled, to=dtype)
    return convert(emit, node, **changes)


@rule("GlobalAveragePool")
def _global_average(emit: Editor, node: Node) -> str:
    """Its own kernel has only float16."""
    return emit.op("ReduceMean", node.input().name, axes=list(range(2, node.input().rank)), keepdims=1)


@rule("LRN")
def _lrn(emit: Editor, node: Node) -> list[str]:
    if node.attrs["size"] % 2 == 0:
        raise UnsupportedError("has an even size, which ATC refuses")
    return convert(emit, node)


@rule("GridSample")
def _grid_sample(emit: Editor, node: Node) -> list[str]:
    if node.input().rank != 4:
        raise UnsupportedError("is not two-dimensional, as it must be in every opset of ATC's")
    mode = node.attrs.get("mode", "linear")
    return convert(emit, node, mode=_OLD_GRID_MODES.get(mode, mode))


@rule("RoiAlign")
def _roi_align(emit: Editor, node: Node) -> str | Sequence[str] | None:
    if node.attrs.get("mode", "avg") != "avg":
        raise UnsupportedError("has mode=max, which ATC would drop without a word")
    return CONVERSIONS["", node.op](emit, node)


@rule("Resize", "Upsample")
def _resize(emit: Editor, node: Node) -> str | list[str]:
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedError("uses tf_crop_and_resize, which ATC does not implement")
    if node.attrs.get("mode", "nearest") == "nearest":
        return _nearest(emit, node)
    if node.attrs.get("antialias") or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("uses antialias or keep_aspect_ratio_policy, which ATC silently ignores")
    is_usual_cubic = node.attrs.get("cubic_coeff_a", -0.75) == -0.75 and not node.attrs.get("exclude_outside")
    if node.attrs["mode"] == "cubic" and not is_usual_cubic:
        raise UnsupportedError("has cubic_coeff_a or exclude_outside, which ATC would drop without a word")
    scales = np.ones(node.input().rank, np.float32)
    if given := node.parameter("scales"):
        scales[resized_axes(node)] = given
    target = _resize_operands(emit, scales) if given else _resize_operands(emit, np.array(node.output().dims))
    if node.opset < 11:
        return emit.op(
            "Resize", node.input().name, mode="linear", coordinate_transformation_mode="asymmetric", **target
        )
    return convert(emit, node, [node.input().name], axes=None, **target)


def _resize_operands(emit: Editor, scales_or_sizes: Array) -> dict[str, Any]:
    """Before opset 13 an absent operand is written as an empty one."""
    absent = np.empty(0, np.float32) if emit.opset < 13 else None
    if scales_or_sizes.dtype == np.float32:
        return {"roi": absent, "scales": scales_or_sizes}
    return {"roi": absent, "scales": absent, "sizes": scales_or_sizes}


def _nearest(emit: Editor, node: Node) -> str:
    """ATC never reads `nearest_mode`. Plain repetition is safe all the same; anything else becomes a Gather an axis."""
    x, shape = node.input().name, lengths(node.input())
    taken = _nearest_indices(node)
    factors = [len(indices) // length for indices, length in zip(taken, shape, strict=True)]
    is_repetition = all(
        np.array_equal(i, np.arange(n).repeat(f)) for i, n, f in zip(taken, shape, factors, strict=True)
    )
    if is_repetition and len(shape) == 4 and factors[:2] == [1, 1]:
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return emit.op("Resize", x, **modes, **_resize_operands(emit, np.array(factors, np.float32)))
    for axis, (indices, length) in enumerate(zip(taken, shape, strict=True)):
        if not np.array_equal(indices, np.arange(length)):
            x = emit.op("Gather", x, emit.constant(indices, TensorProto.INT64), axis=axis)
    return x


def _nearest_indices(node: Node) -> list[Array]:
    """Which elements the node takes along each axis, found by resizing their numbers."""
    shape = lengths(node.input())
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    if (results := run_node(node, {node.input(): numbers})) is None:
        raise UndecidableError
    lines = [np.moveaxis(results[0], axis, -1)[(0,) * (len(shape) - 1)] for axis in range(len(shape))]
    return [np.unravel_index(line, shape)[axis] for axis, line in enumerate(lines)]
