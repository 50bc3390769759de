"""Python's own arithmetic, between numbers that come at run time: `mutable` ones and symbolic lengths.

It differs from NumPy's: a bool counts as an int, an int never wraps round, and dividing by zero is an error.
"""

from typing import Any

import numpy as np

from specc.trace.operand import traces
from specc.trace.tensor import Tensor, checked, lift

_ON_BOOLS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_DIVISIONS = (np.divide, np.divmod, np.floor_divide, np.remainder)
_GROWING = (
    np.absolute,
    np.add,
    np.divmod,
    np.floor_divide,
    np.left_shift,
    np.multiply,
    np.negative,
    np.power,
    np.subtract,
)
_NEAR_OVERFLOW = 2.0**63 - 2.0**16  # with a margin for the rounding of an estimate in float64


@traces(int)
def python_operator(ufunc: np.ufunc, *numbers: Any) -> Any:
    """Applies the Python operator that `ufunc` stands for, and gives Python numbers."""
    operands = [_as_array(number, keeps_bool=ufunc in _ON_BOOLS) for number in numbers]
    found = ufunc(*operands)
    results = list(found) if ufunc.nout > 1 else [found]
    for is_wrong, kind, message in _faults(ufunc, operands, results[0]):
        if isinstance(is_wrong, Tensor):
            results = [checked(result, is_wrong, kind, message) for result in results]
        elif is_wrong:
            raise kind(message)
    numbers = tuple(Tensor(result.value, is_weak=True) for result in results)
    return numbers if ufunc.nout > 1 else numbers[0]


def _as_array(number: Any, keeps_bool: bool) -> Any:
    """A constant stays a Python number, which may be too large for int64 and still be compared."""
    if type(number) in (bool, int, float):
        return number if keeps_bool else +number
    tensor = Tensor(lift(number).value)
    return tensor if keeps_bool or tensor.dtype != bool else lift(tensor, np.dtype(np.int64))


def _faults(ufunc: np.ufunc, operands: list[Any], result: Any) -> list[tuple[Any, type[Exception], str]]:
    """Returns the conditions under which Python's result would be an error, or no int64 or float64."""
    faults: list[tuple[Any, type[Exception], str]] = []
    if ufunc in _DIVISIONS:
        faults.append((operands[1] == 0, ZeroDivisionError, "division by zero"))
    if ufunc in (np.left_shift, np.right_shift):
        faults.append((operands[1] < 0, ValueError, "negative shift count"))
    if ufunc is np.power and result.dtype.kind == "f":
        is_lost = np.isfinite(operands[0]) & np.isfinite(operands[1]) & ~np.isfinite(result)
        faults.append((is_lost, ValueError, "this power of Python numbers is not a finite, real number"))
    if ufunc in _GROWING and result.dtype.kind == "i":
        faults.append((abs(_estimate(ufunc, operands)) >= _NEAR_OVERFLOW, OverflowError, "this int exceeds 64 bits"))
    return faults


def _estimate(ufunc: np.ufunc, operands: list[Any]) -> Any:
    """Returns the result in float64. For a quotient of ints, the dividend is a bound."""
    floats: list[Any] = [lift(operand, np.dtype(np.float64)) for operand in operands]
    if ufunc is np.left_shift:
        return floats[0] * 2.0 ** floats[1]
    return floats[0] if ufunc in _DIVISIONS else ufunc(*floats)
