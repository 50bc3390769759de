"""Emitting one step of a change of layout. A rank whose piece is empty has `None` for its tensor."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specc.ir.collectives import COLLECTIVES, Collective
from specc.layout.cut import Cut, digits, in_order, local_length, piece_range
from specc.layout.layout import Layout, compare
from specc.layout.mesh import count_of
from specc.layout.padding import rounded_up
from specc.layout.size import Shape, Size, as_size, can_divide, divide, evaluate, is_static, product, quotient
from specc.lower.builder import PerRank, RankBuilder
from specc.lower.transfer import emit_transfer
from specc.plan.reshard.steps import PAD, ReshardStep


class _Part(NamedTuple):
    """A factor of a local dimension: a cut that the step removes or adds, or a stretch that it leaves alone."""

    dim: int
    before: Size
    after: Size
    cut: Cut | None = None
    is_added: bool = False


def emit_step(emit: RankBuilder, tensor: str | None, step: ReshardStep, shape: Shape, dtype: int) -> str | None:
    """A length that is rounded up while it is cut gets its spare rows before the step, and loses them after."""
    before, after = rounded_up(emit.padded, step.source, shape), rounded_up(emit.padded, step.target, shape)
    if before == after:
        return _step(emit, tensor, step, before, dtype)
    both = rounded_up(emit.padded, step.target, before)
    tensor = tensor and _resized(emit, tensor, step.source, before, both, dtype)
    tensor = _step(emit, tensor, step, both, dtype)
    return tensor and _resized(emit, tensor, step.target, both, after, dtype)


def _resized(emit: RankBuilder, tensor: str, layout: Layout, old: Shape, new: Shape, dtype: int) -> str:
    assert emit.padded is not None
    real, local, wanted = as_size(emit.padded), list(emit.local_shape(layout, old)), emit.local_shape(layout, new)
    for dim in (dim for dim in range(len(old)) if old[dim] != new[dim]):
        is_growing = quotient(local[dim], real) is not None
        outer = divide(local[dim] if is_growing else wanted[dim], real)
        front, back = [*local[:dim], *[outer] * (outer != 1)], local[dim + 1 :]
        have, want = divide(local[dim], outer), divide(wanted[dim], outer)
        tensor = emit.reshape(tensor, [*front, have, *back], local)
        if is_growing:
            tensor = emit.op("Concat", tensor, emit.filled(0, dtype, [*front, want - have, *back]), axis=len(front))
        else:
            tensor = emit.op("Slice", tensor, starts=[0], ends=[want], axes=[len(front)])
        local[dim] = wanted[dim]
        tensor = emit.reshape(tensor, local, [*front, want, *back])
    return tensor


def _step(emit: RankBuilder, tensor: str | None, step: ReshardStep, shape: Shape, dtype: int) -> str | None:
    if step.transfer:
        return emit_transfer(emit, tensor, step.transfer, dtype)
    source, target = emit.local_shape(step.source, shape), emit.local_shape(step.target, shape)
    is_empty = emit.is_empty(step.target, shape)
    if 0 in shape:
        return None if is_empty else emit.filled(0, dtype, target)
    if step.op == Collective.ALL_REDUCE:
        return tensor and emit.collective(step.op, tensor, step.axes, dtype, target, reduction=step.source.reduction)
    if step.op == PAD:
        return tensor and _repad(emit, tensor, step, shape)
    parts = _parts(emit, step, shape)
    if any(part.before == 0 and part.cut is None for part in parts) or (step.op == "Slice" and is_empty):
        return None  # and so it is for the whole group
    if any(part.cut and not part.cut.is_even for part in parts) and step.op != "Slice":
        return _uneven(emit, tensor, step, parts, dtype, source, target)
    assert tensor is not None
    if step.op == "Slice":
        return _slice(emit, tensor, parts, source, target)
    return _along_dimensions(emit, tensor, step, parts, dtype, target) or _along_front(
        emit, tensor, step, parts, dtype, source, target
    )


def _repad(emit: RankBuilder, tensor: str, step: ReshardStep, shape: Shape) -> str:
    """Each piece is one run of the cut's factor, so only the ends of that run move."""
    kept, ((dim, old),), ((_, new),) = compare(step.source, step.target)
    source, target = emit.local_shape(step.source, shape), emit.local_shape(step.target, shape)
    majors = tuple(cut for on, cut in kept if on == dim and can_divide(cut.end, old.outer))
    outer = local_length(majors, old.outer, emit.rank)
    front, back = [*source[:dim], *[outer] * (outer != 1)], source[dim + 1 :]
    have, want = (evaluate(divide(local[dim], outer)) for local in (source, target))

    def shift(rank: int) -> int:
        """Returns where the old piece starts within the new one."""
        starts = [cut.held(rank).start * (n // len(cut.held(rank))) for cut, n in ((old, have), (new, want))]
        return starts[0] - starts[1]

    def pads(rank: int) -> list[int]:
        return [
            n for end in (shift(rank), want - have - shift(rank)) for n in (*[0] * len(front), end, *[0] * len(back))
        ]

    tensor = emit.reshape(tensor, [*front, have, *back], source)
    if new.overlaps:
        tensor = emit.op("Pad", tensor, pads=PerRank(pads))
    else:
        starts, ends = PerRank(lambda rank: [-shift(rank)]), PerRank(lambda rank: [want - shift(rank)])
        tensor = emit.op("Slice", tensor, starts=starts, ends=ends, axes=[len(front)])
    return emit.reshape(tensor, target, [*front, want, *back])


def _parts(emit: RankBuilder, step: ReshardStep, shape: Shape) -> list[_Part]:
    kept, removed, added = compare(step.source, step.target)
    parts: list[_Part] = []
    for dim, length in enumerate(shape):
        cuts = in_order(cut for on, cut in kept + removed + added if on == dim)
        remaining = iter(cuts)
        for size, axes in digits(cuts, length):
            cut = next(remaining) if axes else None
            held = len(cut.held(emit.rank)) if cut else size
            if (dim, cut) in added:
                parts.append(_Part(dim, size, held, cut, is_added=True))
            elif (dim, cut) in removed:
                parts.append(_Part(dim, held, size, cut))
            elif parts and parts[-1].dim == dim and parts[-1].cut is None:
                parts[-1] = _Part(dim, parts[-1].before * held, parts[-1].after * held)
            elif held != 1:
                parts.append(_Part(dim, held, held))
    return parts


def _leads(parts: Sequence[_Part], index: int) -> bool:
    """Whether a cut is the only one of its dimension and major, so that its pieces are blocks of the dimension."""
    own = [other for other, part in enumerate(parts) if part.dim == parts[index].dim]
    return own[0] == index and all(parts[other].cut is None for other in own[1:])


def _slice(emit: RankBuilder, tensor: str, parts: list[_Part], source: Shape, target: Shape) -> str:
    moving = [(index, part) for index, part in enumerate(parts) if part.cut]
    if all(_leads(parts, index) and isinstance(source[part.dim], int) for index, part in moving):
        view, axes = source, [part.dim for _, part in moving]
    else:
        view, axes = tuple(part.before for part in parts), [index for index, _ in moving]
    cuts = [(part.cut, view[axis] // part.cut.size) for axis, (_, part) in zip(axes, moving, strict=True) if part.cut]  # type: ignore[operator]
    sliced = emit.op(
        "Slice",
        emit.reshape(tensor, view, source),
        starts=PerRank(lambda rank: [cut.held(rank).start * scale for cut, scale in cuts]),
        ends=PerRank(lambda rank: [cut.held(rank).stop * scale for cut, scale in cuts]),
        axes=axes,
    )
    return sliced if view is source else emit.reshape(sliced, target, [part.after for part in parts])


def _attributes(step: ReshardStep, split: int, joined: int) -> dict[str, object]:
    semantics = COLLECTIVES[step.op]
    given = {semantics.split: split, semantics.joined: joined, "reduction": step.source.reduction}
    return {name: given[name] for name in semantics.attributes if name in given}


def _along_dimensions(
    emit: RankBuilder, tensor: str, step: ReshardStep, parts: list[_Part], dtype: int, target: Shape
) -> str:
    """The usual case, where the collective can work on the tensor as it is. Otherwise nothing."""
    moving = {part.is_added: index for index, part in enumerate(parts) if part.cut}
    if len(moving) < sum(part.cut is not None for part in parts) or not all(_leads(parts, i) for i in moving.values()):
        return ""
    split, joined = (parts[moving[is_added]].dim if is_added in moving else 0 for is_added in (True, False))
    return emit.collective(step.op, tensor, step.axes, dtype, target, **_attributes(step, split, joined))


def _along_front(
    emit: RankBuilder, tensor: str, step: ReshardStep, parts: list[_Part], dtype: int, source: Shape, target: Shape
) -> str:
    """Brings the factors that are dealt out to the front, and puts those that arrive there back in their places."""

    def in_group_order(is_added: bool) -> list[int]:
        found = {part.cut.axes[0]: index for index, part in enumerate(parts) if part.cut and part.is_added == is_added}
        return [found[axis] for axis in step.axes if axis in found]

    leaving, arriving = in_group_order(True), in_group_order(False)
    staying = [index for index, part in enumerate(parts) if part.cut is None]
    rest, members = [parts[index].before for index in staying], count_of(step.axes)

    present = sorted(leaving + staying)
    tensor = emit.reshape(tensor, [parts[index].before for index in present], source)
    tensor = emit.transpose(tensor, [present.index(index) for index in leaving + staying])
    tensor = emit.reshape(tensor, [members if leaving else 1, *rest], [parts[i].before for i in leaving + staying])
    received = [members if arriving else 1, *rest]
    tensor = emit.collective(step.op, tensor, step.axes, dtype, received, **_attributes(step, 0, 0))

    order = arriving + staying
    tensor = emit.reshape(tensor, [parts[index].after for index in order], received)
    tensor = emit.transpose(tensor, [order.index(index) for index in sorted(order)])
    return emit.reshape(tensor, target, [parts[index].after for index in sorted(order)])


def _uneven(
    emit: RankBuilder,
    tensor: str | None,
    step: ReshardStep,
    parts: list[_Part],
    dtype: int,
    source: Shape,
    target: Shape,
) -> str | None:
    """An AllGather or ReduceScatter of one uneven cut. Each piece is filled up to the longest with any element."""
    ((axis, cut),) = ((index, part.cut) for index, part in enumerate(parts) if part.cut)
    pieces = [piece_range(cut.size, cut.pieces, index) for index in range(cut.pieces)]
    longest, mine = len(pieces[0]), len(cut.held(emit.rank))

    def view(length: int) -> list[Size]:
        return [length if index == axis else part.before for index, part in enumerate(parts)]

    def pick(tensor: str, indices: Sequence[int]) -> str:
        return emit.op("Gather", tensor, emit.constant(np.array(indices, np.int64)), axis=axis)

    if step.op == Collective.ALL_GATHER:
        if tensor is None:
            tensor = emit.filled(0, dtype, view(longest))
        else:
            tensor = pick(emit.reshape(tensor, view(mine), source), [index % mine for index in range(longest)])
        tensor = emit.collective(step.op, tensor, step.axes, dtype, view(longest * cut.pieces), axis=axis)
        real = [number * longest + index for number, piece in enumerate(pieces) for index in range(len(piece))]
        return emit.reshape(pick(tensor, real), target, view(cut.size))
    assert tensor is not None
    padded = [(piece.start + index) % cut.size for piece in pieces for index in range(longest)]
    tensor = pick(emit.reshape(tensor, view(cut.size), source), padded)
    tensor = emit.collective(step.op, tensor, step.axes, dtype, view(longest), **_attributes(step, axis, axis))
    return emit.reshape(pick(tensor, range(mine)), target, view(mine)) if mine else None


def emit_bucket(
    emit: RankBuilder, tensors: Sequence[tuple[str, Sequence[Size]]], step: ReshardStep, dtype: int
) -> list[str]:
    """Lays them end to end, reduces that as `step` would one, and takes it apart again."""
    if not tensors:
        return []
    lengths = [product(shape) for _, shape in tensors]
    joined = emit.op("Concat", *(emit.reshape(name, [product(shape)], shape) for name, shape in tensors), axis=0)
    emit.types[joined] = dtype, [sum(lengths)]
    reduced = emit.collective(
        Collective.ALL_REDUCE, joined, step.axes, dtype, [sum(lengths)], reduction=step.source.reduction
    )
    if is_static(lengths) or emit.opset >= 13:
        pieces = emit.ops(len(tensors), "Split", reduced, split=lengths, axis=0)
    else:  # Split took its lengths only as an attribute
        ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        pieces = [emit.op("Slice", reduced, starts=[start], ends=[stop]) for start, stop in ends]
    return [emit.reshape(piece, shape, [product(shape)]) for piece, (_, shape) in zip(pieces, tensors, strict=True)]
