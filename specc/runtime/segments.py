"""Reading a bundle as a program: each rank's graph becomes a schedule of segments and transfers."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from specc.bundle.read import read_graph, read_manifest, weight_files
from specc.bundle.signature import add_signature
from specc.errors import SpeccError
from specc.files import PathLike
from specc.ir.constant import DTYPES, Array
from specc.ir.schema import SPECC
from specc.ir.source.seeds import is_random
from specc.passes.segment import Segmenter
from specc.passes.widen import widen
from specc.runtime.schedule import Declared, Program, Schedule, Segment
from specc.runtime.transfers import read_step


def open_bundle(
    bundle: PathLike,
    keep: Collection[str] = (),
    fed: Collection[str] = (),
    replaced: Mapping[int, Mapping[str, Array]] | None = None,
    in_float32: bool = False,
    graphs: Mapping[int, onnx.ModelProto] | None = None,
) -> Program:
    """The values in `keep` become the ranks' outputs, and the defaults in `fed` their inputs.

    `replaced` gives, for each rank, tensors that take the place of its nodes' results. `in_float32` widens
    bfloat16 from end to end, where each segment on its own would round its results. `graphs` stand for the stored ones.
    """
    folder = Path(bundle)
    manifest = read_manifest(folder)
    if not manifest.outputs:
        add_signature(manifest, [read_graph(folder, rank.model).graph for rank in manifest.ranks])
    for listed in manifest.ranks:
        listed.inputs.extend(stored.port for stored in listed.defaults if stored.default in fed)

    def schedule(rank: int) -> Schedule:
        listed, path = manifest.ranks[rank], folder / manifest.ranks[rank].model
        try:
            model = graphs[rank] if graphs else read_graph(folder, listed.model)
            _make_inputs(model.graph, {stored.port.name for stored in listed.defaults if stored.default in fed})
            _replace_results(model.graph, replaced.get(rank, {}) if replaced else {})
            if in_float32:
                widen(model)
            steps = cut(model, path.parent, rank, len(manifest.ranks), keep)
        except SpeccError as error:
            error.place = error.place or str(path)
            raise
        return dataclasses.replace(steps, files=steps.files | {path})

    return Program(folder, manifest, schedule)


def _make_inputs(graph: onnx.GraphProto, initializers: Collection[str]) -> None:
    for index in reversed(range(len(graph.initializer) if initializers else 0)):
        if (tensor := graph.initializer[index]).name in initializers:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[index]


def _replace_results(graph: onnx.GraphProto, arrays: Mapping[str, Array]) -> None:
    for node in graph.node if arrays else ():
        for index, name in enumerate(node.output):
            if name in arrays:
                node.output[index] += "/replaced"
                graph.initializer.append(numpy_helper.from_array(arrays[name], name))


def cut(model: onnx.ModelProto, folder: Path, rank: int, ranks: int, keep: Collection[str] = ()) -> Schedule:
    """The schedule of `rank`, one of `ranks`."""
    if any(opset.domain == SPECC and opset.version != 1 for opset in model.opset_import):
        raise SpeccError(f"this specc runs version 1 of the domain {SPECC}", "upgrade specc")
    parts = Segmenter(model, keep)
    steps = [read_step(it, rank, ranks) if isinstance(it, onnx.NodeProto) else _segment(it, folder) for it in parts]
    passed = (parts.declared.get(name) for step in steps for name in (*step.inputs, *step.outputs))
    types = {info.name: _declared(info) for info in passed if info and _is_declared(info)}
    return Schedule(parts.inputs, parts.outputs, tuple(steps), weight_files(model, folder), types)


def _is_declared(info: onnx.ValueInfoProto) -> bool:
    return info.type.tensor_type.HasField("shape") and info.type.tensor_type.elem_type in DTYPES


def _declared(info: onnx.ValueInfoProto) -> Declared:
    kind = info.type.tensor_type
    return Declared(
        kind.elem_type, tuple(d.dim_value if d.HasField("dim_value") else d.dim_param for d in kind.shape.dim)
    )


def _segment(model: onnx.ModelProto, folder: Path) -> Segment:
    inputs, outputs = (tuple(info.name for info in infos) for infos in (model.graph.input, model.graph.output))
    return Segment(model.graph.name, inputs, outputs, model, folder, is_random=is_random(model))
