"""The cost model's times for a plan's parts, remembered because layers repeat."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from specc.cost.hardware import Hardware
from specc.cost.lengths import assumed_lengths, generating
from specc.cost.work import WorkCounter, copying
from specc.decoder.caches import decoder_of
from specc.ir.collectives import Collective
from specc.ir.graph import Node, Value
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, count_of
from specc.layout.size import Shape
from specc.plan.plan import Plan
from specc.plan.reshard.planner import Resharder
from specc.plan.reshard.steps import RankArray, ReshardStep, held_elements, in_stage
from specc.plan.schedule.actions import Action, Communication, Compute, Reshard, ShardedValue, StageSend, inner_steps
from specc.rules.rule import Rule
from specc.source.constant import bits_of
from specc.spec.training import carried, read_training


class CostModel:
    """Predicts the time of a plan's actions.

    Each time is in seconds, and is that of the busiest rank unless a rank is given.

    With `calls`, each a share and the lengths of such a call, a time is their mean. Sizes are still at `lengths`.
    """

    def __init__(
        self,
        hardware: Hardware,
        resharder: Resharder,
        lengths: Mapping[str, int] | None = None,
        calls: Sequence[tuple[float, Mapping[str, int]]] = (),
    ) -> None:
        self.hardware, self.resharder, self.devices = hardware, resharder, resharder.devices
        self.counter = WorkCounter(lengths)
        self._calls = [(share, WorkCounter(own)) for share, own in calls] or [(1, self.counter)]
        self._known: dict[Hashable, float] = {}

    def mean(self, measure: Callable[[WorkCounter], float]) -> float:
        return sum(share * measure(counter) for share, counter in self._calls)

    def compute(self, node: Node, rule: Rule, assignment: Layout, rank: int = 0) -> float:
        key = (rule, assignment, rank, node.results[0].from_weights)
        if key not in self._known:
            seconds = self.hardware.compute_seconds
            self._known[key] = self.mean(lambda counter: seconds(counter.work(node, rule, assignment, rank)))
        return self._known[key]

    def exchanges(self, node: Node, rule: Rule, assignment: Layout) -> float:
        """The node's own halo and statistics."""
        return sum(self.step(step, shape, dtype) for shape, dtype, step in inner_steps(node, rule, assignment))

    def step(self, step: ReshardStep, shape: Shape, dtype: int) -> float:
        key = (step.op, step.source, step.target, step.transfer, shape, dtype)
        if key not in self._known:
            self._known[key] = self.mean(partial(self._step, step, shape, bits_of(dtype) / 8))
        return self._known[key]

    def _step(self, step: ReshardStep, shape: Shape, width: float, counter: WorkCounter) -> float:
        if step.is_local:
            return self.hardware.compute_seconds(copying(counter.elements(step.target, shape) * width))
        received, axes = float(step.received(shape, self.devices, counter.lengths).max()) * width, step.axes
        return self.hardware.transfer_seconds(step.op, count_of(axes), received, self.hardware.link(axes, self.devices))

    def start(self, step: ReshardStep) -> float:
        """What a collective takes even with nothing to move. A bucket pays it once."""
        return self.hardware.transfer_seconds(
            step.op, count_of(step.axes), 0, self.hardware.link(step.axes, self.devices)
        )

    def reshard(self, value: Value, source: Layout, target: Layout, partial_dtype: int) -> float:
        route = self.resharder.route(value.dims, source, target)
        return sum(self.step(step, value.dims, partial_dtype if step.source.partial else value.dtype) for step in route)

    def stage_send(self, value: Value, layout: Layout, stages: Axis) -> float:
        link = self.hardware.link([stages], self.devices)
        return self.hardware.transfer_seconds(Collective.RECV, 2, self.moved_bytes(value, layout), link)

    def moved_bytes(self, value: Value, layout: Layout) -> float:
        return self.mean(lambda counter: counter.bytes(value, layout))


class Span(NamedTuple):
    """A stretch of a stage's time: a transfer, or else the rest of an action. A Recv also occupies its sender."""

    action: Action
    communication: Communication | None
    stage: int
    start: float
    seconds: float


class Lifetime(NamedTuple):
    """`first` and `last` are positions among the plan's actions, and `size` is that of the longest piece."""

    held: ShardedValue
    first: int
    last: int
    size: float


@dataclass(frozen=True, eq=False)
class PlanCost:
    """The predicted cost of one call of a plan. Times are in seconds, and sizes in bytes."""

    plan: Plan
    cost_model: CostModel
    given: Mapping[str, int] = field(default_factory=dict)  # the lengths that the cost model's others follow from

    @cached_property
    def timeline(self) -> list[Span]:
        """In the order of the program. Its transfers are `plan.communications`, in order."""
        now, spans = [self.cost_model.hardware.segment_seconds] * self.plan.stage_axis.size, []
        for action in self.plan.actions:
            stage = _stage(action)
            if isinstance(action, StageSend):
                now[stage] = max(now[stage], now[action.source.stage])
            for communication, seconds in self._parts(action):
                spans.append(Span(action, communication, stage, now[stage], seconds))
                now[stage] += seconds
            if isinstance(action, StageSend):
                now[action.source.stage] = now[stage]
        return spans

    def _parts(self, action: Action) -> Iterator[tuple[Communication | None, float]]:
        cost_model, transfers = self.cost_model, 0.0
        for each in action.communications():
            if isinstance(action, StageSend):
                seconds = cost_model.stage_send(each.value, action.source.layout, self.plan.stage_axis)
            else:
                seconds = cost_model.step(each.step, each.shape, each.dtype)
                seconds -= cost_model.start(each.step) if each.joins else 0
            transfers += seconds
            yield each, seconds
        if isinstance(action, Compute):
            yield None, cost_model.compute(action.node, action.rule, action.assignment)
        elif isinstance(action, Reshard) and not action.joins:
            value = action.source.value
            if (
                rest := sum(cost_model.step(step, value.dims, action.dtype(step.source)) for step in action.route)
                - transfers
            ) > 0:
                yield None, rest

    @property
    def latency(self) -> float:
        """From the inputs to the last output."""
        return max(
            (span.start + span.seconds for span in self.timeline), default=self.cost_model.hardware.segment_seconds
        )

    @cached_property
    def period(self) -> float:
        """The time of the busiest stage: a full pipeline finishes a call this often."""
        return float((self.compute + self.transfers).max())

    @cached_property
    def compute(self) -> RankArray:
        """Each rank's time in its segments."""
        alike = [self.cost_model.hardware.segment_seconds] * self.plan.stage_axis.size
        total = np.zeros(self.plan.mesh.devices)
        uneven = set(filter(_is_uneven, set(self.plan.shardings.assignments.values())))
        for action, communication, stage, _, seconds in self.timeline:
            if communication is None and isinstance(action, Compute) and action.assignment in uneven:
                each = [
                    self.cost_model.compute(action.node, action.rule, action.assignment, r) for r in range(len(total))
                ]
                total += self._in_stage(stage) * each
            elif communication is None:
                alike[stage] += seconds
        return total + self._by_stage(alike)

    @cached_property
    def transfers(self) -> RankArray:
        """Each rank's time in collectives, Send and Recv, without waiting."""
        total = [0.0] * self.plan.stage_axis.size
        for action, communication, stage, _, seconds in self.timeline:
            total[stage] += seconds if communication else 0
            if isinstance(action, StageSend):
                total[action.source.stage] += seconds
        return self._by_stage(total)

    @cached_property
    def weights(self) -> RankArray:
        """What each rank keeps between calls. In a training step, that includes parameters and optimiser state."""
        return self.plan.weight_bytes() + self._held_bytes(
            held for held in self._state if held.value.producer() is None
        )

    @cached_property
    def _state(self) -> set[ShardedValue]:
        """The inputs of a training step's state, and the outputs that replace them."""
        if (step := read_training(self.plan.graph.source)) is None:
            return set()
        inputs, outputs, layouts = carried(step).keys(), set(carried(step).values()), self.plan.inputs
        fed = {held for held in self.plan.holdings() if held.value.name in inputs}
        replacing = {held for held in self.plan.outputs if held.value.name in outputs}
        return {held for held in fed if held.layout == layouts[held.value]} | replacing

    @cached_property
    def cache(self) -> RankArray:
        """What each rank holds of a decoder's KV cache when the call ends. It is a part of the activations."""
        presents = set(decoder_of(self.plan.graph).caches.values())
        return self._held_bytes(held for held in self.plan.outputs if held.value in presents)

    @cached_property
    def calls(self) -> dict[str, "PlanCost"]:
        """The cost of a decoder's prompt, and of one token after it. Other models have neither."""
        found = zip(("prompt", "token"), generating(self.plan.graph, self.given), strict=False)
        return {name: price(self.plan, self.cost_model.hardware, lengths) for name, (_, lengths) in found}

    @cached_property
    def received(self) -> RankArray:
        """Each rank's traffic."""
        each = (self.plan.received(one, self.cost_model.counter.lengths) for one in self.plan.communications)
        return sum(each, np.zeros(self.plan.mesh.devices))

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        """Of the activations. Inputs live from the start, and outputs to the end."""
        first: dict[ShardedValue, int] = {}
        last: dict[ShardedValue, int] = {}
        for position, action in enumerate(self.plan.actions):
            for held in filter(None, action.results):
                first.setdefault(held, position)
            for held in filter(None, (*action.operands, *action.results)):
                last[held] = position
        last.update((held, len(self.plan.actions)) for held in self.plan.outputs)
        return [
            Lifetime(held, first.get(held, 0), position, self.piece_bytes(held.value, held.layout))
            for held, position in last.items()
            if (not held.value.is_fixed or held in first) and held not in self._state
        ]

    def live_bytes(self, rank: int) -> RankArray:
        """The bytes of the activations that the rank holds during each action."""
        changes, stage = [0.0] * (len(self.plan.actions) + 2), self.plan.stage_axis.coordinate(rank)
        for held, first, last, longest in self.lifetimes:
            if held.stage == stage:
                is_uneven = held.layout in self._uneven
                size = self.piece_bytes(held.value, held.layout, rank) if is_uneven else longest
                changes[first] += size
                changes[last + 1] -= size
        return np.cumsum(changes)

    def piece_bytes(self, value: Value, layout: Layout, rank: int = 0) -> float:
        """Returns what the rank holds of a value, which may be in a wider type while it is partial."""
        dtype = self.plan.shardings.partial_dtype(value) if layout.partial else value.dtype
        return self.cost_model.counter.bytes(value, layout, rank, dtype)

    @cached_property
    def _uneven(self) -> set[Layout]:
        """The activations' layouts whose pieces differ in length."""
        return set(filter(_is_uneven, {lifetime.held.layout for lifetime in self.lifetimes}))

    @cached_property
    def activations(self) -> RankArray:
        """The most that each rank has live at once. It is worked out once for ranks whose pieces are alike."""
        uneven = {(held.layout, held.value.dims) for held, _, _, _ in self.lifetimes if held.layout in self._uneven}
        kinds = [
            (self.plan.stage_axis.coordinate(rank), *(self.cost_model.counter.elements(*it, rank) for it in uneven))
            for rank in range(self.plan.mesh.devices)
        ]
        ranks = {kind: rank for rank, kind in enumerate(kinds)}
        peaks = {kind: self.live_bytes(rank).max() for kind, rank in ranks.items()}
        return np.array([peaks[kind] for kind in kinds])

    @property
    def memory(self) -> RankArray:
        return self.weights + self.activations

    def _held_bytes(self, tensors: Iterable[ShardedValue]) -> RankArray:
        devices, lengths = self.plan.mesh.devices, self.cost_model.counter.lengths
        total = np.zeros(devices)
        for value, layout, stage in tensors:
            elements = held_elements(layout, value.dims, devices, lengths) * self._in_stage(stage)
            total += elements * bits_of(value.dtype) / 8
        return total

    def _in_stage(self, stage: int) -> RankArray:
        return in_stage(self.plan.stage_axis, stage, self.plan.mesh.devices)

    def _by_stage(self, amounts: list[float]) -> RankArray:
        return np.array([amounts[self.plan.stage_axis.coordinate(rank)] for rank in range(self.plan.mesh.devices)])


def price(plan: Plan, hardware: Hardware | None = None, lengths: Mapping[str, int] | None = None) -> PlanCost:
    """Prices a plan, by default on its own hardware. Lengths that are not given follow from the graph, or are 64."""
    resharder = Resharder(plan.mesh.devices, plan.collectives)
    completed = assumed_lengths(plan.graph, lengths) if lengths else plan.assumed
    return PlanCost(plan, CostModel(hardware or plan.hardware, resharder, completed), lengths or {})


def _stage(action: Action) -> int:
    return action.stage if isinstance(action, Compute) else action.target.stage


def _is_uneven(layout: Layout) -> bool:
    return any(not cut.is_even for cuts in layout.dims for cut in cuts)
