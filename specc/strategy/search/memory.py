"""The rows of the integer program that bound each stage's weights plus its live activations."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from specc.cost.work import WorkCounter
from specc.layout.layout import Layout
from specc.rules import Rules, partial_dtype
from specc.strategy.search.groups import EdgeGroup, GroupSlot
from specc.strategy.search.integer_program import TOLERANCE, Event, IntegerProgram, Solution
from specc.strategy.search.usage import Moment, Usage

Layouts = dict[Layout, Event]  # the layouts that a tensor may have, and when it has each
_Part = tuple[EdgeGroup, Layouts, float]  # so many tensors
_Row = dict[int, float]


class Memory:
    """Collects how each edge is held while the program is built. Sizes count in units of `unit` bytes."""

    def __init__(self, program: IntegerProgram, usage: Usage, rules: Rules, counter: WorkCounter, unit: float) -> None:
        self.program, self.usage, self.rules, self.counter, self.unit = program, usage, rules, counter, unit
        self.peak = program.column(math.inf)
        self.stored: list[tuple[EdgeGroup, Layouts]] = []  # weights
        self.made: dict[EdgeGroup, Layouts] = {}  # activations
        self.copies: dict[tuple[EdgeGroup, GroupSlot], list[_Part]] = {}  # what a change of layout makes for a reader
        self._rows: list[tuple[_Row, _Row]] = []

    def bound(self, wanted: Callable[[GroupSlot], Layouts]) -> None:
        for stage, moments in enumerate(self.usage.moments):
            weights = self._row([(edge, layouts, self.usage.values[edge][stage]) for edge, layouts in self.stored])
            total = self.program.column(math.inf)
            self.program.at_most(weights, total)
            for parts in (parts for moment in moments for parts in self._live(moment, wanted)):
                self.program.at_most({**(live := self._row(parts)), total: 1}, self.peak)
                self._rows.append((weights, live))

    def _live(self, moment: Moment, wanted: Callable[[GroupSlot], Layouts]) -> Iterator[list[_Part]]:
        """What is live as each operand changes its layout in turn, and then as the node runs."""
        others: list[_Part] = [(edge, self.made[edge], count) for edge, count in moment.others]
        ending = {slot: edge for slot, edge, is_last in moment.operands if is_last}
        for slot, edge, is_last in moment.operands:
            port = GroupSlot(moment.group, slot)
            copies = self.copies.get((edge, port), [])
            if copies and is_last:
                yield [*others, *((each, self.made[each], 1) for each in ending.values()), *copies]
            others += [(edge, wanted(port), 1)] if ending.pop(slot, None) else copies
        yield [*others, *((edge, self.made[edge], 1) for edge in moment.results)]

    def _row(self, parts: list[_Part]) -> _Row:
        row: _Row = defaultdict(float)
        for edge, layouts, count in parts:
            for layout, event in layouts.items() if count else ():
                dtype = partial_dtype(self.rules, edge.value) if layout.partial else edge.value.dtype
                size = self.counter.bytes(edge.value, layout, dtype=dtype) * count / self.unit
                for column in event:
                    row[column] += size
        return row

    def tighten(self, solution: Solution, excess: float) -> None:
        """Asks for that many bytes less than the solution takes."""
        columns = np.asarray(solution.columns)
        used = max((sum(columns[list(row)] @ list(row.values()) for row in both) for both in self._rows), default=1)
        self.program.limit(self.peak, max(used - excess / self.unit - TOLERANCE, 0))
