"""If, Loop and Scan. A dimension can be split if the bodies need no collective for it, which their own rules tell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from specc.errors import UnsupportedError
from specc.ir.graph import HALVES, Node, Value
from specc.layout.layout import Layout, Placed
from specc.layout.size import Size, is_integral, quotient, symbols
from specc.rules.equation import is_movable
from specc.rules.finite import scales_safely
from specc.rules.local import Local
from specc.rules.registry import rule_for, rule_of, slots
from specc.rules.rule import Indexing, Kind, Loop, Rule

_Place = tuple[int, Size]  # a dimension of a value or a loop of a node, and the product of the factors before ours


@dataclass
class _Path:
    """Everywhere that one dimension of an operand goes."""

    size: Size
    values: dict[Value, _Place] = field(default_factory=dict)
    nodes: dict[Node, _Place] = field(default_factory=dict)


@rule_for("If Loop Scan")
def control_flow(node: Node) -> Rule:
    """A sum over a split dimension may stay partial, if it only passes through linear nodes to all the results."""
    bodies, paths = _Bodies(node), list[_Path]()
    for value in (value for value in dict.fromkeys(node.operands) if value.known is None):
        for dim, length in enumerate(value.dims):
            is_new = all(path.values.get(value) != (dim, 1) for path in paths)
            if is_new and length not in (0, 1) and all(atom.kind != "opaque" for atom in symbols(length)):
                with suppress(UnsupportedError):
                    paths.append(bodies.follow(value, dim))
    if not paths:
        raise UnsupportedError

    def indexing(value: Value | None) -> Indexing | None:
        if value is None or value.sizes is None:
            return None
        on = {path.values[value][0]: (loop,) for loop, path in enumerate(paths) if value in path.values}
        return Indexing(value.dims, tuple(on.get(dim, ()) for dim in range(value.rank)))

    def localise(local: Local) -> Sequence[str]:
        placed: dict[Node, list[Placed]] = {inner: [] for inner in bodies.rules}
        for path, cuts in zip(paths, local.assignment.dims, strict=True):
            for inner, (loop, outer) in path.nodes.items():
                placed[inner] += [(loop, cut._replace(outer=cut.outer * outer)) for cut in cuts]
        return local.with_bodies(
            {it: (rule, Layout.of(len(rule.loops), placed[it])) for it, rule in bodies.rules.items()}
        )

    return Rule(
        loops=tuple(bodies.loop(f"d{index}", path) for index, path in enumerate(paths)),
        operands=tuple(found if (found := indexing(value)) and found.loops else None for value in node.reads),
        results=tuple(map(indexing, node.writes)),
        matrix=tuple(range(len(paths))),
        reduction="sum",
        localise=localise,
    )


class _Bodies:
    def __init__(self, node: Node) -> None:
        self.node, self.boundary = node, {*node.operands, *node.results}
        working = (inner for body in node.subgraphs for inner in body if not all(it.is_fixed for it in inner.results))
        self.rules = {inner: rule_of(inner) for inner in working}
        self.slots: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        for inner in self.rules:
            for slot, value in enumerate(inner.reads + inner.writes):
                if value:
                    self.slots[value].append((inner, slot))
        self.links = list(_links(node))

    def follow(self, start: Value, dim: int) -> _Path:
        """Raises `UnsupportedError` if some node needs the dimension whole."""
        path, queue = _Path(start.dims[dim]), [(start, (dim, 1))]
        for value, place in queue:
            if value not in path.values:
                path.values[value] = place
                queue += [*self._across(value, place, path.size), *self._through_nodes(value, place, path)]
            _require(path.values[value] == place and (value.known is None or value.constant is not None))
        _require(not self._reducing(path) or self._stays_partial(path))
        return path

    def _across(self, value: Value, place: _Place, size: Size) -> Iterator[tuple[Value, Any]]:
        """The values that stand for this one on the other side of a body's boundary."""
        dim, links = place[0], [link for link in self.links if value in link[:2]]
        if links or value in self.boundary:
            _require(place[1] == 1 and value.dims[dim : dim + 1] == (size,) and is_movable(value.dtype))
        for outer, inner, axis in links:
            _require(not inner.is_fixed and (value is inner or dim != axis))
            is_after = axis is not None and dim >= axis
            yield (outer, (dim + is_after, 1)) if value is inner else (inner, (dim - is_after, 1))

    def _through_nodes(self, value: Value, place: _Place, path: _Path) -> Iterator[tuple[Value, Any]]:
        for node, slot in self.slots[value]:
            rule = self.rules[node]
            found = _loop_with(rule, (rule.operands + rule.results)[slot], place, path.size)
            if node not in path.nodes:
                path.nodes[node] = found
                yield from ((it, at) for _, it, tensor in slots(node, rule) if (at := rule.place_in(tensor, *found)))
            _require(path.nodes[node] == found)

    def _reducing(self, path: _Path) -> set[Node]:
        return {node for node, (loop, _) in path.nodes.items() if self.rules[node].loops[loop].kind is Kind.REDUCED}

    def _stays_partial(self, path: _Path) -> bool:
        partial: set[Value] = set()
        reducing = self._reducing(path)
        for node, rule in self.rules.items():
            taken = tuple(index for index, value in enumerate(node.reads) if value in partial)
            if taken and (node in path.nodes or taken not in rule.linear_operands):
                return False
            if taken and not rule.moves and not scales_safely(node, taken):
                return False
            if taken or node in reducing:
                if (node.results[0].dtype in HALVES and not rule.moves) or rule.in_float64:
                    return False
                partial.update(node.results)
        is_loop = self.node.op == "Loop"  # its first result is the condition
        results = [[value in partial for value in body.outputs] for body in self.node.subgraphs]
        has_state = any(outer in self.node.operands and axis is None for outer, _, axis in self.links)
        is_sized = all(value.sizes is not None for value in self.node.results)
        return is_sized and not has_state and all(all(own[is_loop:]) and not any(own[:is_loop]) for own in results)

    def loop(self, name: str, path: _Path) -> Loop:
        inner = [self.rules[node].loops[loop] for node, (loop, _) in path.nodes.items()]
        kind, least = Kind.REDUCED if self._reducing(path) else Kind.FREE, max([1, *(loop.least for loop in inner)])
        return Loop(name, path.size, kind, any(loop.in_blocks for loop in inner), least)


def _loop_with(rule: Rule, tensor: Indexing | None, place: _Place, size: Size) -> _Place:
    """The loop that has the factor, if any cut of that costs the node no collective."""
    for index, offset in rule.offsets(tensor.dims[place[0]]) if tensor else ():
        loop, outer = rule.loops[index], quotient(place[1], offset)
        rest = quotient(loop.size, outer * size) if outer is not None and is_integral(outer) else None
        if outer is not None and rest is not None and is_integral(rest):
            is_cheap = loop.kind is Kind.FREE or (loop.kind is Kind.REDUCED and rule.reduction == "sum")
            _require(is_cheap and all(index in exchange.tensor.loops for exchange in rule.exchanges))
            _require(loop.size == size or (not loop.in_blocks and (isinstance(rest, int) or not isinstance(size, int))))
            return index, outer
    raise UnsupportedError


def _links(node: Node) -> Iterator[tuple[Value, Value, int | None]]:
    """Each outer value with the inner one that it feeds or comes from, and the axis that counts the rounds."""
    if node.op == "If":
        pairs = (pair for body in node.subgraphs for pair in zip(node.writes, body.outputs, strict=False))
        yield from ((outer, inner, None) for outer, inner in pairs if outer)
        return
    body, skipped = node.attrs["body"], int(node.op == "Loop")
    given = list(filter(None, node.inputs[2 * skipped :]))
    taken, made = body.inputs[2 * skipped :], body.outputs[skipped:]
    states = len(given) - node.attrs.get("num_scan_inputs", 0)
    _require(len(given) == len(taken) and len(made) == len(node.results))
    for sides, name in (((given, taken), "scan_input_axes"), ((node.results, made), "scan_output_axes")):
        axes = [None] * states + list(node.attrs.get(name, [0] * len(sides[0])))
        for outer, inner, axis in zip(*sides, axes, strict=False):
            _require(axis is None or outer.rank > 0)
            yield outer, inner, axis and axis % outer.rank
    yield from ((result, state, None) for result, state in zip(node.results, taken[:states], strict=False))


def _require(holds: bool) -> None:
    if not holds:
        raise UnsupportedError
