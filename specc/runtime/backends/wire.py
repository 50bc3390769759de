"""Host values as bytes between processes: a JSON outline, and then each tensor's memory. Nothing is pickled."""

from collections.abc import Sized
from typing import Any

import numpy as np

from specc.bundle.read import DTYPES
from specc.runtime.backend import HostValue
from specc.source.constant import Array

MESSAGE_BYTES = 1 << 30  # before version 4 of the standard, MPI counts a message's bytes in a 32-bit integer


def memory(array: Array) -> Array:
    """The bytes of any dtype, since MPI has no name for some. It is a view where the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def messages(array: Array) -> list[Array]:
    """Cuts the `memory` of an array into messages. The last, which may be empty, is the only short one."""
    data = memory(array)
    return [data[start : start + MESSAGE_BYTES] for start in range(0, len(data) + 1, MESSAGE_BYTES)]


def is_last(message: Sized) -> bool:
    return len(message) < MESSAGE_BYTES


def outline(value: HostValue, buffers: list[Array]) -> Any:
    """Describes a value in JSON's types, and appends to `buffers` the messages that carry its tensors."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return ["text", value.shape, value.ravel().tolist()]
        buffers += messages(value)
        return ["tensor", value.shape, value.dtype.name]
    if isinstance(value, list):
        return ["list", [outline(element, buffers) for element in value]]
    if isinstance(value, dict):
        return ["map", [[key, outline(element, buffers)] for key, element in value.items()]]
    return ["plain", value]


def allocate(sketch: Any, buffers: list[Array]) -> HostValue:
    """Makes the value of an outline, and appends to `buffers` the memory that each message is to fill."""
    match sketch:
        case ["text", shape, elements]:
            return np.array(elements, object).reshape(shape)
        case ["tensor", shape, dtype]:
            array = np.empty(shape, DTYPES.get(dtype, dtype))
            buffers += messages(array)
            return array
        case ["list", elements]:
            return [allocate(element, buffers) for element in elements]
        case ["map", entries]:
            return {key: allocate(element, buffers) for key, element in entries}
    return sketch[1]
