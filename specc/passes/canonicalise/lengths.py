"""Writing a node again so that its attributes say what onnxruntime does with it.

onnxruntime checks a graph with ONNX's inference, and ATC has its own. Where either would work out another length than
the kernel gives, the node's neighbours in a rank's graph would no longer fit it.
"""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.shapes import LARGEST, UNBOUNDED, resized_axes, windows
from specc.ir.infer.windows import CONVOLUTIONS, POOLS, is_channels_last, slides
from specc.ir.write_node import write_type
from specc.layout.size import Size, evaluate, is_static, scaled
from specc.passes.rewrite import Editor, RewriteRule, rewrite

_FAR = 10**7


def spell_out_lengths(graph: Graph) -> bool:
    batches = {length for value in graph.inputs for length in value.dims[:1] if not isinstance(length, int)}

    def spell_out(emit: Editor, node: Node) -> str | Sequence[str] | None:
        if any(value.sizes is None for value in node.operands):
            return None
        try:
            return _SPELLINGS[node.op](emit, node) or _without_far_ends(emit, node, batches)
        except (UnsupportedError, ValueError, KeyError, IndexError):  # onnxruntime will say if it is wrong
            return None

    return rewrite(graph, spell_out, ops=_SPELLINGS)


def forget_branch_shapes(graph: Graph) -> None:
    """What an If's branch declares is often stale. onnxruntime lets that pass only where it cannot infer the truth."""
    for node in (node for each in (graph, *graph.subgraphs()) for node in each.nodes if node.op == "If"):
        for value in (value for branch in node.subgraphs for value in branch.values.values()):
            if value.declared and value.declared.HasField("tensor_type"):
                value.declared = write_type(value.declared.tensor_type.elem_type, None)


def _range(emit: Editor, node: Node) -> list[str] | None:
    """onnxruntime runs a Range between vectors of one element, but not once folding has made one a constant.

    Nor does inference tell the length of such a Range.
    """

    def as_scalar(bound: Value) -> str:
        if bound.constant:
            return emit.constant(bound.constant.array().reshape(()))
        return emit.op("Squeeze", bound.name, axes=[0])

    vectors = [value for value in node.operands if value.is_fixed and value.sizes == (1,)]
    return emit.again(node, *(as_scalar(it) if it in vectors else it.name for it in node.operands)) if vectors else None


def _concat(emit: Editor, node: Node) -> str | None:
    """onnxruntime ignores an operand that adds nothing, but ONNX's inference takes its numbers for the result's."""
    axis, result = node.axis(), node.output().dims

    def misleads(shape: Sequence[Size]) -> bool:
        others = (pair for dim, pair in enumerate(zip(shape, result, strict=True)) if dim != axis)
        return shape[axis] == 0 and any(isinstance(own, int) and own != joined for own, joined in others)

    kept = [value.name for value in node.operands if not misleads(value.dims)]
    return emit.op("Concat", *kept, axis=axis) if 0 < len(kept) < len(node.operands) else None


def _padding(emit: Editor, node: Node) -> list[str] | None:
    """SAME becomes numbers, and `ceil_mode` stays only for windows that do overhang."""
    is_same, has_ceil_mode = node.attrs.get("auto_pad", "").startswith("SAME"), node.attrs.get("ceil_mode")
    if not (is_same or has_ceil_mode):
        return None
    found = slides(node)
    if not is_static(number for slide in found for number in slide):
        return None
    before, after = [evaluate(slide.before) for slide in found], [evaluate(slide.after) for slide in found]
    rounds_up = bool(has_ceil_mode) and any(evaluate(slide.overhang) > 0 for slide in found)
    for dim, slide in enumerate(found if rounds_up else ()):
        if evaluate(slide.overhang) < 0:  # rounding up would add a window, which onnxruntime drops
            after[dim] += evaluate(slide.overhang)
    for dim, slide in enumerate(found):
        if after[dim] < 0 < evaluate(slide.overhang) and "Average" not in node.op:  # it reads past a negative padding
            after[dim] = min(after[dim] + evaluate(slide.overhang), 0)
    is_cropped = min(before + after) < 0
    if is_cropped and (any(node.writes[1:])):
        return None  # MaxPool's indices would count in the cropped image
    pads = [max(number, 0) for number in before + after]
    if not is_same and not is_cropped and rounds_up and pads == node.attrs.get("pads", pads):
        return None
    image = node.input().name
    if is_cropped:
        first = 1 if is_channels_last(node) else 2
        starts = [max(-number, 0) for number in before]
        ends = [slide.length + min(number, 0) for slide, number in zip(found, after, strict=True)]
        image = emit.op("Slice", image, starts=starts, ends=ends, axes=range(first, first + len(found)))
    return emit.again(node, image, auto_pad=None, pads=pads, ceil_mode=1 if rounds_up else None)


def _transposed_padding(emit: Editor, node: Node) -> list[str] | None:
    if not node.attrs.get("auto_pad", "").startswith("SAME") and "output_shape" not in node.attrs:
        return None
    found = slides(node)
    if not is_static(number for slide in found for number in (slide.before, slide.after)):
        return None
    extras = [s.positions + s.before + s.after - (s.length - 1) * s.stride - s.extent for s in found]
    changes: dict[str, Any] = {"auto_pad": None, "pads": [s.before for s in found] + [s.after for s in found]}
    if "output_shape" in node.attrs:
        changes |= {"output_shape": None, "output_padding": extras}
    return emit.again(node, **changes)


def _resize(emit: Editor, node: Node) -> list[str] | None:
    """10 x 0.9 is 9 in float32, as onnxruntime multiplies, but 8 in ONNX's float64. Such axes get sizes instead."""
    if node.opset < 11 or node.parameter("sizes"):
        return None
    source, scales = node.input().dims, dict(zip(resized_axes(node), node.parameter("scales"), strict=True))
    sizes = {
        axis: count
        for axis, scale in scales.items()
        if isinstance(length := source[axis], int) and (count := scaled(length, scale)) != int(length * scale)
        if np.float32(evaluate(count)) / np.float32(length) == scale  # or the samples would move
    }
    if not sizes or node.attrs.get("coordinate_transformation_mode", "").startswith("tf_"):
        return None
    image = node.input().name
    others = [1 if axis in sizes else scale for axis, scale in scales.items()]
    if set(others) != {1}:
        (image,) = emit.again(node, scales=emit.constant(others, TensorProto.FLOAT))
    absent = emit.constant([], TensorProto.FLOAT) if node.opset < 13 else None
    changes: dict[str, Any] = {
        "sizes": [scaled(source[axis], scale) for axis, scale in scales.items()],
        "scales": absent,
    }
    return emit.again(node, image, **changes, keep_aspect_ratio_policy=None)


def _slice(emit: Editor, node: Node) -> list[str] | None:
    """Going backwards, ONNX takes the largest integer to be an end at the back, and onnxruntime at the front."""
    taken = windows(node).values()
    if not any(window.step < 0 and end in LARGEST for window, end in zip(taken, node.parameter("ends"), strict=True)):
        return None
    return _with_ends(emit, node, [window.stop for window in taken])


def _with_ends(emit: Editor, node: Node, ends: Sequence[Size]) -> list[str]:
    return emit.again(node, ends=emit.cast(emit.sizes(ends), TensorProto.INT64, node.input(2).dtype))


def _without_far_ends(emit: Editor, node: Node, batches: Set[Size]) -> list[str] | None:
    """Some exporters write "to the end" as 10**9 or so. A batch is taken not to reach that, as `longest` records."""
    if node.op != "Slice" or not node.has_input(2) or batches.isdisjoint(node.input().dims):
        return None
    taken, shape, longest = windows(node), node.input().dims, emit.graph.longest
    far = {
        axis: stop
        for axis, (_, stop, step) in taken.items()
        if shape[axis] in batches and step > 0 and isinstance(stop, int) and _FAR <= stop < UNBOUNDED
    }
    for axis, stop in far.items():
        longest[str(shape[axis])] = min(stop, longest.get(str(shape[axis]), stop))
    return _with_ends(emit, node, [UNBOUNDED if a in far else w.stop for a, w in taken.items()]) if far else None


_SPELLINGS: dict[str, RewriteRule] = {
    **dict.fromkeys([*CONVOLUTIONS, *POOLS], _padding),
    "Concat": _concat,
    "ConvTranspose": _transposed_padding,
    "Range": _range,
    "Resize": _resize,
    "Slice": _slice,
}
