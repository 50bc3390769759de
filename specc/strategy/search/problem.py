"""The layouts on one mesh as an integer program: a choice for each leader, and a cost for each edge."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from specc.ir.graph import Node, Value
from specc.layout.layout import Layout
from specc.layout.mesh import Axis
from specc.spec.match.layouts import ValueConstraint
from specc.strategy.search.changes import Changes, spread
from specc.strategy.search.groups import EdgeGroup, GroupSlot, NodeGroup
from specc.strategy.search.integer_program import Event, IntegerProgram, Solution
from specc.strategy.search.memory import Layouts, Memory
from specc.strategy.search.options import Options
from specc.strategy.search.usage import PerStage, Usage


class Goal(NamedTuple):
    """What a mesh's integer program must achieve: the memory to fit in, and the time to beat."""

    is_pipelined: bool  # the busiest stage counts, and not the sum
    memory: float | None  # the limit; `None` asks for the least
    to_beat: float = math.inf  # in seconds. What cannot be part of a cheaper plan is left out.


class Decision(NamedTuple):
    """How each node is split, and how each weight and input is stored."""

    assignments: dict[Node, Layout]
    stored: dict[Value, Layout]  # the weights that are kept in smaller pieces than they are used in


class Problem:
    """Builds the integer program of one mesh, and reads a decision from its solution."""

    def __init__(self, options: Options, usage: Usage, stage_axis: Axis, goal: Goal) -> None:
        self.options, self.usage, self.stage_axis, self.goal = options, usage, stage_axis, goal
        self.groups, self.cost_model = options.groups, options.cost_model
        self.changes = Changes(options.cost_model, options.groups.rules)
        clocks, seconds = usage.count if goal.is_pipelined else 1, self._compute_seconds()
        least = float(sum(own.sum(axis=1).min() for own in seconds.values()))
        # What a better plan can spend beyond the least compute.
        self.slack = goal.to_beat * clocks - least if least < math.inf else -1
        self.program = IntegerProgram(clocks, unit=(least if 0 < least < math.inf else 1e-6) / clocks)
        self.memory = Memory(
            self.program, usage, self.groups.rules, self.cost_model.counter, goal.memory or usage.most_bytes or 1
        )
        self._is_tight = goal.memory is None or usage.most_bytes > goal.memory
        self._joints: dict[Hashable, list[Event]] = {}
        self._gathered: dict[int, tuple[EdgeGroup, Layout]] = {}
        if self.slack >= 0:
            self._choices = self._choose(seconds)
            for edge in dict.fromkeys(self.groups.edges.values()):
                self._connect(edge)
            if self._is_tight:
                self.memory.bound(self._at)
            if goal.memory is None:
                self.program.minimise(self.memory.peak)
            else:
                self.program.limit(self.memory.peak, 1)

    def decision(self, solution: Solution) -> Decision:
        columns, groups = np.asarray(solution.columns), self.groups
        taken = {leader: int(columns[list(own)].argmax()) for leader, own in self._choices.items()}
        stored = dict(found for column, found in self._gathered.items() if columns[column] > 0.5)
        return Decision(
            {node: self.options.assignments[group][taken[group.leader]] for node, group in groups.of.items()},
            {value: stored[edge] for value, edge in groups.edges.items() if edge in stored},
        )

    def _times(self, counts: PerStage) -> PerStage:
        return counts if self.goal.is_pipelined else counts.sum(keepdims=True)

    def _compute_seconds(self) -> dict[NodeGroup, np.ndarray]:
        """For each leader, option and stage, the time of its nodes and their followers."""
        seconds: dict[NodeGroup, np.ndarray] = {}
        for group, own in self.options.assignments.items():
            once, times = (
                np.array([self.changes.node(group, each) for each in own]),
                self._times(self.usage.nodes[group]),
            )
            seconds[group.leader] = seconds.get(group.leader, 0) + np.where(times, once[:, None], 0) * times
        return seconds

    def _choose(self, seconds: dict[NodeGroup, np.ndarray]) -> dict[NodeGroup, Event]:
        choices, kept = {}, {}
        for leader, own in seconds.items():
            totals = own.sum(axis=1)
            kept[leader] = np.flatnonzero((totals < math.inf) & (totals <= totals.min() + self.slack)).tolist()
            choices[leader] = self.program.choice(len(kept[leader]))
            for column, each in zip(choices[leader], own[kept[leader]], strict=True):
                self.program.charge((column,), each, 1)
        self.options.keep(kept)
        return choices

    def _at(self, port: GroupSlot) -> Layouts:
        columns = self._choices[port.group.leader]
        return _grouped(zip(self.options.layouts(port), ((column,) for column in columns), strict=True))

    def _connect(self, edge: EdgeGroup) -> None:
        pin = self.groups.constraints.pins.get(edge.value)
        if pin is None and edge.value.constant:
            self._store(edge)
            return
        source = self._pinned(edge, pin) if pin else self._at(edge.source) if edge.source else self._fed(edge)
        if edge.value.constant:
            self.memory.stored.append((edge, source))
        self.memory.made[edge] = source
        settled = _grouped((layout.resolved, event) for layout, event in source.items())
        self._reshard(edge, source, [settled] if edge.is_output or edge in self.usage.sent else [])
        if edge in self.usage.sent:
            crossings = self._times(self.usage.received[edge] + self.usage.sent[edge] * self.goal.is_pipelined)
            for layout, event in settled.items():
                self.program.charge(event, crossings, self.cost_model.stage_send(edge.value, layout, self.stage_axis))

    def _pinned(self, edge: EdgeGroup, pin: ValueConstraint) -> Layouts:
        if edge.source is None and edge.readers and pin.open and not edge.value.constant:
            return self._fed(edge, pin)
        if edge.source is None:
            return {pin.layout: self.program.choice(1)}
        pinned = []
        for made, event in self._at(edge.source).items():
            layout = pin.layout.extended(made, edge.value.dims, lambda placed: placed[0] in pin.open)
            self._change(edge, event, made, layout)
            pinned.append((layout, event))
        return _grouped(pinned)

    def _fed(self, edge: EdgeGroup, pin: ValueConstraint | None = None) -> Layouts:
        """An input comes in a layout that each reader's is a slice of."""
        readers = [self._at(port) for port in edge.readers]
        if len(readers) == 1 and pin is None:
            return readers[0]
        least = pin.layout if pin else Layout.replicated(edge.value.rank)
        layouts = [each for each in dict.fromkeys([least, *chain(*readers)]) if pin is None or pin.allows(each)]
        columns = self.program.choice(len(layouts))
        for (layout, column), reader in product(list(zip(layouts, columns, strict=True))[1:], readers):
            self.program.implies((column,), _either(event for each, event in reader.items() if each.covers(layout)))
        return {layout: (column,) for layout, column in zip(layouts, columns, strict=True)}

    def _reshard(self, edge: EdgeGroup, source: Layouts, others: Sequence[Layouts]) -> None:
        """A change of layout is paid for once, however many readers want it."""
        wishes: dict[tuple[Layout, Layout], list[Event]] = defaultdict(list)
        for port, reader in [*((port, self._at(port)) for port in edge.readers), *((None, each) for each in others)]:
            joint = self._joint(edge, source, reader)
            for (made, wanted), event in joint.items():
                if made != wanted:
                    wishes[made, wanted].append(event)
            if port and any(made != wanted for made, wanted in joint):
                unchanged = {made: event for (made, wanted), event in joint.items() if made == wanted}
                self.memory.copies[edge, port] = [(edge, reader, 1), (edge, unchanged, -1)]
        for (made, wanted), events in wishes.items():
            self._change(edge, self.program.any_of(events), made, wanted)

    def _joint(self, edge: EdgeGroup, source: Layouts, reader: Layouts) -> dict[tuple[Layout, Layout], Event]:
        """For each pair of layouts that is worth having, the event that both hold."""
        rows, columns, pairs = list(source.values()), list(reader.values()), list(product(source, reader))
        if {*_either(rows)} == {*_either(columns)}:  # one choice decides both
            events = [tuple(each for each in row if each in column) for row, column in product(rows, columns)]
        else:
            count = self.usage.values[edge].sum()
            allowed = [self.changes.least(edge.value, *pair)[0] * count <= self.slack for pair in pairs]
            if (key := (*rows, None, *columns, *allowed)) not in self._joints:
                self._joints[key] = self.program.pairs(rows, columns, allowed)
            events = self._joints[key]
        return {pair: event for pair, event in zip(pairs, events, strict=True) if event}

    def _change(self, edge: EdgeGroup, event: Event, source: Layout, target: Layout) -> None:
        seconds, is_exact = self.changes.least(edge.value, source, target)
        exact = None if is_exact else partial(self.changes.exact, edge.value, source, target)
        self.program.charge(event, self._times(self.usage.values[edge]), seconds, exact)

    def _store(self, edge: EdgeGroup) -> None:
        """A weight is stored in each layout that a reader wants."""
        readers = [self._at(port) for port in edge.readers] if self._is_tight else []
        if len(readers) == 1 and edge.value.rank > 1:
            self._store_or_gather(edge, readers[0])
            return
        events = {each: [own[each] for own in readers if each in own] for each in chain(*readers)}
        self.memory.stored.append((edge, {layout: self.program.any_of(own) for layout, own in events.items()}))

    def _store_or_gather(self, edge: EdgeGroup, reader: Layouts) -> None:
        """Ranks that use the same part of a weight may each keep a piece of it, and gather it when it is needed."""
        times, stored, copies = self._times(self.usage.values[edge]), [], {}
        for layout, event in reader.items():
            pieces = spread(layout, edge.value.dims, self.options.axes)
            seconds = self.changes.exact(edge.value, pieces, layout)
            if pieces == layout or seconds * times.sum() > self.slack:
                stored.append((layout, event))
                continue
            kept, gathered = self.program.column(), self.program.column(is_binary=True)
            self.program.same(event, (kept, gathered))
            self.program.charge((gathered,), times, seconds)
            stored += [(layout, (kept,)), (pieces, (gathered,))]
            copies[layout], self._gathered[gathered] = (gathered,), (edge, pieces)
        self.memory.stored.append((edge, _grouped(stored)))
        self.memory.copies[edge, edge.readers[0]] = [(edge, dict(copies), 1)]


def _either(events: Iterable[Event]) -> Event:
    """The event that one of these happens. They must exclude each other."""
    return tuple(chain(*events))


def _grouped(events: Iterable[tuple[Layout, Event]]) -> Layouts:
    found: Layouts = {}
    for layout, event in events:
        found[layout] = found.get(layout, ()) + event
    return found
