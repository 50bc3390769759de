"""Rewriting fused operators as plain ones, for a target that lacks them or a gradient that has no rule for them."""

from collections.abc import Callable, Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node
from specc.passes.decompose import attention, experts, fused, kv_cache, normalisation, quantised, rotary  # noqa: F401 - they register rules
from specc.passes.decompose.registry import DECOMPOSITIONS
from specc.passes.decompose.standard import expand_function
from specc.passes.rewrite import Editor, rewrite


def decompose(graph: Graph, is_wanted: Callable[[Node], bool]) -> bool:
    """A node that cannot be decomposed stays, for the caller to refuse."""

    def rule(emit: Editor, node: Node) -> str | Sequence[str] | None:
        if not is_wanted(node):
            return None
        try:
            return expand_function(emit, node) or DECOMPOSITIONS.get((node.domain, node.op), lambda *_: None)(
                emit, node
            )
        except UnsupportedError:
            return None

    return rewrite(graph, rule, again=True)
