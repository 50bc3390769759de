"""NumPy's array functions. Where a shape is needed, NumPy works it out on a stand-in, and raises its own errors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from specc.layout.size import Polynomial, is_static
from specc.source.constant import Array
from specc.trace.kernels import computed
from specc.trace.lengths import broadcast_shapes, fixed, refuse_zero, shape_by
from specc.trace.operand import traces, unsupported
from specc.trace.tensor import Tensor, apply, apply_for, common_type, is_number, lift, type_of

_BOOL = np.dtype(bool)


def stand_in(shape: Any) -> Array:
    """An array that takes no memory."""
    return np.broadcast_to(False, shape)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return Tensor(x.value)
    return apply("Reshape", x, shape=shape, allowzero=1 if 0 in shape or not is_static(shape) else None)


def _trace_reshaping(function: Callable[..., Array]) -> None:
    @traces(function)
    def tracer(a: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("order", "C") != "C":
            raise unsupported(f"{function.__name__} in another order than C's")
        x = lift(a)
        shape = shape_by(lambda own, rest, named: function(stand_in(own), *rest, **named).shape, x.shape, args, kwargs)
        for length in x.shape if function is np.squeeze and not args and not kwargs else ():
            refuse_zero(length - 1, f"{length} is 1, so squeeze would drop it too; name the axes to squeeze")
        return reshaped(x, shape).viewing(x)


def _trace_permuting(function: Callable[..., Array]) -> None:
    @traces(function)
    def tracer(a: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = lift(a)
        order = function(stand_in(range(x.ndim)), *args, **kwargs).shape  # each dimension's length is its number
        return (Tensor(x.value) if [*order] == sorted(order) else apply("Transpose", x, perm=order)).viewing(x)


def along(a: Any, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, NumPy works along all the elements."""
    x = lift(a)
    return (reshaped(x, [x.size]), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


for _function in (np.expand_dims, np.ravel, np.reshape, np.squeeze):
    _trace_reshaping(_function)
for _permuting in (np.matrix_transpose, np.moveaxis, np.swapaxes, np.transpose):
    _trace_permuting(_permuting)


@traces(np.array, np.astype, np.copy)
def converted(a: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = None) -> Tensor:
    """A trace cannot see the order of elements in memory, so any `order` will do."""
    x = lift(a, None if dtype is None else np.dtype(dtype))
    return Tensor(x.value) if copy or x.is_weak else x


@traces(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return converted(broadcast_to(converted(fill_value, dtype), shape))


@traces(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


@traces(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    x = lift(array)
    shape = shape_by(lambda own, wanted: np.broadcast_to(stand_in(own), wanted).shape, x.shape, shape)
    return (Tensor(x.value) if shape == x.shape else apply("Expand", x, shape=shape)).viewing(x)


@traces(np.where)
def where(condition: Any, *choices: Any) -> Tensor:
    if len(choices) != 2:
        raise unsupported("numpy.where with only a condition, whose result's shape depends on values,")
    dtype = common_type(*choices)
    operands = [lift(condition, _BOOL), *(lift(choice, dtype) for choice in choices)]
    broadcast_shapes(*(operand.shape for operand in operands))
    return computed("Where", *operands)


@traces(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        raise unsupported(f"numpy.clip with `{min(bounds)}`")
    if (dtype := type_of(a)).kind in "iu":  # a Python int may lie beyond the type's limit, and then bounds nothing
        limits = np.iinfo(dtype)
        low, high = _within(low, np.maximum, limits.min), _within(high, np.minimum, limits.max)
    x = converted(a)
    x = lift(x, common_type(x, *(bound for bound in (low, high) if bound is not None)))
    raised = x if low is None else np.maximum(x, low)
    return raised if high is None else np.minimum(raised, high)


def _within(bound: Any, tighter: np.ufunc, limit: int) -> Any:
    if type(bound) is int:
        return max(bound, limit) if tighter is np.maximum else min(bound, limit)
    bound = lift(bound) if isinstance(bound, Polynomial) else bound
    if is_number(bound) and bound.__class__ is int:
        return Tensor(tighter(bound, min(limit, np.iinfo(np.int64).max)).value, is_weak=True)
    return bound


@traces(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return converted(a)
    if decimals < 0:
        return lift(np.rint(a / 10.0**-decimals) * 10.0**-decimals, a.dtype)
    return lift(np.rint(a * 10.0**decimals) / 10.0**decimals, a.dtype) if decimals else np.rint(a)


def _alike(arrays: Any, dtype: Any = None) -> list[Tensor]:
    tensors = [lift(array) for array in arrays]
    dtype = np.result_type(*(tensor.dtype for tensor in tensors)) if dtype is None else np.dtype(dtype)
    return [lift(tensor, dtype) for tensor in tensors]


@traces(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    parts, dims = zip(*(along(part, axis) for part in _alike(arrays, dtype)), strict=True)
    return apply("Concat", *parts, axis=dims[0])


@traces(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Tensor:
    return concatenate([np.expand_dims(part, axis) for part in _alike(arrays, dtype)], axis)


@traces(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x, dim = along(ary, axis)
    sizes = [len(part) for part in np.split(stand_in(fixed(x.shape[dim], "numpy.split")), indices_or_sections)]
    if sum(sizes) != x.shape[dim]:
        raise unsupported("numpy.split into parts that overlap")
    parts = apply_for(len(sizes), "Split", [x], {"split": sizes, "axis": dim})
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [part.viewing(x, (*[slice(None)] * dim, slice(*ends))) for part, ends in zip(parts, bounds, strict=True)]


@traces(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, dim = along(a, axis)
    if type_of(indices) == _BOOL:  # here they are 0 and 1, and no mask
        indices = lift(indices, np.dtype(np.int64))
    return converted(x[(*[slice(None)] * dim, indices)])


@traces(np.tile)
def tile(a: Any, reps: Any) -> Tensor:
    x, counts = lift(a), list(reps) if np.iterable(reps) else [reps]
    if any(isinstance(count, int) and count < 0 for count in counts):
        raise ValueError("negative dimensions are not allowed")
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return computed("Tile", x, repeats=[1] * (x.ndim - len(counts)) + counts) if x.ndim else x


@traces(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = normalize_axis_tuple(range(m.ndim) if axis is None else axis, m.ndim)
    return m[tuple(slice(None, None, -1 if dim in axes else None) for dim in range(m.ndim))]


@traces(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = lift(a)
    if axis is None:
        return reshaped(roll(x.ravel(), shift, 0), x.shape)
    for count, dim in np.broadcast(shift, normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)):
        if (length := fixed(x.shape[dim], "numpy.roll")) and (kept := -int(count) % length):
            x = concatenate(split(x, [kept], int(dim))[::-1], int(dim))
    return converted(x)


@traces(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = converted(a), converted(b)  # a Python number counts as an array here
    if b.ndim > 2 and a.ndim > 1:
        raise unsupported("numpy.dot of a matrix and a stack of them")
    return a @ b if a.ndim and b.ndim else a * b


@traces(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Tensor:
    tensors, equation = _alike(operands), subscripts.replace(" ", "")
    is_view = len(tensors) == 1 and np.einsum(equation, np.zeros((1,) * tensors[0].ndim)).base is not None
    if tensors[0].dtype.kind in "iu":
        equation, tensors = _summing_by_products(equation, tensors)
    result = computed("Einsum", *tensors, equation=equation)
    return result.viewing(tensors[0]) if is_view and result.shape else result


def _summing_by_products(equation: str, tensors: list[Tensor]) -> tuple[str, list[Tensor]]:
    """Adds a vector of ones for each label that is summed along one operand alone, which onnxruntime would round."""
    given, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." * ("..." in given) + "".join(sorted(it for it in given if it.isalpha() and given.count(it) == 1))
    lengths: dict[str, list[Any]] = {}
    for term, tensor in zip(given.split(","), tensors, strict=True):
        head, _, tail = term.partition("...")
        labelled = [*zip(head, tensor.shape, strict=False), *zip(tail[::-1], tensor.shape[::-1], strict=False)]
        for label, length in dict(labelled).items():
            lengths.setdefault(label, []).extend([length] * (length != 1))
    alone = {label: found for label, found in lengths.items() if label not in output and len(found) == 1}
    ones = [full(shape, 1, tensors[0].dtype) for shape in alone.values()]
    return f"{','.join([given, *alone])}->{output}", [*tensors, *ones]


@traces(np.result_type)
def result_type(*given: Any) -> np.dtype[Any]:
    return common_type(*(np.zeros(0, each) if isinstance(each, str | type | np.dtype) else each for each in given))


traces(np.shape)(lambda a: a.shape)
traces(np.ndim)(lambda a: a.ndim)
traces(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
traces(np.asarray)(lambda a, dtype=None: converted(a, dtype, copy=False))
traces(np.zeros_like)(lambda a, dtype=None, *, shape=None: full_like(a, 0, dtype, shape=shape))
traces(np.ones_like)(lambda a, dtype=None, *, shape=None: full_like(a, 1, dtype, shape=shape))
traces(np.zeros)(lambda shape, dtype=None: full(shape, 0.0, dtype))
traces(np.ones)(lambda shape, dtype=None: full(shape, 1.0, dtype))
traces(np.tril)(lambda m, k=0: computed("Trilu", lift(m), k=k, upper=0))
traces(np.triu)(lambda m, k=0: computed("Trilu", lift(m), k=k))
traces(np.outer)(lambda a, b: lift(a).reshape(-1, 1) * lift(b).reshape(1, -1))
