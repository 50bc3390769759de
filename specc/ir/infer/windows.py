"""Where convolutions and pools put their windows, as onnxruntime does.

ONNX's inference differs: before opset 22 it keeps a last window that starts in the padding, and for SAME it counts a
pool's dilation and a transposed convolution's `output_padding`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from specc.errors import UndecidableError
from specc.ir.graph import Node
from specc.layout.size import Shape, Size, at_least, ceil_divide, floor_divide, maximum, minimum

POOLS = frozenset(["AveragePool", "LpPool", "MaxPool", "NhwcMaxPool", "QLinearAveragePool"])
# The operand that holds the kernel.
CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}


class Slide(NamedTuple):
    """How a kernel moves along one dimension. SAME can make the padding negative, which skips elements."""

    length: Size
    kernel: int
    stride: int
    dilation: int
    before: Size
    after: Size
    positions: Size  # the length of the result

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the padding. Negative where it stops short."""
        return (self.positions - 1) * self.stride + self.extent - self.before - self.length - self.after


def is_channels_last(node: Node) -> bool:
    return node.op.startswith("Nhwc") or bool(node.attrs.get("channels_last"))


def slides(node: Node) -> list[Slide]:
    """One for each spatial dimension of a pool, a convolution or a transposed one."""
    image, kernel = _image(node), _kernel(node)
    if not image or len(image) != len(kernel) or not all(isinstance(size, int) for size in kernel):
        raise UndecidableError

    def listed(name: str, default: int, each: int = 1) -> Sequence[int]:
        return node.attrs.get(name) or [default] * len(image) * each

    pads = listed("pads", 0, 2) if node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "") else [0, 0] * len(image)
    columns = image, kernel, listed("strides", 1), listed("dilations", 1), pads[: len(image)], pads[len(image) :]
    written = [Slide(*numbers, positions=0) for numbers in zip(*columns, strict=True)]  # type: ignore[misc]
    if node.op != "ConvTranspose":
        return [_forward(node, slide) for slide in written]
    wanted = node.attrs.get("output_shape") or [None] * len(image)
    extras = zip(written, listed("output_padding", 0), wanted[-len(image) :], strict=True)
    return [_transposed(node, *each) for each in extras]


def _image(node: Node) -> Shape:
    return node.input().dims[1:-1] if is_channels_last(node) else node.input().dims[2:]


def _kernel(node: Node) -> Sequence[Size]:
    if node.op in POOLS or node.attrs.get("kernel_shape"):
        return list(node.attrs["kernel_shape"])
    return node.input(CONVOLUTIONS.get(node.op, 1)).dims[2:]


def _same(node: Node) -> bool:
    return bool(node.attrs.get("auto_pad", "").startswith("SAME"))


def _padded(node: Node, slide: Slide, total: Size) -> Slide:
    """Shares out SAME's padding. A symbolic one all counts as `after`, since only its total is used."""
    if not isinstance(total, int):
        return slide._replace(after=total)
    is_lower = node.attrs["auto_pad"] == "SAME_LOWER"
    before = int((total + is_lower + (total < 0 and node.op in CONVOLUTIONS)) / 2)
    return slide._replace(before=before, after=total - before)


def _forward(node: Node, slide: Slide) -> Slide:
    length, stride, is_pool = slide.length, slide.stride, node.op in POOLS
    if _same(node):
        count, covered = ceil_divide(length, stride), slide.kernel if is_pool else slide.extent
        slide = _padded(node, slide, (count - 1) * stride + covered - length)
        if covered == slide.extent:
            return slide._replace(positions=count)
    room = length + slide.before + slide.after - slide.extent
    if node.attrs.get("ceil_mode"):
        starts = (
            room + stride if _same(node) else length + slide.before + minimum(slide.after - slide.extent + stride, 0)
        )
        return slide._replace(positions=ceil_divide(starts, stride))
    count = floor_divide(maximum(room + stride, 0), stride)
    if is_pool and stride > 1 and not at_least(room + 1, length):
        # A pool rounds towards zero, so a window that is a little too long still counts.
        fits = 1 if at_least(room + stride, length) else minimum(maximum(room + stride, 0), 1)
        count = floor_divide(maximum(room, 0), stride) + fits
    return slide._replace(positions=count)


def _transposed(node: Node, slide: Slide, extra: int, wanted: int | None) -> Slide:
    full = (slide.length - 1) * slide.stride + slide.extent + extra
    if wanted is not None:
        total = maximum(full - wanted, 0)
        before = (total + (node.attrs.get("auto_pad") != "SAME_UPPER")) // 2 if isinstance(total, int) else 0
        return slide._replace(before=before, after=total - before, positions=wanted)
    if _same(node):
        slide = _padded(node, slide, max(slide.extent + extra - slide.stride, 0))
    return slide._replace(positions=maximum(full - slide.before - slide.after, 0))
