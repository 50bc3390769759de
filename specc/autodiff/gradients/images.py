"""Gradients of the operators that change an image's resolution."""

import numpy as np

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError


@gradient_of("Resize")
def resize(at: GradientContext) -> Term:
    """Each axis is resized by a matrix, which is what the same node makes of an identity."""
    node, gradient, result = at.node, at.g, at.node.output().dims
    settings = {name: value for name, value in node.attrs.items() if name != "axes"}
    is_stretched = settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not is_stretched or settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedError("specc cannot differentiate a Resize that crops, or that keeps the aspect ratio")
    axes = [axis % len(result) for axis in node.parameter("axes") or range(len(result))]
    scales = {} if node.has_input(3) else dict(zip(axes, node.parameter("scales"), strict=True))
    for axis, (before, after) in enumerate(zip(at.shape, result, strict=True)):
        if scales.get(axis, 1) == 1 and (scales or before == after):
            continue
        if not isinstance(before, int) or not isinstance(after, int):
            raise UnsupportedError(f"the size of the image {node.input()!r} must be known; bind it with --dim")
        if before == after:  # runtimes disagree on whether it then does anything
            raise UnsupportedError(f"its scale {scales[axis]:g} leaves dimension {axis} as long as it was")
        target = {"scales": np.array([scales[axis], 1], np.float32)} if scales else {"sizes": [after, before]}
        matrix = at.x.filled(0, [before, before]).op("EyeLike").op("Resize", **target, **settings)
        last = [*range(axis), *range(axis + 1, len(result)), axis]
        gradient = gradient.transpose(last).op("MatMul", matrix).transpose(np.argsort(last).tolist())
    return gradient


@gradient_of("DepthToSpace")
def depth_to_space(at: GradientContext) -> Term:
    (batch, channels, *_), block = at.node.output().dims, at.node.parameter("blocksize")
    blocks = at.g.reshape([batch, channels, at.shape[2], block, at.shape[3], block])
    order = (0, 1, 3, 5, 2, 4) if at.node.parameter("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return blocks.transpose(order).reshape(at.shape)


@gradient_of("SpaceToDepth")
def space_to_depth(at: GradientContext) -> Term:
    return at.g.op("DepthToSpace", **at.node.attrs)
