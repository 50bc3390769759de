"""Cutting a rank's graph at its `ai.specc` nodes into plain ONNX segments."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import SPECC
from specc.ir.write import write_nodes
from specc.ir.write_node import value_info


class NodeRun(NamedTuple):
    """The nodes of one segment, and the `ai.specc` node that follows them, if any."""

    nodes: Sequence[Node]
    transfer: Node | None = None


def runs_of(nodes: Iterable[Node]) -> list[NodeRun]:
    """Groups the nodes that lie between one `ai.specc` node and the next."""
    runs, plain = [], list[Node]()
    for node in nodes:
        if node.domain == SPECC:
            runs.append(NodeRun(plain, node))
            plain = []
        else:
            plain.append(node)
    return [*runs, NodeRun(plain)]


def cut_segments(graph: Graph, runs: Sequence[NodeRun]) -> Iterator[tuple[NodeRun, onnx.ModelProto | None]]:
    """Writes each run as a model that gives what the later steps need of it. A run that gives nothing has none.

    A node may be in several runs, each of which then computes it.
    """
    inputs, count = list(map(_inputs, runs)), itertools.count()
    wanted = [run.transfer.operands if run.transfer else [] for run in runs[:-1]] + [graph.outputs]
    needed, given = set(itertools.chain(*inputs, *wanted)), set[Value]()
    for run, own_inputs, next_reads in zip(runs, inputs, wanted, strict=True):
        made = [value for node in run.nodes for value in node.results]
        constants = [value for value in dict.fromkeys(next_reads) if _is_stored(value) and value not in given]
        given.update(constants)
        if not (outputs := [*(value for value in made if value in needed), *constants]):
            yield run, None
            continue
        model = write_nodes(graph, run.nodes, own_inputs, outputs)
        model.graph.name = f"segment{next(count)}"
        inner = (value_info(value) for value in made if value not in needed)
        model.graph.value_info.extend(info for info in inner if info.HasField("type"))
        model.ClearField("opset_import")
        model.opset_import.extend(helper.make_opsetid(*it) for it in graph.opsets.items() if it[0] != SPECC)
        yield run, model


def _inputs(run: NodeRun) -> list[Value]:
    own, read = set(run.nodes), dict.fromkeys(value for node in run.nodes for value in node.operands)
    return [value for value in read if value.producer() not in own and not _is_stored(value)]


def _is_stored(value: Value) -> bool:
    return value.constant is not None and not value.producer()
