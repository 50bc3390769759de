"""Emitting one rank's share of one node."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
import onnx

from specc.ir.graph import Node, Value
from specc.ir.schema import EXPERTS, SPECC, input_positions
from specc.ir.write_node import write_attributes
from specc.layout.cut import held_indices
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, position
from specc.layout.size import Shape, Size
from specc.lower.body import LocalBody
from specc.lower.builder import PerRank, RankBuilder
from specc.lower.steps import emit_step
from specc.lower.transfer import emit_transfer
from specc.passes.rewrite import is_zeros
from specc.plan.reshard.steps import ReshardStep
from specc.plan.schedule.actions import Compute, ShardedValue, exchange_step, halo
from specc.rules.local import zero_unless
from specc.rules.rule import Rule, widened
from specc.source.constant import numpy_type


class Tensors(Protocol):
    """Where a node finds its operands: in a rank's graph, or in a body."""

    def read(self, held: ShardedValue) -> str | None:
        """`None` for an empty piece."""

    def read_row(self, held: ShardedValue, row: int) -> str: ...

    def dtype(self, held: ShardedValue) -> int: ...


class LocalNode:
    """The `Local` that a rule's `localise` function is given."""

    def __init__(self, emit: RankBuilder, action: Compute, tensors: Tensors) -> None:
        self.emit, self.action, self.tensors = emit, action, tensors
        self.node, self.rule, self.assignment = action.node, action.rule, action.assignment
        self._inputs: dict[int, str] = {}
        self._carried = {at: it.layout.partial for at, it in enumerate(action.operands) if it and it.layout.partial}
        self._is_wide = self.rule.in_float32 and self.rule.is_shared(self.assignment)
        if self._carried:
            self._is_wide |= any(tensors.dtype(it) != it.value.dtype for it in action.operands + action.results if it)

    def run(self, names: Sequence[str]) -> Sequence[str | None]:
        """The results. They may have the `names` that they are to get."""
        is_split = not self.assignment.is_replicated or self.rule.fixed is not None or self.node.op == EXPERTS
        if not is_split and not self._carried:
            return self._as_it_is(names)
        if self.emit.is_empty(self.assignment, self.rule.sizes):
            return [held and self._contributing_nothing(held) for held in self.action.results]
        if transfer := halo(self.rule, self.assignment):
            image = self.action.operands[0]
            assert image is not None
            self._take(0, emit_transfer(self.emit, self.tensors.read(image), transfer, image.value.dtype))
        if axes := self.rule.reduced_axes(self.assignment):
            self._count_once(self.rule.bias_operands, axes)
        for index, axes in list(self._carried.items())[:1]:
            addends = next((group for group in self.rule.linear if index in group), ())
            self._count_once([other for other in addends if other not in self._carried], axes)
        localise = self.rule.localise if self._is_wide or is_split else None
        if localise is None and not self._is_wide:
            return self._as_it_is(names)
        results = localise(self) if localise else self.again()
        return [
            self.emit.cast(tensor, self._working_type(held.value), held.value.dtype)
            if held and not held.layout.partial
            else tensor
            for held, tensor in zip(
                self.action.results, [results] if isinstance(results, str) else results, strict=False
            )
        ]

    def _count_once(self, operands: Iterable[int], axes: Axes) -> None:
        """Makes them zero on all but the first rank of a sum over `axes`."""
        for index in filter(self.node.has_input, operands):
            if not is_zeros(self.node.input(index)):
                self._inputs[index] = zero_unless(self.emit, self._leads(axes), self.input(index), self.dtype(index))

    def _leads(self, axes: Axes) -> str:
        return self.emit.per_rank_constant(lambda rank: np.array(position(axes, rank) == 0))

    def _working_type(self, value: Value) -> int:
        return widened(value.dtype) if self._is_wide else value.dtype

    def _as_it_is(self, names: Sequence[str]) -> Sequence[str]:
        node, inputs = self.node, list(map(self.input, range(len(self.action.operands))))
        own = len(node.inputs)
        outer = dict(zip(node.captured, inputs[own:], strict=True)) if node.subgraphs else None
        self.emit.proto.node.add(
            op_type=node.op,
            domain=node.domain or None,
            name=self.emit.node_name(node.name),
            input=inputs[:own],
            output=names,
            attribute=write_attributes(node, outer).values() if node.settings else None,
        )
        if self.node.domain == SPECC:  # it ends a segment
            self.emit.collectives += 1
            self.emit.types.update((name, (v.dtype, v.sizes)) for name, v in zip(names, self.node.results, strict=True))
        return names

    def _contributing_nothing(self, held: ShardedValue) -> str | None:
        """An empty piece stays empty. A partial result gets its reduction's identity."""
        value, layout, _ = held
        if self.emit.is_empty(layout, value.dims):
            return None
        dtype = self.tensors.dtype(held)
        return self.emit.filled(
            _identity(layout.reduction, numpy_type(dtype)), dtype, self.emit.local_shape(layout, value.dims)
        )

    def input(self, index: int = 0) -> str:
        if index not in self._inputs:
            held = self.action.operands[index]
            self._take(index, held and self.tensors.read(held))
        return self._inputs[index]

    def unwidened(self, index: int = 0) -> str:
        held = self.action.operands[index]
        return (held and self.tensors.read(held)) or ""

    def row(self, index: int, row: int) -> str:
        held = self.action.operands[index]
        assert held is not None
        return self.tensors.read_row(held, row)

    def _take(self, index: int, tensor: str | None) -> None:
        held = self.action.operands[index]
        if tensor and held and self._is_wide:
            tensor = self.emit.cast(tensor, self.tensors.dtype(held), widened(held.value.dtype))
        self._inputs[index] = tensor or ""

    def dtype(self, index: int = 0) -> int:
        return self._working_type(self.node.input(index))

    def result_dtype(self) -> int:
        return self._working_type(self.node.output())

    def _shape(self, held: ShardedValue | None) -> Shape:
        assert held is not None
        return self.emit.local_shape(held.layout, held.value.dims)

    def result_shape(self, index: int = 0) -> Shape:
        return self._shape(self.action.results[index])

    def operand_shape(self, index: int = 0) -> Shape:
        return self._shape(self.action.operands[index])

    def part_of(self, whole: str, index: int) -> str:
        held = self.action.results[index]
        assert held is not None
        step = ReshardStep("Slice", Layout.replicated(held.value.rank), held.layout)
        return emit_step(self.emit, whole, step, held.value.dims, held.value.dtype) or ""

    def is_split(self, *loops: str) -> bool:
        return any(
            cuts and loop.name in loops for loop, cuts in zip(self.rule.loops, self.assignment.dims, strict=True)
        )

    def size(self, loop: str) -> Size:
        return self.emit.local_shape(self.assignment, self.rule.sizes)[self.rule.index(loop)]

    def share(self, *loops: str) -> Fraction:
        cuts = [cut for loop in loops for cut in self.assignment.dims[self.rule.index(loop)]]
        return math.prod((Fraction(len(cut.held(self.emit.rank)), cut.size) for cut in cuts), start=Fraction(1))

    def is_first(self, *loops: str) -> str:
        return self._leads(self.rule.axes(self.assignment, [self.rule.index(loop) for loop in loops]))

    def offset(self, loop: str) -> str:
        cuts, size = self.assignment.dims[self.rule.index(loop)], self.rule.loops[self.rule.index(loop)].size
        assert isinstance(size, int)
        return self.emit.operand(PerRank(lambda rank: held_indices(cuts, size, rank)[0]))

    def block(self, loop: str) -> str:
        axes = self.rule.axes(self.assignment, [self.rule.index(loop)])
        return self.emit.operand(PerRank(lambda rank: [position(axes, rank)]))

    def padding(self, loop: str) -> tuple[int, int]:
        transfer, image = halo(self.rule, self.assignment), self.rule.operands[0]
        assert transfer and image
        (moved,) = (moved for moved in transfer.moved if image.dims[moved.dim] == (self.rule.index(loop),))
        reach = moved.reach(self.emit.rank)
        return max(-reach.start, 0), max(reach.stop - moved.length, 0)

    def exchange(self, index: int, tensor: str) -> str:
        exchange = self.rule.exchanges[index]
        if (found := exchange_step(self.rule, exchange, self.assignment)) is None:
            return tensor
        return emit_step(self.emit, tensor, found[1], found[0], exchange.dtype) or ""

    def with_bodies(self, splits: Mapping[Node, tuple[Rule, Layout]]) -> Sequence[str]:
        node, operands = self.node, [self.input(index) for index in range(len(self.node.reads))]
        outputs = [self.emit.fresh(f"{value.name}/local") if value else "" for value in node.writes]
        plain = {it.name: it.proto for it in node.settings if it.proto}
        proto = self.emit.node(node.op, operands[: len(node.inputs)], outputs, node.domain, plain)
        proto.name, captured = (
            self.emit.node_name(node.name),
            zip(node.captured, operands[len(node.inputs) :], strict=True),
        )
        names = dict(captured)
        for attribute in (attribute for attribute in node.settings if not attribute.proto):
            graph = proto.attribute.add(name=attribute.name, type=onnx.AttributeProto.GRAPH).g
            body = LocalBody(self.emit, node, attribute.value, names)
            body.write(graph, splits, lambda action, tensors, names: LocalNode(self.emit, action, tensors).run(names))
        return outputs

    def again(self, *inputs: str, **parameters: Any) -> Sequence[str]:
        node = self.node
        positions = input_positions(node.op, node.opset, node.domain)
        replaced = {positions[name] for name in parameters if name in positions}
        rest = ["" if index in replaced else self.input(index) for index in range(len(inputs), len(node.inputs))]
        outputs = [self.emit.fresh(f"{value.name}/local") if value else "" for value in node.writes]
        attributes = write_attributes(node) | parameters
        self.emit.node(node.op, [*inputs, *rest], outputs, node.domain, attributes).name = self.emit.node_name(
            node.name
        )
        return outputs


def _identity(reduction: str, dtype: np.dtype[Any]) -> Any:
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max
    return reduction == "min" if dtype.kind == "b" else -np.inf if reduction == "max" else np.inf
