"""Emitting one rank's share of the body of an If, a Loop or a Scan."""

from collections.abc import Callable, Mapping, Sequence

import onnx
from onnx import helper

from specc.ir.graph import Graph, Node, Value
from specc.layout.layout import Layout, slice_of
from specc.layout.size import Symbol
from specc.lower.builder import RankBuilder
from specc.plan.schedule.actions import Compute, ShardedValue
from specc.rules.rule import Indexing, Rule

_Run = Callable[[Compute, "LocalBody", Sequence[str]], Sequence[str | None]]


class LocalBody:
    """Writes one rank's share of a body.

    Every value has one layout here. What was known while compiling is whole, so it is written out as such.
    """

    def __init__(self, emit: RankBuilder, node: Node, body: Graph, captured: Mapping[Value, str]) -> None:
        self.emit, self.body, self._names = emit, body, dict(captured)
        self._outer_symbols = {atom for value in node.operands for atom in value.symbols}

    def write(self, graph: onnx.GraphProto, splits: Mapping[Node, tuple[Rule, Layout]], run: _Run) -> None:
        graph.name = self.body.name or "body"
        self._names |= {value: self.emit.fresh(value.name) for value in self.body.inputs}
        with self.emit.inside(graph, self._length):
            for node in (node for node in self.body if node in splits):
                action = _compute(node, *splits[node])
                results = run(action, self, [self.emit.fresh(value.name) if value else "" for value in node.writes])
                self._names |= {
                    value: name for value, name in zip(node.writes, results, strict=False) if value and name
                }
            whole = (ShardedValue(value, Layout.replicated(value.rank), 0) for value in self.body.outputs)
            results = [self.emit.op("Identity", self.read(held)) for held in whole]
        for value in self.body.inputs:
            graph.input.add(name=self._names[value], type=_declared(value))
        for value, name in zip(self.body.outputs, results, strict=True):
            graph.output.add(name=name, type=_declared(value))

    def read(self, held: ShardedValue) -> str:
        value, layout, _ = held
        if value in self._names:
            return self._names[value]
        if constant := value.constant:
            whole = constant.array()
            return self.emit.per_rank_constant(lambda rank: slice_of(whole, layout, constant.shape, rank))
        assert value.known is not None
        return self.emit.folded(value.known, value.dtype)

    def read_row(self, held: ShardedValue, row: int) -> str:
        return self.emit.op("Gather", self.read(held), self.emit.scalar(row))

    def dtype(self, held: ShardedValue) -> int:
        return held.value.dtype

    def _length(self, atom: Symbol) -> str | None:
        if atom in self._outer_symbols:
            return None
        value, dim = self.body.origins[atom]
        return self.emit.length_of(self._names[value], dim)


def _compute(node: Node, rule: Rule, assignment: Layout) -> Compute:
    def held(value: Value | None, tensor: Indexing | None) -> ShardedValue | None:
        if value is None:
            return None
        return ShardedValue(value, rule.layout(tensor, assignment) if tensor else Layout.replicated(value.rank), 0)

    operands, results = map(held, node.reads, rule.operands), map(held, node.writes, rule.results)
    return Compute(node, rule, assignment, 0, tuple(operands), tuple(results))


def _declared(value: Value) -> onnx.TypeProto:
    """Only the type and rank: onnxruntime infers the lengths."""
    return value.container or helper.make_tensor_type_proto(
        value.dtype, None if value.sizes is None else [None] * value.rank
    )
