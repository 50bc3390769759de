"""Choosing the nodes that must not compute in float16, which ends at 65504 and skips whole numbers past 2048."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from onnx import TensorProto

from specc.ascend.chips.target import Target
from specc.ir.graph import FLOATS, INDEX_TYPES, Graph, Node, Value, made_by
from specc.ir.schema import SPECC
from specc.layout.size import product
from specc.passes.fold import remove_dead_nodes
from specc.passes.rewrite import Editor, rewrite, scalar_of

FLOAT16_MAX = 65504.0

_NORMS = frozenset(["LayerNormalization", "LpNormalization", "NPURmsNorm"])
_MOVES = frozenset(["Cast", "Concat", "Expand", "Reshape", "Slice", "Transpose"])
_ARITHMETIC = _MOVES | {"Add", "AllReduce", "Clip", "Div", "Max", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub"}
_SUMS = frozenset(["ReduceMean", "ReduceSum"])


def keep_precision(graph: Graph, on_host: Collection[Node], target: Target) -> set[Node]:
    """The nodes that must compute in float32. Those that the model has in float16 are widened."""
    chosen = {node for node in graph.nodes if target.keeps(node.origin.name)}
    found = chosen.union(*(_delicate(node) for node in graph.nodes))
    kept = {node for node in found if node not in on_host and node.domain != SPECC and not node.subgraphs}
    wide: dict[Value, str] = {}

    def rule(emit: Editor, node: Node) -> list[str] | None:
        is_half = any(value.dtype == TensorProto.FLOAT16 for value in node.results)
        if node not in kept or not is_half or (node.op in _NORMS and node not in chosen) or node.op.startswith("NPU"):
            return None
        operands = [wide.get(it) or widened(emit, it) if it else "" for it in node.inputs]
        results = in_float32(emit, node, operands)
        kept.update(emit.added)
        halves = [
            (it, name) for it, name in zip(node.writes, results, strict=True) if it and it.dtype == TensorProto.FLOAT16
        ]
        wide.update(halves)
        narrow = {name: emit.op("Cast", name, to=TensorProto.FLOAT16) for _, name in halves}
        return [narrow.get(name, name) for name in results]

    if rewrite(graph, rule, {"": target.opset}):
        remove_dead_nodes(graph)
    return kept & graph.position.keys()


def widened(emit: Editor, value: Value) -> str:
    return emit.op("Cast", value.name, to=TensorProto.FLOAT) if value.dtype == TensorProto.FLOAT16 else value.name


def in_float32(emit: Editor, node: Node, operands: Sequence[str]) -> list[str]:
    """The node once more, on operands that are float32 where it had float16."""
    is_narrowing = node.op == "Cast" and node.attrs["to"] == TensorProto.FLOAT16
    changes: dict[str, Any] = {"to": TensorProto.FLOAT} if is_narrowing else {}
    return emit.again(node, *operands, **changes)


def _delicate(node: Node) -> Iterator[Node]:
    if node.op in _NORMS:
        yield node
    elif _is_sum_of_squares(node):
        yield from _norm_from(node)
    elif node.op in ("Cos", "Sin") and (angle := _made_of_positions(node.input(), {})):
        yield from (node, *angle)
    elif node.op == "Cast" and {node.input().dtype, node.output().dtype} & {*INDEX_TYPES}:
        if node.input().dtype in FLOATS:
            yield from filter(None, (node, made_by(node.input(), *_ARITHMETIC)))
        elif node.output().dtype == TensorProto.FLOAT:
            yield from (node, *(reader for reader, _ in node.output().uses() if reader.op in _ARITHMETIC))
    elif node.op == "Mul" and made_by(node.input(), "Conv", "MatMul") and (scalar_of(node.input(1)) or 0) > 1024:
        yield from (node, *_until_scaled(node.output()))  # an integer product's sums


def _is_sum_of_squares(node: Node) -> bool:
    is_square = (node.op == "Mul" and node.input(0) is node.input(1)) or (
        node.op == "Pow" and scalar_of(node.input(1)) == 2
    )
    is_summed = is_square and any(reader.op in _SUMS for reader, _ in node.output().uses())
    return node.input().dtype in FLOATS if is_summed or node.op in ("ReduceL2", "ReduceSumSquare") else False


def _norm_from(square: Node) -> list[Node]:
    """The statistics, up to and with the node that applies them."""
    found, whole = [square], product(square.input().dims)
    for node in found:
        if node is square or product(node.output().dims) != whole:
            readers = (it for it, _ in node.output().uses() if it.op in _ARITHMETIC | _SUMS and it not in found)
            found += dict.fromkeys(readers)
    return found


def _until_scaled(value: Value) -> Iterator[Node]:
    for node, _ in value.uses():
        if node.op in ("Add", "Mul"):
            yield from (node, *(_until_scaled(node.output()) if node.op == "Add" else ()))


def _made_of_positions(value: Value, seen: dict[Value, list[Node] | None]) -> list[Node] | None:
    """The nodes between whole numbers and this value, if nothing else that varies goes into it."""
    if value.constant or value.dtype not in FLOATS:
        return []
    if value not in seen:
        node = made_by(value, *_ARITHMETIC)
        parts = [_made_of_positions(operand, seen) for operand in node.operands] if node else [None]
        seen[value] = None if not node or None in parts else [*{it: 0 for part in parts for it in part or ()}, node]
    return seen[value]
