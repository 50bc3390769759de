"""A strategy on a function, which has no rule of its own: its body says which dimensions belong together."""

from collections.abc import Hashable, Sequence

from specc.errors import SpeccError
from specc.ir.graph import Node, Value
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import are_independent
from specc.plan.constraints.strategy import Strategy, device_axes
from specc.rules import Rules, slots
from specc.rules.rule import Kind


def function_layouts(
    body: Sequence[Node], values: Sequence[Value], strategy: Strategy, rules: Rules, devices: int
) -> list[Layout]:
    """One device matrix for all the values where that fits, and otherwise, as in MindSpore, one for each."""
    linked = _linked_dimensions(body, rules)
    try:
        return _on_one_matrix(values, strategy, linked, devices)
    except SpeccError:
        return [
            _on_one_matrix([value], [pieces], {}, devices)[0] for value, pieces in zip(values, strategy, strict=True)
        ]


def _on_one_matrix(
    values: Sequence[Value], strategy: Strategy, linked: dict[Hashable, Hashable], devices: int
) -> list[Layout]:
    keys = [
        [(_root(linked, (value, dim)), count) for dim, count in enumerate(pieces)]
        for value, pieces in zip(values, strategy, strict=True)
    ]
    distinct = list(dict.fromkeys(key for dims in keys for key in dims))
    axes = dict(zip(distinct, device_axes([count for _, count in distinct], devices), strict=True))
    layouts = [
        Layout(tuple(blocks(length, [axes[key]]) for key, length in zip(dims, value.dims, strict=True)))
        for value, dims in zip(values, keys, strict=True)
    ]
    if not all(are_independent(layout.axes) for layout in layouts):
        raise SpeccError("two dimensions of one tensor belong together")
    return layouts


def _linked_dimensions(body: Sequence[Node], rules: Rules) -> dict[Hashable, Hashable]:
    """A union-find forest over the body's dimensions and loops."""
    parents: dict[Hashable, Hashable] = {}
    for node in (node for node in body if node in rules):
        for _, value, tensor in slots(node, rules[node]):
            for dim, loops in enumerate(tensor.dims):
                if loops and rules[node].loops[loops[0]].kind is not Kind.WHOLE:
                    first, second = _root(parents, (value, dim)), _root(parents, (node, loops[0]))
                    if first != second:
                        parents[second] = first
    return parents


def _root(parents: dict[Hashable, Hashable], item: Hashable) -> Hashable:
    while item in parents:
        item = parents[item]
    return item
