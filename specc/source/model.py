"""Opening a model without reading its external weights."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import json_format, message, text_format

from specc.errors import SpeccError, UsageError, printable
from specc.files import PathLike, real_path
from specc.source.folder import DECODER, PLAIN, choose_graphs
from specc.source.hub import HUB, Revision, open_snapshot
from specc.source.limits import MOST_BYTES
from specc.source.seeds import seeded
from specc.source.structure import check_structure
from specc.source.text_files import files_in, read_json
from specc.source.walk import node_tensors

ModelLike = PathLike | onnx.ModelProto

DECODER_KEY = "specc.decoder"  # the metadata of a model that was joined from several graphs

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
    dtype: str = ""  # where it was chosen among the files of a folder, their type
    parts: "tuple[Source, ...]" = ()  # the graphs that it was joined from
    uncached: "Source | None" = None  # the model with the decoder that its exporter gave for a text's first call

    @property
    def folder(self) -> Path | None:
        """What the locations of external data are relative to."""
        return self.path.parent if self.path else None

    @property
    def notes(self) -> str | None:
        """What joining has noted in the model, or `None` if it was never joined."""
        return next((entry.value for entry in self.proto.metadata_props if entry.key == DECODER_KEY), None)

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
        return (
            "/".join(cached[-1])
            if cached
            else printable(Path(self.place).resolve().name if self.parts else self.path.name)
        )

    @property
    def place(self) -> str:
        return str(self.folder if self.parts else self.path or "model")


def open_graphs(model: "ModelLike | Source", dtype: str | None = None) -> dict[str, Source]:
    """Opens a `ModelProto`, a file in any of ONNX's forms, a folder, or the `hf://` address of either.

    Returns the model's graphs by their roles, as `choose_graphs` names those.
    """
    if isinstance(model, Source):
        return {DECODER: model}
    if isinstance(model, onnx.ModelProto):
        graphs = {DECODER: Source(model)}
    elif isinstance(model, str) and model.startswith(HUB):
        graphs = _download(model, dtype)
    else:
        graphs = _in_folder(Path(model), dtype) if Path(model).is_dir() else {DECODER: _open_file(Path(model))}
    if dtype and not graphs[DECODER].dtype:
        raise UsageError("--dtype chooses among the files of a folder or a repository, and this is one model")
    for source in graphs.values():
        if not source.proto.graph.output or not source.proto.opset_import:
            raise SpeccError("this is not a whole ONNX model: it has no outputs or no opset", place=source.place)
        check_structure(source.proto, source.place)
    return graphs


def _open_file(path: Path, dtype: str = "") -> Source:
    proto = _parse(path)
    return Source(proto, _beside_its_data(path, proto), dtype=dtype)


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


def _in_folder(folder: Path, dtype: str | None) -> dict[str, Source]:
    paths = [file for pattern in ("*.onnx", "*.safetensors") for file in folder.rglob(pattern)]
    files, settings = [path.relative_to(folder).as_posix() for path in paths], files_in(folder)
    chosen = choose_graphs(files, dtype, partial(read_json, settings), str(folder), str(folder))
    return {role: _open_file(folder / file, dtype or PLAIN) for role, file in chosen.items()}


def _download(address: str, dtype: str | None) -> dict[str, Source]:
    """Fetches a model's graphs and their external data into the hub's cache, and no other model's."""
    snapshot, path = open_snapshot(address)
    if not (inside := snapshot.files_under(path)):
        return {DECODER: _download_graph(snapshot, path)}

    def settings(name: str) -> Mapping[str, Any]:
        return read_json({name: snapshot.download(posixpath.join(path, name))} if name in inside else {}, name)

    chosen = choose_graphs(inside, dtype, settings, address, snapshot.repository)
    return {role: _download_graph(snapshot, posixpath.join(path, it), dtype or PLAIN) for role, it in chosen.items()}


def _download_graph(snapshot: Revision, file: str, dtype: str = "") -> Source:
    proto = _parse(path := snapshot.download(file))
    for location in _locations(proto.graph):
        snapshot.download(posixpath.normpath(posixpath.join(posixpath.dirname(file), location)))
    return Source(proto, path, snapshot=snapshot, dtype=dtype)
