"""The messages between the front and the engine. Each is a host value, sent as its outline and its tensors' memory.

The front sends orders, as `[kind, number, arguments]`. The engine answers each turn with a `Report`.
"""

import json
import struct
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from specc.generate.config import GenerationConfig
from specc.generate.request import Request
from specc.generate.speech import Speech
from specc.generate.whisper import Whisper
from specc.runtime.backend import HostValue
from specc.runtime.backends.wire import allocate, outline
from specc.source.constant import Array

HEADER = struct.Struct("<QQ")  # the bytes of the outline, and of the whole message after this


class Order(StrEnum):
    GENERATE = "generate"  # with the fields of a request, its stream and its grammar
    CALL = "call"  # with the names of the outputs, and the inputs
    CANCEL = "cancel"


class Report(NamedTuple):
    """What a turn of the engine has brought. Its first report says that the ranks are loaded."""

    choices: tuple[Any, ...] = ()  # the fields of each `Choice`
    results: list[Any] = []  # noqa: RUF012 - each call's number and outputs. Nothing changes the default.
    failures: tuple[tuple[int, str], ...] = ()  # each number and its message
    running: int = 0
    reused: int = 0


def encode(value: HostValue) -> bytes:
    buffers: list[Array] = []
    text = json.dumps(outline(value, buffers)).encode()
    return b"".join([HEADER.pack(len(text), len(text) + sum(map(len, buffers))), text, *(it.data for it in buffers)])


def decode(length: int, message: bytes | bytearray) -> HostValue:
    """Reads what follows the header, of which the outline takes `length` bytes."""
    buffers: list[Array] = []
    value = allocate(json.loads(message[:length]), buffers)
    for buffer in buffers:
        buffer[:] = np.frombuffer(message, np.uint8, len(buffer), length)
        length += len(buffer)
    return value


def request_fields(request: Request) -> list[HostValue]:
    """Returns a request that has no `rules` as a host value. A tuple travels as plain JSON."""
    speech = request.speech and (request.speech.whisper.arguments, *request.speech[1:])
    return [tuple(request._replace(inputs={}, speech=speech)), dict(request.inputs)]  # type: ignore[arg-type]


def request_of(plain: list[Any], inputs: Mapping[str, Array]) -> Request:
    request = Request(*plain)
    speech: Any = request.speech
    return request._replace(
        config=GenerationConfig(*request.config),
        inputs=inputs,
        speech=speech and Speech(Whisper(*speech[0]), *speech[1:]),
    )
