"""NumPy's reductions, with its result types and its treatment of NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from specc.layout.size import maximum
from specc.trace.kernels import computed
from specc.trace.numpy.functions import along, reshaped, where
from specc.trace.operand import Operand, traces
from specc.trace.tensor import Tensor, lift, type_of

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
        result = computed(op, x, axes=axes, keepdims=int(keepdims))
        if op in ("ReduceMax", "ReduceMin") and x.dtype.kind not in "biu":  # onnxruntime's skip a NaN
            return where(np.isnan(x).any(axes, keepdims=keepdims), np.nan, result)
        return result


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
