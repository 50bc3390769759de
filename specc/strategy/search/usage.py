"""How often each group and edge occurs in each pipeline stage, and what is live when memory may peak."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.ir.graph import Node, Value, producers
from specc.strategy.search.groups import EdgeGroup, NodeGroup, NodeGroups

PerStage = NDArray[np.float64]


class Moment(NamedTuple):
    """A point of the program at which memory may peak: one node as it runs."""

    group: NodeGroup
    operands: list[tuple[int, EdgeGroup, bool]]  # each with its slot, and whether it is an activation that ends here
    results: list[EdgeGroup]
    others: list[tuple[EdgeGroup, int]]  # all else that is live, with the number of such values


class Usage:
    """Counts the groups and edges of each stage, and finds the moments of most memory."""

    def __init__(self, groups: NodeGroups, stages: Mapping[Node, tuple[int, ...]], count: int) -> None:
        self.groups, self.stages, self.count = groups, stages, count
        self.nodes: dict[NodeGroup, PerStage] = defaultdict(lambda: np.zeros(count))
        self.values: dict[EdgeGroup, PerStage] = defaultdict(
            lambda: np.zeros(count)
        )  # where they are read, or given out
        self.sent: dict[EdgeGroup, PerStage] = defaultdict(lambda: np.zeros(count))
        self.received: dict[EdgeGroup, PerStage] = defaultdict(lambda: np.zeros(count))
        for node, own in stages.items():
            for stage in own:
                self.nodes[groups.of[node]][stage] += 1
        for value, edge in groups.edges.items():
            holders = [stage for node in producers([value]) for stage in stages[node]]
            for stage in sorted({stage for use in value.uses() for stage in stages[use.node]} or holders[-1:]):
                self.values[edge][stage] += 1
                if holders and stage not in holders:
                    self.sent[edge][holders[-1]] += 1
                    self.received[edge][stage] += 1
                    holders.append(stage)

    @cached_property
    def most_bytes(self) -> float:
        """More than any rank needs: every value whole, with a copy for each reader."""
        return float(sum(w.value.nbytes * counts.max() * (len(w.readers) + 2) for w, counts in self.values.items()))

    @cached_property
    def moments(self) -> list[list[Moment]]:
        """For each stage, and each group in it, the node at which most is live."""
        nodes: list[list[Node]] = [[] for _ in range(self.count)]
        for node in self.groups.graph.nodes:
            for stage in self.stages[node]:
                nodes[stage].append(node)
        return [list(self._moments(own, stage)) for stage, own in enumerate(nodes)]

    def _moments(self, nodes: list[Node], stage: int) -> Iterator[Moment]:
        edges, (born, last) = self.groups.edges, self._lives(nodes, stage)
        changes: list[list[tuple[EdgeGroup, int]]] = [[] for _ in range(len(nodes) + 2)]
        for value in born:
            changes[born[value]].append((edges[value], 1))
            changes[last[value] + 1].append((edges[value], -1))
        sizes = {edge: edge.value.nbytes for edge in {edges[value] for value in born}}
        totals = np.cumsum([sum(sizes[edge] * change for edge, change in step) for step in changes])
        fullest = {self.groups.of[nodes[at]]: at for at in np.argsort(totals[: len(nodes)], kind="stable")}
        live: Counter[EdgeGroup] = Counter()
        for position, node in enumerate(nodes):
            for edge, change in changes[position]:
                live[edge] += change
            if fullest[group := self.groups.of[node]] == position:
                read = {value: slot for slot, value in enumerate(node.reads) if value in edges}
                operands = [(slot, edges[value], last.get(value) == position) for value, slot in read.items() if value]
                results = [edges[value] for value in node.results if value in born]
                others = live - Counter([*results, *(edge for _, edge, is_last in operands if is_last)])
                yield Moment(group, operands, results, list(others.items()))

    def _lives(self, nodes: list[Node], stage: int) -> tuple[dict[Value, int], dict[Value, int]]:
        """Where each activation first and last occurs among the stage's nodes."""
        born: dict[Value, int] = {}
        last: dict[Value, int] = {}
        for position, node in enumerate(nodes):
            for value in (*node.operands, *node.results):
                if not value.is_fixed:
                    born.setdefault(value, position if value.producer() else 0)
                    last[value] = position
        for value in born:
            is_sent = value.producer() and any(self.stages[use.node][-1] > stage for use in value.uses())
            if self.groups.edges[value].is_output or (is_sent and self.stages[value.producer()][-1] <= stage):  # type: ignore[index]
                last[value] = len(nodes)
        return born, last
