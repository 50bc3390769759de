"""A plan's program: one list of actions for all ranks. Each rank does those of its stage, in order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from specc.ir.collectives import Collective
from specc.ir.graph import Node, Value
from specc.ir.phases import Phase
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, count_of
from specc.layout.size import Shape
from specc.plan.reshard.exchange import Moved, Redistribution
from specc.plan.reshard.steps import RankArray, ReshardStep, Route, held_elements, in_stage
from specc.rules.rule import Exchange, Rule
from specc.source.constant import bits_of


class ShardedValue(NamedTuple):
    """A value as the ranks of one stage hold it."""

    value: Value
    layout: Layout
    stage: int


class Communication(NamedTuple):
    """One collective, or one Send and its Recv, as costs and reports see it."""

    step: ReshardStep
    value: Value  # for a halo or statistics, the node's first operand or result
    shape: Shape
    dtype: int
    stage: int  # of the ranks that receive
    node: Node | None  # that needs it
    joins: bool = False  # it travels in the same AllReduce as the one before

    def received(self, stages: Axis, devices: int, lengths: Mapping[str, int] | None = None) -> RankArray:
        """The bytes that each rank receives."""
        if self.step.op == Collective.RECV:
            elements = held_elements(self.step.target, self.shape, devices, lengths)
        else:
            elements = self.step.received(self.shape, devices, lengths)
        return elements * in_stage(stages, self.stage, devices) * (bits_of(self.dtype) / 8)


@dataclass(frozen=True, slots=True)
class Compute:
    """The action of running a node on a stage, with its operands and results in their layouts."""

    node: Node
    rule: Rule
    assignment: Layout
    stage: int
    operands: tuple[ShardedValue | None, ...]
    results: tuple[ShardedValue | None, ...]
    phase: Phase = Phase.FORWARD

    def communications(self) -> Iterator[Communication]:
        if not self.rule.has_windows and not self.rule.exchanges:
            return
        for shape, dtype, step in inner_steps(self.node, self.rule, self.assignment):
            value = self.node.input() if step.transfer else self.node.results[0]
            yield Communication(step, value, shape, dtype, self.stage, self.node)


@dataclass(frozen=True, slots=True)
class _Move:
    """An action that gives a value another layout or another stage."""

    source: ShardedValue
    target: ShardedValue

    @property
    def operands(self) -> tuple[ShardedValue]:
        return (self.source,)

    @property
    def results(self) -> tuple[ShardedValue]:
        return (self.target,)


@dataclass(frozen=True, slots=True)
class Reshard(_Move):
    """The action of changing a value's layout within one stage."""

    route: Route
    reader: Node | None
    partial_dtype: int
    joins: bool = False  # the bucket of the action before it
    phase: Phase = Phase.FORWARD

    def dtype(self, layout: Layout) -> int:
        return self.partial_dtype if layout.partial else self.source.value.dtype

    def communications(self) -> Iterator[Communication]:
        value = self.source.value
        for step in self.route:
            if not step.is_local:
                yield Communication(
                    step, value, value.dims, self.dtype(step.source), self.source.stage, self.reader, self.joins
                )


@dataclass(frozen=True, slots=True)
class StageSend(_Move):
    """The action in which each rank sends its part of a value to the rank in the same place of another stage."""

    reader: Node | None
    phase: Phase = Phase.FORWARD

    def communications(self) -> Iterator[Communication]:
        value, layout, stage = self.target
        yield Communication(
            ReshardStep(Collective.RECV, layout, layout), value, value.dims, value.dtype, stage, self.reader
        )


Action = Compute | Reshard | StageSend


def inner_steps(node: Node, rule: Rule, assignment: Layout) -> Iterator[tuple[Shape, int, ReshardStep]]:
    """What a node itself communicates, each with the shape and type of the tensor: its halo, then its statistics."""
    if (transfer := halo(rule, assignment)) and not transfer.is_local:
        yield (
            transfer.shape,
            node.input().dtype,
            ReshardStep(Collective.ALL_TO_ALL_V, transfer.source, transfer.source, transfer),
        )
    for exchange in rule.exchanges:
        if found := exchange_step(rule, exchange, assignment):
            yield found[0], exchange.dtype, found[1]


def halo(rule: Rule, assignment: Layout) -> Redistribution | None:
    """What brings each rank the stretch of the first operand that its windows cover."""
    if not rule.has_windows or not any(
        it.window and cuts for it, cuts in zip(rule.loops, assignment.dims, strict=True)
    ):
        return None
    image = rule.operands[0]
    assert image is not None
    source, moved = rule.layout(image, assignment), []
    for dim, (loops, length) in enumerate(zip(image.dims, image.shape, strict=True)):
        if loops and (loop := rule.loops[loops[0]]).window and (cuts := assignment.dims[loops[0]]):
            assert isinstance(length, int) and isinstance(loop.size, int)
            moved.append(
                Moved(dim, length, rule.axes(assignment, loops), source.dims[dim], cuts, loop.window, loop.size)
            )
    return Redistribution(image.shape, source, tuple(moved))


def exchange_step(rule: Rule, exchange: Exchange, assignment: Layout) -> tuple[Shape, ReshardStep] | None:
    """The shape of the combined statistics, and the collective that gives them."""
    if not (axes := rule.exchange_axes(exchange, assignment)):
        return None
    shape, layout, how = exchange.tensor.shape, rule.layout(exchange.tensor, assignment), exchange.combine
    if isinstance(how, str):
        return shape, ReshardStep(Collective.ALL_REDUCE, layout.pending(how, axes), layout)
    shape = (*shape[:how], shape[how] * count_of(axes), *shape[how + 1 :])
    return shape, ReshardStep(
        Collective.ALL_GATHER, Layout((*layout.dims[:how], blocks(shape[how], axes), *layout.dims[how + 1 :])), layout
    )
