"""The ufuncs that no one ONNX operator computes as NumPy does. Operands come in the types that NumPy chose."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from specc.trace.kernels import computed
from specc.trace.tensor import Tensor, checked, lift

_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."


def divide_down(a: Any, b: Any) -> tuple[Any, Any]:
    """The quotient rounded down, and a remainder with the divisor's sign."""
    quotient: Any
    if a.dtype.kind in "iu":
        # Dividing by 0, or the least integer by -1, would stop the process.
        is_special = (b == 0) | (b == -1) if a.dtype.kind == "i" else b == 0
        divisor = np.where(is_special, 1, b)
        quotient = computed("Div", a, divisor)
        remainder = a - quotient * divisor
        quotient = np.where(is_special, a * b, quotient)
    else:
        remainder = computed("Mod", a, b, fmod=1)
        quotient = np.where(b == 0, a / b, np.rint((a - remainder) / b))
    is_rounded_up = (remainder != 0) & ((remainder < 0) != (b < 0))
    return np.where(is_rounded_up, quotient - 1, quotient), np.where(is_rounded_up, remainder + b, remainder)


def power(base: Any, exponent: Tensor) -> Any:
    """Pow goes through floats, which would round large integers. So those are squared and multiplied."""
    known = exponent.trace.literal(exponent.value)
    is_one_number = known is not None and not known.ndim
    if base.dtype.kind not in "iu":
        return base * base if is_one_number and known == 2 else computed("Pow", base, exponent)
    if known is not None and (known < 0).any():
        raise ValueError(_NEGATIVE_POWER)
    if known is None and exponent.dtype.kind == "i":
        exponent = checked(exponent, exponent < 0, ValueError, _NEGATIVE_POWER)
    most = np.iinfo(base.dtype).max if known is None else int(known.max(initial=0))
    result: Any = base if is_one_number and most else np.ones_like(base)
    if is_one_number:
        for digit in f"{most:b}"[1:]:
            result = result * result * base if digit == "1" else result * result
        return result
    for bit in reversed(range(max(most.bit_length(), 1))):
        result = result * result * np.where(exponent & (1 << bit), base, 1)
    return result


def log1p(x: Any) -> Any:
    """Near 0 the rounding of 1 + x is divided out again, as Kahan does."""
    near = np.where(abs(x) < 0.5, x, 0)
    is_lost = 1 + near == 1
    rounded = np.where(is_lost, 2, 1 + near)
    return np.where(abs(x) < 0.5, np.where(is_lost, x, np.log(rounded) * near / (rounded - 1)), np.log(1 + x))


def expm1(x: Any) -> Any:
    half = np.tanh(np.where(abs(x) < 0.5, x, 0) / 2)
    return np.where(abs(x) < 0.5, 2 * half / (1 - half), np.exp(x) - 1)


def logarithm(base: int, x: Any) -> Any:
    """The nearest power of `base` is divided out first, so that the logarithm of a power is a whole number."""
    limits_of: Any = ml_dtypes.finfo
    most = int(-math.log(limits_of(x.dtype).smallest_normal, base))
    whole = np.rint(np.log(x) / math.log(base)).clip(-most, most)
    return whole + np.log(x / base**whole) / math.log(base)


def shift_left(a: Any, count: Any) -> Any:
    """BitShift takes no signed type, and leaves a count beyond the width undefined."""
    width = 8 * a.itemsize
    powers = 1 << np.arange(width + 1, dtype=a.dtype)  # the last is 0
    return a * lift(powers)[np.where((count < 0) | (count > width), width, count)]


def shift_right(a: Any, count: Any) -> Any:
    divisor = shift_left(lift(1, a.dtype), count)
    return np.where(divisor > 0, a // divisor, -(a < 0).astype(a.dtype))


def compare(ufunc: np.ufunc, op: str, a: Any, b: Any) -> Any:
    """The types differ only for uint64 and int64, since no type holds both."""
    if a.dtype == b.dtype:
        return computed(op, a, b)
    signed, if_negative = (a, ufunc(-1, 0)) if a.dtype.kind == "i" else (b, ufunc(0, -1))
    return np.where(signed < 0, if_negative, computed(op, a.astype(np.uint64), b.astype(np.uint64)))
