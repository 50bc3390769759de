"""Turning a bundle into a package's segments and schedules."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from onnx import TensorProto

from specc.ascend.chips.target import Target
from specc.ascend.legalise.findings import Findings
from specc.ascend.legalise.graph import Legal
from specc.ascend.legalise.preflight import legal_ranks
from specc.ascend.legalise.ranks import Ranks
from specc.ascend.package.aipp import image_shape
from specc.ascend.package.pieces import Piece, pieces_of
from specc.ascend.package.read import shape_of
from specc.ascend.package.script import SCRIPT, build_script
from specc.ascend.package.segments import SegmentWriter, tensor_of
from specc.ascend.package.variants import bind
from specc.bundle.ports import Lengths, Part, part_of, whole_shape
from specc.bundle.read import MANIFEST
from specc.errors import SpeccError
from specc.ir.graph import Graph
from specc.passes.rewrite import has_static_shape, lengths
from specc.progress import progress
from specc.runtime.schedule import Marker, ScheduleStep, Transfer
from specc.runtime.transfers import read_step
from specc.schemas.aipp_pb2 import Aipp
from specc.schemas.bundle_pb2 import Tensor
from specc.schemas.package_pb2 import Package

_Pieces = dict[str, list[tuple[Part, Lengths | None]]]  # of each output, on the ranks that give it


def write_segments(ranks: Ranks, bindings: Sequence[Mapping[str, int]], target: Target, folder: Path) -> SegmentWriter:
    """Raises all that the pre-flight finds, in any variant."""
    writer, findings = SegmentWriter(folder, target), Findings()
    with progress("Writing segments", len(bindings) * target.devices) as advance:
        for dims in bindings:
            schedules = [Package.Schedule()] * target.devices
            variant = writer.package.variants.add(
                dims=dims, bundle=bind(ranks.manifest, dims, findings), schedules=schedules
            )
            pieces: _Pieces = {}
            for rank, legal in legal_ranks(ranks, variant.bundle, dims, target, findings):
                if not findings.is_clean:
                    continue
                variant.schedules[rank].CopyFrom(_schedule(legal, rank, target, writer))
                for port in variant.bundle.ranks[rank].outputs:
                    value = legal.graph.values[port.name]
                    shape = tuple(lengths(value)) if has_static_shape(value) else None
                    pieces.setdefault(port.name, []).append((part_of(port), shape))
                advance(1)
            if findings.is_clean:
                _complete_manifest(variant, pieces)
                if target.aipp:
                    _take_images(variant, target.aipp)
    findings.report()
    return writer


def write_manifest(package: Package, folder: Path) -> None:
    """Writes the build script too."""
    text = json_format.MessageToJson(package, preserving_proto_field_name=True, indent=1)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")
    (folder / SCRIPT).write_text(build_script(package), encoding="utf-8")
    (folder / SCRIPT).chmod(0o755)


def _complete_manifest(variant: Package.Variant, pieces: _Pieces) -> None:
    """Gives the outputs their static shapes, where they have one. The ranks' graphs are not part of a package."""
    for tensor in variant.bundle.outputs:
        known = [(part, shape) for part, shape in pieces[tensor.name] if shape is not None]
        if len(known) == len(pieces[tensor.name]):
            shape = [Tensor.Length(size=length) for length in whole_shape(tensor.name, known)]
            tensor.CopyFrom(Tensor(name=tensor.name, dtype=tensor.dtype, shape=shape))
    for rank in variant.bundle.ranks:
        rank.ClearField("model")


def _take_images(variant: Package.Variant, aipp: Aipp) -> None:
    name, steps = aipp.related_input_name, (step for schedule in variant.schedules for step in schedule.steps)
    is_sent = any(step.HasField("transfer") and name in step.inputs for step in steps)
    if is_sent or name in (tensor.name for tensor in variant.bundle.outputs):
        raise SpeccError(f'AIPP works inside a model, and "{name}" is sent to another rank or given back as it is')
    for tensor in (tensor for tensor in variant.bundle.inputs if tensor.name == name):
        tensor.CopyFrom(tensor_of(name, TensorProto.UINT8, image_shape(aipp, shape_of(tensor))))


def _schedule(legal: Legal, rank: int, target: Target, writer: SegmentWriter) -> Package.Schedule:
    graph = legal.graph
    assert graph.source.folder is not None
    stored = Package.Schedule(inputs=[value.name for value in graph.inputs])
    for piece in pieces_of(legal, target.opset):
        if isinstance(piece, Piece):
            stored.steps.extend(writer.add(piece, graph.source.folder))
        else:
            step = read_step(piece, rank, target.devices)
            stored.steps.append(Package.Step(inputs=step.inputs, outputs=step.outputs, **_action(step, graph)))
    return stored


def _action(step: ScheduleStep, graph: Graph) -> dict[str, Any]:
    if isinstance(step, Marker):
        return {"phase": step.phase}
    assert isinstance(step, Transfer)
    fields = ("op", "name", "group", "reduction", "send_counts", "recv_counts")
    stored = Package.Transfer(**{field: getattr(step, field) for field in fields})
    for value in (graph.values[name] for name in step.outputs):
        stored.result.CopyFrom(tensor_of("", value.dtype, lengths(value)))
    return {"transfer": stored}
