"""The layouts that follow from how each node is split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce

from specc.ir.graph import HALVES, Node, Value
from specc.layout.layout import Layout
from specc.layout.mesh import Axes
from specc.rules import Rules, partial_dtype
from specc.rules.rule import widened
from specc.spec.match.layouts import ValueConstraint

_UNSCALED = ("Add", "Cast", "Concat", "Neg", "Scatter", "ScatterElements", "ScatterND", "Sub", "Sum")


@dataclass
class Shardings:
    """How each node is split, and from that the layout in which each value is made and needed."""

    rules: Rules
    assignments: dict[Node, Layout]
    pins: Mapping[Value, ValueConstraint]
    hints: Mapping[Value, Layout]
    carried: dict[Node, tuple[int, ...]] = field(default_factory=dict)  # the operands that a node takes as partial
    _pending: dict[Node, tuple[str, Axes]] = field(default_factory=dict)
    _widened: set[Node] = field(default_factory=set)  # those that carry in float32

    def copy(self) -> "Shardings":
        copied = dict(self.carried), dict(self._pending), set(self._widened)
        return Shardings(self.rules, dict(self.assignments), self.pins, self.hints, *copied)

    def carry(self, node: Node, operands: tuple[int, ...]) -> None:
        made = self.made(node.input(operands[0]))
        self.carried[node], self._pending[node] = operands, (made.reduction, made.partial)
        # A 16-bit part that is scaled can overflow where the whole does not.
        is_scaled = not self.rules[node].moves and node.op not in _UNSCALED
        if is_scaled or any(self.partial_dtype(node.input(index)) not in HALVES for index in operands):
            self._widened.add(node)

    def resolve_before(self, node: Node) -> None:
        del self.carried[node], self._pending[node]
        self._widened.discard(node)

    def needed(self, node: Node, operand: int) -> Layout:
        """The layout that a node reads an operand in."""
        layout = self.rules[node].layouts(self.assignments[node])[operand]
        if layout is None:
            value = node.reads[operand]
            assert value is not None
            layout = Layout.replicated(value.rank)
        return layout.pending(*self._pending[node]) if operand in self.carried.get(node, ()) else layout

    def wanted(self, value: Value) -> list[Layout]:
        """The distinct layouts that a value's readers need."""
        return list(dict.fromkeys(self.needed(*use) for use in value.uses()))

    def made(self, value: Value) -> Layout:
        """The layout that a value first has."""
        node = value.producer()
        if node is None:
            return self._given(value)
        rule = self.rules[node]
        layout = rule.layouts(self.assignments[node])[len(rule.operands) + node.writes.index(value)]
        if layout is None:
            return Layout.replicated(value.rank)
        return layout.pending(*self._pending[node]) if node in self._pending else layout

    def partial_dtype(self, value: Value) -> int:
        """The type that a value has while it is partial."""
        return widened(value.dtype) if value.producer() in self._widened else partial_dtype(self.rules, value)

    def pinned(self, value: Value) -> Layout | None:
        """The layout that an annotation holds a value to, with what propagation put on its open dimensions."""
        if (pin := self.pins.get(value)) is None:
            return None
        return self.hints.get(value, pin.layout)

    def changes(self, node: Node) -> Iterator[tuple[Value, Layout, Layout]]:
        """The changes of layout around a node, with its neighbours as they are: each value, from and to."""
        for value, layout in dict.fromkeys((it, self.needed(node, at)) for at, it in enumerate(node.reads) if it):
            if not self.is_free(value):
                yield value, self.pinned(value) or self.made(value), layout
        for value in node.results:
            made, pinned = self.made(value), self.pinned(value)
            yield from ((value, made, it) for it in ([pinned] if pinned else self.wanted(value) or [made.resolved]))

    def _given(self, value: Value) -> Layout:
        """Where nothing says otherwise, an input comes so that each reader's part is a local slice of it."""
        if value.is_fixed and value.constant is None:
            return Layout.replicated(value.rank)
        pin = self.pins.get(value) or ValueConstraint(Layout.replicated(value.rank), frozenset(range(value.rank)))
        common = reduce(Layout.common, self.wanted(value) or [pin.layout])
        return pin.layout.extended(common, value.dims, lambda placed: placed[0] in pin.open)

    def is_free(self, value: Value) -> bool:
        """Whether every reader can have the value in its own layout at no cost."""
        return value.producer() is None and value not in self.pins
