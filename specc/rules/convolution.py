"""Convolution and pooling. A rank with a block of the image takes a halo from its neighbours, and pads only the rim."""

from collections.abc import Sequence
from typing import Any

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.windows import Slide, is_channels_last, slides
from specc.ir.schema import CONTRIB, NCHWC
from specc.layout.size import evaluate, is_static
from specc.rules.local import Local
from specc.rules.notation import loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, Window

_POINTWISE = Window(1, 1, 0)


class _Sliding:
    """The spatial loops `s0 s1 ...` of a node that slides a kernel over its first operand."""

    def __init__(self, node: Node) -> None:
        self.slides = {f"s{dim}": slide for dim, slide in enumerate(slides(node))}
        self.names, self.words = list(self.slides), " ".join(self.slides)
        # Splitting one dimension takes writing out the padding of all, and a symbolic SAME has none to write.
        has_pads = not node.parameter("auto_pad", "").startswith("SAME")
        found = {name: _window(slide, has_pads) for name, slide in self.slides.items()}
        self.whole = [name for name, window in found.items() if window is None]
        self.windows = {name: window for name, window in found.items() if window and window != _POINTWISE}
        self.is_channels_last = is_channels_last(node)

    def image(self, channels: str) -> str:
        return f"n {self.words} {channels}" if self.is_channels_last else f"n {channels} {self.words}"

    def local_pads(self, local: Local) -> dict[str, Any]:
        if not local.is_split(*self.windows):
            return {}
        ends = [
            local.padding(name) if name in self.windows and local.is_split(name) else (slide.before, slide.after)
            for name, slide in self.slides.items()
        ]
        return {"pads": [pair[end] for end in (0, 1) for pair in ends], "auto_pad": None}


def _window(slide: Slide, has_pads: bool) -> Window | None:
    """`None` where the blocks cannot be worked out, as for symbolic lengths or a last window that overhangs."""
    if (slide.kernel, slide.stride, slide.before, slide.after) == (1, 1, 0, 0):
        return _POINTWISE
    if not has_pads or not is_static(slide):
        return None
    before, after, count, overhang = map(evaluate, (slide.before, slide.after, slide.positions, slide.overhang))
    if count < 2 or overhang > 0 or min(before, after) < 0 or max(before, after) >= slide.kernel:
        return None
    return Window(slide.extent, slide.stride, before)


def _convolution(node: Node, operands: str, **fields: Any) -> Rule:
    """`operands` has `{x}` and `{w}` for the image and the kernel, `{y}` for the result and `{m}` for its channels."""
    sliding, groups = _Sliding(node), node.parameter("group", 1)
    c, m = ("g*c", "g*m") if groups > 1 else ("c", "m")
    words = operands.format(x=sliding.image(c), y=sliding.image(m), w=f"{m} c" + " _" * len(sliding.names), m=m)

    def localise(local: Local) -> Sequence[str]:
        return local.again(**sliding.local_pads(local), **({"group": local.size("g")} if groups > 1 else {}))

    return loops(
        node,
        f"{words} -> {sliding.image(m)}",
        sizes={"g": groups} if groups > 1 else None,
        whole=sliding.whole,
        windows=sliding.windows,
        matrix=["n", c[0], *sliding.names, "m"],
        features=("c", "m") if groups == 1 else None,
        localise=localise,
        **fields,
    )


def _per_channel(node: Node, index: int) -> str:
    return "{m}" if node.has_input(index) and node.input(index).dims not in ((), (1,)) else "-"


@rule_for("Conv")
def conv(node: Node) -> Rule:
    return _convolution(node, "{x}, {w}, {m}", reduced=["c"], reduction="sum", bias_operands=(2,))


@rule_for("ConvInteger")
def conv_integer(node: Node) -> Rule:
    return _convolution(node, "{x}, {w}, -, " + _per_channel(node, 3), reduced=["c"], reduction="sum")


@rule_for("FusedConv", CONTRIB)
def fused_conv(node: Node) -> Rule:
    """The activation follows the sum, so the input channels stay whole."""
    return _convolution(node, "{x}, {w}, {m}, {y}")


@rule_for("QLinearConv")
@rule_for("QLinearConv", CONTRIB)
def qlinear_conv(node: Node) -> Rule:
    """The result is rounded, so the input channels stay whole."""
    return _convolution(node, f"{{x}}, -, -, {{w}}, {_per_channel(node, 4)}, {_per_channel(node, 5)}, -, -, {{m}}")


@rule_for("ConvTranspose")
def conv_transpose(node: Node) -> Rule:
    image, groups = " _" * (node.input().rank - 2), node.parameter("group", 1)
    if len(node.parameter("output_shape", ())) == node.input().rank:
        raise UnsupportedError  # it names the batch and the channels too
    return loops(
        node,
        f"n g*c{image}, g*c m{image}, g*m -> n g*m{image}",
        sizes={"g": groups},
        reduced=["c"],
        reduction="sum",
        bias_operands=(2,),
        features=("c", "m") if groups == 1 else None,
        localise=lambda local: local.again(group=local.size("g")),
    )


@rule_for("AveragePool LpPool MaxPool")
@rule_for("NhwcMaxPool QLinearAveragePool", CONTRIB)
def pool(node: Node) -> Rule:
    """MaxPool's indices count through the whole tensor, so with that result it runs replicated."""
    sliding = _Sliding(node)
    return loops(
        node,
        f"{sliding.image('c')}, -, -, -, - -> {sliding.image('c')}",
        whole=sliding.whole,
        windows=sliding.windows,
        localise=lambda local: local.again(**sliding.local_pads(local)),
    )


@rule_for("AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample", NCHWC)
def in_blocks_of_channels(node: Node) -> Rule:
    """Only the batch is where the shape says it is."""
    image = "n" + " _" * (node.input().rank - 1)
    return loops(node, f"{image}, -, -, {image} -> {image}")
