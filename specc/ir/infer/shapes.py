"""Result shapes as onnxruntime's kernels give them, where ONNX's own inference differs or cannot use symbols.

`None` stands for a length that only running tells. Nothing here guesses: a wrong length would be folded into the graph.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from specc.errors import UndecidableError, UnsupportedError
from specc.ir.collectives import COLLECTIVES, POINT_TO_POINT
from specc.ir.graph import Node, Value
from specc.ir.infer.recurrence import delta_net_shapes, linear_attention_shapes
from specc.ir.infer.windows import CONVOLUTIONS, POOLS, is_channels_last, slides
from specc.ir.schema import BROADCASTING, SPECC
from specc.layout.size import (
    Shape,
    Size,
    at_least,
    broadcast_of,
    ceil_divide,
    floor_divide,
    is_static,
    maximum,
    minimum,
    product,
    scaled,
    symbols,
    terms,
)

PartialShape = Sequence[Size | None]

UNBOUNDED = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64
LARGEST = (2**31 - 1, 2**63 - 1)


class SliceWindow(NamedTuple):
    """What Slice takes of one dimension."""

    start: Size
    stop: Size
    step: int


def has_formula(node: Node) -> bool:
    return node.op in _SHAPES or node.op in _SEVERAL_SHAPES


def symbolic_shapes(node: Node) -> Sequence[PartialShape]:
    """The shapes of as many of the node's first results as this module works out."""
    infer = _collective if node.domain == SPECC else _SHAPES.get(node.op)
    if any(value.sizes is None for value in node.operands):
        return []
    try:
        if node.op == "Attention" and node.domain:  # onnxruntime's has other operands than ONNX's
            return _projected_attention(node)
        if node.op == "Attention" and node.has_input(4):
            return _cached_attention(node)
        return [infer(node)] if infer else _SEVERAL_SHAPES[node.op](node) if node.op in _SEVERAL_SHAPES else []
    except UnsupportedError:
        return []


def broadcast(*shapes: Shape) -> list[Size | None]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return [reduce(_broadcast_lengths, column, 1) for column in columns]  # type: ignore[arg-type]


def windows(node: Node) -> dict[int, SliceWindow]:
    """A Slice node's windows as written, by dimension."""
    starts, stops = node.parameter("starts"), node.parameter("ends")
    axes = node.parameter("axes") or range(len(starts))
    steps = node.parameter("steps") or [1] * len(starts)
    if not all(isinstance(number, int) for number in (*axes, *steps)):
        raise UndecidableError
    # onnxruntime reads the largest integer as "to the end" in either direction.
    stops = [-UNBOUNDED if stop in LARGEST and step < 0 else stop for stop, step in zip(stops, steps, strict=True)]
    return {
        axis % node.input().rank: SliceWindow(*rest) for axis, *rest in zip(axes, starts, stops, steps, strict=True)
    }


def clamped(window: SliceWindow, length: Size) -> SliceWindow:
    """The window as a `range` of indices: its ends counted from the front, and inside the dimension."""
    if not window.step or not all(at_least(end, 0) or at_least(-1, end) for end in window[:2]):
        raise UndecidableError
    shift = int(window.step < 0)  # going backwards, an end can be -1, which no size can

    def clamp(index: Size, least: int = 0) -> Size:
        if isinstance(index, int) and abs(index) >= UNBOUNDED:
            return length if index > 0 else minimum(least, length)
        if at_least(-1, index):
            return minimum(maximum(length + index + shift, least), length) if shift else maximum(length + index, 0)
        return minimum(index + shift, length)

    return SliceWindow(clamp(window.start, shift) - shift, clamp(window.stop) - shift, window.step)


def _broadcast_lengths(left: Size | None, right: Size) -> Size | None:
    if left == 1 or left == right:
        return right
    if right == 1:
        return left
    if left is None or isinstance(left, int) or isinstance(right, int):
        return right if isinstance(right, int) else left
    return left if _is_clipped(right, left) else right if _is_clipped(left, right) else broadcast_of(left, right)


def _is_clipped(size: Size, whole: Size) -> bool:
    """Whether `size` is `whole` cut short, as by Slice."""
    monomial, _ = terms(size)[0]
    return len(monomial) == 1 and monomial[0].kind == "Min" and at_least(whole, size)


def _checked(lengths: Sequence[Size]) -> PartialShape:
    """A node fails where a length would be negative, so any formula will do for that case."""
    return [length if isinstance(length, int) and length >= 0 else _not_negative(length) for length in lengths]


def _not_negative(length: Size) -> Size | None:
    return None if isinstance(length, int) else maximum(length, 0)


def _reshape(node: Node) -> PartialShape:
    source, target = node.input().dims, list(node.parameter("shape"))
    if not node.attrs.get("allowzero"):
        target = [source[dim] if length == 0 and dim < len(source) else length for dim, length in enumerate(target)]
    if not all(length == -1 or at_least(length, 0) for length in target):
        raise UndecidableError
    if -1 in target and any(atom.kind == "opaque" for length, _ in may_copy(node) for atom in symbols(length)):
        raise UndecidableError  # no check of the inputs could rule out a 0
    if -1 in target:
        target[target.index(-1)] = floor_divide(product(source), -product(target))
    return target


def may_copy(node: Node) -> list[tuple[Size, Size]]:
    """Returns each symbolic length in a Reshape's target, with the other length that a 0 in its place would copy."""
    if node.op != "Reshape" or node.attrs.get("allowzero") or not node.has_input(1) or node.input(1).known is None:
        return []
    pairs = zip(node.parameter("shape"), node.input().dims, strict=False)
    return [(n, own) for n, own in pairs if not (isinstance(n, int) or n == own or at_least(n, 1))]


def _concat(node: Node) -> PartialShape:
    columns = zip(*joined_shapes(node), strict=True)
    axis = node.attrs["axis"] % joined_operands(node)[0].rank
    # Off the axis all lengths are equal, so any will do; a number says most.
    return [sum(c) if dim == axis else min(c, key=lambda n: not isinstance(n, int)) for dim, c in enumerate(columns)]


def joined_operands(node: Node) -> list[Value]:
    """QLinearConcat gives each with its scale and zero point, after those of the result."""
    return node.operands[2::3] if node.op == "QLinearConcat" else node.operands


def joined_shapes(node: Node) -> list[Shape]:
    """Without those that add nothing, whose other lengths onnxruntime ignores."""
    shapes = [value.dims for value in joined_operands(node)]
    return [shape for shape in shapes if shape[node.attrs["axis"]] != 0] or shapes


def _slice(node: Node) -> PartialShape:
    taken = windows(node)
    return [_sliced(taken[dim], n) if dim in taken else n for dim, n in enumerate(node.input().dims)]


def _sliced(window: SliceWindow, length: Size) -> Size | None:
    start, stop, step = window
    if isinstance(start, int) and isinstance(stop, int) and start < 0 and stop >= UNBOUNDED and step == 1:
        return length if start <= -UNBOUNDED else minimum(-start, length)
    try:
        start, stop, _ = clamped(window, length)
        return ceil_divide(stop - start if step > 0 else start - stop, abs(step))
    except UnsupportedError:
        return None


def _range(node: Node) -> PartialShape:
    start, limit, delta = (node.parameter(name) for name in ("start", "limit", "delta"))
    if not isinstance(delta, int) or delta < 1 or isinstance(start, list) or isinstance(limit, list):
        raise UndecidableError
    return [ceil_divide(limit - start, delta)]


def _pad(node: Node) -> PartialShape:
    lengths, pads = list(node.input().dims), node.parameter("pads")
    if pads is None:
        raise UndecidableError
    axes = node.parameter("axes") or range(len(lengths))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        lengths[axis] += before + after
    return _checked(lengths)


def _matmul(node: Node) -> PartialShape:
    return _product(node.input(0).dims, node.input(3 if node.op == "QLinearMatMul" else 1).dims)


def _product(left: Shape, right: Shape) -> PartialShape:
    return [*broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


def _gemm(node: Node) -> PartialShape:
    left, right = node.input(0).dims, node.input(3 if node.op == "QGemm" else 1).dims
    return [left[bool(node.attrs.get("transA"))], right[not node.attrs.get("transB")]]


def _sliding(node: Node) -> PartialShape:
    image, source = [slide.positions for slide in slides(node)], node.input().dims
    if node.op in POOLS:
        channels = source[-1 if is_channels_last(node) else 1]
    elif node.op in CONVOLUTIONS:
        channels = node.input(CONVOLUTIONS[node.op]).dims[0]
    else:
        channels = node.input(1).dims[1] * node.attrs.get("group", 1)
    return [source[0], *image, channels] if is_channels_last(node) else [source[0], channels, *image]


def resized_axes(node: Node) -> list[int]:
    return [axis % node.input().rank for axis in node.attrs.get("axes") or range(node.input().rank)]


def _resize(node: Node) -> PartialShape:
    lengths, axes = list(node.input().dims), resized_axes(node)
    sizes, policy = node.parameter("sizes"), node.attrs.get("keep_aspect_ratio_policy", "stretch")
    before = [lengths[axis] for axis in axes]
    if not sizes:
        sizes = [scaled(length, float(scale)) for length, scale in zip(before, node.parameter("scales"), strict=True)]
    elif policy != "stretch" and is_static([*sizes, *before]) and all(before):
        old, new = np.array(before, np.float32), np.array(sizes, np.float32)
        scale = (min if policy == "not_larger" else max)(new / old)
        sizes = [int(float(length) + 0.5) for length in scale * old]
    elif policy != "stretch":
        return [None if dim in axes else length for dim, length in enumerate(lengths)]
    for axis, size in zip(axes, sizes, strict=True):
        lengths[axis] = size
    return _checked(lengths)


def _blocks_of_pixels(node: Node) -> PartialShape:
    (batch, channels, *image), size = node.input().dims, node.attrs["blocksize"]
    if node.op == "DepthToSpace":
        return [batch, floor_divide(channels, size * size), *(length * size for length in image)]
    return [batch, channels * size * size, *(floor_divide(length, size) for length in image)]


def _short_time_fourier(node: Node) -> PartialShape:
    (batch, samples, *_), step = node.input().dims, np.ravel(node.parameter("frame_step"))[0].item()
    frame = node.input(2).dims[0] if node.has_input(2) else np.ravel(node.parameter("frame_length"))[0].item()
    bins = floor_divide(frame, 2) + 1 if node.attrs.get("onesided", 1) else frame
    return [batch, floor_divide(maximum(samples - frame, 0), step) + 1, bins, 2]


def _fused_matmul(node: Node) -> PartialShape:
    def transposed(shape: Shape, side: str) -> Shape:
        shape = (*shape[1:-1], shape[0], shape[-1]) if node.attrs.get(f"transBatch{side}") else shape
        return (*shape[:-2], *shape[-2:][::-1]) if node.attrs.get(f"trans{side}") else shape

    return _product(transposed(node.input(0).dims, "A"), transposed(node.input(1).dims, "B"))


def _global_pool(node: Node) -> PartialShape:
    kept = (0, node.input().rank - 1 if is_channels_last(node) else 1)
    return [length if dim in kept else 1 for dim, length in enumerate(node.input().dims)]


def _cached_attention(node: Node) -> list[PartialShape]:
    """Each cache grows by the new keys, which ONNX's inference can add only to a length that is a number."""
    query, caches, new = node.input().dims, [node.input(4).dims, node.input(5).dims], node.input(1).dims[-2]
    width = caches[1][3] * (node.attrs["q_num_heads"] if len(query) == 3 else 1)
    return [[*query[:-1], width], *([batch, heads, past + new, size] for batch, heads, past, size in caches)]


def _projected_attention(node: Node) -> list[PartialShape]:
    """onnxruntime's inference reads the result's width from the bias, and gives no shape without one."""
    (batch, tokens, _), packed = node.input().dims, node.input(1).dims[1]
    width = (node.attrs.get("qkv_hidden_sizes") or [floor_divide(packed, 3)])[-1]
    if not node.has_input(4) or node.attrs.get("past_present_share_buffer"):
        return [[batch, tokens, width]]
    *outer, past, size = node.input(4).dims
    return [[batch, tokens, width], [*outer, past + tokens, size]]


def _multi_head_attention(node: Node) -> list[PartialShape]:
    """Each cache grows by the new keys, unless it is a buffer whose filled length is an operand."""
    heads, (query, key, value) = node.attrs["num_heads"], (node.input(index).dims for index in range(3))
    if len(query) != 3 or len(key) != 3 or node.has_input(8):
        return [[*query[:2], heads * value[3]]] if len(query) == 3 and len(value) == 4 else []
    batch, total = query[0], key[1] + (node.input(6).dims[2] if node.has_input(6) else 0)
    caches = ([batch, heads, total, floor_divide(width, heads)] for width in (key[2], value[2]))
    return [[*query[:2], value[2]], *caches, [batch, heads, query[1], total]]


def _grouped_attention(node: Node) -> list[PartialShape]:
    """A cache grows to the total length if that is more, unless it is a sliding one."""
    (batch, tokens, width), heads, groups = (
        node.input().dims,
        node.attrs["num_heads"],
        node.attrs["kv_num_heads"],
    )
    size = floor_divide(width, heads if node.has_input(1) else heads + 2 * groups)
    past, total = node.input(3).dims[2] if node.has_input(3) else 0, node.input(6).known
    is_known = total is not None and total.size == 1 and at_least(total.item(), 0)
    slots = past if node.attrs.get("sliding_window_cache") else maximum(past, total.item()) if is_known else None  # type: ignore[union-attr]
    stored = floor_divide(size + 1, 2) if node.attrs.get("kv_cache_bit_width") == 4 else size
    return [[batch, tokens, heads * size], *[[batch, groups, slots, stored]] * 2]


def _recurrent(node: Node) -> list[PartialShape]:
    (steps, batch, _), sides, width = node.input().dims, node.input(1).dims[0], node.attrs["hidden_size"]
    return [[steps, sides, batch, width], *[[sides, batch, width]] * 2]


def _top_k(node: Node) -> list[PartialShape]:
    """ONNX's inference gives no length at all if the searched one is a symbol."""
    lengths, count = list[Size | None](node.input().dims), node.parameter("K" if node.opset >= 10 else "k")
    (lengths[node.axis(-1)],) = _checked(count if isinstance(count, list) else [count])
    return [lengths] * 2


def _flatten(node: Node) -> PartialShape:
    dims, axis = node.input().dims, node.axis(1)
    return [product(dims[:axis]), product(dims[axis:])]


def _collective(node: Node) -> PartialShape:
    if node.op not in COLLECTIVES or node.op in POINT_TO_POINT:
        raise UndecidableError
    lengths, members, semantics = list(node.input().dims), len(node.attrs["group"]), COLLECTIVES[node.op]
    if semantics.split:
        lengths[node.attrs[semantics.split]] = floor_divide(lengths[node.attrs[semantics.split]], members)
    if semantics.joined:
        lengths[node.attrs[semantics.joined]] *= members
    return [sum(node.attrs["recv_counts"]), *lengths[1:]] if "recv_counts" in node.attrs else lengths


# onnxruntime's own operators are here by name too. Those that share a name with ONNX's share its shapes.
_SHAPES: dict[str, Callable[[Node], PartialShape]] = {
    **dict.fromkeys(BROADCASTING, lambda node: broadcast(*(value.dims for value in node.operands))),
    **dict.fromkeys([*CONVOLUTIONS, *POOLS - {"MaxPool"}, "ConvTranspose"], _sliding),
    **dict.fromkeys(["Concat", "QLinearConcat"], _concat),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _blocks_of_pixels),
    **dict.fromkeys(["FusedGemm", "QGemm"], _gemm),
    **dict.fromkeys(
        ["DynamicQuantizeMatMul", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul"], _matmul
    ),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], lambda node: broadcast(node.input(0).dims, node.input(3).dims)),
    **dict.fromkeys(["FusedMatMul", "TransposeMatMul"], _fused_matmul),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool", "QLinearGlobalAveragePool"], _global_pool),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    "ConstantOfShape": lambda node: _checked(node.parameter("input")),
    "Expand": lambda node: broadcast(node.input().dims, node.parameter("shape")),
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "STFT": _short_time_fourier,
    "Tile": lambda node: _checked([n * r for n, r in zip(node.input().dims, node.parameter("repeats"), strict=True)]),
}

_SEVERAL_SHAPES: dict[str, Callable[[Node], Sequence[PartialShape]]] = {
    "DynamicQuantizeLSTM": _recurrent,
    "GatedDeltaNet": delta_net_shapes,
    "GroupQueryAttention": _grouped_attention,
    "LinearAttention": linear_attention_shapes,
    "MaxPool": lambda node: [_sliding(node)] * 2,
    "MultiHeadAttention": _multi_head_attention,
    "TopK": _top_k,
}
