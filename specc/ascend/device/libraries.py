"""libascendcl and libhccl through ctypes, with every return code checked."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from specc.ascend.atc.cann import cann_homes
from specc.errors import OutsideError

# ACL, HCCL and ONNX each number the types in their own way.
ACL_TYPES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7, "uint32": 8, "int64": 9,
    "uint64": 10, "float64": 11, "bool": 12, "bfloat16": 27,
}  # fmt: skip
HCCL_TYPES = {
    "int8": 0, "int16": 1, "int32": 2, "float16": 3, "float32": 4, "int64": 5, "uint64": 6, "uint8": 7, "uint16": 8,
    "uint32": 9, "float64": 10, "bfloat16": 11,
}  # fmt: skip
HCCL_REDUCTIONS = {"sum": 0, "prod": 1, "max": 2, "min": 3}
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
COPY_ALIGNMENT = 64  # bytes, for both addresses of a queued copy on the device
STOP_ON_FAILURE = 1
STREAM_TIMED_OUT = 507046
LOAD_TYPE, MODEL_PATH, WORKSPACE_ADDRESS, WORKSPACE_SIZE, OPTIMISE_WORKSPACE = 1, 2, 7, 8, 13  # of aclmdlConfigAttr
FROM_FILE, FROM_FILE_WITH_MEMORY = 1, 2
WITHOUT_INPUTS_AND_OUTPUTS = 1
HUGE_PAGES_FIRST = 0
DDR, HBM = 0, 1
ROOT_INFO_BYTES = 4108

_STATUS = object()  # as a result: a code that is 0 for success
_Signatures = Mapping[str, Sequence[Any]]  # the result, then the arguments

_ACL: _Signatures = {
    "aclInit": (_STATUS, c_char_p),
    "aclFinalize": (_STATUS,),
    "aclGetRecentErrMsg": (c_char_p,),
    "aclrtGetSocName": (c_char_p,),
    "aclrtGetDeviceCount": (_STATUS, POINTER(c_uint32)),
    "aclrtSetDevice": (_STATUS, c_int32),
    "aclrtResetDevice": (_STATUS, c_int32),
    "aclrtGetCurrentContext": (_STATUS, POINTER(c_void_p)),
    "aclrtSetCurrentContext": (_STATUS, c_void_p),
    "aclrtCreateStream": (_STATUS, POINTER(c_void_p)),
    "aclrtSetStreamFailureMode": (_STATUS, c_void_p, c_uint64),
    "aclrtSynchronizeStreamWithTimeout": (_STATUS, c_void_p, c_int32),
    "aclrtDestroyStream": (_STATUS, c_void_p),
    "aclrtDestroyStreamForce": (_STATUS, c_void_p),
    "aclrtMalloc": (_STATUS, POINTER(c_void_p), c_size_t, c_int),
    "aclrtFree": (_STATUS, c_void_p),
    "aclrtMemcpy": (_STATUS, c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "aclrtMemcpyAsync": (_STATUS, c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p),
    "aclrtGetMemInfo": (_STATUS, c_int, POINTER(c_size_t), POINTER(c_size_t)),
    "aclmdlQuerySize": (_STATUS, c_char_p, POINTER(c_size_t), POINTER(c_size_t)),
    "aclmdlCreateConfigHandle": (c_void_p,),
    "aclmdlSetConfigOpt": (_STATUS, c_void_p, c_int, c_void_p, c_size_t),
    "aclmdlSetExternalWeightAddress": (_STATUS, c_void_p, c_char_p, c_void_p, c_size_t),
    "aclmdlLoadWithConfig": (_STATUS, c_void_p, POINTER(c_uint32)),
    "aclmdlDestroyConfigHandle": (_STATUS, c_void_p),
    "aclmdlUnload": (_STATUS, c_uint32),
    "aclmdlCreateDesc": (c_void_p,),
    "aclmdlGetDesc": (_STATUS, c_void_p, c_uint32),
    "aclmdlDestroyDesc": (_STATUS, c_void_p),
    "aclmdlGetNumInputs": (c_size_t, c_void_p),
    "aclmdlGetNumOutputs": (c_size_t, c_void_p),
    "aclmdlGetInputSizeByIndex": (c_size_t, c_void_p, c_size_t),
    "aclmdlGetOutputSizeByIndex": (c_size_t, c_void_p, c_size_t),
    "aclmdlGetInputDataType": (c_int, c_void_p, c_size_t),
    "aclmdlGetOutputDataType": (c_int, c_void_p, c_size_t),
    "aclmdlCreateDataset": (c_void_p,),
    "aclmdlDestroyDataset": (_STATUS, c_void_p),
    "aclCreateDataBuffer": (c_void_p, c_void_p, c_size_t),
    "aclUpdateDataBuffer": (_STATUS, c_void_p, c_void_p, c_size_t),
    "aclDestroyDataBuffer": (_STATUS, c_void_p),
    "aclmdlAddDatasetBuffer": (_STATUS, c_void_p, c_void_p),
    "aclmdlExecuteAsync": (_STATUS, c_uint32, c_void_p, c_void_p, c_void_p),
}

_ON_STREAM = (c_void_p, c_void_p)  # the communicator and the stream
_COUNTS = POINTER(c_uint64)
_HCCL: _Signatures = {
    "HcclGetRootInfo": (_STATUS, c_void_p),
    "HcclCommInitRootInfo": (_STATUS, c_uint32, c_void_p, c_uint32, POINTER(c_void_p)),
    "HcclCommDestroy": (_STATUS, c_void_p),
    "HcclAllReduce": (_STATUS, c_void_p, c_void_p, c_uint64, c_int, c_int, *_ON_STREAM),
    "HcclAllGather": (_STATUS, c_void_p, c_void_p, c_uint64, c_int, *_ON_STREAM),
    "HcclReduceScatter": (_STATUS, c_void_p, c_void_p, c_uint64, c_int, c_int, *_ON_STREAM),
    "HcclAlltoAll": (_STATUS, *(c_void_p, c_uint64, c_int) * 2, *_ON_STREAM),
    "HcclAlltoAllV": (_STATUS, *(c_void_p, _COUNTS, _COUNTS, c_int) * 2, *_ON_STREAM),
    "HcclSend": (_STATUS, c_void_p, c_uint64, c_int, c_uint32, *_ON_STREAM),
    "HcclRecv": (_STATUS, c_void_p, c_uint64, c_int, c_uint32, *_ON_STREAM),
    "HcclGetErrorString": (c_char_p, c_int),
}


class CallError(OutsideError):
    """A function of ACL or HCCL has returned an error code."""

    def __init__(self, function: str, code: int | None, *details: str | bytes | None) -> None:
        texts = (text.decode(errors="replace") if isinstance(text, bytes) else text for text in details if text)
        outcome = "returned a null pointer" if code is None else f"failed with code {code}"
        super().__init__(f"{function} {outcome}", *(" ".join(text.split())[:1000] for text in texts))
        self.code = code


class Library:
    """A shared library whose functions are attributes. Each comes from the first of `files` that has it."""

    def __init__(self, files: Sequence[str], signatures: _Signatures) -> None:
        self._signatures, self._files, errors = signatures, [], []
        for file in files:  # no release has them all
            try:
                self._files.append(_load(file))
            except OutsideError as error:
                errors.append(error)
        if not self._files:
            raise errors[0]
        self.path: str = self._files[0]._name

    def has(self, name: str) -> bool:
        return any(hasattr(file, name) for file in self._files)

    def __getattr__(self, name: str) -> Any:
        result, *arguments = self._signatures[name]
        function = self._find(name)
        function.argtypes, function.restype = arguments, c_int if result is _STATUS else result
        if result is _STATUS or result is c_void_p:
            function.errcheck = _check_status if result is _STATUS else _check_pointer
        setattr(self, name, function)
        return function

    def _find(self, name: str) -> Any:
        if not self.has(name):
            raise OutsideError(f"{self.path} has no function {name}", "install a newer CANN")
        return next(getattr(file, name) for file in self._files if hasattr(file, name))


@cache
def acl() -> Library:
    return Library(["libascendcl.so", "libacl_rt.so", "libacl_mdl.so"], _ACL)  # newer releases split the first


@cache
def hccl() -> Library:
    acl()
    return Library(["libhccl.so", "libhcomm.so"], _HCCL)  # newer releases keep communicators in the second


def soc_name() -> str:
    return str((acl().aclrtGetSocName() or b"").decode(errors="replace"))


def _check_status(code: int, function: Any, _: Any) -> int:
    if code:
        meaning = hccl().HcclGetErrorString(code) if function.__name__ in _HCCL else None
        raise CallError(function.__name__, code, meaning, acl().aclGetRecentErrMsg())
    return code


def _check_pointer(pointer: int | None, function: Any, _: Any) -> int:
    if not pointer:
        raise CallError(function.__name__, None, acl().aclGetRecentErrMsg())
    return pointer


@cache
def _load(file: str) -> ctypes.CDLL:
    path = next((str(home / "lib64" / file) for home in cann_homes() if (home / "lib64" / file).is_file()), file)
    try:
        return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        advice = "install CANN and the NPU's driver, and source CANN's set_env.sh"
        raise OutsideError(f"cannot load {file}", str(error).removeprefix(f"{file}: "), advice) from None
