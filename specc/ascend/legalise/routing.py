"""Giving static shapes to experts that search for their tokens, by running each on every row.

An expert finds its tokens with NonZero, works on those rows, and scatters the results. Here it takes every row, and
scatters those that were not its own to one more row, which is cut off.
"""

import numpy as np
from onnx import TensorProto

from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import BROADCASTING, UNARY
from specc.layout.size import Size, evaluate, product, symbols
from specc.passes.fold import infer_shapes
from specc.passes.rewrite import Editor, has_static_shape, lengths

# These treat each row by itself, provided that their results keep the rows' dimension.
_BY_ROW = (UNARY | BROADCASTING).union(
    """Concat ConstantOfShape Expand Gather GatherND Gemm Identity MatMul MatMulNBits MoE Neg QMoE QuickGelu ReduceSum
    Reshape Slice Split Squeeze Transpose Unsqueeze""".split()  # noqa: SIM905
)


def route_densely(graph: Graph) -> bool:
    searches = [node for node in graph.nodes if node.op == "NonZero" and has_static_shape(node.input())]
    routed = [(node, scatters) for node in searches if node.input().rank and (scatters := _scatters(node))]
    for node, scatters in routed:
        emit, mask = Editor(graph), node.input()
        for scatter in scatters:
            emit.start(scatter)
            emit.replace(scatter, _diverted(emit, scatter, mask, node.output().dims[1]))
        emit.start(node)
        emit.replace(node, emit.constant(np.indices(lengths(mask), np.int64).reshape(mask.rank, -1)))
    if routed:
        infer_shapes(graph)
    return bool(routed)


def _diverted(emit: Editor, scatter: Node, mask: Value, count: Size) -> str:
    target, indices, _ = scatter.operands
    axis, shape = 0 if scatter.op == "ScatterND" else scatter.axis(), lengths(target)
    spare = np.eye(evaluate(indices.dims[-1]))[0] * shape[0] if scatter.op == "ScatterND" else shape[axis]
    by_row = [product(mask.dims) if length == count else 1 for length in indices.dims]
    is_own = emit.reshape(emit.cast(mask.name, mask.dtype, TensorProto.BOOL), by_row)
    # Negative indices count from the end, which is about to move.
    ends = emit.like(indices, spare)
    places = emit.op(
        "Where", emit.op("Less", indices.name, emit.like(indices, 0)), emit.op("Add", indices.name, ends), indices.name
    )
    row = emit.filled(0, target.dtype, [1 if dim == axis else length for dim, length in enumerate(shape)])
    (longer,) = emit.again(
        scatter, emit.op("Concat", target.name, row, axis=axis), emit.op("Where", is_own, places, ends)
    )
    return emit.op("Slice", longer, starts=[0], ends=[shape[axis]], axes=[axis])


def _scatters(search: Node) -> list[Node]:
    """Where the rows that NonZero found end, if they are independent until then."""
    count, pending, scatters = search.output().dims[1], [search.output()], []
    seen: set[Node] = set()
    while pending:
        if (value := pending.pop()).is_graph_output():
            return []
        for node in {node for node, _ in value.uses()} - seen:
            seen.add(node)
            if node.op.startswith("Scatter"):
                target, indices, _ = node.operands
                if (
                    not has_static_shape(target)
                    or indices.dims[: -1 if node.op == "ScatterND" else None].count(count) != 1
                ):
                    return []
                scatters.append(node)
            elif all(_keeps_rows(node, result, count) for result in node.results):
                pending += [it for it in node.results if not set(it.symbols).isdisjoint(symbols(count))]
            else:
                return []
    return scatters


def _keeps_rows(node: Node, result: Value, count: Size) -> bool:
    if result.known is not None:
        return True  # a shape
    if node.op not in _BY_ROW or result.dims.count(count) != 1:
        return False
    if any(it.known is not None and not it.constant for it in node.operands[node.op in ("Expand", "Reshape") and 2 :]):
        return node.op == "ConstantOfShape"  # elsewhere the number of rows would be data
    first = node.input()
    if node.op == "Reshape":
        return count in first.dims and len({product(it.dims[: it.dims.index(count)]) for it in (first, result)}) == 1
    if node.op == "Slice":
        return all(step > 0 for step in node.parameter("steps", [1]))
    if node.op in ("Gather", "GatherND") and count in first.dims:
        return count not in node.input(1).dims
    return node.op not in ("Gemm", "MatMul") or count not in node.input(1).dims
