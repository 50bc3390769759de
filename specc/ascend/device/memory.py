"""One NPU: its stream, its memory, and everything else that must be given back."""

import atexit
import heapq
import math
import os
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from ctypes import byref, c_uint32, c_void_p
from functools import cache
from typing import Any

import numpy as np

from specc.ascend.device import libraries
from specc.ascend.device.libraries import CallError, Library, acl
from specc.bundle.read import DTYPES
from specc.errors import OutsideError, UsageError
from specc.source.constant import Array

_TIMEOUT_VARIABLE, _DEFAULT_SECONDS, _MOST_SECONDS = "SPECC_NPU_TIMEOUT", 300, 2_000_000
_ALIGNMENT = 32
_ALREADY_INITIALISED = 100002

_users: Counter[int] = Counter()  # resetting a device would end every session on it


@cache
def initialised_acl() -> Library:
    """ACL can be initialised only once in a process, so it stays so until the process ends."""
    try:
        acl().aclInit(None)
    except CallError as error:
        if error.code != _ALREADY_INITIALISED:  # as by torch_npu, which will finalise it too
            raise
    else:
        atexit.register(acl().aclFinalize)
    return acl()


def device_count() -> int:
    count = c_uint32()
    initialised_acl().aclrtGetDeviceCount(byref(count))
    return count.value


def padded(size: int) -> int:
    """Kernels may touch a tensor up to the next aligned address, and one block more."""
    return size + -size % _ALIGNMENT + _ALIGNMENT


def byte_size(dtype: str, shape: tuple[int, ...]) -> int:
    return int(DTYPES[dtype].itemsize * math.prod(shape))


class Buffer:
    """A tensor on the device. Once nothing refers to it, its memory serves work that is queued later."""

    def __init__(self, dtype: str, shape: tuple[int, ...], address: int, spare: list[int]) -> None:
        self.dtype, self.shape, self.address, self._spare = dtype, shape, address, spare

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __del__(self) -> None:
        heapq.heappush(self._spare, self.address)


class Device:
    """One NPU with its memory. All work is queued on one stream, and so runs in order."""

    def __init__(self, index: int) -> None:
        self.acl, self._index, self._seconds = initialised_acl(), index, _timeout()
        if index >= (count := device_count()):
            advice = "each rank on a host needs an NPU of its own; ASCEND_RT_VISIBLE_DEVICES chooses which"
            raise OutsideError(f"this rank needs NPU {index}, but the host shows {count}", advice)
        self._context, self._stream, self._is_busy = c_void_p(), c_void_p(), False
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by size
        with ExitStack() as self.held:
            self.acl.aclrtSetDevice(index)
            _users[index] += 1
            self.held.callback(self._reset)
            self.acl.aclrtGetCurrentContext(byref(self._context))
            self.acl.aclrtCreateStream(byref(self._stream))
            self.held.callback(self._end_stream)
            self.acl.aclrtSetStreamFailureMode(self._stream, libraries.STOP_ON_FAILURE)
            opened = self.held.pop_all()
        self.held = opened  # released in reverse order, each even if the one before failed

    def enter(self) -> None:
        """ACL's context belongs to a thread, and any thread may run a session."""
        if not self._context:
            raise OutsideError("the NPU was released after an earlier error", "open the session again")
        self.acl.aclrtSetCurrentContext(self._context)

    def allocate(self, size: int) -> int:
        """Memory that is held until the device closes."""
        address = c_void_p()
        self.acl.aclrtMalloc(byref(address), size, libraries.HUGE_PAGES_FIRST)
        self.held.callback(self.acl.aclrtFree, address)
        return address.value or 0

    def empty(self, dtype: str, shape: tuple[int, ...]) -> Buffer:
        """Shapes are static and the lowest address is taken first, so each run uses the addresses of the last."""
        size = padded(byte_size(dtype, shape))
        spare = self._spare[size]
        return Buffer(dtype, shape, heapq.heappop(spare) if spare else self.allocate(size), spare)

    def queue(self, function: Any, *arguments: Any) -> None:
        """Calls a function whose last argument is the stream."""
        self._is_busy = True
        function(*arguments, self._stream)

    def wait(self) -> None:
        if not self._is_busy:
            return
        self.enter()
        try:
            self.acl.aclrtSynchronizeStreamWithTimeout(self._stream, math.ceil(self._seconds * 1000))
        except CallError as error:
            if error.code != libraries.STREAM_TIMED_OUT:
                raise
            advice = f"another rank may have stopped; {_TIMEOUT_VARIABLE} sets the seconds to wait"
            raise OutsideError(f"the NPU did not finish in {self._seconds:g} s", advice) from None
        self._is_busy = False

    def resident(self, value: Buffer | Array) -> Buffer:
        return value if isinstance(value, Buffer) else self.upload(value)

    def upload(self, array: Array) -> Buffer:
        self.enter()
        array = np.asarray(array, order="C")
        buffer = self.empty(array.dtype.name, array.shape)
        self._copy(buffer.address, array.ctypes.data, array.nbytes, libraries.HOST_TO_DEVICE)
        return buffer

    def download(self, buffer: Buffer) -> Array:
        self.enter()
        array = np.empty(buffer.shape, DTYPES[buffer.dtype])
        self._copy(array.ctypes.data, buffer.address, array.nbytes, libraries.DEVICE_TO_HOST)
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        """Copies on the device, after all earlier work. Only a copy between aligned addresses can be queued."""
        if target % libraries.COPY_ALIGNMENT or source % libraries.COPY_ALIGNMENT:
            self._copy(target, source, size, libraries.DEVICE_TO_DEVICE)
        else:
            self.queue(self.acl.aclrtMemcpyAsync, target, size, source, size, libraries.DEVICE_TO_DEVICE)

    def rows(self, buffer: Buffer, rows: range) -> Buffer:
        """Returns a run of rows. At an aligned address they share the buffer's memory, and so must not outlive it."""
        shape = len(rows), *buffer.shape[1:]
        address = buffer.address + rows.start * byte_size(buffer.dtype, shape[1:])
        if not address % libraries.COPY_ALIGNMENT:
            return Buffer(buffer.dtype, shape, address, spare=[])
        self.enter()
        copied = self.empty(buffer.dtype, shape)
        self.copy(copied.address, address, byte_size(buffer.dtype, shape))
        return copied

    def close(self) -> None:
        if self._context:
            with self.held:
                context, self._context = self._context, c_void_p()
                self.acl.aclrtSetCurrentContext(context)
                self._end_stream()  # first, since its work may use all the rest

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        """aclrtMemcpy does not wait for the stream, whose work may still write the source or read the target."""
        if size:
            self.wait()
            self.acl.aclrtMemcpy(target, size, source, size, kind)

    def _end_stream(self) -> None:
        stream, self._stream = self._stream, c_void_p()
        if stream:
            (self.acl.aclrtDestroyStreamForce if self._is_busy else self.acl.aclrtDestroyStream)(stream)

    def _reset(self) -> None:
        _users[self._index] -= 1
        if not _users[self._index]:
            self.acl.aclrtResetDevice(self._index)


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 0 < float(text) <= _MOST_SECONDS:
            return float(text)
    raise UsageError(
        f"{_TIMEOUT_VARIABLE} must be a number of seconds, above 0 and up to {_MOST_SECONDS}, not {text!r}"
    )
