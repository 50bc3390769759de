"""Cutting a legal graph at its collectives, and between them into as few pieces for the NPU and the host as can be."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from specc.ascend.legalise.graph import Legal
from specc.ir.schema import SPECC
from specc.ir.source.walk import all_nodes, read_names, renamed
from specc.ir.write import write_model
from specc.passes.segment import Segmenter

KEPT = "kept"  # the doc_string of a node that keeps its precision
_BOUNDARY = onnx.NodeProto(domain=SPECC, op_type="Boundary")

_Nodes = list[onnx.NodeProto]


class Piece(NamedTuple):
    model: onnx.ModelProto
    is_on_host: bool


def pieces_of(legal: Legal, opset: int) -> Iterator[Piece | onnx.NodeProto]:
    """The segments, and the collectives between them."""
    graph = legal.graph
    for node in (node for body in (graph, *graph.subgraphs()) for node in body):
        node.name = node.origin.name  # ATC's errors are to name the source's nodes
    model = write_model(graph, typed=bool)
    _declare_sizes(model)
    on_npu = {value.name for node in graph.nodes if node not in legal.on_host for value in node.results}
    kept, derived = {value.name for node in legal.kept for value in node.results}, _derived(legal)
    makers = {name: node for node in model.graph.node for name in node.output if name in derived}
    declared, ordered = {info.name: info.type for info in model.graph.value_info}, _Nodes()
    for proto in all_nodes(model.graph.node):
        proto.doc_string = "" if kept.isdisjoint(proto.output) else KEPT
    own = (node for node in model.graph.node if derived.isdisjoint(node.output))
    for is_transfer, nodes in itertools.groupby(own, lambda node: node.domain == SPECC):
        for number, phase in enumerate([list(nodes)] if is_transfer else _phases(list(nodes), on_npu)):
            copies: dict[str, str] = {}
            ordered += [_BOUNDARY] * bool(number) + _with_weights(phase, makers, copies, f"/copy{len(ordered)}")
            model.graph.value_info.extend(
                onnx.helper.make_value_info(it, declared[name]) for name, it in copies.items()
            )
    count = len(model.graph.node)
    model.graph.node.extend(ordered)
    del model.graph.node[:count]
    for part in Segmenter(model, ()):
        if isinstance(part, onnx.ModelProto):
            is_on_host = bool(part.graph.node) and on_npu.isdisjoint(part.graph.node[-1].output)
            if not is_on_host:
                part.ClearField("opset_import")
                part.opset_import.add(domain="", version=opset)
            yield Piece(part, is_on_host)
        elif part != _BOUNDARY:
            yield part


def _phases(nodes: _Nodes, on_npu: Collection[str]) -> list[_Nodes]:
    """The two sides take turns, and each node runs in the first turn that it can. Either side may start."""
    options = []
    for first_side in (0, 1):
        turns: dict[str, int] = {}
        phases: dict[int, _Nodes] = {}
        for node in nodes:
            turn = max([first_side, *(turns.get(name, 0) for name in read_names(node))])
            turn += (turn % 2 == 0) != any(name in on_npu for name in node.output)
            turns |= dict.fromkeys(filter(None, node.output), turn)
            phases.setdefault(turn, []).append(node)
        options.append(phases)
    best = min(options, key=lambda phases: (sum(turn % 2 for turn in phases), len(phases)))
    return [best[turn] for turn in sorted(best)]


def _derived(legal: Legal) -> set[str]:
    """What the NPU makes of weights alone. Each segment makes its own, so that no dequantised weight is held."""
    derived: set[str] = set()
    for node in reversed(legal.graph.nodes):
        readers = [reader for value in node.results for reader, _ in value.readers]
        is_inner = all(value.from_weights and not value.is_graph_output() for value in node.results)
        if is_inner and legal.on_host.isdisjoint([node, *readers]) and all(it.domain != SPECC for it in readers):
            derived.update(value.name for value in node.results)
    return derived


def _with_weights(nodes: _Nodes, makers: Mapping[str, onnx.NodeProto], copies: dict[str, str], suffix: str) -> _Nodes:
    """Puts a copy of what makes each derived weight before its first reader."""

    def copy_of(name: str) -> str:
        return copies.get(name, name)

    ordered = _Nodes()
    for node in nodes:
        for name in read_names(node):
            if name in makers and name not in copies:
                copies |= {made: made + suffix for made in makers[name].output if made}
                ordered += _with_weights([makers[name]], makers, copies, suffix)
        ordered.append(renamed(node, copy_of) if copies else node)
    return ordered


def _declare_sizes(model: onnx.ModelProto) -> None:
    """The nodes that read lengths at run time are written last, without types. Their results may leave a piece."""
    graph = model.graph
    declared = {info.name: info for info in (*graph.input, *graph.value_info, *graph.output)}
    untyped: Sequence[onnx.NodeProto] = [it for it in graph.node if it.output and not declared.keys() & it.output]
    if read := {name for node in untyped for name in node.input}:
        stored = [tensor for tensor in graph.initializer if tensor.name in read]
        part = onnx.helper.make_graph(untyped, "sizes", [declared[name] for name in read & declared.keys()], [], stored)
        inferred = onnx.shape_inference.infer_shapes(onnx.helper.make_model(part, opset_imports=model.opset_import))
        graph.value_info.extend(inferred.graph.value_info)
