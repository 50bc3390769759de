"""Explicit collectives. Each is a change of layout, which the compiler plans, counts and emits like any other."""

from typing import Any

import numpy as np

from specc.errors import nearest
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, Axis, count_of, merged, position, without
from specc.layout.mesh import group as members_of
from specc.trace.graph import current
from specc.trace.numpy.functions import reshaped
from specc.trace.per_rank import PerRankCall
from specc.trace.places import error_here
from specc.trace.tensor import Tensor, lift

_WORLD = "world"
_REDUCTIONS = ("sum", "prod", "max", "min")


def all_reduce(x: Any, group: str = _WORLD, reduction: str = "sum") -> Any:
    """The reduction of all members' `x`."""
    return _exchanged(lift(x), _axes(group), reduction=_known(reduction))


def all_gather(x: Any, dim: int = 0, group: str = _WORLD) -> Any:
    """The members' `x`, joined along `dim`."""
    x = lift(x)
    return _exchanged(x, _axes(group), joined=_dimension(x, dim, "dim"))


def reduce_scatter(x: Any, dim: int = 0, group: str = _WORLD, reduction: str = "sum") -> Any:
    """This member's piece, along `dim`, of the reduction of all members' `x`."""
    x = lift(x)
    return _exchanged(x, _axes(group), split=_dimension(x, dim, "dim"), reduction=_known(reduction))


def all_to_all(x: Any, split_count: int, split_dim: int, concat_dim: int, group: str = _WORLD) -> Any:
    """Cuts `x` into `split_count` pieces, sends piece j to member j, and joins what arrives along `concat_dim`."""
    x, axes, count = lift(x), _axes(group), _integer(split_count, "split_count")
    split, joined = _dimension(x, split_dim, "split_dim"), _dimension(x, concat_dim, "concat_dim")
    if count != count_of(axes):
        raise ValueError(f'split_count is {count}, but the group "{group}" has {count_of(axes)} members')
    if split != joined:
        return _exchanged(x, axes, joined, split)
    _check_divides(x, axes, split)
    apart = reshaped(x, (*x.shape[:joined], 1, *x.shape[joined:]))
    return reshaped(_exchanged(apart, axes, joined, split + 1), x.shape)


def _exchanged(x: Tensor, axes: Axes, joined: int | None = None, split: int | None = None, reduction: str = "") -> Any:
    """Views the members' `x` as one tensor, joined along a dimension or partial, and takes that in another layout."""
    _check_divides(x, axes, split)
    region = current().region
    assert isinstance(region, PerRankCall)
    if reduction and x.dtype == bool:
        raise TypeError("a reduction takes numbers, not booleans")
    if not axes:
        return Tensor(x.value)
    # Other groups hold other data, and must not pass for replicas. So they split a dimension of their own.
    others = without((Axis(1, len(region.ranks)),), axes)
    front = [blocks(count_of(others), others)] if others else []

    def layout(dim: int | None) -> Layout:
        return Layout((*front, *(blocks(count_of(axes), axes) if each == dim else () for each in range(x.ndim))))

    before = region.classes(x.value)
    piece = reshaped(x, (*[1] * len(front), *x.shape))
    whole = region.from_local(piece.value, layout(joined).pending(reduction, axes if reduction else ()))
    result = region.to_local(whole, layout(split))
    region.classify(
        result,
        lambda rank: (*(before[member] for member in members_of(axes, rank)), split is None or position(axes, rank)),
    )
    tensor = Tensor(result)
    return reshaped(tensor, tensor.shape[len(front) :])


def _axes(group: str) -> Axes:
    trace = current()
    if not isinstance(group, str):
        raise TypeError(f'group must be the name of a mesh axis or "{_WORLD}"; got {type(group).__name__}')
    if not isinstance(trace.region, PerRankCall):
        raise error_here("a collective belongs in per-rank code", "wrap the function in specc.per_rank")
    groups = {_WORLD: Axis(1, trace.mesh.devices)} | trace.mesh.axes
    if group not in groups:
        raise ValueError(f'there is no group "{group}"; {nearest(group, groups)}')
    return merged([groups[group]])


def _integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer; got {type(value).__name__}")
    return int(value)


def _dimension(x: Tensor, dim: object, name: str) -> int:
    if not -x.ndim <= (number := _integer(dim, name)) < x.ndim:
        raise IndexError(f"{name} is {number}, but the tensor has {x.ndim} dimensions")
    return number % x.ndim


def _check_divides(x: Tensor, axes: Axes, dim: int | None) -> None:
    if dim is not None and x.shape[dim] % count_of(axes):
        raise ValueError(f"dimension {dim} of {x.shape} cannot be cut evenly among {count_of(axes)} members")


def _known(reduction: str) -> str:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}; got {reduction!r}")
    return reduction
