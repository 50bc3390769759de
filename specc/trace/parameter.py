"""`specc.Parameter`, and turning other Python values into tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from specc.ir.graph import Value
from specc.source.constant import Array
from specc.trace.graph import ArrayType, Trace, active
from specc.trace.operand import Operand
from specc.trace.places import error_here
from specc.trace.trees import mapped


class Parameter(Operand):
    """A weight. It is a traced tensor inside a traced function, and acts as a read-only array elsewhere.

    Assigning to `value`, or `-=` and the like, gives it new elements of the same shape and dtype.
    """

    def __init__(self, value: ArrayLike, name: str = "") -> None:
        self._array, self.name = as_numbers(value).copy(), name
        self._array.flags.writeable = False
        self.is_changing = False  # until it is, it is compiled in: sliced once rather than on every call

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def value(self) -> Array:
        if active():
            raise error_here(
                "a traced function cannot read a parameter's elements in Python, as they may change",
                "compute with the parameter itself, or pass it to specc.host_call",
            )
        return self._array

    @value.setter
    def value(self, value: ArrayLike) -> None:
        if active():
            raise error_here("a traced function cannot change a parameter", "return the new value, and assign it then")
        array = as_numbers(value).astype(self.dtype, casting="same_kind")
        if array.shape != self.shape:
            raise ValueError(f"the parameter has the shape {self.shape}, and cannot take one of {array.shape}")
        array.flags.writeable = False
        self._array, self.is_changing = array, True

    def traced_in(self, trace: Trace) -> Value:
        if self not in trace.parameters:
            path = trace.paths.get(self, "")
            name = self.name or path or "parameter"
            if self.is_changing and not trace.for_storing:
                trace.parameters[self] = trace.add_input(name, ArrayType(self.dtype, self.shape))
            else:
                trace.parameters[self] = trace.add_weight(name, self._array)
        return trace.parameters[self]

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if active():
            return super().dispatch(function, args, kwargs)
        args, keywords = mapped(lambda leaf: leaf.value if isinstance(leaf, Parameter) else leaf, (args, {**kwargs}))
        if isinstance(out := kwargs.get("out"), tuple) and len(out) == 1 and isinstance(out[0], Parameter):
            out[0].value = function(*args, **keywords | {"out": out[0].value.copy()})
            return out[0]
        return function(*args, **keywords)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return f"Parameter({f'{self.name}: ' if self.name else ''}{ArrayType(self.dtype, self.shape)})"


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or dtype.name == "bfloat16"


def as_numbers(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    array = np.asarray(value, dtype)
    if not is_numeric(array.dtype) or value is None or isinstance(value, np.ma.MaskedArray | np.matrix):
        got = f"an array of {array.dtype}" if type(value) is np.ndarray else type(value).__name__
        raise TypeError(f"a tensor holds booleans, integers or floats; got {got}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
