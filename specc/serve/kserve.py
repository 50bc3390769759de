"""KServe's Open Inference Protocol over HTTP, with Triton's extension for binary tensors."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from specc.bundle.read import DTYPES
from specc.errors import SpeccError, nearest
from specc.runtime.buckets import accepted
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Tensor
from specc.serve.service import Fields, Items, Service
from specc.source.constant import Array
from specc.source.limits import LONGEST_DIMENSION, MOST_DIMENSIONS

_HEADER_LENGTH = "Inference-Header-Content-Length"
_TEXT_LENGTH = struct.Struct("<I")
_DATATYPES = {"bool": "BOOL", "object": "BYTES", "bfloat16": "BF16"}
_DATATYPES |= {f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)}
_DATATYPES |= {f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES = {datatype: DTYPES[name] for name, datatype in _DATATYPES.items()}


class _InputParameters(Fields):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None


class _Input(Fields):
    name: str
    shape: Annotated[list[Annotated[int, Field(ge=0, le=LONGEST_DIMENSION)]], Field(max_length=MOST_DIMENSIONS)]
    datatype: str
    parameters: _InputParameters = _InputParameters()
    data: Any = None


class _OutputParameters(Fields):
    binary_data: bool | None = None


class _Output(Fields):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _Parameters(Fields):
    binary_data_output: bool = False
    priority: int = 0  # it only orders Triton's queue


class _Inference(Fields):
    model_config = ConfigDict(allow_inf_nan=True)

    id: str | None = None
    parameters: _Parameters = _Parameters()
    inputs: Items[_Input]
    outputs: Items[_Output] = Field(default_factory=list)


async def server_metadata(_: Service, __: Request) -> Response:
    return JSONResponse({"name": "specc", "version": version("specc"), "extensions": ["binary_tensor_data"]})


async def metadata(service: Service, request: Request) -> Response:
    service.check_name(request.path_params["name"])
    programs = _alike(service.model.programs)
    ports = {side: list(_described([getattr(it.signature, side) for it in programs])) for side in ("inputs", "outputs")}
    return JSONResponse({"name": service.settings.name, "versions": ["1"], "platform": "onnx_onnxv1", **ports})


async def infer(service: Service, request: Request) -> Response:
    service.check_name(request.path_params["name"])
    ticket, programs = service.admit(request), _alike(service.model.programs)
    call, feeds = await run_in_threadpool(_read, programs, await request.body(), request.headers.get(_HEADER_LENGTH))
    ((_, arrays),) = [result async for result in ticket.call([output.name for output in call.outputs], [feeds])]
    return await run_in_threadpool(_response, service.settings.name, call, arrays)


def _alike(programs: Sequence[Program]) -> list[Program]:
    """Returns the variants that have the first one's inputs. That leaves out the encoder of a decoder's package."""
    names = [[tensor.name for tensor in program.signature.inputs] for program in programs]
    return [program for program, own in zip(programs, names, strict=True) if own == names[0]]


def _described(variants: Sequence[Sequence[Tensor]]) -> Iterator[dict[str, Any]]:
    """Describes the tensors that the protocol can carry. A length in which the variants differ is open."""
    for tensors in zip(*variants, strict=True):
        if datatype := _DATATYPES.get(tensors[0].dtype):
            sizes = zip(
                *([it.size if it.HasField("size") else -1 for it in each.shape] for each in tensors), strict=True
            )
            shape = [own[0] if len(set(own)) == 1 else -1 for own in sizes]
            yield {"name": tensors[0].name, "datatype": datatype, "shape": shape}


def _read(programs: Sequence[Program], body: bytes, header_length: str | None) -> tuple[_Inference, dict[str, Array]]:
    """Returns the call with all the outputs that it gets, and its inputs as the model takes them."""
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 20):
        raise SpeccError(f"{_HEADER_LENGTH} must be a number")
    start = len(body) if header_length is None else int(header_length)
    call, signature, feeds = _Inference.from_json(body[:start]), programs[0].signature, dict[str, Array]()
    for given in call.inputs:
        if given.name in feeds or given.name not in (names := [tensor.name for tensor in signature.inputs]):
            raise SpeccError(f'input "{given.name}" is given twice, or the model has none', nearest(given.name, names))
        size = given.parameters.binary_data_size
        feeds[given.name] = _array(given, None if size is None else body[start : start + size])
        start += size or 0
    if start != len(body):
        raise SpeccError(f"the body has {len(body)} bytes, but the header and the binary inputs should have {start}")
    names = [tensor["name"] for tensor in _described([signature.outputs])]
    if unknown := [output.name for output in call.outputs if output.name not in names]:
        raise SpeccError(f'the model has no output "{unknown[0]}" that is a tensor', nearest(unknown[0], names))
    outputs = {output.name: output for output in call.outputs} or {name: _Output(name=name) for name in names}
    call.outputs = list(outputs.values())
    return call, accepted(programs, feeds)[1]


def _array(given: _Input, binary: bytes | None) -> Array:
    if (dtype := _DTYPES.get(given.datatype)) is None:
        raise SpeccError(f'input "{given.name}" has the unknown datatype "{given.datatype}"')
    try:
        if binary is None:
            flat = _from_json(given.data, dtype)
        elif dtype.kind == "O":
            flat = np.array(list(_texts(binary)), object)
        else:
            flat = np.frombuffer(binary, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(binary, dtype)
        if flat.size == math.prod(given.shape):
            return flat.reshape(given.shape)
    except (ValueError, OverflowError, struct.error):
        raise SpeccError(f'the data of input "{given.name}" is no array of {given.datatype}') from None
    raise SpeccError(f'input "{given.name}" has {flat.size} elements, which do not fill the shape {given.shape}')


def _from_json(data: Any, dtype: np.dtype[Any]) -> Array:
    """Raises `ValueError` for a value of another kind, which NumPy would convert."""
    values = np.array(data, object).ravel()
    by_kind: dict[str, set[type]] = {"O": {str}, "b": {bool, int}, "i": {int}, "u": {int}}
    kinds = by_kind.get(dtype.kind, {int, float})
    if not kinds.issuperset(map(type, values)):
        raise ValueError
    with np.errstate(over="ignore"):
        return values.astype(np.float64).astype(dtype) if float in kinds else np.array(values.tolist(), dtype)


def _texts(binary: bytes) -> Iterator[str]:
    start = 0
    while start < len(binary):
        (length,) = _TEXT_LENGTH.unpack_from(binary, start)
        start += _TEXT_LENGTH.size + length
        if start > len(binary):
            raise ValueError
        yield binary[start - length : start].decode()


def _response(name: str, call: _Inference, arrays: Sequence[Array]) -> Response:
    outputs, parts = list[dict[str, Any]](), list[bytes]()
    for asked, array in zip(call.outputs, arrays, strict=True):
        output: dict[str, Any] = {"name": asked.name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
        is_binary = asked.parameters.binary_data
        if call.parameters.binary_data_output if is_binary is None else is_binary:
            parts.append(_binary(array))
            outputs.append(output | {"parameters": {"binary_data_size": len(parts[-1])}})
        else:
            outputs.append(output | {"data": array.ravel().tolist()})
    fields = {"model_name": name, "model_version": "1", "outputs": outputs} | ({"id": call.id} if call.id else {})
    header = json.dumps(fields).encode()
    if not parts:
        return Response(header, media_type="application/json")
    return Response(b"".join([header, *parts]), 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream")


def _binary(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(_TEXT_LENGTH.pack(len(text)) + text for text in map(str.encode, array.ravel()))
