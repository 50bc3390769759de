"""Giving the ranks' graphs static shapes, which spread from the inputs and from each Send to its Recv."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from specc.ascend.chips.target import DEFAULT_OPSET, Target
from specc.ascend.legalise.simplify import simplify
from specc.ascend.legalise.stack import Stack, shorten
from specc.bundle.ports import part_of, piece_shape
from specc.bundle.read import read_graph
from specc.gc_pause import gc_paused
from specc.ir.collectives import Collective
from specc.ir.graph import Graph
from specc.ir.infer.huawei import HUAWEI
from specc.ir.schema import SPECC
from specc.ir.write_node import value_info
from specc.passes.fold import infer_shapes
from specc.passes.fuse import FUSING
from specc.passes.inline import inline_functions
from specc.passes.load import load_graph
from specc.passes.pipeline import dump_scope, run_passes
from specc.passes.rewrite import has_static_shape
from specc.schemas.bundle_pb2 import Bundle
from specc.schemas.package_pb2 import Bucket
from specc.source.model import Source

# What each rank is known to send to another, in order: (sender, receiver) -> types.
_Sent = dict[tuple[int, int], list[onnx.TypeProto | None]]


class Ranks:
    """Supplies the ranks' graphs for export. This class takes a bundle's graphs as they are."""

    clears_padding = False  # whether the outputs must hold zeros wherever they are padded

    def __init__(self, folder: Path, manifest: Bundle) -> None:
        self.folder, self.manifest = folder, manifest

    def model(self, bound: Bundle, rank: int) -> onnx.ModelProto:
        return read_graph(self.folder, bound.ranks[rank].model)

    def paddings(self, rank: int) -> Sequence[Bucket.Padding]:
        """Lists the rank's tensors that are padded."""
        return ()

    def shorten(self, graph: Graph, rank: int) -> Stack | None:
        """Drops equal layers from a graph that was read from `model`, and returns what it had."""
        return shorten(graph)

    def prepare(self, graph: Graph, bound: Bundle, target: Target) -> None:
        """Edits a graph whose inputs have their lengths."""
        if target.accepts:
            infer_shapes(graph)
            run_passes(graph, FUSING)


def newest_opset(folder: Path, manifest: Bundle) -> int:
    """Returns the newest opset, up to the default, in which ATC parses all of Huawei's operators that a bundle has."""
    ops = {node.op_type for rank in manifest.ranks for node in read_graph(folder, rank.model).graph.node}
    return min([DEFAULT_OPSET, *(HUAWEI[op].newest_opset for op in ops & HUAWEI.keys())])


def static_ranks(ranks: Ranks, bound: Bundle, target: Target) -> Iterator[tuple[int, Graph, Stack | None]]:
    """Yields each rank's simplified graph. A rank comes after those that send it tensors, to learn their shapes."""
    sent: _Sent = {}
    pending, is_stuck = list(range(len(bound.ranks))), False
    while pending:
        before, waiting = dict(sent), []
        for rank in pending:
            model = ranks.model(bound, rank)
            _bind_inputs(model.graph, bound, rank)
            is_complete = _bind_received(model.graph, rank, sent)
            with gc_paused(), dump_scope(f"rank{rank}_static"):
                graph = load_graph(Source(model, ranks.folder / bound.ranks[rank].model), passes=[inline_functions])
                stack = ranks.shorten(graph, rank) if target.shortens else None
                if is_complete or is_stuck:
                    ranks.prepare(graph, bound, target)
                simplify(graph, target.opset)
            sent.update(_sends(graph, rank))
            if is_complete or is_stuck:
                yield rank, graph, stack
            else:
                waiting.append(rank)
        pending, is_stuck = waiting, sent == before


def _bind_inputs(graph: onnx.GraphProto, bound: Bundle, rank: int) -> None:
    wholes, ports = {tensor.name: tensor for tensor in bound.inputs}, {p.name: p for p in bound.ranks[rank].inputs}
    for info in graph.input:
        if info.name in ports and all(length.HasField("size") for length in wholes[info.name].shape):
            whole = tuple(length.size for length in wholes[info.name].shape)
            shape = piece_shape(info.name, whole, part_of(ports[info.name]))
            for dim, length in zip(info.type.tensor_type.shape.dim, shape, strict=False):
                dim.dim_value = length


def _bind_received(graph: onnx.GraphProto, rank: int, sent: _Sent) -> bool:
    """Declares each Recv's result as its sender has it. Tells whether all of them are known."""
    declared, is_complete = {info.name: info for info in (*graph.value_info, *graph.output)}, True
    arriving = {sender: iter(types) for (sender, receiver), types in sent.items() if receiver == rank}
    for node in graph.node:
        if (node.domain, node.op_type) == (SPECC, Collective.RECV) and node.output[0] in declared:
            kind = next(arriving.get(onnx.helper.get_node_attr_value(node, "peer"), iter(())), None)
            if kind is None:
                is_complete = False
            else:
                declared[node.output[0]].type.CopyFrom(kind)
    return is_complete


def _sends(graph: Graph, rank: int) -> _Sent:
    sent: _Sent = defaultdict(list)
    for node in graph.nodes:
        if (node.domain, node.op) == (SPECC, Collective.SEND):
            sent[rank, node.attrs["peer"]].append(
                value_info(node.input()).type if has_static_shape(node.input()) else None
            )
    return sent
