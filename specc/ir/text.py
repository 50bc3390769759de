"""A graph as text for people: one line for each input, weight, node and output."""

from collections.abc import Callable, Mapping, Sequence

import onnx

from specc.errors import printable
from specc.ir.graph import Graph, Node, Value
from specc.layout.size import shape_text

_MOST_ELEMENTS = 8  # that are shown in place of a small constant's name


def graph_text(
    graph: Graph,
    shape: Callable[[Value], str] = lambda value: shape_text(value.sizes),
    note: Callable[[Node], str] = lambda _: "",
    before: Mapping[Node | None, Sequence[str]] | None = None,
) -> str:
    """`shape` may show layouts too, `note` adds to a node's line, and `before` has lines for a node or the outputs."""

    def typed(value: Value | None) -> str:
        return f"{value.name}: {value.type_name or '?'} {shape(value)}" if value else "_"

    lines, before = [f"input {typed(value)}" for value in graph.inputs], before or {}
    stored = (value for value in graph.values.values() if value.constant and value.uses() and not _is_shown(value))
    lines += [f"weight {typed(value)}" for value in stored if not value.producer()]
    for node in graph.nodes:
        settings = [f"{it.name}={_setting(it.value)}" for it in node.settings if it.proto]
        call = f"{node.op}({', '.join([*map(_operand, node.inputs), *settings])})"
        lines += [*before.get(node, ()), f"{', '.join(map(typed, node.writes))} = {call}  # {node.name}{note(node)}"]
        for body in (it for it in node.settings if not it.proto):
            lines += [f"  {body.name}:", *(f"    {line}" for line in graph_text(body.value).splitlines())]
    lines += [*before.get(None, ()), *(f"output {_operand(value)}" for value in graph.outputs)]
    return "".join(f"{printable(line)}\n" for line in lines)


def _is_shown(value: Value) -> bool:
    return value.known is not None and value.known.size <= _MOST_ELEMENTS and not value.producer()


def _operand(value: Value | None) -> str:
    if value and value.known is not None and _is_shown(value):
        return shape_text(value.known.flat) if value.rank else str(value.known[()])
    return value.name if value else "_"


def _setting(value: object) -> str:
    if isinstance(value, onnx.TensorProto):
        return f"tensor {list(value.dims)}"
    return f"{value:g}" if isinstance(value, float) else str(value)
