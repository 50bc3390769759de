"""What traced tensors and parameters share: an array's operators and methods, each a call of NumPy's function."""

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from specc.trace.places import error_here

_Function = TypeVar("_Function", bound=Callable[..., Any])

# How to trace each of NumPy's functions. Every ufunc goes to the entry for `numpy.ufunc`.
TRACERS: dict[object, Callable[..., Any]] = {}


def traces(*functions: object) -> Callable[[_Function], _Function]:
    def register(tracer: _Function) -> _Function:
        TRACERS.update(dict.fromkeys(functions, tracer))
        return tracer

    return register


def unsupported(name: str) -> Exception:
    return error_here(
        f"{name} cannot run on a traced value",
        "write it with other NumPy functions or specc.ops, or run it in Python with specc.host_call",
    )


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


@cache
def _formals(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # older NumPy describes no function that is written in C
        return {}


def _call_tracer(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Takes any spelling that NumPy does. The tracer gets options by NumPy's names, and none left at its default."""
    formals, tracer = _formals(function), TRACERS[function]
    names = list(formals)[1 : len(args)]
    if len(names) == len(args) - 1 and all(formals[n].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for n in names):
        args, kwargs = args[:1], dict(zip(names, args[1:], strict=True)) | dict(kwargs)
    options = {name: value for name, value in kwargs.items() if not _is_default(value, formals.get(name))}
    taken = _formals(tracer)
    if not any(formal.kind is formal.VAR_KEYWORD for formal in taken.values()):
        for name in options:
            if name not in taken:
                raise unsupported(f"numpy.{function.__name__} with `{name}`")
    return tracer(*args, **options)


def _is_default(value: object, formal: inspect.Parameter | None) -> bool:
    return formal is not None and type(value) is type(formal.default) and value == formal.default


class Operand(NDArrayOperatorsMixin):
    """The base of traced tensors and parameters, which gives them an array's operators and methods."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(function, np.ufunc):
            return TRACERS[np.ufunc](function, *args, **kwargs)
        if function in TRACERS:
            return _call_tracer(function, args, kwargs)
        owner = getattr(function, "__self__", None)
        prefix = owner.__name__ if isinstance(owner, np.ufunc) else function.__module__
        raise unsupported(f"{prefix}.{function.__name__}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, _: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.dispatch(function, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.dispatch(operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self.dispatch(operator.setitem, (self, index, value), {})

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __hash__(self) -> int:
        return id(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def astype(
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        example = np.empty(0, self.dtype).astype(dtype, order, casting, subok)
        return self.dispatch(np.astype, (self, example.dtype), {"copy": copy})

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self.dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Any:
        return self.dispatch(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    T, mT = property(transpose), property(np.matrix_transpose)  # noqa: N815 - NumPy's names
    all, any, argmax, argmin = map(_method, (np.all, np.any, np.argmax, np.argmin))
    clip, copy, cumsum, dot, max, mean = map(_method, (np.clip, np.copy, np.cumsum, np.dot, np.max, np.mean))
    min, prod, ravel, round, squeeze = map(_method, (np.min, np.prod, np.ravel, np.round, np.squeeze))
    std, sum, swapaxes, take, var = map(_method, (np.std, np.sum, np.swapaxes, np.take, np.var))
