"""Following one factor of a loop through the graph, to learn what splitting it would cost.

This is how specc finds attention heads without knowing what attention is: of a projection's output features, they are
the factor that reaches the next linear layer without meeting a node that needs it whole.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import starmap

from specc.ir.graph import Node, Value, made_by
from specc.ir.schema import REARRANGING, UNARY
from specc.layout.size import Size, is_integral, quotient
from specc.rules import Rules, slots
from specc.rules.rule import Indexing, Kind, Rule

_STATISTICS = frozenset(
    "LayerNormalization ReduceL2 ReduceMean ReduceSumSquare RMSNormalization SimplifiedLayerNormalization".split()  # noqa: SIM905
)

_Place = tuple[int, Size]  # a loop or a dimension, and the factor's `outer` in it


@dataclass(eq=False)
class Region:
    """The loops that one factor runs through, if splitting it takes no more than a sum at each of the `ends`.

    With one end, it may also take the statistics of norms.
    """

    size: int
    places: dict[Node, _Place] = field(default_factory=dict)
    ends: list[Node] = field(default_factory=list)  # the linear layers that contract it
    has_norm: bool = False


class _StraddlesError(Exception):
    """The factor is two, the first of size `major`, to some node."""

    def __init__(self, major: int) -> None:
        self.major = major


def free_factors(node: Node, loop: int, rules: Rules) -> Iterator[Region]:
    """The regions of the loop's finest factors, major first, leaving out those that cannot be split for free."""
    size = rules[node].loops[loop].size
    pending = [(1, size)] if isinstance(size, int) and size > 1 else []
    while pending:
        outer, size = pending.pop()
        try:
            if region := _follow(node, loop, outer, size, rules):
                yield region
        except _StraddlesError as straddles:
            pending += [(outer * straddles.major, size // straddles.major), (outer, straddles.major)]


def has_weight(node: Node) -> bool:
    return any(value.is_weight and value.rank > 1 for value in node.operands)


def _follow(start: Node, loop: int, outer: Size, size: int, rules: Rules) -> Region | None:
    region, seen = Region(size), set()
    queue: deque[tuple[Node, _Place]] = deque([(start, (loop, outer))])
    last: deque[tuple[Node, int, _Place]] = deque()  # a node, its slot, and the factor's place in that tensor

    def reach(node: Node, slot: int, found: _Place) -> bool:
        rule = rules[node]
        there = _in_loops(rule, rule.tensors[slot], *found, size)
        # A producer that cannot split the factor is no obstacle: its result is sliced, for free.
        is_reader = slot < len(rule.operands)
        if there and (is_reader or rule.loops[there[0]].kind is Kind.FREE):
            queue.append((node, there))
        return there is not None or not is_reader

    while queue or last:
        if not queue:
            if (step := last.popleft())[0] not in region.places and not reach(*step):
                return None
            continue
        node, place = queue.popleft()
        is_new = node not in region.places
        if not _enter(region, node, place, rules) or (region.has_norm and len(region.ends) > 1):
            return None
        for slot, value, tensor in slots(node, rules[node]) if is_new else ():
            if value in seen or value.is_fixed or (found := rules[node].place_in(tensor, *place)) is None:
                continue
            seen.add(value)
            steps = [(*other, found) for other in value.slots() if other != (node, slot)]
            if is_regrouped(value):
                last += steps
            elif not all(starmap(reach, steps)):
                return None
    return region if region.ends or not region.has_norm else None


def is_regrouped(value: Value) -> bool:
    """Tells whether the value is a part of a stateful convolution's result, and is wider than another part.

    Linear attention's values are, where they outnumber its keys. The state's channels are then no product with the key
    heads as a factor. So the convolution splits each run of channels alike, and the ranks exchange this part after it.
    """
    if (split := made_by(value, "Split")) is None:
        return False
    source = split.input()
    while (maker := source.producer()) and (maker.op in UNARY or maker.op in REARRANGING):
        source = maker.input()
    is_convolved = maker is not None and maker.op == "CausalConvWithState"
    return is_convolved and value.nbytes > min(part.nbytes for part in split.results)


def _enter(region: Region, node: Node, place: _Place, rules: Rules) -> bool:
    if node in region.places:
        return region.places[node] == place
    rule, region.places[node] = rules[node], place
    kind = rule.loops[place[0]].kind
    is_contracted = kind is Kind.REDUCED and rule.features is not None and rule.features[0] == place[0]
    if is_contracted and has_weight(node) and rule.experts is None:
        region.ends.append(node)
    elif kind in (Kind.REDUCED, Kind.SHARED) and _is_inner_norm(node, place[0], rules):
        region.has_norm = True
    else:
        return kind is Kind.FREE
    return True


def _is_inner_norm(node: Node, loop: int, rules: Rules) -> bool:
    """Whether the node takes a statistic of the last dimension, and not of a residual stream."""
    tensor = rules[node].operands[0]
    if node.op not in _STATISTICS or not tensor or loop not in tensor.dims[-1]:
        return False
    maker = node.input().producer()
    while maker and rules[maker].features is None:
        if not (data := [value for value in maker.operands if not value.is_weight and not value.is_fixed]):
            return False
        if maker.op in ("Add", "Sum") and len(data) > 1:
            return False
        maker = data[0].producer()
    return maker is not None


@lru_cache(maxsize=4096)
def _in_loops(rule: Rule, tensor: Indexing | None, dim: int, outer: Size, size: int) -> _Place | None:
    for loop, offset in rule.offsets(tensor.dims[dim]) if tensor else ():
        within = quotient(outer, offset)
        room = quotient(rule.loops[loop].size, within) if within is not None and is_integral(within) else None
        if within is not None and isinstance(room, int) and (major := math.gcd(room, size)) > 1:
            if major < size:
                raise _StraddlesError(major)
            return loop, within
    return None
