"""Writing segments as ATC needs them, each under a hash of what it computes, so that equal ones are built once."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import onnx
import xxhash
from onnx import TensorProto

from specc.ascend.chips.target import DEFAULT_OPSET, Target
from specc.ascend.legalise.stack import UnequalLayersError, sealed_name
from specc.ascend.package.aipp import aipp_text, image_shape, preprocessing
from specc.ascend.package.pieces import KEPT, Piece
from specc.ascend.package.read import FORMAT, SEGMENTS, segment_file
from specc.ascend.package.weights import lift_weights
from specc.errors import SpeccError
from specc.ir.builder import Builder
from specc.ir.write_node import model_of
from specc.schemas.aipp_pb2 import Aipp
from specc.schemas.bundle_pb2 import Tensor
from specc.schemas.package_pb2 import Package, PackageTensors
from specc.source.constant import Constant, DataFiles, numpy_type, stored_bytes, to_bytes
from specc.source.limits import MOST_BYTES
from specc.source.walk import all_nodes, renamed

# ATC needs shapes, axes and indices inside the model. Larger tensors get a file each, since older parsers
# multiply an offset by 4096.
_LARGEST_INLINE_WEIGHT = 4096
_NAME_LENGTH = 20
_IMAGE_OPS = re.compile(r"Conv.*|.*Pool|(Batch|Instance)Normalization|Resize|LRN|DepthToSpace|SpaceToDepth")


def tensor_of(name: str, dtype: int, shape: Sequence[int]) -> Tensor:
    return Tensor(name=name, dtype=numpy_type(dtype).name, shape=[Tensor.Length(size=length) for length in shape])


class WrittenStep(NamedTuple):
    """A step, and what the rank's graph calls each tensor inside its segment."""

    step: Package.Step
    names: dict[str, str]
    sealed: Sequence[str] = ()  # for each of its weights, the name that a stack has for it, or nothing


class SegmentWriter:
    """Adds segments and their files to `package`."""

    def __init__(self, folder: Path, target: Target) -> None:
        self._folder, self._target = folder, target
        settings = ("soc", "precision", "opset", "flags", "shares_constants", "aipp")
        self.package = Package(format=FORMAT, **{name: getattr(target, name) for name in settings})
        self.tensors = PackageTensors()
        self._files: dict[str, int] = {}
        self._folders: set[str] = set()  # that have been made
        self._found: dict[Path, DataFiles] = defaultdict(dict)  # for each folder of external data
        self._hashed: dict[Hashable, int] = {}  # the file for each place in the external data
        self.sources: dict[str, dict[str, str]] = {}  # for each segment, what its nodes are called in the source

    def add(self, piece: Piece, folder: Path) -> Iterator[WrittenStep]:
        """Constants among the outputs become a segment of their own. `folder` has the piece's external data."""
        graph = piece.model.graph
        stored, inputs = {tensor.name for tensor in graph.initializer}, [info.name for info in graph.input]
        if constants := [info for info in graph.output if info.name in stored]:
            name, _ = self._write(
                onnx.GraphProto(name="segment", output=constants), piece.model, folder, Package.Segment()
            )
            yield WrittenStep(Package.Step(segment=name, outputs=[info.name for info in constants]), {})
        if outputs := [info for info in graph.output if info.name not in stored]:
            entry = Package.Segment(is_on_host=piece.is_on_host or not inputs)  # ATC refuses a graph with no inputs
            if (aipp := self._target.aipp) and aipp.related_input_name in inputs:
                yield WrittenStep(step := self._preprocess(aipp, piece, entry), {})
                inputs = [*step.outputs, *(name for name in inputs if name not in step.inputs)]
            weights = [] if entry.is_on_host else lift_weights(graph, self._target.takes_weights)
            entry.work_bytes = 0 if entry.is_on_host else _work_bytes(graph)
            part = onnx.GraphProto(name="segment", node=graph.node, input=graph.input, output=outputs)
            name, names = self._write(part, piece.model, folder, entry)
            step = Package.Step(
                segment=name,
                inputs=inputs,
                outputs=[info.name for info in outputs],
                weights=[self.weight_file(Constant(tensor, folder, self._found[folder])) for tensor in weights],
            )
            given = {"", *step.outputs}
            inner = {names[it]: it for node in graph.node for it in node.output if it not in given}
            yield WrittenStep(step, inner, list(map(sealed_name, weights)))

    def weight_file(self, constant: Constant, kind: str = SEGMENTS) -> int:
        """Returns the position among the package's files of the one that has the constant's elements."""
        if constant.proto.data_location != TensorProto.EXTERNAL:
            return self._file_by_content(constant, kind)
        entries = tuple((entry.key, entry.value) for entry in constant.proto.external_data)
        if (place := (kind, constant.folder, entries, constant.dtype, constant.shape)) not in self._hashed:
            self._hashed[place] = self._file_by_content(constant, kind)
        return self._hashed[place]

    def _preprocess(self, aipp: Aipp, piece: Piece, entry: Package.Segment) -> Package.Step:
        """Makes the image the piece's first input, and gives the step that stands for AIPP on a CPU."""
        graph, name = piece.model.graph, aipp.related_input_name
        graph.input.sort(key=lambda info: info.name != name)
        shape = image_shape(aipp, _form(graph.input[0])[1])
        image = onnx.helper.make_tensor_value_info("image", TensorProto.UINT8, shape)
        emit, result = Builder({"": DEFAULT_OPSET}), onnx.helper.make_value_info("result", graph.input[0].type)
        preprocessing(emit, aipp, image, result)
        part = onnx.GraphProto(name="segment", node=emit.proto.node, input=[image], output=[result])
        plain = Package.Segment(is_on_host=True, is_aipp=not piece.is_on_host)
        if plain.is_aipp:
            entry.image.CopyFrom(tensor_of("image", TensorProto.UINT8, shape))
        written, _ = self._write(part, model_of(emit.proto, emit.opsets), self._folder, plain)
        return Package.Step(segment=written, inputs=[name], outputs=[f"{name}/{written}"])

    def _write(
        self, part: onnx.GraphProto, whole: onnx.ModelProto, folder: Path, entry: Package.Segment
    ) -> tuple[str, dict[str, str]]:
        """Returns the segment's name, and the name that each tensor has in it."""
        model = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, producer_name="specc")
        names = _number_values(part, model.graph)
        _describe(model.graph, entry)
        for tensor in sorted((t for t in whole.graph.initializer if t.name in names), key=lambda t: names[t.name]):
            if sealed_name(tensor):  # each layer then needs a segment of its own
                raise UnequalLayersError
            model.graph.initializer.append(self._stored(Constant(tensor, folder, self._found[folder]), entry))
            model.graph.initializer[-1].name = names[tensor.name]
        nodes = list(all_nodes(model.graph.node))
        sources = [f'node "{node.name}" ({node.op_type})' for node in nodes]
        labels = [re.sub(r"\W+", "_", node.name[-80:], flags=re.ASCII).strip("_") for node in nodes]
        kept = [index for index, node in enumerate(nodes) if node.doc_string == KEPT]
        for node in nodes:
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
        if model.ByteSize() > MOST_BYTES:
            raise SpeccError(f"the segment that starts at {sources[0]} is over 2 GB without its weights")
        target = self._target
        aipp = aipp_text(target.aipp) if target.aipp and entry.HasField("image") else ""
        settings = repr([target.soc, target.precision, target.flags, target.shares_constants, kept, aipp])
        settings += f"{entry.is_on_host} {entry.is_aipp}"
        digest = xxhash.xxh3_128_hexdigest(settings.encode() + model.SerializeToString(deterministic=True))
        entry.name, entry.keeps_types = digest[:_NAME_LENGTH], bool(kept)
        if entry.name not in self.sources:
            for index, (node, label, source) in enumerate(zip(nodes, labels, sources, strict=True)):
                node.name, node.doc_string = f"n{index}_{label}", source
            self.sources[entry.name] = {node.name: node.doc_string for node in nodes}
            self._save(segment_file(entry), model.SerializeToString(deterministic=True))
            if kept:
                self._save(segment_file(entry, "keep"), "".join(f"{nodes[index].name}\n" for index in kept).encode())
            if aipp:
                self._save(segment_file(entry, "aipp"), aipp.encode())
            self.package.segments.append(entry)
        return entry.name, names

    def _stored(self, constant: Constant, entry: Package.Segment) -> TensorProto:
        tensor = TensorProto(data_type=constant.dtype, dims=constant.shape)
        if constant.dtype == TensorProto.STRING:
            tensor.string_data.extend(constant.embedded().string_data)
        elif constant.nbytes <= _LARGEST_INLINE_WEIGHT:
            tensor.raw_data = bytes(to_bytes(constant.array()))
        else:
            entry.constants.append(index := self.weight_file(constant, segment_file(entry).partition("/")[0]))
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=self.package.files[index].path.partition("/")[2])
        return tensor

    def _file_by_content(self, constant: Constant, kind: str) -> int:
        digest = xxhash.xxh3_128()
        for _, block in constant.blocks():
            digest.update(to_bytes(block))
        if (path := f"{kind}/weights/{digest.hexdigest()}") not in self._files:
            with self._create(path).open("wb") as file:
                file.writelines(to_bytes(block) for _, block in constant.blocks())
            self._files[path] = len(self.package.files)
            self.package.files.add(path=path, bytes=constant.nbytes, checksum=digest.hexdigest())
        return self._files[path]

    def _save(self, path: str, data: bytes) -> None:
        self._create(path).write_bytes(data)
        self.package.files.add(path=path, bytes=len(data), checksum=xxhash.xxh3_128_hexdigest(data))

    def _create(self, path: str) -> Path:
        if (parent := path.rpartition("/")[0]) not in self._folders:
            (self._folder / parent).mkdir(parents=True, exist_ok=True)
            self._folders.add(parent)
        return self._folder / path


def _number_values(part: onnx.GraphProto, graph: onnx.GraphProto) -> dict[str, str]:
    """Copies `part` into `graph` with names that say nothing of the layer, and are safe in ATC's flags."""
    names = {info.name: f"input{index}" for index, info in enumerate(part.input)}
    names |= {info.name: f"output{index}" for index, info in enumerate(part.output)}
    graph.name = part.name
    graph.node.extend(renamed(node, lambda name: names.setdefault(name, f"t{len(names)}")) for node in part.node)
    for infos, copies in ((part.input, graph.input), (part.output, graph.output)):
        copies.extend(onnx.helper.make_value_info(names[info.name], info.type) for info in infos)
    return names


def _describe(graph: onnx.GraphProto, entry: Package.Segment) -> None:
    """What passes to and from the host's segments may have any type and shape, and so only has a name."""

    def described(info: onnx.ValueInfoProto) -> Tensor:
        return Tensor(name=info.name) if entry.is_on_host else tensor_of(info.name, *_form(info))

    entry.inputs.extend(map(described, graph.input))
    entry.outputs.extend(map(described, graph.output))
    takes_images = any(len(tensor.shape) == 4 for tensor in entry.inputs)
    is_spatial = any(_IMAGE_OPS.fullmatch(node.op_type) for node in graph.node)
    entry.input_format = "NCHW" if entry.HasField("image") or (takes_images and is_spatial) else "ND"


def _form(info: onnx.ValueInfoProto) -> tuple[int, list[int]]:
    return info.type.tensor_type.elem_type, [dim.dim_value for dim in info.type.tensor_type.shape.dim]


def _work_bytes(graph: onnx.GraphProto) -> int:
    """With its nodes in this order, and none of them fused."""
    forms = {info.name: _form(info) for info in graph.value_info}
    last = {name: index for index, node in enumerate(graph.node) for name in (*node.output, *node.input)}
    changes = [0] * (len(graph.node) + 1)
    for index, node in enumerate(graph.node):
        for name in forms.keys() & node.output:
            size = stored_bytes(forms[name][0], math.prod(forms[name][1]))
            changes[index] += size
            changes[last[name] + 1] -= size
    return max(accumulate(changes))
