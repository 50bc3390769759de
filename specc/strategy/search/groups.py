"""Which nodes the search decides together. As in Alpa, a cheap node follows an operand; repeated layers are tied."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specc.cost.lengths import assumed_lengths, generating
from specc.cost.work import WorkCounter
from specc.ir.batch import batch_dimensions, batch_of
from specc.ir.graph import Graph, Node, Value
from specc.layout.layout import Layout
from specc.layout.size import Size, symbols
from specc.plan.candidates import LoopFactor, inner_factors, whole_loops
from specc.plan.constraints.read import Constraints
from specc.plan.constraints.regions import has_weight
from specc.rules import Rules, slots
from specc.rules.rows import independent_batch
from specc.rules.rule import Rule

_FEW_LEADERS = 48  # up to which nothing is tied
_LONGEST_PERIOD = 400


class GroupSlot(NamedTuple):
    """An operand or result of a group's nodes, numbered along `reads + writes`."""

    group: "NodeGroup"
    slot: int


@dataclass(eq=False)
class NodeGroup:
    """Nodes that are split alike. They lead, or their tensor in `slot` takes its layout from `followed`."""

    node: Node  # the first, which stands for all
    rule: Rule
    followed: GroupSlot | None = None
    slot: int = 0

    def __post_init__(self) -> None:
        self.leader: NodeGroup = self.followed.group.leader if self.followed else self


class EdgeGroup(NamedTuple):
    """Values that are made and read alike."""

    value: Value  # the first, which stands for all
    source: GroupSlot | None
    readers: tuple[GroupSlot, ...]
    is_output: bool


class NodeGroups:
    """A graph's nodes and values in groups, which is all that the search needs of it on any mesh."""

    def __init__(self, graph: Graph, rules: Rules, constraints: Constraints) -> None:
        self.graph, self.rules, self.constraints = graph, rules, constraints
        self._counter, self._forms = WorkCounter(assumed_lengths(graph)), _forms(graph, rules, constraints)
        self._heavy = {
            form: self._counter.matrix_flops(node, rules[node]) > 0 or has_weight(node)
            for form, node in {form: node for node, form in self._forms.items()}.items()
        }
        # A decoder must take a single prompt, for which a cut batch has to be padded.
        self.may_cut_batch = (
            not generating(graph) or isinstance(batch_of(graph), int) or bool(independent_batch(graph, rules))
        )
        self.of = self._group()
        self.all = list(dict.fromkeys(self.of.values()))  # each after the one that it follows
        self.edges = self._edges()
        self.factors = self._factors()

    def _group(self) -> dict[Node, NodeGroup]:
        followed = {node: found for node in self.graph.nodes if (found := self._followed(node))}
        leaders = [node for node in self.graph.nodes if node not in followed]
        firsts = tied([self._forms[node] for node in leaders], [self._heavy[self._forms[node]] for node in leaders])
        groups: dict[Node, NodeGroup] = {}
        for node, first in zip(leaders, firsts, strict=True):
            groups[node] = groups.get(leaders[first]) or NodeGroup(node, self.rules[node])
        alike: dict[Hashable, NodeGroup] = {}
        forwards = [node for node in followed if not node.results[0].from_weights]
        for node in forwards + [node for node in reversed(followed) if node.results[0].from_weights]:
            slot, neighbour, its_slot = followed[node]
            key = (self._forms[node], slot, port := GroupSlot(groups[neighbour], its_slot))
            groups[node] = alike.get(key) or alike.setdefault(key, NodeGroup(node, self.rules[node], port, slot))
        return groups

    def _followed(self, node: Node) -> tuple[int, Node, int] | None:
        """The node's slot, the neighbour there and the neighbour's slot. `None` for a node that leads."""
        rule = self.rules[node]
        if node in self.constraints.node_constraints or not rule.loops:
            return None
        if (made := node.results[0]).from_weights:  # it prepares a weight for its reader
            is_private = len(node.results) == 1 == len(made.uses()) and rule.results[0]
            return (len(node.reads), *made.uses()[0]) if is_private else None
        operands = [
            (self._counter.elements(Layout.replicated(value.rank), value.dims), slot, value)
            for slot, value, _ in slots(node, rule)
            if slot < len(node.reads) and not value.from_weights and not value.is_fixed
        ]
        if self._heavy[self._forms[node]] or not operands:
            return None
        _, slot, value = max(operands, key=lambda each: (each[0], self.graph.position.get(each[2].producer(), -1)))  # type: ignore[arg-type]
        # After a heavy node there may be a sum to resolve, and so a choice of where to scatter it.
        if (maker := value.producer()) is None or self._heavy[self._forms[maker]] or value in self.constraints.pins:
            return None
        return slot, maker, maker.slot(value)

    def _edges(self) -> dict[Value, EdgeGroup]:
        outputs, order = set(self.graph.outputs), {group: index for index, group in enumerate(self.all)}
        alike: dict[Hashable, EdgeGroup] = {}
        edges = {}
        for value in dict.fromkeys(value for node in self.graph.nodes for value in (*node.operands, *node.results)):
            if value.known is not None and value not in self.constraints.pins:
                continue
            maker = value.producer()
            source = GroupSlot(self.of[maker], maker.slot(value)) if maker else None
            ports = {GroupSlot(self.of[node], operand) for node, operand in value.uses()}
            readers = tuple(sorted(ports, key=lambda port: (order[port.group], port.slot)))
            pin = self.constraints.pins.get(value)
            key = (source, readers, value in outputs, pin and pin[:2])
            edges[value] = alike.setdefault(key, EdgeGroup(value, source, readers, value in outputs))
        return edges

    def _factors(self) -> dict[NodeGroup, list[LoopFactor]]:
        """What each leader may cut. Of the symbolic dimensions only the batch, since a cut restricts the inputs."""
        found = {group: whole_loops(group.rule) for group in self.all if group.followed is None}
        for group in found:
            for node, factor in inner_factors(group.node, self.rules) if has_weight(group.node) else ():
                found.get(self.of[node], []).append(factor)
        batch = {atom for length in batch_lengths(self.graph) for atom in symbols(length) if self.may_cut_batch}
        return {
            group: [f for f in dict.fromkeys(own) if isinstance(f.size, int) or not batch.isdisjoint(symbols(f.size))]
            for group, own in found.items()
        }


def batch_lengths(graph: Graph) -> list[Size]:
    return [value.dims[dim] for value, dim in batch_dimensions(graph)]


def _forms(graph: Graph, rules: Rules, constraints: Constraints) -> Mapping[Node, int]:
    """A number that is equal for nodes which have the same ways to be split, at the same costs."""
    numbers: dict[Hashable, int] = {}
    by_rule: dict[Rule, int] = {}
    forms = {}
    for node in graph.nodes:
        if (rule := rules[node]) not in by_rule:
            values = tuple(v and (v.dtype, v.sizes, v.from_weights, v.is_fixed) for v in node.reads + node.writes)
            by_rule[rule] = numbers.setdefault((node.op, rule.loops, rule.operands, rule.results, values), len(numbers))
        constraint = constraints.node_constraints.get(node)
        forms[node] = numbers.setdefault((by_rule[rule], constraint and constraint[:2]), len(numbers))
    return forms


def tied(forms: Sequence[int], is_heavy: Sequence[bool]) -> list[int]:
    """For each position, the first one that it repeats. Stretches that repeat are found by their period."""
    firsts, sequence = list(range(len(forms))), np.array(forms)
    pending = [(0, len(forms))] if len(forms) > _FEW_LEADERS else []
    while pending:
        start, stop = pending.pop()
        repeated, offset, period = _longest_repeat(sequence[start:stop])
        if repeated:
            begin, end = start + offset, start + offset + period + repeated
            # In a chain of equal layers, the best plan alternates between column and row.
            period *= 2 if sum(is_heavy[begin : begin + period]) == 1 else 1
            firsts[begin:end] = [begin + index % period for index in range(end - begin)]
            pending += [(start, begin), (end, stop)]
    return firsts


def _longest_repeat(sequence: np.ndarray) -> tuple[int, int, int]:
    """The longest run of elements that equal those one period on: its length, its start and the period."""
    best = (0, 0, 0)
    for period in range(2, min(len(sequence) // 2, _LONGEST_PERIOD) + 1):
        if len(sequence) - period <= best[0]:
            break
        breaks = np.flatnonzero(np.concatenate([[True], sequence[period:] != sequence[:-period], [True]]))
        longest = int(np.diff(breaks).argmax())
        if (length := int(breaks[longest + 1] - breaks[longest]) - 1) >= period and length > best[0]:
            best = (length, int(breaks[longest]), period)
    return best
