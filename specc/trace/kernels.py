"""Computing in a wider type where onnxruntime has no kernel for NumPy's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto

from specc.ir.schema import schema_of
from specc.source.constant import numpy_type
from specc.trace.graph import OPSET
from specc.trace.places import error_here
from specc.trace.tensor import Tensor, apply, lift, type_of

_INTEGERS = ("int8", "int32", "int64")
_SIGN_BLIND = frozenset(["CumSum", "Neg", "ReduceProd", "ReduceSum", "Where"])  # uint64 has the same bits as int64


def computed(op: str, *operands: Any, **parameters: Any) -> Tensor:
    """`apply`, for operands of one dtype. The condition of a Where is the exception."""
    first = int(op == "Where")
    dtype = operands[first].dtype
    wide = _kernel_type(op, dtype)
    if wide is None:
        raise error_here(f"onnxruntime has no {op} for {dtype}", "convert the operands first, as by .astype('float32')")
    data = [lift(operand, wide) if operand.dtype == dtype else operand for operand in operands[first:]]
    result = apply(op, *operands[:first], *data, **parameters)
    return lift(result, dtype) if result.dtype == wide and not op.startswith("Arg") else result


def with_kernel(op: str, operands: Sequence[Any]) -> tuple[list[Any], dict[int, np.dtype[Any]]]:
    """The operands in the narrowest types that a kernel takes and that hold them, and what to cast results back to."""
    schema = schema_of(op, OPSET)
    assert schema is not None
    slots = [(schema.inputs[min(index, len(schema.inputs) - 1)].type_str, it) for index, it in enumerate(operands)]
    given = {variable: type_of(operand) for variable, operand in slots if operand is not None}
    offers = []
    for types in (kernel.type_constraints for kernel in _kernels().get(op, ())):
        choices = {variable: _holding(given[variable], types[variable]) for variable in given if variable in types}
        if all(choices.values()):
            offers.append({variable: own[0] for variable, own in choices.items() if own[0] != given[variable]})
    casts = min(offers, key=lambda offer: sum(wide.itemsize for wide in offer.values()), default={})
    back = {index: given[formal.type_str] for index, formal in enumerate(schema.outputs) if formal.type_str in casts}
    return [it if it is None else lift(it, casts.get(variable)) for variable, it in slots], back


def _holding(dtype: np.dtype[Any], names: Sequence[str]) -> list[np.dtype[Any]]:
    """Those of a kernel's types that hold every value of `dtype`, narrowest first."""
    known = [element_type(name) for name in names if name.startswith("tensor(")]
    if dtype in known or (dtype == np.float16 and np.dtype("float32") in known):
        return [dtype]
    kinds = "iu" if dtype.kind in "biu" else "f"
    return sorted((it for it in known if it.kind in kinds and np.can_cast(dtype, it)), key=lambda it: it.itemsize)


def element_type(name: str) -> np.dtype[Any]:
    """Reads `tensor(float)`, as schemas and kernels name a type."""
    return numpy_type(TensorProto.DataType.Value(name[len("tensor(") : -1].upper()))


@cache
def _kernel_type(op: str, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    schema = schema_of(op, OPSET)
    assert schema is not None
    variable = schema.inputs[int(op == "Where")].type_str
    names = {name for kernel in _kernels().get(op, ()) for name in kernel.type_constraints.get(variable, ())}
    known = {element_type(name) for name in names}
    if not known or dtype in known or (dtype == np.float16 and np.dtype("float32") in known):
        return dtype  # onnxruntime widens float16 by itself
    if dtype == np.uint64 and op in _SIGN_BLIND:
        return np.dtype("int64")
    candidates = map(np.dtype, _INTEGERS if dtype.kind in "biu" else ["float32"])
    return next((wide for wide in candidates if wide in known and np.can_cast(dtype, wide)), None)


@cache
def _kernels() -> dict[str, list[Any]]:
    from onnxruntime.capi import onnxruntime_pybind11_state

    found: dict[str, list[Any]] = {}
    for kernel in onnxruntime_pybind11_state.get_all_opkernel_def():
        if not kernel.domain and kernel.version_range[0] <= OPSET <= kernel.version_range[1]:
            found.setdefault(kernel.op_name, []).append(kernel)
    return found
