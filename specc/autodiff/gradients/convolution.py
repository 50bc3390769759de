"""Gradients of convolution and pooling, on images whose size is known."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from specc.autodiff.gradients.shaping import padded, spread
from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer import windows
from specc.layout.size import Shape, divide, evaluate, is_static


class _Slide(NamedTuple):
    """How a kernel moves along one dimension of an image."""

    length: int
    positions: int
    kernel: int
    stride: int
    dilation: int
    before: int

    @property
    def reach(self) -> int:
        return (self.positions - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The padding that the last position reads. It is negative where the image's end is never read."""
        return self.reach - self.before - self.length


def _slides(node: Node) -> list[_Slide]:
    """Those of a transposed convolution are the slides of the convolution that it undoes."""
    if node.parameter("output_shape"):
        raise UnsupportedError("specc needs its `pads`, and not an `output_shape`")
    if not is_static((*node.input().dims[2:], *node.output().dims[2:])):
        raise UnsupportedError(f"the size of the image {node.input()!r} must be known; bind it with --dim")
    found = []
    for slide in windows.slides(node):
        ends = (slide.positions, slide.length) if node.op == "ConvTranspose" else (slide.length, slide.positions)
        length, positions, before = map(evaluate, (*ends, slide.before))
        found.append(_Slide(length, positions, slide.kernel, slide.stride, slide.dilation, before))
    return found


def _pads(slides: Sequence[_Slide]) -> list[int]:
    return [*(max(slide.before, 0) for slide in slides), *(max(slide.after, 0) for slide in slides)]


def _unread(slides: Sequence[_Slide], sign: int) -> tuple[list[int], list[int]]:
    """What no window reads at the image's start and end, as amounts that `padded` adds or cuts."""
    before, after = zip(*((sign * max(-it.before, 0), sign * max(-it.after, 0)) for it in slides), strict=True)
    return [0, 0, *before], [0, 0, *after]


def _convolve(image: Term, kernel: Term, slides: Sequence[_Slide], group: int) -> Term:
    """Gives exactly `positions` results along each dimension."""
    return padded(image, *_unread(slides, -1)).op(
        "Conv",
        kernel,
        group=group,
        strides=[slide.stride for slide in slides],
        dilations=[slide.dilation for slide in slides],
        pads=_pads(slides),
    )


def _image_gradient(g: Term, kernel: Term, slides: Sequence[_Slide], group: int) -> Term:
    image = g.op(
        "ConvTranspose",
        kernel,
        group=group,
        strides=[slide.stride for slide in slides],
        dilations=[slide.dilation for slide in slides],
        pads=_pads(slides),
    )
    return padded(image, *_unread(slides, 1))


def _kernel_gradient(image: Term, shape: Shape, g: Term, slides: Sequence[_Slide], group: int) -> Term:
    """A convolution in which the batch is the channels, and the result's gradient the kernel."""
    batch, channels, *area = shape
    swap = [1, 0, *range(2, len(shape))]
    if group == 1:
        image = image.transpose(swap)
    else:
        each = divide(channels, group)
        image = image.reshape([batch, group, each, *area]).transpose([2, 1, 0, *range(3, len(shape) + 1)])
        image = image.reshape([each, group * batch, *area])
    swapped = [_Slide(s.length, s.kernel, s.positions, s.dilation, s.stride, s.before) for s in slides]
    return _convolve(image, g.transpose(swap), swapped, group).transpose(swap)


@gradient_of("Conv ConvTranspose", operands=None)
def conv(at: GradientContext) -> Term:
    """Each is the other with its image and result exchanged."""
    node, group, is_transposed = at.node, at.node.parameter("group", 1), at.node.op == "ConvTranspose"
    if at.index == 2:
        return at.g.sum([0, *range(2, node.input().rank)], keep=False)
    image, slides = node.output() if is_transposed else node.input(), _slides(node)
    if at.index == 0:
        return (_convolve if is_transposed else _image_gradient)(at.g, at.input(1), slides, group)
    wide, narrow = (at.g, at.input(0)) if is_transposed else (at.input(0), at.g)
    return _kernel_gradient(wide, image.dims, narrow, slides, group)


def _offsets(slides: Sequence[_Slide]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, slide.kernel * slide.dilation, slide.dilation) for slide in slides))


def _unpooled(at: GradientContext, slides: Sequence[_Slide], parts: Sequence[Term]) -> Term:
    """Adds up what goes to each place of the kernel, in the order of `_offsets`."""
    rimmed, total = (*at.shape[:2], *(slide.reach for slide in slides)), None
    for offset, part in zip(_offsets(slides), parts, strict=True):
        places = {dim + 2: (offset[dim], slide.stride) for dim, slide in enumerate(slides)}
        part = spread(part, at.node.output().dims, rimmed, places)
        total = total + part if total else part
    assert total is not None
    return padded(total, [0, 0, *(-slide.before for slide in slides)], [0, 0, *(-slide.after for slide in slides)])


@gradient_of("MaxPool")
def max_pool(at: GradientContext) -> Term:
    """The first maximum of each window takes the gradient. MaxPool's own indices would keep it from being split."""
    slides = _slides(at.node)
    image = padded(at.x, [0, 0, *(s.before for s in slides)], [0, 0, *(s.after for s in slides)], -math.inf)
    left, parts = at.g, []
    for offset in _offsets(slides):
        ends = [start + (slide.positions - 1) * slide.stride + 1 for start, slide in zip(offset, slides, strict=True)]
        seen = image.op(
            "Slice", starts=offset, ends=ends, axes=range(2, len(ends) + 2), steps=[s.stride for s in slides]
        )
        parts.append(left.where(seen.op("Equal", at.y)))
        left = left - parts[-1]
    return _unpooled(at, slides, parts)


@gradient_of("AveragePool")
def average_pool(at: GradientContext) -> Term:
    slides, share = _slides(at.node), at.g
    for dim, (slide, written) in enumerate(zip(slides, windows.slides(at.node), strict=True)):
        start, stop = 0, slide.length
        if at.node.parameter("count_include_pad"):  # but not what `ceil_mode` adds to it
            start, stop = -slide.before, stop + max(evaluate(written.after), 0)
        read = np.add.outer(np.arange(slide.positions) * slide.stride, np.arange(slide.kernel) * slide.dilation)
        counts = ((read >= start + slide.before) & (read < stop + slide.before)).sum(axis=1)
        share = share / share.named(at.emit.constant(counts.reshape(-1, *[1] * (len(slides) - dim - 1)), share.dtype))
    return _unpooled(at, slides, [share for _ in _offsets(slides)])
