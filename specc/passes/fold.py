"""Inferring shapes, folding what is known while compiling, and removing what nothing needs."""

from collections.abc import Callable, Sequence

import numpy as np

from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.kernels import run_node
from specc.ir.infer.node import infer_node
from specc.ir.schema import EXPERTS, SPECC
from specc.passes.rewrite import has_static_shape
from specc.source.constant import Array, Constant, numpy_type

# A folded weight may be this large, or this many times its operands: 4-bit weights grow eightfold.
_FOLDED_BYTES = 64 << 20
_FOLDED_GROWTH = 8
_PROTOBUF_BYTES = 2**31 - 2**20


def infer_shapes(graph: Graph) -> None:
    for node in graph.nodes:
        infer_node(node)


def fold_constants(graph: Graph) -> None:
    """Takes out the nodes whose results inference has worked out: constants, and lists of symbolic sizes."""
    _fold(graph, [node for node in graph.nodes if any(value and value.is_fixed for value in node.writes)])


def fold_weights(graph: Graph, is_spared: Callable[[Node], bool]) -> bool:
    """Runs the nodes that read only constants, however large. A sharded model keeps them, to split them."""
    folded = []
    for node in graph.nodes:
        infer_node(node)
        is_constant = node.results and all(value.constant for value in node.operands)
        if is_constant and not is_spared(node) and (arrays := _evaluated(node)):
            folded.append(node)
            for value, array in zip(node.results, arrays, strict=True):
                value.store(Constant.of(array))
    _fold(graph, folded)
    return bool(folded)


def _evaluated(node: Node) -> list[Array] | None:
    if all(value.constant and value.known is not None for value in node.results):
        return None  # inference has done it
    given = sum(value.nbytes for value in node.operands)
    made = sum(value.nbytes for value in node.results if has_static_shape(value))
    is_worth_it = made <= max(_FOLDED_BYTES, _FOLDED_GROWTH * given) and given < _PROTOBUF_BYTES
    arrays = run_node(node) if node.results[0].from_weights and is_worth_it else None
    is_faithful = arrays is not None and all(
        isinstance(array, np.ndarray) and (not value.dtype or array.dtype == numpy_type(value.dtype))
        for value, array in zip(node.results, arrays, strict=True)
    )
    return arrays if is_faithful else None


def _fold(graph: Graph, nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.release(node.results)
    graph.retire(nodes)


def remove_dead_nodes(graph: Graph) -> None:
    """A node stays if the outputs depend on it, if only for a length, or if it communicates."""
    wanted, dead = set(graph.outputs), []
    opaque = {atom: value for atom, (value, _) in graph.origins.items() if atom.kind == "opaque"}

    def want(values: Sequence[Value]) -> None:
        wanted.update(values)
        if opaque:
            wanted.update(opaque[atom] for value in values for atom in value.symbols if atom in opaque)

    want(graph.outputs)
    for node in reversed(graph.nodes):
        if (node.domain == SPECC and node.op != EXPERTS) or not wanted.isdisjoint(node.writes):
            want(node.operands)
        else:
            dead.append(node)
    graph.retire(dead[::-1])
