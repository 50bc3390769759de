"""NumPy's ufuncs, and with them Python's operators. NumPy itself chooses the types."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from specc.layout.size import Polynomial
from specc.trace.kernels import computed
from specc.trace.lengths import broadcast_shapes
from specc.trace.numpy import formulas
from specc.trace.operand import Operand, traces, unsupported
from specc.trace.places import error_here
from specc.trace.tensor import Tensor, apply, is_number, lift, type_of


@traces(np.ufunc)
def call_ufunc(ufunc: np.ufunc, *operands: Any, out: tuple[Any, ...] = (), **options: Any) -> Any:
    if ufunc.__name__ not in _UFUNCS or options:
        raise unsupported(ufunc.__name__ + "".join(f" with `{option}`" for option in options))
    first = operands[0]
    operands = tuple(lift(each) if isinstance(each, Polynomial) else each for each in operands)
    if ufunc.__name__ in (*_COMPARISONS, "not_equal"):
        operands = _comparable(*operands), _comparable(*reversed(operands))
    are_numbers = all(map(is_number, operands))
    is_weak = [is_number(each) and each.__class__ is not bool and not are_numbers for each in operands]
    given = [each.__class__ if weak else type_of(each) for each, weak in zip(operands, is_weak, strict=True)]
    dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
    tensors = [Tensor(lift(operand, dtype).value) for operand, dtype in zip(operands, dtypes, strict=False)]
    if ufunc.signature is None:
        broadcast_shapes(*(tensor.shape for tensor in tensors))
    found = _UFUNCS[ufunc.__name__](*tensors)
    results = [Tensor(each.value) for each in (found if ufunc.nout > 1 else [found])]
    if out and not (isinstance(out[0], Tensor) and out[0].is_scalar and out[0] is first):
        results = [_stored(result, target) for result, target in zip(results, out, strict=True)]
    return tuple(results) if ufunc.nout > 1 else results[0]


def _comparable(operand: Any, other: Any) -> Any:
    """A Python int is compared by its value, even where the other side's type cannot hold it."""
    if not is_number(operand) or operand.__class__ is not int or (dtype := type_of(other)).kind not in "iu":
        return operand
    if isinstance(operand, Tensor):
        return Tensor(operand.value)
    limits = np.iinfo(dtype)
    if limits.min <= operand <= limits.max:
        return operand
    return math.inf if operand > 0 else -math.inf


def _stored(result: Tensor, target: Any) -> Tensor:
    if not isinstance(target, Operand):
        raise error_here("a NumPy array cannot take a traced value in place", "write a = a + b rather than a += b")
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot store a result of {result.dtype} in a tensor of {target.dtype}")
    tensor = lift(target)
    tensor.overwrite(lift(np.broadcast_to(result, tensor.shape), tensor.dtype))
    return tensor


def _bits(logical: str, bitwise: str) -> Callable[..., Tensor]:
    return lambda *tensors: computed(logical if tensors[0].dtype == bool else bitwise, *tensors)


def _logical(op: str) -> Callable[..., Tensor]:
    return lambda *tensors: apply(op, *(lift(tensor, np.dtype(bool)) for tensor in tensors))


def _on_floats(op: str, otherwise: Callable[[Any], Any]) -> Callable[[Tensor], Any]:
    return lambda x: otherwise(x) if x.dtype.kind in "biu" else computed(op, x)


_SAME = """absolute:Abs add:Add arccos:Acos arccosh:Acosh arcsin:Asin arcsinh:Asinh arctan:Atan arctanh:Atanh cos:Cos
cosh:Cosh divide:Div erf:Erf exp:Exp expit:Sigmoid fabs:Abs log:Log matmul:MatMul maximum:Max minimum:Min multiply:Mul
negative:Neg rint:Round sign:Sign sin:Sin sinh:Sinh sqrt:Sqrt subtract:Sub tan:Tan tanh:Tanh"""

_COMPARISONS = {
    "equal": "Equal",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
}

# By name, so that SciPy's erf and expit need no import.
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(computed, op) for name, op in (pair.split(":") for pair in _SAME.split())},
    **{name: partial(formulas.compare, getattr(np, name), op) for name, op in _COMPARISONS.items()},
    **{f"bitwise_{op.lower()}": _bits(op, f"Bitwise{op}") for op in ("And", "Or", "Xor")},
    **{f"logical_{op.lower()}": _logical(op) for op in ("And", "Not", "Or", "Xor")},
    "ceil": _on_floats("Ceil", np.copy),
    "divmod": formulas.divide_down,
    "expm1": formulas.expm1,
    "floor": _on_floats("Floor", np.copy),
    "floor_divide": lambda a, b: formulas.divide_down(a, b)[0],
    "invert": _bits("Not", "BitwiseNot"),
    "isfinite": lambda x: ~(np.isinf(x) | np.isnan(x)),
    "isinf": _on_floats("IsInf", partial(np.zeros_like, dtype=bool)),
    "isnan": _on_floats("IsNaN", partial(np.zeros_like, dtype=bool)),
    "left_shift": formulas.shift_left,
    "log10": partial(formulas.logarithm, 10),
    "log1p": formulas.log1p,
    "log2": partial(formulas.logarithm, 2),
    "not_equal": lambda a, b: ~(a == b),
    "positive": np.copy,
    "power": formulas.power,
    "reciprocal": lambda x: lift(1 / x, x.dtype),
    "remainder": lambda a, b: formulas.divide_down(a, b)[1],
    "right_shift": formulas.shift_right,
    "square": lambda x: x * x,
}
