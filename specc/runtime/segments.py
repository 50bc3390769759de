"""Reading a bundle as a program: each rank's graph becomes a schedule of segments and transfers."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Set
from pathlib import Path

import onnx

from specc.bundle.read import rank_source, read_graph, read_manifest, weight_files
from specc.bundle.signature import add_signature
from specc.errors import SpeccError
from specc.files import PathLike
from specc.gc_pause import gc_paused
from specc.ir.graph import Graph, Value, producers
from specc.ir.names import fresh
from specc.ir.schema import SPECC
from specc.ir.write import compute_sizes, name_nodes_apart
from specc.ir.write_node import value_info, write_node
from specc.passes.inline import inline_functions
from specc.passes.load import load_graph
from specc.passes.pipeline import Pass
from specc.passes.segment import cut_segments, runs_of
from specc.passes.widen import widen
from specc.runtime.inlining import inline_all_reduces
from specc.runtime.schedule import Declared, Program, Schedule, ScheduleStep, Segment, Transfer
from specc.runtime.transfers import read_step
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import DTYPES, Array, Constant
from specc.source.seeds import is_random


def open_bundle(
    bundle: PathLike,
    keep: Collection[str] = (),
    fed: Collection[str] = (),
    replaced: Mapping[int, Mapping[str, Array]] | None = None,
    in_float32: bool = False,
) -> Program:
    """Opens a bundle. The values in `keep` become the ranks' outputs, and the defaults in `fed` their inputs.

    `replaced` gives, for each rank, tensors that take the place of its nodes' results. `in_float32` widens
    bfloat16 from end to end, where each segment on its own would round its results.
    """
    folder = Path(bundle)
    manifest = read_manifest(folder)
    if not manifest.outputs:
        add_signature(manifest, [read_graph(folder, rank.model).graph for rank in manifest.ranks])
    for listed in manifest.ranks:
        listed.inputs.extend(stored.port for stored in listed.defaults if stored.default in fed)

    def graph_of(rank: int) -> Graph:
        listed = manifest.ranks[rank]
        variables = {stored.port.name for stored in listed.defaults if stored.default in fed}
        graph = load_graph(rank_source(folder, listed.model), variables=variables, passes=[inline_functions])
        _replace_results(graph, replaced.get(rank, {}) if replaced else {})
        graph.outputs.extend(
            it for node in graph for it in node.results if it.name in keep and not it.is_graph_output()
        )
        if in_float32:
            widen(graph)
        return graph

    return program_of(folder, manifest, graph_of)


def rewritten(program: Program, *passes: Pass) -> Program:
    """Returns the program of the same bundle whose ranks' graphs go through these passes as they are read."""

    def graph_of(rank: int) -> Graph:
        source = rank_source(program.folder, program.manifest.ranks[rank].model)
        return load_graph(source, passes=[inline_functions, *passes])

    return program_of(program.folder, program.manifest, graph_of)


def program_of(folder: Path, manifest: Bundle, graph_of: Callable[[int], Graph]) -> Program:
    """Returns the program that cuts these graphs, which stand for the bundle's own."""

    @gc_paused()
    def schedule(rank: int, neighbours: Set[int]) -> Schedule:
        path = folder / manifest.ranks[rank].model
        try:
            steps = cut(graph_of(rank), path.parent, rank, len(manifest.ranks), neighbours)
        except SpeccError as error:
            error.place = error.place or str(path)
            raise
        return dataclasses.replace(steps, files=steps.files | {path})

    return Program(folder, manifest, schedule)


def _replace_results(graph: Graph, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        if (value := graph.values.get(name)) and (node := value.producer()):
            node.write(node.writes.index(value), graph.define(Value(fresh(graph.taken, name))))
            value.store(Constant.of(array))


def cut(graph: Graph, folder: Path, rank: int, ranks: int, neighbours: Set[int] = frozenset()) -> Schedule:
    """Returns the schedule of `rank`, which is one of `ranks`. Sums among its `neighbours` are not cut out."""
    if graph.opsets.get(SPECC, 1) != 1:
        raise SpeccError(f"this specc runs version 1 of the domain {SPECC}", "upgrade specc")
    compute_sizes(graph)
    inputs, outputs = (tuple(value.name for value in values) for values in (graph.inputs, graph.outputs))
    inlined = inline_all_reduces(graph, rank, ranks, neighbours) if neighbours else {}
    name_nodes_apart(graph)
    steps: list[ScheduleStep] = []
    for run, model in cut_segments(graph, runs_of(graph.nodes)):
        steps += [_segment(model, folder, tuple(inlined[it] for it in run.nodes if it in inlined))] if model else []
        steps += [read_step(write_node(run.transfer), rank, ranks)] if run.transfer else []
    passed = (graph.values[name] for step in steps for name in (*step.inputs, *step.outputs))
    types = {value.name: declared for value in passed if (declared := _declared(value))}
    return Schedule(inputs, outputs, tuple(steps), weight_files(graph.source.proto, folder), types)


def _declared(value: Value) -> Declared | None:
    """Returns the value's type. For a transfer's it is the one in the file, which all its ranks have in common."""
    nodes = (*producers([value]), *(use.node for use in value.uses()))
    is_moved = any(node.domain == SPECC for node in nodes)
    kind = (value.declared if is_moved and value.declared else value_info(value).type).tensor_type
    lengths = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in kind.shape.dim)
    return Declared(kind.elem_type, lengths) if kind.HasField("shape") and kind.elem_type in DTYPES else None


def _segment(model: onnx.ModelProto, folder: Path, transfers: tuple[Transfer, ...]) -> Segment:
    inputs, outputs = (tuple(info.name for info in infos) for infos in (model.graph.input, model.graph.output))
    return Segment(model.graph.name, inputs, outputs, model, folder, is_random=is_random(model), transfers=transfers)
