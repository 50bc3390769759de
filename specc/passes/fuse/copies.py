"""Removing the nodes that give a value back as it was, which exporters and fusions both leave."""

from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import SPECC
from specc.passes.fold import remove_dead_nodes


def remove_copies(graph: Graph) -> None:
    """Outputs and the operands of collectives keep their names, and so their nodes."""
    for node in graph.nodes:
        original = _original(node) if not node.domain and len(node.results) == 1 else None
        if original and not _is_named(node.results[0]):
            node.results[0].replace_all_uses_with(original)
    remove_dead_nodes(graph)


def _is_named(value: Value) -> bool:
    return value.is_graph_output() or any(use.node.domain == SPECC for use in value.uses())


def _original(node: Node) -> Value | None:
    if node.op not in ("Cast", "Concat", "Identity", "Reshape", "Transpose"):
        return None
    x, result, before = node.input(), node.output(), node.input().producer()
    if node.op in ("Cast", "Concat", "Identity"):
        return x if len(node.inputs) == 1 and x.dtype == result.dtype else None
    if before is None or before.op != node.op or result.sizes is None or before.input().sizes != result.sizes:
        return None
    if node.op == "Reshape":
        return before.input()
    first, second = before.attrs.get("perm"), node.attrs.get("perm")
    return before.input() if first and second and [first[dim] for dim in second] == sorted(first) else None
