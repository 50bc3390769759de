"""Turning a bundle into a package's segments and schedules."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from onnx import TensorProto

from specc.ascend.chips.target import Target
from specc.ascend.legalise.findings import Findings
from specc.ascend.legalise.graph import Legal
from specc.ascend.legalise.preflight import legal_ranks
from specc.ascend.legalise.stack import Stack
from specc.ascend.package.aipp import image_shape
from specc.ascend.package.pieces import Piece, pieces_of
from specc.ascend.package.read import shape_of
from specc.ascend.package.repeat import whole_inputs, whole_steps
from specc.ascend.package.script import SCRIPT, build_script
from specc.ascend.package.segments import SegmentWriter, WrittenStep, tensor_of
from specc.ascend.package.tensors import TENSORS
from specc.ascend.package.variants import bind
from specc.ascend.pad.variants import Variant
from specc.bundle.ports import Lengths, Part, part_of, whole_shape
from specc.bundle.read import MANIFEST, RECORD, read_record
from specc.errors import SpeccError
from specc.gc_pause import gc_paused
from specc.ir.graph import Graph
from specc.passes.rewrite import has_static_shape, lengths
from specc.progress import progress
from specc.runtime.schedule import Marker, Program, ScheduleStep, Transfer
from specc.runtime.transfers import read_step
from specc.schemas.aipp_pb2 import Aipp
from specc.schemas.bundle_pb2 import Tensor
from specc.schemas.package_pb2 import Package

_Pieces = dict[str, list[tuple[Part, Lengths | None]]]  # of each output, on the ranks that give it


def write_segments(variants: Sequence[Variant], target: Target, folder: Path) -> SegmentWriter:
    """Raises all that the pre-flight finds, in any variant."""
    writer, findings = SegmentWriter(folder, target), Findings()
    with progress("Writing segments", len(variants) * target.devices) as advance:
        for dims, ranks, bucket in variants:
            bound, schedules = bind(ranks.manifest, dims, findings), [Package.Schedule()] * target.devices
            variant = writer.package.variants.add(dims=dims, bundle=bound, schedules=schedules, bucket=bucket)
            named = writer.tensors.variants.add(
                ranks=[{"paddings": ranks.paddings(it)} for it in range(target.devices)]
            )
            pieces: _Pieces = {}
            for rank, legal, stack in legal_ranks(ranks, variant.bundle, dims, target, findings):
                if not findings.is_clean:
                    continue
                inputs, steps = _schedule(legal, stack, rank, target, writer)
                variant.schedules[rank].inputs.extend(inputs)
                for step, names, _ in steps:
                    variant.schedules[rank].steps.append(step)
                    named.ranks[rank].steps.add(names=names)
                for port in variant.bundle.ranks[rank].outputs:
                    value = legal.graph.values[stack.kept(port.name) if stack else port.name]
                    shape = tuple(lengths(value)) if has_static_shape(value) else None
                    pieces.setdefault(port.name, []).append((part_of(port), shape))
                advance(1)
            if findings.is_clean:
                _complete_manifest(variant, pieces)
                if target.aipp:
                    _take_images(variant, target.aipp)
    findings.report()
    return writer


def write_tensors(writer: SegmentWriter, bundle: Program, folder: Path) -> None:
    """Writes what `verify` needs to compare inner tensors: the record of the plan, and their names in the segments."""
    held = {holding.local_name for holding in read_record(bundle.folder, bundle.manifest).holdings}
    for step in (step for variant in writer.tensors.variants for rank in variant.ranks for step in rank.steps):
        for name in [name for name, local in step.names.items() if local not in held]:
            del step.names[name]
    (folder / TENSORS).write_bytes(writer.tensors.SerializeToString(deterministic=True))
    shutil.copyfile(bundle.folder / bundle.manifest.plan, folder / RECORD)
    for variant in writer.package.variants:
        variant.bundle.plan = RECORD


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
        for given in (it for it in variant.bucket.signature.inputs if it.name == name):
            given.CopyFrom(Tensor(name=name, dtype=tensor.dtype, shape=[given.shape[0], *tensor.shape[1:]]))


@gc_paused()
def _schedule(
    legal: Legal, stack: Stack | None, rank: int, target: Target, writer: SegmentWriter
) -> tuple[list[str], list[WrittenStep]]:
    """Returns the rank's inputs and steps, with those of any layers that were dropped from its graph."""
    inputs, steps = [value.name for value in legal.graph.inputs], _steps(legal, rank, target, writer)
    if stack is None:
        return inputs, list(steps)
    inputs = whole_inputs(stack, inputs)
    return inputs, whole_steps(stack, inputs, steps, writer)


def _steps(legal: Legal, rank: int, target: Target, writer: SegmentWriter) -> Iterator[WrittenStep]:
    graph = legal.graph
    assert graph.source.folder is not None
    for piece in pieces_of(legal, target.opset):
        if isinstance(piece, Piece):
            yield from writer.add(piece, graph.source.folder)
        else:
            step = read_step(piece, rank, target.devices)
            yield WrittenStep(Package.Step(inputs=step.inputs, outputs=step.outputs, **_action(step, graph)), {})


def _action(step: ScheduleStep, graph: Graph) -> dict[str, Any]:
    if isinstance(step, Marker):
        return {"phase": step.phase}
    assert isinstance(step, Transfer)
    fields = ("op", "name", "group", "reduction", "send_counts", "recv_counts")
    stored = Package.Transfer(**{field: getattr(step, field) for field in fields})
    for value in (graph.values[name] for name in step.outputs):
        stored.result.CopyFrom(tensor_of("", value.dtype, lengths(value)))
    return {"transfer": stored}
