"""NumPy's reductions, with its result types and its treatment of NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from specc.layout.size import is_static, maximum
from specc.trace.kernels import computed
from specc.trace.lengths import refuse_zero
from specc.trace.numpy.functions import along, full, reshaped, where
from specc.trace.operand import Operand, traces
from specc.trace.tensor import Tensor, checked, lift, type_of

_INT64 = np.dtype(np.int64)  # narrower integers and uint64 have the same low bits after wrapping round
_EXACT_BITS = 53  # of a float64
_BITS_OF_A_COUNT = 37  # no tensor in memory has more elements
_REDUCTIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "ReduceMax": (np.amax, np.any, np.max),
    "ReduceMean": (np.mean,),
    "ReduceMin": (np.all, np.amin, np.min),
    "ReduceProd": (np.prod,),
    "ReduceSum": (np.sum,),
}


def _trace_reduction(function: Callable[..., Any], op: str) -> None:
    @traces(function)
    def tracer(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        example = function(np.zeros(1, type_of(a)), **({} if dtype is None else {"dtype": dtype}))
        x = lift(a, example.dtype)
        if not (axes := _axes(x, axis)):
            return Tensor(x.value)
        if not x.size:  # NumPy gives the identity, or says that there is none
            return lift(function(np.zeros(x.shape, x.dtype), axes, keepdims=keepdims), x.dtype)
        count = math.prod(x.shape[dim] for dim in axes)
        if op not in ("ReduceProd", "ReduceSum"):
            refuse_zero(count, f"numpy.{function.__name__} cannot run on no elements, and {count} is 0")
        if x.dtype.kind in "iu" and op not in ("ReduceMax", "ReduceMin") and not _is_small(op, type_of(a), x, count):
            total = _exact_product(x, axes) if op == "ReduceProd" else _exact_sum(x, axes)
            total = lift(total / count, x.dtype) if op == "ReduceMean" else total
            kept = [1 if dim in axes else length for dim, length in enumerate(x.shape)]
            return reshaped(total, kept) if keepdims else total
        result = computed(op, x, axes=axes, keepdims=int(keepdims))
        if op in ("ReduceMax", "ReduceMin") and x.dtype.kind not in "biu":  # onnxruntime's skip a NaN
            return where(np.isnan(x).any(axes, keepdims=keepdims), np.nan, result)
        return result


def _is_small(op: str, source: np.dtype[Any], x: Tensor, count: Any) -> bool:
    """Whether a sum of integers surely stays exact in onnxruntime's reductions, which add in float64 and saturate."""
    bits = 8 * source.itemsize + (count.bit_length() if isinstance(count, int) else _BITS_OF_A_COUNT)
    return op == "ReduceSum" and source.kind in "biu" and x.dtype == np.int64 and bits <= _EXACT_BITS


def _exact_sum(x: Any, axes: tuple[int, ...]) -> Any:
    """Multiplies by vectors of ones, since MatMul adds integers as NumPy does, and splits as a sum does."""
    total: Any = lift(x, _INT64)
    for dim in sorted(axes, reverse=True):
        total = computed("MatMul", np.moveaxis(total, dim, -1), full([x.shape[dim]], 1, _INT64))
    return lift(total, x.dtype)


def _exact_product(x: Any, axes: tuple[int, ...]) -> Any:
    """Multiplies the halves of each dimension until one element is left. A symbolic one has no known halves."""
    total: Any = lift(x, _INT64)
    if not is_static(x.shape[dim] for dim in axes):
        is_large = abs(lift(total, np.dtype(np.float64)).prod(axes)) >= 2.0**_EXACT_BITS
        message = f"a product of integers along a symbolic length must stay below 2**{_EXACT_BITS}"
        total = checked(computed("ReduceProd", total, axes=axes, keepdims=0), is_large, OverflowError, message)
        return lift(total, x.dtype)
    for dim in sorted(axes, reverse=True):
        total = np.moveaxis(total, dim, 0)
        while half := len(total) // 2:
            pairs = total[:half] * total[half : 2 * half]
            total = np.concatenate([pairs, total[-1:]]) if len(total) % 2 else pairs
        total = total[0].copy()
    return lift(total, x.dtype)


def _trace_search(function: Callable[..., Any], op: str) -> None:
    @traces(function)
    def tracer(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        x, dim = along(a, axis)
        if not x.shape[dim]:
            raise ValueError(f"attempt to get {function.__name__} of an empty sequence")
        found = computed(op, x, axis=dim, keepdims=int(keepdims))
        if x.dtype.kind not in "biu":  # to NumPy the first NaN is both the greatest and the least
            is_nan = np.isnan(x)
            found = where(is_nan.any(dim, keepdims=keepdims), is_nan.argmax(dim, keepdims=keepdims), found)
        return reshaped(found, (1,) * a.ndim) if keepdims and axis is None else found


def _axes(x: Operand, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


for _op, _functions in _REDUCTIONS.items():
    for _function in _functions:
        _trace_reduction(_function, _op)
_trace_search(np.argmax, "ArgMax")
_trace_search(np.argmin, "ArgMin")


@traces(np.var)
def var(a: Any, axis: Any = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = np.square(a - a.mean(axis, dtype, keepdims=True))
    count = math.prod(a.shape[dim] for dim in _axes(a, axis))
    return squares.sum(axis, dtype, keepdims=keepdims) / maximum(count - ddof, 0)


@traces(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, dtype, ddof, keepdims))


@traces(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    x, dim = along(lift(a, np.zeros(1, a.dtype).cumsum(dtype=dtype).dtype), axis)
    return computed("CumSum", x, axis=dim)
