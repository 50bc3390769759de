"""Writing an `Experts` node."""

from collections.abc import Iterable, Sequence

import onnx

from specc.ir.builder import Builder
from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import EXPERTS, SPECC
from specc.ir.weights import weights_behind
from specc.passes.rewrite import Editor, RewriteRule, rewrite


def write_experts(
    emit: Editor,
    result: Value,
    body: onnx.GraphProto,
    rows: Sequence[str],
    shared: Sequence[str],
    stacks: Sequence[str],
) -> str:
    """The sum of the experts' work, which has the type and shape of `result`."""
    zeros, counts = (
        emit.filled(0, result.dtype, result.dims),
        {"rows": len(rows) and len(rows) + 1, "stacks": len(stacks)},
    )
    return emit.op(EXPERTS, zeros, *rows, *shared, *stacks, domain=SPECC, body=body, **counts)


def finished(emit: Builder, inputs: Iterable[str], result: str) -> onnx.GraphProto:
    emit.proto.input.extend(onnx.ValueInfoProto(name=name) for name in inputs)
    emit.proto.output.add(name=result)
    return emit.proto


def is_unannotated(graph: Graph, nodes: Iterable[Node]) -> bool:
    return all(graph.kept.isdisjoint([node, *node.results, *weights_behind([node])]) for node in nodes)


def rewrite_blocks(graph: Graph, rule: RewriteRule) -> bool:
    graph.opsets[SPECC] = 1
    return rewrite(graph, rule)
