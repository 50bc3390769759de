"""Editing a graph in place, node by node. Most passes are one `rewrite` with a rule."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from specc.errors import UndecidableError, working_on
from specc.ir.builder import Builder
from specc.ir.graph import FLOATS, Graph, Node, Value, made_by, producers
from specc.ir.infer.node import infer_node
from specc.ir.read import GraphReader
from specc.ir.write_node import write_attributes
from specc.layout.size import Size, is_static
from specc.source.constant import Array, Constant

# Writes what is to stand for a node, and gives the tensors that are its results. `None` leaves the node as it is.
RewriteRule = Callable[["Editor", Node], str | Sequence[str] | None]


def rewrite(
    graph: Graph,
    rule: RewriteRule,
    opsets: Mapping[str, int] | None = None,
    again: bool = False,
    ops: Container[str] | None = None,
) -> bool:
    """Tells whether it changed anything. New nodes are in `opsets`, and with `again` the rule sees them too.

    The rule sees each node with its shapes up to date. If `ops` are given, it sees only the nodes of those operators.
    """
    emit, pending, is_changed = Editor(graph, opsets), graph.nodes[::-1], False
    while pending:
        node = pending.pop()
        if is_changed:
            infer_node(node)
        if ops is not None and node.op not in ops:
            continue
        emit.start(node)
        with working_on(node):
            results = rule(emit, node)
        if results is not None:
            emit.replace(node, results)
            pending += emit.added[::-1] if again else ()
            is_changed = True
        elif emit.added:
            graph.remove(emit.added)
    return is_changed


class Editor(Builder):
    """A builder whose nodes go into a graph: at its end, or after `start` before one of its nodes."""

    def __init__(self, graph: Graph, opsets: Mapping[str, int] | None = None) -> None:
        super().__init__(opsets or graph.opsets)
        self.graph, self._taken, self._reader = graph, graph.taken, GraphReader(graph)
        self.added: list[Node] = []
        self._written: set[Node] = set()  # as against those that were moved here, with their own names
        self._labelled: set[Node] = set()
        self._next: Node | None = None

    def start(self, node: Node) -> None:
        self._next, self.scope, self.added = node, node.name, []

    def value(self, name: str) -> Value:
        return self._reader.find(name, f'nothing gives "{name}"')

    def node(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        domain: str = "",
        parameters: Mapping[str, Any] | None = None,
    ) -> onnx.NodeProto:
        proto = super().node(op, inputs, outputs, domain, parameters)
        writes = [self.graph.define(Value(name)) if name else None for name in outputs]
        node = self._reader.node(proto, next(filter(None, outputs), self.scope), writes)
        node.opset = self.opsets[domain]
        self.insert([node])
        self._written.add(node)
        return proto

    def insert(self, nodes: Sequence[Node]) -> None:
        self.added += nodes
        self.graph.insert(nodes, self._next)

    def again(self, node: Node, *inputs: str, label: str = "", **changes: Any) -> list[str]:
        """The node once more, with its first operands and the named parameters replaced. `None` removes one.

        A `label` gives it a name of its own, for a node that a spec could not annotate as it would the old one.
        """
        outputs = [self.fresh(f"{value.name}/{label or 'new'}") if value else "" for value in node.writes]
        operands = [*inputs, *input_names(node)[len(inputs) :]]
        self.node(node.op, operands, outputs, node.domain, write_attributes(node) | changes)
        self.added[-1].origin, self.added[-1].path = node.origin, node.path
        if label:
            self.added[-1].name = f"{node.name}/{label}"
            self._labelled.add(self.added[-1])
        return outputs

    def store(self, name: str, array: Array) -> None:
        self.graph.define(Value(name).store(Constant.of(array)))

    def weight(self, hint: str, constant: Constant) -> str:
        return self.graph.define(Value(self.fresh(hint)).store(constant)).name

    def sizes(self, sizes: Iterable[Size]) -> str:
        return self._known(np.array(list(sizes), object))

    def scalar(self, size: Size) -> str:
        return self._known(np.array(size, object))

    def _known(self, elements: Array) -> str:
        """Symbolic sizes need no nodes until the graph is written."""
        if is_static(elements.flat):
            return self.constant(elements, TensorProto.INT64)
        value = self.graph.define(Value(self.fresh(f"{self.scope}/sizes"), TensorProto.INT64, elements.shape))
        value.known = elements
        return value.name

    def replace(self, node: Node, results: str | Sequence[str]) -> None:
        """The nodes since `start` take the node's place. A result that nothing reads may be left out.

        Values stay what they were, so their names and annotations hold. The first one's node gets the old node's name.
        """
        given: dict[str, Value] = {}
        for value, name in zip(node.writes, [results] if isinstance(results, str) else results, strict=False):
            if value and name:
                new = given.get(name) or self.value(name)
                if name in given or new.producer() not in self.added or new.producer() not in self._written:
                    new = self.value(self.op("Identity", new.name))
                (producer,) = producers([new])
                if not given and producer not in self._labelled:
                    producer.name, producer.source = node.name, node.source
                given.setdefault(name, value)
                new.replace_all_uses_with(value)
                producer.write(producer.writes.index(new), value)
                del self.graph.values[new.name]
        self.graph.retire([node])
        for new_node in self.added:
            new_node.calls = node.calls
            if new_node in self._written and new_node.origin is new_node:
                new_node.origin, new_node.path = node.origin, node.path
            infer_node(new_node)


def has_static_shape(value: Value) -> bool:
    return value.sizes is not None and is_static(value.sizes)


def is_empty(value: Value) -> bool:
    return 0 in value.dims and has_static_shape(value)


def is_zeros(value: Value) -> bool:
    """Tells whether the value is a floating-point 0 that is expanded to some shape."""
    node = made_by(value, "Expand")
    return node is not None and node.input().known is not None and scalar_of(node.input()) == 0


def lengths(value: Value) -> list[int]:
    """The shape, for a rule that cannot do with symbols."""
    if not has_static_shape(value):
        raise UndecidableError
    return [length for length in value.dims if isinstance(length, int)]


def input_names(node: Node) -> list[str]:
    return [value.name if value else "" for value in node.inputs]


def optional_name(node: Node, index: int) -> str:
    return node.input(index).name if node.has_input(index) else ""


def either_way(node: Node | None) -> Iterator[tuple[Value, Value]]:
    """The two operands of a node, in both orders."""
    if node and len(node.operands) == 2:
        yield node.input(0), node.input(1)
        yield node.input(1), node.input(0)


def scalar_of(value: Value) -> float | None:
    is_scalar = value.constant and value.dtype in FLOATS and all(length == 1 for length in value.dims)
    return float(value.constant.array().item()) if value.constant and is_scalar else None
