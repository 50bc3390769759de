"""A traced tensor: a value of the graph that acts as a NumPy array, down to writes through views."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from specc.ir.graph import Value
from specc.layout.size import Polynomial
from specc.source.constant import numpy_type, onnx_type
from specc.trace.graph import ArrayType, Failure, active, current
from specc.trace.lengths import as_length
from specc.trace.operand import TRACERS, Operand
from specc.trace.parameter import Parameter, as_numbers
from specc.trace.places import error_here, place
from specc.trace.trees import leaves


@dataclass
class _Memory:
    """What NumPy would have a tensor share with its views."""

    is_parameter: bool = False
    is_argument: bool = False
    writes: int = 0
    last_write: str = ""


class Tensor(Operand):
    """A value of the traced graph. One that `is_weak` stands for a Python number, and takes the type that it meets.

    One that `is_argument` stands for an array of the caller's, who sees what is written to it.
    """

    def __init__(self, value: Value, is_weak: bool = False, is_argument: bool = False) -> None:
        self.trace, self.is_weak = current(), is_weak
        self.region = self.trace.region
        self.window: tuple[Tensor, Any] | None = None  # the tensor and the index that this is a view of
        self._value, self._memory, self._writes_seen = value, _Memory(is_argument=is_argument), 0

    @property
    def shape(self) -> tuple[int, ...]:
        return cast("tuple[int, ...]", tuple(map(as_length, self._value.dims)))

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(self._value.dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it takes without a trace."""
        return type(self.dtype.type().item()) if self.is_weak else np.ndarray

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, which `+=` replaces, and not an array, which it changes."""
        return not (self.shape or self.window or self._memory.is_argument)

    @property
    def is_written(self) -> bool:
        return self._memory.writes > 0

    @property
    def value(self) -> Value:
        """The elements as they are now, and as the code that is being traced sees them."""
        if active() is not self.trace:
            raise error_here("this traced value belongs to a trace that is over", "return it from the traced function")
        if self._writes_seen != self._memory.writes:
            if self.window is None:
                raise error_here(
                    f"this tensor was changed through a reshaped or transposed view, at {self._memory.last_write}",
                    "a trace follows such writes only through indexing; take a .copy() of the view",
                )
            self._become(self.window[0][self.window[1]])
        if self.region is self.trace.region:
            return self._value
        if self.region or not self.trace.region:
            raise error_here("this value was made in per-rank code", "return it from there, with a layout")
        return self.trace.region.captured(self._value)

    def viewing(self, base: "Tensor", *index: Any) -> "Tensor":
        self._memory, self._writes_seen = base._memory, base._memory.writes
        self.window = (base, index[0]) if index else None
        return self

    def standing_for(self, original: Any) -> "Tensor":
        """Makes this tensor, which has the elements of `original`, pass writes on to it."""
        return self.viewing(original, ...) if isinstance(original, Tensor) and not original.is_scalar else self

    def overwrite(self, new: "Tensor") -> None:
        if self._memory.is_parameter:
            raise error_here("a traced function cannot change a parameter", "write to a .copy() of it")
        if self.window:
            self.window[0][self.window[1]] = new
        else:
            self._memory.writes += 1
            self._memory.last_write = place()
        self._become(new)

    def _become(self, other: "Tensor") -> None:
        self._value, self.region, self._writes_seen = other.value, self.trace.region, self._memory.writes

    def __bool__(self) -> NoReturn:
        raise error_here(
            f"Python cannot branch on {self!r}, whose elements are known only when the function runs",
            "select with numpy.where(condition, a, b), or pass the condition as a plain Python value",
        )

    def __index__(self) -> NoReturn:
        raise error_here(
            f"{self!r} has no elements while the function is traced, so it cannot be a Python number or a NumPy array",
            "make a size or a bound a plain Python value, and run other libraries on it with specc.host_call",
            "to index or assign to a constant with it, trace that first: numpy.asarray(constant, like=traced)",
        )

    __int__ = __float__ = item = tolist = __index__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.__index__()

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"the traced {ArrayType(self.dtype, self.shape)}"


def _define_operator(name: str, ufunc: np.ufunc, is_reflected: bool = False) -> None:
    """Between Python numbers the operator is Python's, and otherwise NumPy's."""

    def method(self: Tensor, *others: Any) -> Any:
        if self.is_weak and all(is_number(it) or type(it) is bool or isinstance(it, Polynomial) for it in others):
            return TRACERS[int](ufunc, *((*others, self) if is_reflected else (self, *others)))
        return getattr(Operand, name)(self, *others)

    setattr(Tensor, name, method)


_BINARY = """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder divmod:divmod
pow:power lshift:left_shift rshift:right_shift and:bitwise_and or:bitwise_or xor:bitwise_xor"""
_OTHERS = """neg:negative pos:positive abs:absolute invert:invert lt:less le:less_equal eq:equal ne:not_equal gt:greater
ge:greater_equal"""

for _name, _ufunc in (pair.split(":") for pair in f"{_BINARY} {_OTHERS}".split()):
    for _method in filter(partial(hasattr, Operand), (f"__{_name}__", f"__i{_name}__", f"__r{_name}__")):
        _define_operator(_method, getattr(np, _ufunc), is_reflected=_method == f"__r{_name}__")


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Operand) for _, leaf in leaves(tree))


def is_number(value: object) -> bool:
    """Whether NumPy gives it no precision of its own."""
    return type(value) in (int, float) or (isinstance(value, Tensor) and value.is_weak)


def lift(value: Any, dtype: np.dtype[Any] | None = None) -> Tensor:
    """The tensor for a tensor, a parameter, a constant, or a list of those."""
    trace = current()
    if isinstance(value, Parameter):
        value = Tensor(value.traced_in(trace))
        value.region, value._memory.is_parameter = None, True
    elif isinstance(value, tuple | list) and is_traced(value):
        value = np.stack([lift(item) for item in value])
    elif isinstance(value, Polynomial):
        value = Tensor(trace.value(trace.scalar(value)), is_weak=True)
    elif not isinstance(value, Tensor):
        return Tensor(trace.value(trace.constant(as_numbers(value, dtype))))
    if dtype is None or value.dtype == dtype:
        return cast(Tensor, value)
    if value.is_weak and value.dtype.kind == "i" and np.dtype(dtype).kind in "iu":
        limits, number = np.iinfo(dtype), Tensor(value.value)
        is_outside = (number < limits.min) | (number > limits.max)
        value = checked(number, is_outside, OverflowError, f"a Python integer is out of bounds for {limits.dtype}")
    return apply("Cast", value, to=onnx_type(np.dtype(dtype)))


def checked(tensor: Any, is_wrong: Any, kind: type[Exception], message: str) -> Any:
    """Returns `tensor`, in a graph that fails wherever `is_wrong` holds. A compiled function then raises `kind`.

    ONNX has no assertion, but a Gather past the end of its table is an error. This table holds only a factor of 1.
    """
    operands = [np.ones(1, tensor.dtype), lift(is_wrong, np.dtype(np.int64))]
    (one,) = apply_for(1, "Gather", operands, {}, kind.__name__)
    current().value_checks[one.value.name] = Failure(kind, f"{place()}: {message}")
    return tensor * one


def apply(op: str, *operands: Any, **parameters: Any) -> Tensor:
    return apply_for(1, op, operands, parameters)[0]


def apply_for(count: int, op: str, operands: Any, parameters: Mapping[str, Any], hint: str = "") -> list[Tensor]:
    """An ONNX operator with `count` results. `Builder.node` says what `parameters` are."""
    inputs = ["" if operand is None else lift(operand).value.name for operand in operands]
    return [Tensor(value) for value in current().add(op, inputs, parameters, count, hint)]


def common_type(*values: Any) -> np.dtype[Any]:
    """As `numpy.result_type`, which knows a Python number only by an example."""
    return np.result_type(*(value.__class__() if is_number(value) else type_of(value) for value in values))


def type_of(value: Any) -> np.dtype[Any]:
    if isinstance(value, Operand):
        return value.dtype
    return lift(value).dtype if is_traced(value) else as_numbers(value).dtype
