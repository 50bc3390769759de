"""Rewriting fused operators as plain ones, for a target that lacks them or a gradient that has no rule for them."""

from collections.abc import Callable, Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node
from specc.passes.decompose import (  # noqa: F401 - they register rules
    attention,
    experts,
    fused,
    kv_cache,
    normalisation,
    quantised,
    rotary,
    stateful,
)
from specc.passes.decompose.registry import DECOMPOSITIONS
from specc.passes.decompose.standard import expand_function
from specc.passes.rewrite import Editor, rewrite


def decompose(graph: Graph, is_wanted: Callable[[Node], bool]) -> bool:
    """A node that cannot be decomposed stays, for the caller to refuse."""
    return rewrite(graph, lambda emit, node: decomposed(emit, node) if is_wanted(node) else None, again=True)


def decomposed(emit: Editor, node: Node) -> str | Sequence[str] | None:
    """Writes plain nodes for one node, and returns its results, or `None` if that cannot be done."""
    try:
        return expand_function(emit, node) or DECOMPOSITIONS.get((node.domain, node.op), lambda *_: None)(emit, node)
    except UnsupportedError:
        return None
