"""Emitting a transfer: cut out what each member wants, send it as rows of one AllToAllV, and join what arrives."""

import math
from collections.abc import Sequence

import numpy as np

from specc.ir.collectives import Collective
from specc.layout.cut import Indices
from specc.layout.mesh import count_of, group
from specc.layout.size import Size
from specc.lower.builder import RankBuilder
from specc.plan.reshard.exchange import Redistribution


def emit_transfer(emit: RankBuilder, tensor: str | None, transfer: Redistribution, dtype: int) -> str | None:
    emit.tie_to_rank()  # hardly two ranks send alike
    rank, members = emit.rank, group(transfer.axes, emit.rank)
    carried = transfer.carried(rank)
    if 0 in carried:
        return None  # and so it is for the whole group
    view = _View(transfer, carried)
    held = [moved.held(rank) for moved in transfer.moved]
    if tensor is not None:
        tensor = view.enter(
            emit, tensor, [len(indices) for indices in held], emit.local_shape(transfer.source, transfer.shape)
        )

    def piece_for(receiver: int) -> str:
        assert tensor is not None
        wanted = [
            np.searchsorted(own, moved.sent(rank, receiver)) for moved, own in zip(transfer.moved, held, strict=True)
        ]
        return _select(emit, tensor, wanted, [len(own) for own in held])

    if any(map(transfer.rows_lacking, members)):
        sent = {member: transfer.rows(rank, member) for member in members if transfer.rows(rank, member)}
        rows = [emit.reshape(piece_for(member), [count, *view.rest]) for member, count in sent.items()]
        pieces = _exchange(emit, rows, sent, transfer, view.rest, dtype)
    else:
        pieces = {rank: piece_for(rank)} if transfer.rows(rank, rank) else {}
    if not pieces:
        return None
    return view.leave(emit, _assemble(emit, pieces, transfer), [len(moved.wanted(rank)) for moved in transfer.moved])


class _View:
    """The local tensor with its moved factors in front, and all that they carry behind."""

    def __init__(self, transfer: Redistribution, carried: list[Size]) -> None:
        self.moved = [moved.dim for moved in transfer.moved]
        self.carried = carried
        self.factors = [
            (dim, is_moved)
            for dim, length in enumerate(carried)
            for is_moved in (True, False)
            if (dim in self.moved if is_moved else length != 1)
        ]
        self.order = sorted(range(len(self.factors)), key=lambda index: not self.factors[index][1])
        self.rest = [carried[dim] for dim, is_moved in self.factors if not is_moved]

    def _shape(self, lengths: Sequence[int]) -> list[Size]:
        return [lengths[self.moved.index(dim)] if is_moved else self.carried[dim] for dim, is_moved in self.factors]

    def enter(self, emit: RankBuilder, tensor: str, lengths: Sequence[int], shape: Sequence[Size]) -> str:
        return emit.transpose(emit.reshape(tensor, self._shape(lengths), shape), self.order)

    def leave(self, emit: RankBuilder, tensor: str, lengths: Sequence[int]) -> str:
        by_dim = dict(zip(self.moved, lengths, strict=True))
        shape = [length * by_dim.get(dim, 1) for dim, length in enumerate(self.carried)]
        return emit.reshape(emit.transpose(tensor, np.argsort(self.order).tolist()), shape, self._shape(lengths))


def _select(emit: RankBuilder, tensor: str, indices: Sequence[Indices], lengths: Sequence[int]) -> str:
    """The given indices of each leading dimension."""
    runs = {}
    for axis, (taken, length) in enumerate(zip(indices, lengths, strict=True)):
        if not np.array_equal(taken, np.arange(taken[0], taken[0] + len(taken))):
            tensor = emit.op("Gather", tensor, emit.constant(taken), axis=axis)
        elif len(taken) < length:
            runs[axis] = int(taken[0]), int(taken[-1]) + 1
    if not runs:
        return tensor
    starts, ends = zip(*runs.values(), strict=True)
    return emit.op("Slice", tensor, starts=starts, ends=ends, axes=list(runs))


def _exchange(
    emit: RankBuilder, rows: list[str], sent: dict[int, int], transfer: Redistribution, rest: list[Size], dtype: int
) -> dict[int, str]:
    """What arrives, by sender, in the shape that it was cut out in."""
    rank, members = emit.rank, group(transfer.axes, emit.rank)
    counts = [transfer.rows(member, rank) for member in members]
    operand = _join(emit, rows, 0) if rows else emit.filled(0, dtype, [0, *rest])
    send_counts = [sent.get(member, 0) for member in members]
    received = emit.collective(
        Collective.ALL_TO_ALL_V,
        operand,
        transfer.axes,
        dtype,
        [sum(counts), *rest],
        send_counts=send_counts,
        recv_counts=counts,
    )
    senders = [member for member, count in zip(members, counts, strict=True) if count]
    split = [count for count in counts if count]
    pieces = emit.ops(len(split), "Split", received, split=split, axis=0) if len(split) > 1 else [received] * len(split)
    return {
        sender: emit.reshape(
            piece, [*(len(moved.sent(sender, rank)) for moved in transfer.moved), *rest], [count, *rest]
        )
        for sender, piece, count in zip(senders, pieces, split, strict=True)
    }


def _assemble(emit: RankBuilder, pieces: dict[int, str], transfer: Redistribution) -> str:
    """The senders form a grid, one side for each moved dimension. Joins along the last side, then the one before."""
    rank, members = emit.rank, group(transfer.axes, emit.rank)
    sides = [count_of(moved.axes) for moved in transfer.moved]
    blocks = [pieces.get(member, "") for member in members]
    for axis, side in reversed(list(enumerate(sides))):
        blocks = [
            _join(emit, list(filter(None, blocks[start : start + side])), axis) for start in range(0, len(blocks), side)
        ]
    orders = []
    for axis, moved in enumerate(transfer.moved):
        step = math.prod(sides[axis + 1 :])
        orders.append(np.argsort(np.concatenate([moved.sent(members[n * step], rank) for n in range(sides[axis])])))
    return _select(emit, blocks[0], orders, [len(order) for order in orders])


def _join(emit: RankBuilder, tensors: Sequence[str], axis: int) -> str:
    return emit.op("Concat", *tensors, axis=axis) if len(tensors) > 1 else "".join(tensors)
