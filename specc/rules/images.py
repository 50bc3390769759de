"""Resampling and rearranging images."""

from collections.abc import Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


@rule_for("Resize Upsample")
def resize(node: Node) -> Rule:
    """The dimensions that keep their length pass through."""
    source, result, sizes = node.input().dims, node.output().dims, node.parameter("sizes")
    is_shifted = node.parameter("coordinate_transformation_mode", "").startswith("tf_")
    if is_shifted or len(source) != len(result) or node.parameter("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError
    axes = [axis % len(source) for axis in node.parameter("axes") or range(len(source))]
    factors = zip(axes, sizes or node.parameter("scales"), strict=True)
    words = dims(len(source), {axis: "_" for axis, given in factors if given != (source[axis] if sizes else 1)})

    def localise(local: Local) -> Sequence[str]:
        if not sizes:
            return local.again()
        shape = local.operand_shape()
        return local.again(sizes=[shape[a] if n == source[a] else n for a, n in zip(axes, sizes, strict=True)])

    return loops(node, f"{words}, -, -, - -> {words}", localise=localise)


@rule_for("DepthToSpace SpaceToDepth")
def blocks_of_pixels(node: Node) -> Rule:
    size = node.parameter("blocksize")
    channels = f"c*{size * size}" if node.parameter("mode") == "CRD" else f"{size * size}*c"
    deep, wide = f"n {channels} h w", f"n c h*{size} w*{size}"
    return loops(node, f"{deep} -> {wide}" if node.op == "DepthToSpace" else f"{wide} -> {deep}", moves=True)


@rule_for("GridSample")
def grid_sample(node: Node) -> Rule:
    points = " ".join(leading(node.input().rank - 2, "p"))
    return loops(node, f"n c{' _' * (node.input().rank - 2)}, n {points} _ -> n c {points}")


@rule_for("AffineGrid")
def affine_grid(node: Node) -> Rule:
    size = node.parameter("size")

    def localise(local: Local) -> Sequence[str]:
        return local.again(size=[local.size("n"), *size[1:]])

    return loops(node, f"n _ _, - -> n{' _' * (len(size) - 1)}", localise=localise)


@rule_for("RoiAlign")
def roi_align(node: Node) -> Rule:
    return loops(node, "_ c _ _, r _, r -> r c _ _")


@rule_for("MaxRoiPool")
def max_roi_pool(node: Node) -> Rule:
    return loops(node, "_ c _ _, r _ -> r c _ _")


@rule_for("Col2Im")
def columns_to_image(node: Node) -> Rule:
    return loops(node, f"n c*b _, -, - -> n c{' _' * (node.output().rank - 2)}")


@rule_for("DeformConv")
def deform_conv(node: Node) -> Rule:
    image, m = " _" * (node.input().rank - 1), "m" if node.parameter("group", 1) == 1 else "_"
    return loops(node, f"n{image}, {m}{image}, n{image}, {m}, n{image} -> n {m}{image[2:]}")


@rule_for("CenterCropPad")
def center_crop_pad(node: Node) -> Rule:
    rank = node.input().rank
    words = dims(rank, {axis % rank: "_" for axis in node.parameter("axes") or range(rank)})
    return loops(node, f"{words}, - -> {words}")
