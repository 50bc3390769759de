"""Opening a model without reading its external weights."""

import os
import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf import json_format, message, text_format

from specc.errors import SpeccError, printable
from specc.files import PathLike, real_path
from specc.source.folder import only_model
from specc.source.hub import HUB, Revision, open_snapshot
from specc.source.limits import MOST_BYTES
from specc.source.seeds import seeded
from specc.source.structure import check_structure
from specc.source.walk import node_tensors

ModelLike = PathLike | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
# A name's ending is often wrong or, in a cache, missing. The binary form starts with a control character.
_TEXT = re.compile(rb"(?![\s\S]{0,255}[\x00-\x08\x0e-\x1f])(?:\xef\xbb\xbf)?(?:\s|#.*)*+(.?)")
_PARSE_ERRORS = (message.DecodeError, text_format.ParseError, json_format.ParseError, onnx.parser.ParseError)


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Nothing changes `proto`: it may be the caller's."""

    proto: onnx.ModelProto
    path: Path | None = None
    is_traced: bool = False  # by the Python front end, which alone may write `ai.specc` nodes
    is_trained: bool = False  # it is the forward pass of a training step, or that step
    snapshot: Revision | None = None  # the repository that the model was downloaded from

    @property
    def folder(self) -> Path | None:
        """What the locations of external data are relative to."""
        return self.path.parent if self.path else None

    @cached_property
    def seeded(self) -> onnx.ModelProto:
        """`proto`, with a seed for every random node."""
        return seeded(self.proto)

    @property
    def name(self) -> str:
        """The model's name for stored files, which tells nothing of where it lies."""
        if self.path is None:
            return str(self.proto.graph.name)
        cached = [part.split("--")[1:] for part in self.path.parts if part.startswith("models--")]  # by the hub
        return "/".join(cached[-1]) if cached else printable(self.path.name)

    @property
    def place(self) -> str:
        return str(self.path) if self.path else "model"


def open_model(model: "ModelLike | Source") -> Source:
    """Opens a `ModelProto`, a file in any of ONNX's forms, a folder with one model, or the `hf://` address of one."""
    if isinstance(model, Source):
        return model
    if isinstance(model, onnx.ModelProto):
        source = Source(model)
    elif isinstance(model, str) and model.startswith(HUB):
        source = _download(model)
    else:
        path = _in_folder(Path(model)) if Path(model).is_dir() else Path(model)
        proto = _parse(path)
        source = Source(proto, _beside_its_data(path, proto))
    if not source.proto.graph.output or not source.proto.opset_import:
        raise SpeccError("this is not a whole ONNX model: it has no outputs or no opset", place=source.place)
    check_structure(source.proto, source.place)
    return source


def _locations(graph: onnx.GraphProto) -> set[str]:
    tensors = [*graph.initializer, *node_tensors(graph.node)]
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _beside_its_data(path: Path, model: onnx.ModelProto) -> Path:
    """The first of the links on the way to the model's file, or that file, which has the external data beside it."""
    found, locations = path, _locations(model.graph) if path.is_symlink() else ()
    while not all(os.path.lexists(found.parent / location) for location in locations):
        if not found.is_symlink():
            return path
        found = real_path(found.parent) / found.readlink()
    return found


def read_bytes(path: Path, subject: str) -> bytes:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise SpeccError(f"{subject} is larger than the 2 GiB that an ONNX file can be", place=str(path))
        return path.read_bytes()
    except OSError as error:
        raise SpeccError(f"cannot read {subject}: {error.strerror}", place=str(path)) from None


def _parse(path: Path) -> onnx.ModelProto:
    data = read_bytes(path, "the model")
    if data.startswith(_LFS_POINTER):
        raise SpeccError("this is a Git LFS pointer, not the model", "run `git lfs pull`", place=str(path))
    try:
        if not (start := _TEXT.match(data)):
            return onnx.load_model_from_string(data)
        form = {b"{": "json", b"<": "onnxtxt"}.get(start[1], "textproto")
        return onnx.load_model_from_string(data.decode("utf-8-sig"), form)
    except (*_PARSE_ERRORS, UnicodeDecodeError, RecursionError) as error:
        cause = (
            error.args[0].decode(errors="replace") if error.args and isinstance(error.args[0], bytes) else str(error)
        )
        lines = [line[:200] for line in cause.strip().splitlines()[:3]]
        raise SpeccError("this is not an ONNX model, or it is cut short", *lines, place=str(path)) from None


def _in_folder(folder: Path) -> Path:
    files = [file.relative_to(folder) for pattern in ("*.onnx", "*.safetensors") for file in folder.rglob(pattern)]
    return folder / only_model([file.as_posix() for file in files], str(folder), str(folder))


def _download(address: str) -> Source:
    """Fetches a model and its external data into the hub's cache."""
    snapshot, file = open_snapshot(address)
    if inside := snapshot.files_under(file):
        file = posixpath.join(file, only_model(inside, address, snapshot.repository))
    proto = _parse(path := snapshot.download(file))
    for location in _locations(proto.graph):
        snapshot.download(posixpath.normpath(posixpath.join(posixpath.dirname(file), location)))
    return Source(proto, path, snapshot=snapshot)
