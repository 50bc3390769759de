"""Legalising's first half, in the model's own opset: constants are folded, empty tensors go, functions are expanded."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from specc.ascend.chips.operators import parsed_opsets
from specc.ascend.legalise.respell import respell
from specc.ascend.legalise.routing import route_densely
from specc.ir.graph import FLOATS, HALVES, Graph, Node, Value
from specc.ir.names import fresh
from specc.passes.canonicalise.lengths import spell_out_lengths
from specc.passes.decompose import decompose
from specc.passes.decompose.codes import are_codes
from specc.passes.decompose.standard import function_of
from specc.passes.fold import fold_constants, fold_weights, infer_shapes, remove_dead_nodes
from specc.passes.inline import inline_branches
from specc.passes.pipeline import run_passes
from specc.passes.rewrite import is_empty, lengths
from specc.source.constant import Constant, numpy_type


def simplify(graph: Graph, opset: int) -> None:
    """Repeats the passes until none changes the graph, since each can reveal shapes that give another more work."""
    expand = partial(decompose, is_wanted=partial(_is_expanded, opset))
    _repeat(
        graph, [inline_branches, spell_out_lengths, _store_empty_tensors, respell, _fold_weights, route_densely, expand]
    )


def fold_again(graph: Graph) -> None:
    """Simplifies a graph whose nodes are of two opsets, without writing any new node."""
    _repeat(graph, [_store_empty_tensors, _fold_weights])


def _repeat(graph: Graph, passes: Sequence[Callable[[Graph], bool]]) -> None:
    infer_shapes(graph)
    while run_passes(graph, passes):
        infer_shapes(graph)
    run_passes(graph, [fold_constants, remove_dead_nodes])


def _fold_weights(graph: Graph) -> bool:
    return fold_weights(graph, lambda node: _widens_codes(node) or _widens_halves(node))


def _widens_halves(node: Node) -> bool:
    """A 16-bit matrix stays so where its product is summed in float32, since the plan counted it at that size."""
    is_cast = node.op == "Cast" and node.input().dtype in HALVES and node.input().rank > 1
    return is_cast and all(reader.op in ("Gemm", "MatMul") for reader, _ in node.output().uses())


def _widens_codes(node: Node) -> bool:
    """A quantised weight stays small. That of a convolution cannot, since ATC needs it as a constant."""
    if node.op not in ("Cast", "DequantizeLinear") or node.output().dtype not in FLOATS:
        return False
    return are_codes(node.input().dtype, lengths(node.input())) and not _is_kernel(node.output())


def _is_kernel(value: Value) -> bool:
    return any(
        "Conv" in node.op or (all(it.from_weights for it in node.operands) and any(map(_is_kernel, node.results)))
        for node, _ in value.uses()
    )


def _store_empty_tensors(graph: Graph) -> bool:
    """ATC allows them only as constants. A node may be needed for its other results, so it writes a twin."""
    found = [*graph.inputs, *(value for node in graph.nodes for value in node.results if value.is_read)]
    empty = [value for value in found if is_empty(value) and value.dtype and not value.constant]
    for value in empty:
        if node := value.producer():
            node.write(node.writes.index(value), twin := graph.define(Value(fresh(graph.taken, value.name))))
            twin.declared = value.declared
        else:
            graph.inputs.remove(value)
        value.store(Constant.of(np.empty(lengths(value), numpy_type(value.dtype))))
    return bool(empty)


def _is_expanded(opset: int, node: Node) -> bool:
    """onnxruntime's other operators wait for the new opset, and for a refusal that can say what they use."""
    if node.domain:
        return node.op in ("FusedConv", "FusedGemm", "GroupQueryAttention") and bool(node.input().dtype)
    has_statistics = node.op == "LayerNormalization" and any(value.is_read for value in node.results[1:])
    return has_statistics or (opset not in parsed_opsets(node.op) and function_of(node) is not None)
