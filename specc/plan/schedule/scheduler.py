"""Turning the splits into a program: each node, with the changes of layout and of stage that it needs first."""

import itertools
from collections.abc import Mapping, Sequence
from functools import reduce

from specc.errors import SpeccError
from specc.ir.collectives import Collective
from specc.ir.graph import Graph, Node, Value
from specc.ir.phases import Phase
from specc.layout.cut import factors
from specc.layout.layout import Layout
from specc.plan.pipeline.stages import predecessors
from specc.plan.propagate.shardings import Shardings
from specc.plan.reshard.planner import Resharder
from specc.plan.schedule.actions import Action, Compute, Reshard, ShardedValue, StageSend


def schedule(
    graph: Graph,
    shardings: Shardings,
    stages: Mapping[Node, tuple[int, ...]],
    phases: Mapping[Node, Phase],
    resharder: Resharder,
) -> tuple[list[Action], dict[Value, Layout], list[ShardedValue]]:
    """The actions, and the layouts of the inputs and outputs."""
    scheduler = _Scheduler(graph, shardings, resharder)
    used = sorted({stage for own in stages.values() for stage in own}) or [0]
    outputs: dict[Value, ShardedValue] = {}
    order = _lookups_first(graph, shardings)
    if phases:
        return scheduler.actions, scheduler.inputs, _training(scheduler, order, stages, phases, used)
    for stage in used:
        for node in order:
            if stage in stages[node]:
                scheduler.compute(node, stage)
        for value in graph.outputs:
            producer = value.producer()
            if stage == (stages[producer][-1] if producer else used[-1]):
                outputs[value] = scheduler.output(value, stage)
    return scheduler.actions, scheduler.inputs, [outputs[value] for value in graph.outputs]


def _training(
    scheduler: "_Scheduler",
    order: Sequence[Node],
    stages: Mapping[Node, tuple[int, ...]],
    phases: Mapping[Node, Phase],
    used: Sequence[int],
) -> list[ShardedValue]:
    """Forwards through the stages, then back, and then all update together. Each stage gives the outputs it has."""
    for scheduler.phase, turns in ((Phase.FORWARD, used), (Phase.BACKWARD, used[::-1])):
        for stage, node in itertools.product(turns, [node for node in order if phases[node] is scheduler.phase]):
            if stage in stages[node]:
                scheduler.compute(node, stage)
    scheduler.phase = Phase.UPDATE
    for node in (node for node in order if phases[node] is Phase.UPDATE):
        for stage in stages[node]:
            scheduler.compute(node, stage)
    places = ((value, stage) for value in scheduler.graph.outputs for stage in stages.get(value.producer(), used[-1:]))  # type: ignore[arg-type]
    return list(itertools.starmap(scheduler.output, places))


def _lookups_first(graph: Graph, shardings: Shardings) -> list[Node]:
    """The lookups in split tables that wait for no other sum go first, so that their sums can share a bucket."""
    late: set[Node] = set()  # behind a sum
    lookups: list[Node] = []
    for node in graph.nodes if any(rule.lookup is not None for rule in shardings.rules.values()) else ():
        rule = shardings.rules[node]
        if not late.isdisjoint(predecessors(node, graph)):
            late.add(node)
        elif rule.is_shared(shardings.assignments[node]):
            late.add(node)
            lookups += [node] if rule.lookup is not None else []
    if len(lookups) < 2:
        return graph.nodes
    early = set(lookups)
    for node, operands in shardings.carried.items():
        waits = (it for it in predecessors(node, graph) if it in late)
        if set(waits) <= early.intersection(node.input(index).producer() for index in operands):
            early.add(node)
    for node in reversed(graph.nodes):
        early.update(predecessors(node, graph) if node in early else ())
    return sorted(graph.nodes, key=lambda node: node not in early)


class _Scheduler:
    def __init__(self, graph: Graph, shardings: Shardings, resharder: Resharder) -> None:
        self.graph, self.shardings, self.resharder = graph, shardings, resharder
        self.inputs = {value: shardings.made(value) for value in graph.inputs}
        self.actions: list[Action] = []
        self.phase = Phase.FORWARD
        self.held: dict[Value, dict[int, list[Layout]]] = {}  # by stage; a value is resharded once for all its readers

    def compute(self, node: Node, stage: int) -> None:
        if stage:
            self.bring_lengths(node.operands, stage, node)
        shardings = self.shardings
        operands = [
            self.fetch(value, shardings.needed(node, index), stage, node) if value else None
            for index, value in enumerate(node.reads)
        ]
        results = [ShardedValue(value, shardings.made(value), stage) if value else None for value in node.writes]
        rule, assignment = shardings.rules[node], shardings.assignments[node]
        self.actions.append(Compute(node, rule, assignment, stage, tuple(operands), tuple(results), self.phase))
        for held in filter(None, results):
            self.hold(held)

    def hold(self, held: ShardedValue) -> None:
        value, layout, stage = held
        self.held.setdefault(value, {})[stage] = [layout]
        if (pinned := self.shardings.pinned(value)) and pinned != layout:
            self.reshard(held, pinned, None)
            self.held[value][stage] = [pinned] if layout.partial else [pinned, layout]

    def fetch(self, value: Value, layout: Layout, stage: int, reader: Node | None) -> ShardedValue:
        if value.constant and self.shardings.is_free(value):
            return ShardedValue(value, layout, stage)  # sliced while compiling
        if stage not in self.held.get(value, ()):
            self.bring(value, stage, reader)
        available = self.held[value][stage]
        if layout not in available and len(wanted := self.shardings.wanted(value)) > 1:
            # If one reader's layout has every other's inside it, getting that first makes the rest free.
            widest = reduce(Layout.common, wanted)
            if widest in wanted and widest != layout and widest not in available and reader:
                self.fetch(value, widest, stage, reader)
        if layout not in available:
            source = min(available, key=lambda source: self.resharder.cost(value.dims, source, layout))
            self.reshard(ShardedValue(value, source, stage), layout, reader)
            available.append(layout)
        return ShardedValue(value, layout, stage)

    def reshard(self, source: ShardedValue, layout: Layout, reader: Node | None) -> None:
        route = self.resharder.route(source.value.dims, source.layout, layout)
        self.actions.append(
            Reshard(
                source,
                source._replace(layout=layout),
                route,
                reader,
                self.shardings.partial_dtype(source.value),
                phase=self.phase,
            )
        )

    def bring(self, value: Value, stage: int, reader: Node | None) -> None:
        if value.producer() is None:
            self.hold(ShardedValue(value, self.shardings.made(value), stage))
            return
        if value not in self.held or not value.dtype:
            cause = "only tensors can go to another stage" if value in self.held else "it is made by a later stage"
            raise SpeccError(f'stage {stage} needs "{value.name}", but {cause}', "cut the model somewhere else")
        self.resharder.require(Collective.SEND)
        sender = min(self.held[value], key=lambda other: (abs(other - stage), other))
        layout = self.settled(value, sender)
        if any(
            atom.kind == "opaque" for atom in value.symbols
        ):  # a rank with an empty piece would not learn its length
            layout = Layout.of(value.rank, ((dim, cut) for dim, cut in layout.placed() if cut.size >= cut.pieces))
        source = self.fetch(value, layout, sender, None)
        self.actions.append(StageSend(source, source._replace(stage=stage), reader, self.phase))
        self.held[value][stage] = [source.layout]

    def bring_lengths(self, values: Sequence[Value], stage: int, reader: Node | None) -> None:
        """A length that only running tells must be read from a tensor in this stage."""
        present = {length for value in values if not value.is_fixed for length in value.dims}
        for atom in dict.fromkeys(atom for value in values for atom in value.symbols if atom.kind == "opaque"):
            origin, dim = self.graph.origins[atom]
            if origin.dims[dim] not in present and stage not in self.held.get(origin, ()):
                self.bring(origin, stage, reader)

    def settled(self, value: Value, stage: int) -> Layout:
        """A layout of the value that is not partial, and costs nothing if there is such a one."""
        available = self.held.get(value, {}).get(stage) or [self.shardings.pinned(value) or self.shardings.made(value)]
        return next((layout for layout in available if not layout.partial), available[0].resolved)

    def output(self, value: Value, stage: int) -> ShardedValue:
        if stage and value.producer() is None:
            self.bring_lengths([value], stage, None)
        layout = self.settled(value, stage)
        # A manifest can leave only one factor of a dimension without a size.
        dims = tuple(
            cuts if sum(not isinstance(factor.size, int) for factor in factors(cuts, length)) < 2 else ()
            for cuts, length in zip(layout.dims, value.dims, strict=True)
        )
        if dims != layout.dims and value in self.shardings.pins:
            message = f'the output "{value.name}" cannot have two symbolic factors in one dimension'
            raise SpeccError(message, "bind one with --dim", place=self.shardings.pins[value].place)
        return self.fetch(value, Layout(dims), stage, None)
