"""Reading a bundle's files, none of which is trusted."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import onnx
import xxhash
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from specc.bundle.overlap import restore_ports
from specc.bundle.ports import check_port
from specc.errors import Faults, SpeccError
from specc.files import inside
from specc.progress import progress
from specc.schemas.bundle_pb2 import Bundle, WeightFile
from specc.schemas.plan_pb2 import PlanRecord
from specc.source.constant import Constant, DataFiles, numpy_type
from specc.source.model import Source, read_bytes
from specc.source.structure import check_structure
from specc.source.text_files import TEXT_FILES
from specc.source.walk import every_node, node_tensors

MANIFEST = "manifest.json"
RECORD = "plan.pb"
DTYPES = {numpy_type(dtype).name: numpy_type(dtype) for dtype in onnx.helper.get_all_tensor_dtypes()}

FORMAT = 1
_LARGEST_MANIFEST = 1 << 28
_BLOCK_BYTES = 1 << 20

_Stored = TypeVar("_Stored", bound=Message)


def read_json(folder: Path) -> dict[str, Any]:
    """A bundle's or a package's manifest, of any format."""
    path = inside(folder, MANIFEST)
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise SpeccError(f"this is not a bundle: {cause}", "`specc compile` writes one", place=str(folder))
    if path.stat().st_size > _LARGEST_MANIFEST:
        raise SpeccError(f"a manifest may have {_LARGEST_MANIFEST >> 20} MiB at most", place=str(path))
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SpeccError("this is not JSON, or it is cut short", str(error), place=str(path)) from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise SpeccError('this is not a manifest of specc: it has no "format"', place=str(path))
    return fields


def parse_json(fields: dict[str, Any], message: _Stored, folder: Path, newest: int = FORMAT) -> _Stored:
    """Takes the formats up to `newest`. Fields that a later version added are passed over."""
    _check_format(fields["format"], folder / MANIFEST, newest)
    try:
        return json_format.ParseDict(fields, message, ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError, TypeError, OverflowError, SystemError) as error:
        raise SpeccError("the manifest is invalid", str(error)[:300], place=str(folder / MANIFEST)) from None


def read_manifest(folder: Path) -> Bundle:
    manifest = parse_json(read_json(folder), Bundle(), folder)
    check_manifest(manifest, folder)
    return manifest


def check_manifest(manifest: Bundle, folder: Path) -> None:
    faults = Faults()
    for text in _inconsistencies(manifest):
        faults.add(SpeccError(text, place=str(folder / MANIFEST)))
    for relative in (
        *(rank.model for rank in manifest.ranks),
        *manifest.text_files,
        *(file.path for file in (*manifest.graphs, *manifest.weights)),
    ):
        with faults.collect():
            inside(folder, relative)
    faults.raise_any()


def read_graph(folder: Path, relative: str) -> onnx.ModelProto:
    """A rank's or a segment's model, without its external data. Unlike a source model, it may have no outputs."""
    path = inside(folder, relative)
    try:
        model = onnx.load_model_from_string(read_bytes(path, "the graph"))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph") or not model.opset_import:
        raise SpeccError("this is not a whole ONNX model", "copy or compile the bundle again", place=str(path))
    check_structure(model, str(path))
    restore_ports(model.graph)
    return model


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    yield from (part for tensor in model.graph.sparse_initializer for part in (tensor.values, tensor.indices))
    yield from node_tensors(every_node(model))


def weight_files(model: onnx.ModelProto, folder: Path) -> frozenset[Path]:
    """The files that hold a model's external data, all of which must be inside `folder` and long enough."""
    files: DataFiles = {}
    for tensor in stored_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            Constant(tensor, folder, files)
    return frozenset(inside(folder, location) for location in files)


def damaged_files(folder: Path, manifest: Bundle, files: Collection[Path] | None = None) -> list[SpeccError]:
    """An error for each graph and weights file that is not as the manifest describes it, or only for `files`."""
    listed = [*manifest.graphs, *manifest.weights]
    if files is not None:
        wanted = {path.resolve() for path in files}
        listed = [file for file in listed if (folder / file.path).resolve() in wanted]
    damaged = []
    with progress("checking weights", sum(file.bytes for file in listed)) as advance:
        for file in listed:
            if cause := _damage(folder / file.path, file):
                fix = "copy or compile the bundle again"
                subject = "the graph is" if file in manifest.graphs else "the weights are"
                damaged.append(SpeccError(f"{subject} damaged: {cause}", fix, place=str(folder / file.path)))
            advance(file.bytes)
    return damaged


def read_record(folder: Path, manifest: Bundle) -> PlanRecord:
    if not manifest.plan:
        raise SpeccError("this bundle keeps no record of its plan", place=str(folder))
    path = inside(folder, manifest.plan)
    try:
        record = PlanRecord.FromString(path.read_bytes())
    except (OSError, DecodeError):
        raise SpeccError("the record of the plan is missing or damaged", place=str(path)) from None
    _check_format(record.format, path)
    if any(holding.layout >= len(record.layouts) for holding in record.holdings):
        raise SpeccError("the record of the plan is damaged", place=str(path))
    return record


def _check_format(number: object, path: Path, newest: int = FORMAT) -> None:
    if str(number) not in map(str, range(1, newest + 1)):
        fix = "upgrade specc" if isinstance(number, int) and number > newest else "compile the model again"
        known = f"formats up to {newest}" if newest > 1 else "format 1"
        raise SpeccError(f"this has format {number!r:.40}; this specc reads {known}", fix, place=str(path))


def _damage(path: Path, listed: WeightFile) -> str:
    if not path.is_file():
        return "the file is missing"
    if (size := path.stat().st_size) != listed.bytes:
        return f"the file has {size} bytes, not {listed.bytes}"
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return "" if digest.hexdigest() == listed.checksum else "the checksum differs from the manifest's"


def _inconsistencies(manifest: Bundle) -> Iterator[str]:
    if not manifest.ranks:
        yield "it lists no ranks"
    yield from (f"{name!r} is no tokenizer's file" for name in manifest.text_files if name not in TEXT_FILES)
    yield from (f'"{need.dim}" must be a multiple of 0' for need in manifest.requires if not need.multiple_of)
    defaults = {default.tensor.name: default.tensor for default in manifest.defaults}
    for tensor in (*manifest.inputs, *manifest.outputs, *defaults.values()):
        if tensor.dtype and tensor.dtype not in DTYPES:
            yield f'"{tensor.name}" has the unknown type "{tensor.dtype}"'
    given = {port.name for rank in manifest.ranks for port in rank.outputs}
    yield from (f'no rank gives the output "{tensor.name}"' for tensor in manifest.outputs if tensor.name not in given)
    inputs, outputs = ({tensor.name: tensor for tensor in side} for side in (manifest.inputs, manifest.outputs))
    decoder = manifest.decoder
    taken = {decoder.tokens, decoder.mask, decoder.positions, decoder.span, *(cache.past for cache in decoder.caches)}
    taken |= {decoder.embeddings}
    if decoder.encoder.inputs and not (
        decoder.obstacle or decoder.span or len(decoder.encoder.ranks) == len(manifest.ranks)
    ):
        yield "its encoder does not list every rank"
    unknown = (taken - inputs.keys()) | (
        {decoder.logits, *(cache.present for cache in decoder.caches)} - outputs.keys()
    )
    yield from (f'its decoder has "{name}", which the model does not have' for name in unknown if name)
    for index, rank in enumerate(manifest.ranks):
        faults = (check_port(stored.port, defaults.get(stored.default)) for stored in rank.defaults)
        yield from (f"a default on rank {index} {fault}" for fault in faults if fault)
        for ports, tensors in ((rank.inputs, inputs), (rank.outputs, outputs)):
            for port in ports:
                if outputs and port.name not in tensors:  # the whole tensors are optional, but only all together
                    yield f'rank {index} lists "{port.name}", which the model does not have'
                elif fault := check_port(port, tensors.get(port.name)):
                    yield f'"{port.name}" on rank {index} {fault}'


def rank_source(folder: Path, file: str) -> Source:
    """Returns a rank's graph as a model to be loaded."""
    return Source(read_graph(folder, file), folder / file)
