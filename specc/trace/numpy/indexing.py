"""`x[index]` and `x[index] = value`. Assigning makes a new value by selecting, which shards and differentiates."""

import operator
from typing import Any

import numpy as np

from specc.layout.size import Polynomial
from specc.trace.lengths import broadcast_shapes, fixed, shape_by
from specc.trace.numpy.functions import broadcast_to, reshaped, stack, stand_in, where
from specc.trace.operand import Operand, traces
from specc.trace.places import error_here
from specc.trace.tensor import Tensor, apply, is_traced, lift

_INDEX, _END = np.dtype(np.int64), np.iinfo(np.int64).max


@traces(operator.getitem)
def get_item(array: Any, index: Any) -> Tensor:
    x = lift(array)
    entries, shape = _read(x, index)
    if not _is_basic(entries):
        return _picked(x, entries, shape)
    result = _basic(x, entries, shape)
    return result.viewing(x, index) if shape or any(entry is ... for entry in entries) else result


@traces(operator.setitem)
def set_item(array: Any, index: Any, value: Any) -> None:
    x = lift(array)
    if isinstance(value, Tensor) and value.window and value.window[0] is x and value.window[1] is index:
        return  # `x[index] += y` has written through the view already
    new = lift(value, x.dtype)
    while new.shape[:1] == (1,):
        new = reshaped(new, new.shape[1:])
    if _set_under_mask(x, index, new):
        return
    entries, shape = _read(x, index)
    shape_by(lambda own, wanted: np.broadcast_to(stand_in(own), wanted).shape, new.shape, shape)
    if 0 not in shape:
        x.overwrite(_pasted(x, entries, new, shape) if _is_basic(entries) else _scattered(x, index, new, shape))


def _set_under_mask(x: Tensor, index: Any, new: Tensor) -> bool:
    """Assigns, if the index has one traced mask and `new` is the same for each element that the mask chooses."""
    given = index if isinstance(index, tuple) else (index,)
    arrays = [at for at, entry in enumerate(given) if isinstance(entry, Operand | np.ndarray | list | tuple | range)]
    if len(arrays) != 1 or not isinstance(mask := given[arrays[0]], Operand) or mask.dtype != bool:
        return False
    before, after = given[: arrays[0]], given[arrays[0] + 1 :]
    unmasked = (*before, *[slice(None)] * mask.ndim, *after)
    old = get_item(x, unmasked)
    if any(entry is ... for entry in before):
        trailing = sum(map(_gives_dimension, after))
    else:
        trailing = old.ndim - mask.ndim - sum(map(_gives_dimension, before))
    end = old.ndim - trailing
    if mask.shape != (masked := old.shape[end - mask.ndim : end]):
        raise IndexError(f"the mask is {mask.shape}, but the dimensions that it indexes are {masked}")
    if new.ndim > trailing:
        return False
    chosen = reshaped(lift(mask), mask.shape + (1,) * trailing)
    set_item(x, unmasked, where(chosen, broadcast_to(new, old.shape[end:]), old))
    return True


def _gives_dimension(entry: Any) -> bool:
    return entry is None or isinstance(entry, slice)


def _read(x: Tensor, index: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The entries, with masks as their positions and `...` followed by its slices; and the shape that they give."""
    given = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]

    def indexed(own: Any, shapes: list[Any]) -> Any:
        pairs = zip(given, shapes, strict=True)
        return stand_in(own)[tuple(it if form is None else np.broadcast_to(0, form) for it, form in pairs)].shape

    shape = shape_by(indexed, x.shape, [entry.shape if isinstance(entry, Tensor) else None for entry in given])
    entries: list[Any] = []
    for entry in given:
        entries += entry.nonzero() if getattr(entry, "dtype", None) == np.bool_ else [entry]
    end = next((at + 1 for at, entry in enumerate(entries) if entry is ...), len(entries))
    entries[end:end] = [slice(None)] * (x.ndim - len(_per_dimension(entries)))
    return entries, shape


def _entry(entry: Any) -> Any:
    if isinstance(entry, Operand) or is_traced(entry):
        tensor = lift(entry)
        if tensor.dtype == bool:
            raise error_here(
                "a traced mask would give a shape that depends on values", "select with numpy.where(mask, a, b)"
            )
        if tensor.dtype.kind not in "iu":
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        return tensor
    if isinstance(entry, bool | np.bool_):
        raise IndexError("a traced tensor cannot be indexed with a single boolean")
    if isinstance(entry, list | tuple | range | np.ndarray):
        return np.asarray(entry, None if np.size(entry) or isinstance(entry, np.ndarray) else _INDEX)
    return entry


def _per_dimension(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if entry is not None and entry is not ...]


def _is_basic(entries: list[Any]) -> bool:
    return not any(isinstance(entry, Tensor | np.ndarray) for entry in entries)


def _basic(x: Tensor, entries: list[Any], shape: tuple[int, ...]) -> Tensor:
    """ONNX's Slice clamps its bounds as Python does, so it takes those of a symbolic length as they are."""
    own = _per_dimension(entries)
    symbolic = [dim for dim, n in enumerate(x.shape) if isinstance(n, Polynomial) and own[dim] != slice(None)]
    x = _sliced(x, _ranges(x, [slice(None) if dim in symbolic else entry for dim, entry in enumerate(own)]))
    if not symbolic:
        return reshaped(x, shape)
    for dim in symbolic:
        if not isinstance(entry := own[dim], slice):
            x = apply("Gather", x, np.array([entry], _INDEX), axis=dim)
        elif (step := entry.step or 1) > 0 or entry.start is entry.stop is None:
            first, last = (0, _END) if step > 0 else (-1, -_END)
            start, stop = entry.start or first, last if entry.stop is None else entry.stop
            x = apply("Slice", x, starts=[start], ends=[stop], axes=[dim], steps=[step])
        else:
            fixed(x.shape[dim], "slicing backwards from or to a bound")
    lengths = iter(x.shape)
    kept = [(it, 1 if it is None else next(lengths)) for it in entries if it is not ...]
    return reshaped(x, [length for entry, length in kept if _gives_dimension(entry)])


def _ranges(x: Tensor, entries: list[Any]) -> dict[int, range]:
    """Of the dimensions that are not taken whole."""
    ranges: dict[int, range] = {}
    for dim, entry in enumerate(_per_dimension(entries)):
        if entry != slice(None):
            whole = range(fixed(x.shape[dim], "slicing"))
            taken = whole[entry] if isinstance(entry, slice) else range(whole[entry], whole[entry] + 1)
            ranges |= {dim: taken or range(0)} if taken != whole else {}
    return ranges


def _sliced(x: Tensor, cut: dict[int, range]) -> Tensor:
    if not cut:
        return x
    # To ONNX, a stop of -1 is the last element rather than the one before the first.
    ends = [taken.stop if taken.stop >= 0 else -x.shape[dim] - 1 for dim, taken in cut.items()]
    starts, steps = ([getattr(taken, key) for taken in cut.values()] for key in ("start", "step"))
    return apply("Slice", x, starts=starts, ends=ends, axes=list(cut), steps=steps)


def _picked(x: Tensor, entries: list[Any], shape: tuple[int, ...]) -> Tensor:
    """Integer arrays broadcast together. Their dimensions stay in place if they are neighbours, and else go first."""
    own = _per_dimension(entries)
    picks = {dim: lift(entry, _INDEX) for dim, entry in enumerate(own) if not isinstance(entry, slice)}
    x = _sliced(x, _ranges(x, [slice(None) if dim in picks else entry for dim, entry in enumerate(own)]))
    places = [at for at, entry in enumerate(entries) if _per_dimension([entry]) and not isinstance(entry, slice)]
    first = min(picks) if places[-1] - places[0] < len(places) else 0
    if len(picks) == 1:
        return reshaped(apply("Gather", x, picks[first], axis=first), shape)
    common = broadcast_shapes(*(pick.shape for pick in picks.values()))
    indices = stack([broadcast_to(pick, common) for pick in picks.values()], -1)
    found: Any = apply("GatherND", x.transpose([*picks, *(dim for dim in range(x.ndim) if dim not in picks)]), indices)
    return reshaped(np.moveaxis(found, range(len(common)), range(first, first + len(common))), shape)


def _pasted(x: Tensor, entries: list[Any], new: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Spreads `new` over each dimension that is not taken whole, so that the others can stay split."""
    ranges = _ranges(x, entries)
    lengths = iter((1,) * (len(shape) - new.ndim) + new.shape)
    aligned = [(entry, next(lengths) if _gives_dimension(entry) else 1) for entry in entries]
    new = reshaped(new, [length for entry, length in aligned if _per_dimension([entry])])
    inside: Any = True
    for dim, taken in ranges.items():
        source = np.full(x.shape[dim], -1, _INDEX)
        source[np.array(taken)] = range(len(taken))
        new = new if new.shape[dim] == 1 else apply("Gather", new, source, axis=dim)
        mask = lift((source >= 0).reshape(-1, *[1] * (x.ndim - dim - 1)))
        inside = mask if inside is True else inside & mask
    return broadcast_to(new, x.shape) if inside is True else where(inside, new, x)


def _scattered(x: Tensor, index: Any, new: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Finds which element of `new`, if any, each element of `x` takes. Of several, the last wins."""
    numbers = np.broadcast_to(np.arange(new.size).reshape(new.shape), shape)
    source: Any = np.full(x.shape, -1, _INDEX)
    if is_traced(index):
        targets = lift(np.arange(x.size).reshape(x.shape))[index]
        source = apply("ScatterElements", source.ravel(), targets.ravel(), numbers.ravel()).reshape(x.shape)
    else:
        source[index] = numbers
    return where(source >= 0, new if not new.shape else apply("Gather", new.ravel(), source), x)
