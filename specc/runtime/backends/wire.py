"""Host values as bytes between processes: a JSON outline, and then each tensor's memory. Nothing is pickled."""

from typing import Any

import numpy as np

from specc.bundle.read import DTYPES
from specc.ir.constant import Array
from specc.runtime.backend import HostValue


def memory(array: Array) -> Array:
    """The bytes of any dtype, since MPI has no name for some. It is a view where the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def outline(value: HostValue, buffers: list[Array]) -> Any:
    """Appends to `buffers` what the outline leaves out."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return ["text", value.shape, value.ravel().tolist()]
        buffers.append(memory(value))
        return ["tensor", value.shape, value.dtype.name]
    if isinstance(value, list):
        return ["list", [outline(element, buffers) for element in value]]
    if isinstance(value, dict):
        return ["map", [[key, outline(element, buffers)] for key, element in value.items()]]
    return ["plain", value]


def allocate(sketch: Any, buffers: list[Array]) -> HostValue:
    """The value of an outline. Appends to `buffers` the memory that is still to be filled."""
    match sketch:
        case ["text", shape, elements]:
            return np.array(elements, object).reshape(shape)
        case ["tensor", shape, dtype]:
            array = np.empty(shape, DTYPES.get(dtype, dtype))
            buffers.append(memory(array))
            return array
        case ["list", elements]:
            return [allocate(element, buffers) for element in elements]
        case ["map", entries]:
            return {key: allocate(element, buffers) for key, element in entries}
    return sketch[1]
