"""Gradients of the operators that rearrange, join or cut. Each is the opposite move."""

from collections.abc import Mapping, Sequence

from specc.autodiff.rule import GradientContext, gradient_of
from specc.autodiff.terms import Term
from specc.errors import UnsupportedError
from specc.ir.infer.shapes import clamped, windows
from specc.layout.size import Shape, Size, is_static

_BEFORE_THE_START = -(2**63)


@gradient_of("Flatten Reshape Squeeze Unsqueeze")
def reshape(at: GradientContext) -> Term:
    return at.g.reshape(at.shape, at.node.output().dims)


@gradient_of("Transpose")
def transpose(at: GradientContext) -> Term:
    order = at.node.parameter("perm") or list(reversed(range(len(at.shape))))
    return at.g.transpose([order.index(dim) for dim in range(len(order))])


@gradient_of("Tile")
def tile(at: GradientContext) -> Term:
    copies = [size for pair in zip(at.node.parameter("repeats"), at.shape, strict=True) for size in pair]
    return at.g.reshape(copies).sum(range(0, len(copies), 2), keep=False)


@gradient_of("Concat", operands=None)
def concat(at: GradientContext) -> Term:
    axis = at.node.axis()
    start = sum(value.dims[axis] for value in at.node.operands[: at.index])
    return at.g.op("Slice", starts=[start], ends=[start + at.shape[axis]], axes=[axis])


@gradient_of("Split")
def split(at: GradientContext) -> Term:
    first, *rest = (g or at.x.filled(0, at.node.output(index).dims) for index, g in enumerate(at.incoming))
    return first.op("Concat", *rest, axis=at.node.axis())


@gradient_of("Slice")
def slice_(at: GradientContext) -> Term:
    gradient, places, result = at.g, {}, at.node.output().dims
    for axis, window in windows(at.node).items():
        if window.step > 0:
            places[axis] = clamped(window, at.shape[axis]).start, window.step
            continue
        start, length = window.start, at.shape[axis]
        if not isinstance(start, int) or not (isinstance(length, int) or start == -1):
            raise UnsupportedError("it steps backwards along a symbolic dimension; bind that with --dim")
        last = min(max(start + length * (start < 0), 0), length - 1) if isinstance(length, int) else length - 1
        places[axis] = last + (result[axis] - 1) * window.step, -window.step
        gradient = gradient.op("Slice", starts=[-1], ends=[_BEFORE_THE_START], axes=[axis], steps=[-1])
    return spread(gradient, result, at.shape, places) if 0 not in result else at.x.filled(0, at.shape)


def spread(tensor: Term, shape: Shape, target: Shape, places: Mapping[int, tuple[Size, int]]) -> Term:
    """Puts a slice of `shape` back among zeros. `places` gives the start and step of each axis that was sliced."""
    lengths = list(shape)
    for axis, (start, step) in places.items():
        if step > 1:
            gaps = [0] * (len(lengths) + 1)
            tensor = padded(tensor.unsqueeze([axis + 1]), gaps, [*gaps[: axis + 1], step - 1, *gaps[axis + 2 :]])
            lengths[axis] *= step
            tensor = tensor.reshape(lengths)
        ends = start, target[axis] - start - lengths[axis]
        if is_static(ends) and min(ends) >= 0 and any(ends):  # type: ignore[operator, type-var]
            # Unlike Pad, Concat can be split along its axis wherever Slice can.
            before, after = ([tensor.filled(0, [*lengths[:axis], n, *lengths[axis + 1 :]])] if n else [] for n in ends)
            pieces = [*before, tensor, *after]
            tensor = pieces[0].op("Concat", *pieces[1:], axis=axis)
        else:
            front, back = ([n if dim == axis else 0 for dim in range(len(lengths))] for n in ends)
            tensor = padded(tensor, front, back)
        lengths[axis] = target[axis]
    return tensor


def padded(tensor: Term, before: Sequence[Size], after: Sequence[Size], value: float = 0) -> Term:
    """Negative amounts cut."""
    if not any(before) and not any(after):
        return tensor
    return tensor.op("Pad", pads=[*before, *after], constant_value=tensor.constant(value).name if value else None)


@gradient_of("Pad")
def pad(at: GradientContext) -> Term:
    if (mode := at.node.parameter("mode", "constant")) != "constant":
        raise UnsupportedError(f'specc differentiates only constant padding, not "{mode}"')
    return at.g.op("Pad", pads=[-amount for amount in at.node.parameter("pads")], axes=at.node.parameter("axes"))


@gradient_of("Trilu")
def trilu(at: GradientContext) -> Term:
    return at.g.op("Trilu", *([at.input(1)] if at.node.has_input(1) else []), upper=at.node.parameter("upper"))
