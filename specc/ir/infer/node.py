"""Giving a node's results their types, their shapes and, where they are small and certain, their elements."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from specc.errors import SpeccError, working_on
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.control import control_types, value_type
from specc.ir.infer.elements import known_results
from specc.ir.infer.types import Type, read_type, result_types
from specc.ir.schema import EXPERTS, SPECC
from specc.ir.weights import keeps_weight
from specc.layout.formula import parse_size
from specc.layout.size import symbol
from specc.source.constant import Array, Constant, check_lengths

_Result = tuple[Type, Constant | None, Array | None]


def infer_node(node: Node) -> None:
    """Its operands must have theirs. Like nodes are worked out once, and unchanged ones not again."""
    operands = tuple([value and _signature(value) for value in node.reads])
    signature = (node.domain, node.op, node.opset, node.settings, operands, tuple(map(bool, node.writes)))
    if signature == node.signature:
        return
    shared = node.graph.shared
    if (found := shared.get(signature)) is None or node.subgraphs:  # a body's own values need their types too
        with working_on(node):
            is_repeatable = node.domain != SPECC and not node.is_random
            from_weights = is_repeatable and all(value.from_weights for value in node.operands)
            found = shared[signature] = signature, from_weights, keeps_weight(node), list(_results(node))
    for value, (kind, constant, known) in zip(node.writes, found[3], strict=True):
        if value:
            _set_type(value, _with_declared(node, value, kind) if kind.shape is None else kind)
            value.constant, value.known = constant, known
            value.from_weights = found[1] if known is None else bool(constant)
            value.is_weight = value.from_weights or found[2]
    node.signature = found[0]
    node.graph.note_edit()


def _results(node: Node) -> Iterator[_Result]:
    if (node.domain, node.op) == (SPECC, EXPERTS):
        yield value_type(node.input()), None, None
        return
    types = result_types(node)
    if node.subgraphs:
        types = control_types(node, types, _body_types)
    for kind in types:
        check_lengths(node.results[0].name if node.results else node.name, kind.shape or ())
    _check_reshape(node, types)
    if (elements := known_results(node, types)) is None:
        yield from ((kind, None, None) for kind in types)
        return
    for kind, array in zip(types, elements, strict=True):
        constant = None if array.dtype == object else Constant.of(array)
        yield Type(constant.dtype if constant else kind.dtype, array.shape), constant, array


def _body_types(body: Graph, inputs: Sequence[Type]) -> list[Type] | None:
    try:
        for value, kind in zip(body.inputs, inputs, strict=True):
            _set_type(value, kind)
        for node in body:
            infer_node(node)
    except (SpeccError, ValueError):  # it may be a branch that these shapes never take
        return None
    return list(map(value_type, body.outputs))


def _set_type(value: Value, kind: Type) -> None:
    """Each length that only running tells becomes a symbol, named after its place."""
    value.dtype, shape, value.container = kind
    if shape is not None and any([length is None for length in shape]):  # noqa: C419 - a list is faster
        shape = [symbol(f"{value.name}.{dim}", "opaque") if n is None else n for dim, n in enumerate(shape)]
    value.sizes = None if shape is None else tuple(shape)  # type: ignore[arg-type]


def _with_declared(node: Node, value: Value, kind: Type) -> Type:
    """Exporters' declarations can be stale, so they count only where inference says nothing, and never in a body."""
    if value.declared is None or kind.container is not None or node.graph.parent:
        return kind
    names = {str(n): n for each in node.graph.inputs for n in each.dims} if node.domain == SPECC else {}
    declared = read_type(value.declared, partial(parse_size, known=names))
    lengths = declared.shape if node.domain == SPECC or declared.shape is None else [None] * len(declared.shape)
    check_lengths(value.name, lengths or ())
    return Type(kind.dtype or declared.dtype, None if _rank_may_vary(node) else lengths, declared.container)


def _rank_may_vary(node: Node) -> bool:
    """Then a declared rank is only that of the run that the exporter traced."""
    is_unranked = any(value.dtype and value.sizes is None for value in node.operands)
    return node.domain != SPECC and (is_unranked or node.op == "Squeeze" or bool(node.subgraphs))


def _signature(value: Value) -> Hashable:
    if value.known is not None:
        return value.dtype, value.sizes, value.known.tobytes() if value.constant else tuple(value.known.flat)
    container = value.container and value.container.SerializeToString()
    return value.dtype, value.sizes, value.from_weights, value.is_weight, container


def _check_reshape(node: Node, types: Sequence[Type]) -> None:
    """ONNX's inference lets this mistake through, and rules would pair up the wrong factors."""
    source, shape = (node.input().sizes, types[0].shape) if node.op == "Reshape" else (None, None)
    is_known = source is not None and shape is not None and all(isinstance(n, int) for n in (*source, *shape))
    if is_known and math.prod(source) != math.prod(shape):  # type: ignore[arg-type]
        raise SpeccError(f"{node!r} cannot reshape {node.input()!r} to {list(shape or ())}")
