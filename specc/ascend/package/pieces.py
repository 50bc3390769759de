"""Cutting a legal graph at its collectives, and between them into as few pieces for the NPU and the host as can be."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx

from specc.ascend.legalise.graph import Legal
from specc.ir.graph import Node, producers
from specc.ir.infer.node import infer_node
from specc.ir.schema import SPECC
from specc.ir.write import compute_sizes
from specc.ir.write_node import write_node
from specc.passes.segment import NodeRun, cut_segments, runs_of

KEPT = "kept"  # the doc_string of a node that keeps its precision


class Piece(NamedTuple):
    """A segment, and whether the host runs it."""

    model: onnx.ModelProto
    is_on_host: bool


def pieces_of(legal: Legal, opset: int) -> Iterator[Piece | onnx.NodeProto]:
    """Yields the segments, and the collectives between them."""
    graph = legal.graph
    for node in (node for body in (graph, *graph.subgraphs()) for node in body):
        node.name = node.origin.name  # ATC's errors are to name the source's nodes
        node.doc_string = KEPT if node in legal.kept else None
    derived, on_npu = _derived(legal), set(graph.nodes) - legal.on_host
    for node in compute_sizes(graph):
        infer_node(node)
    runs = []
    for nodes, transfer in runs_of(node for node in graph if node not in derived):
        *earlier, last = [_with_weights(turn, derived) for turn in _turns(nodes, on_npu)] or [[]]
        runs += [*map(NodeRun, earlier), NodeRun(last, transfer)]
    for run, model in cut_segments(graph, runs):
        if model:
            is_on_host = bool(run.nodes) and run.nodes[-1] not in on_npu
            if not is_on_host:
                model.ClearField("opset_import")
                model.opset_import.add(domain="", version=opset)
            yield Piece(model, is_on_host)
        if run.transfer:
            yield write_node(run.transfer)


def _turns(nodes: Sequence[Node], on_npu: Container[Node]) -> list[list[Node]]:
    """The two sides take turns, and each node runs in the first turn that it can. Either side may start."""
    options = []
    for first_side in (0, 1):
        turn_of: dict[Node, int] = {}
        turns: dict[int, list[Node]] = {}
        for node in nodes:
            turn = max([first_side, *(turn_of.get(it, 0) for it in producers(node.operands))])
            turn_of[node] = turn + ((turn % 2 == 0) != (node in on_npu))
            turns.setdefault(turn_of[node], []).append(node)
        options.append(turns)
    best = min(options, key=lambda turns: (sum(turn % 2 for turn in turns), len(turns)))
    return [best[turn] for turn in sorted(best)]


def _derived(legal: Legal) -> set[Node]:
    """Returns the nodes that the NPU runs on weights alone. Each segment runs its own, so that no result is held."""
    derived = set()
    for node in legal.graph:
        readers = [reader for value in node.results for reader, _ in value.uses()]
        is_inner = node.results and all(value.from_weights and not value.is_graph_output() for value in node.results)
        if is_inner and legal.on_host.isdisjoint([node, *readers]) and all(it.domain != SPECC for it in readers):
            derived.add(node)
    return derived


def _with_weights(nodes: Iterable[Node], derived: Container[Node]) -> list[Node]:
    """Puts the derived nodes that these need before their first readers."""
    ordered: list[Node] = []
    for node in nodes:
        ordered += [*_with_weights((it for it in producers(node.operands) if it in derived), derived), node]
    return list(dict.fromkeys(ordered))
