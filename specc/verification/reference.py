"""The source model on onnxruntime, unsharded."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from specc.bundle.read import stored_tensors
from specc.errors import SpeccError
from specc.ir.inputs import declared_inputs, default_inputs, fixed_arrays
from specc.passes.join.model import open_model
from specc.runtime.backend import HostValue
from specc.runtime.backends.ort import OrtModel, Settings
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array, Constant
from specc.source.fingerprint import fingerprint
from specc.source.model import ModelLike, Source
from specc.source.seeds import is_random
from specc.verification.branches import Branch, has_branches, mark_branches
from specc.verification.caches import blanked, cache_writers, written_slots


def open_source(model: ModelLike | Source, manifest: Bundle) -> Source:
    """Opens the model that a bundle was compiled from. Of a folder it takes the files that `compile` took."""
    is_folder = (
        isinstance(model, str | os.PathLike) and not os.fspath(model).endswith(".onnx") and not Path(model).is_file()
    )
    source = open_model(model, manifest.dtype if is_folder and manifest.dtype else None)
    if manifest.fingerprint and manifest.fingerprint != fingerprint(source):
        raise SpeccError(
            "this is not the model that the bundle was compiled from",
            "its graph or its weights differ; give the original, or compile this one",
            place=source.place,
        )
    return source


class Run(NamedTuple):
    """What the source model makes of some inputs."""

    feeds: Mapping[str, HostValue]
    values: dict[str, HostValue]  # the outputs, with zeros where they are unspecified
    specified: dict[str, Array]  # for the outputs that are not so throughout: where they are
    branches: frozenset[Branch]  # that it took
    is_widened: bool  # bfloat16 was computed in float32


class Reference:
    """Runs the source model.

    Takes a bundle's inputs, and adds those that were fixed. It also gives the intermediate values in `extra`.
    """

    def __init__(self, source: Source, manifest: Bundle, settings: Settings, extra: Iterable[str] = ()) -> None:
        self._source, self._settings, graph = source, settings, source.proto.graph
        self.place = source.place
        self.fixed = fixed_arrays(source.proto, {given.name: given.value for given in manifest.fixed}, {})
        self._defaults = set(default_inputs(source.proto))
        self._wanted = list(dict.fromkeys([*(info.name for info in graph.output), *extra]))
        self._caches = {name: node for name, node in cache_writers(graph).items() if name in self._wanted}
        self._is_random = is_random(source.proto)
        self._model, self._has_run = self._load(), False
        inputs = {value.name for value in declared_inputs(graph, {})}
        for role, theirs, ours in (
            ("input", inputs - self.fixed.keys(), {tensor.name for tensor in manifest.inputs}),
            ("output", {info.name for info in graph.output}, {tensor.name for tensor in manifest.outputs}),
        ):
            if odd := sorted(theirs ^ ours):
                owner, other = ("model", "bundle") if odd[0] in theirs else ("bundle", "model")
                raise SpeccError(f'the {owner} has the {role} "{odd[0]}", but the {other} does not', place=source.place)

    def run(self, feeds: Mapping[str, HostValue]) -> Run:
        # A session's generators go on from where they were, and it gives its profile only once.
        if self._has_run and (self._is_random or self.branches):
            self._model = self._load()
        self._has_run = True
        try:
            results = self._model(self._operands(feeds))
        finally:
            profile = self._model.end_profile() if self.branches else ""
        found = dict(zip(self._model.outputs, results, strict=True))
        specified = {
            name: written_slots(node, found[name], found[node.input[5]]) for name, node in self._caches.items()
        }
        values = {name: blanked(found[name], specified.get(name)) for name in self._wanted}
        taken = frozenset(it for mark, it in self.branches.items() if mark in profile)
        return Run(feeds, values, specified, taken, self._model.is_widened)

    def timed(self, feeds: Mapping[str, HostValue]) -> Callable[[], object]:
        """A call that only runs the model."""
        self._model = self._load(is_marked=False)
        return partial(self._model, self._operands(feeds))

    def _operands(self, feeds: Mapping[str, HostValue]) -> list[HostValue]:
        given = {**feeds, **self.fixed}
        self._model.inputs = [name for name in given if name in self._defaults or name in self._model.inputs]
        return [given[name] for name in self._model.inputs]

    def _load(self, is_marked: bool = True) -> OrtModel:
        model, folder = self._source.seeded, self._source.folder
        listed = {info.name for info in model.graph.output}
        added = [name for name in (*self._wanted, *(n.input[5] for n in self._caches.values())) if name not in listed]
        self.branches: dict[str, Branch] = {}
        if added or _external(model) or has_branches(model):
            model = copy.deepcopy(model)
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(added))
            folder, self.branches = _resolve_links(model, folder), mark_branches(model) if is_marked else {}
        try:
            return OrtModel(
                model, folder, replace(self._settings, profiles=bool(self.branches)), "the source model itself"
            )
        except SpeccError as error:
            error.place = self.place
            raise


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in stored_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _resolve_links(model: onnx.ModelProto, folder: Path | None) -> Path | None:
    """Points external data at the real files, since the Hugging Face cache keeps them outside the model's folder."""
    tensors = _external(model)
    for tensor in tensors:
        Constant(tensor, folder)  # refuses any other way out of the folder
    if folder is None or not tensors:
        return folder
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    files = {location: (folder / location).resolve() for location in {entry.value for entry in entries}}
    common = Path(os.path.commonpath([path.parent for path in files.values()]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(common).as_posix()
    return common
