"""Writing the graph of each rank, which has the plan's actions for its stage in their order."""

import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import onnx
from onnx import helper

from specc.errors import working_on
from specc.ir.collectives import Collective
from specc.ir.graph import Value
from specc.ir.phases import MARKER, Phase
from specc.ir.schema import SPECC
from specc.ir.write_node import model_of, write_type
from specc.layout.layout import slice_of
from specc.layout.padding import rounded_up
from specc.layout.size import Size, Symbol, as_size, evaluate
from specc.lower.builder import PerRank, RankBuilder
from specc.lower.names import LocalNames, reserved_names
from specc.lower.node import LocalNode
from specc.lower.steps import emit_bucket, emit_step
from specc.lower.weights import WeightGroup, WeightGroups, is_external
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Compute, Reshard, ShardedValue, StageSend
from specc.plan.schedule.buckets import with_joiners
from specc.source.constant import bits_of, stored_bytes


class RankModel(NamedTuple):
    data: bytes  # the serialised ModelProto
    inputs: list[Value]
    outputs: list[ShardedValue]
    defaults: list[ShardedValue]  # the parts of inputs' stored values that it holds
    held: Set[ShardedValue]  # the values of which its piece is not empty
    transfers: list[list[Value]]  # for each of its `ai.specc` nodes, the values that this serves


def rank_models(plan: Plan, names: LocalNames, weight_groups: WeightGroups) -> Iterator[RankModel]:
    """One model a rank, lowered once for each kind of rank."""
    kinds: list[_Kind] = []
    reserved = reserved_names(plan, names)
    for rank in range(plan.mesh.devices):
        kind = next((kind for kind in reversed(kinds) if kind.emit.serves(rank)), None)
        if kind is None:
            kind = _Kind(plan, names, reserved, weight_groups, rank)
            kinds = [*(other for other in kinds if not other.emit.is_for_one_rank), kind]
        kind.emit.stamp(rank)
        yield RankModel(
            kind.model.SerializeToString(), kind.inputs, kind.outputs, kind.defaults, kind.held, kind.transfers
        )


class _Kind:
    def __init__(
        self, plan: Plan, names: LocalNames, reserved: set[str], weight_groups: WeightGroups, rank: int
    ) -> None:
        self.plan, self.names, self.weight_groups = plan, names, weight_groups
        self.model = model_of(None, plan.graph.opsets | {SPECC: 1}, plan.graph.source.proto.ir_version)
        self.model.graph.name = plan.graph.name or "rank"
        self.emit = RankBuilder(rank, plan.graph.opsets, reserved, self.read_symbol)
        self.emit.proto, self.emit.padded = self.model.graph, plan.padded
        self.emit.decide("stage", plan.stage_axis.coordinate)
        self.stage = plan.stage_axis.coordinate(rank)
        self.made: dict[ShardedValue, int | None] = {}  # after how many collectives; `None` for an empty piece
        self.lengths: dict[
            Size, tuple[ShardedValue, int]
        ] = {}  # a dimension that each symbolic length can be read from
        self.has_symbols = bool(plan.graph.origins)
        self.locations: dict[WeightGroup, list[onnx.StringStringEntryProto]] = {}
        self.taken_inputs: set[Value] = set()
        self.stored: list[ShardedValue] = []
        self.transfers: list[list[Value]] = []
        self.phase, self.sums = Phase.FORWARD, dict[ShardedValue, str]()

        used = (
            {held.value for held in plan.holdings() if held.stage == self.stage} if plan.stage_axis.size > 1 else None
        )
        for value in plan.inputs:
            if used is None or value in used or (self.stage == 0 and not value.uses()):
                self.take_input(value)
        for action, joining in with_joiners(plan.actions):
            self.reach(action.phase)
            before = self.emit.collectives
            if isinstance(action, Compute):
                self.compute(action)
            elif isinstance(action, Reshard) and joining:
                self.reduce_together([action, *joining])
            elif isinstance(action, Reshard):
                self.reshard(action)
            else:
                self.send_to_stage(action)
            if count := self.emit.collectives - before:
                served = (
                    action.node.results
                    if isinstance(action, Compute)
                    else [it.source.value for it in (action, *joining)]
                )
                self.transfers += [served] * count
        self.held = {held for held, at in self.made.items() if at is not None}
        self.outputs = [held for held in plan.outputs if held.stage == self.stage]
        for held in self.outputs:
            self.give_output(held)
        self.inputs = [value for value in plan.inputs if value in self.taken_inputs]
        replaceable = {value for value in plan.graph.defaults if value.known is None}
        self.defaults = [held for held in self.stored if held.value in replaceable]
        self.declare()

    def name(self, held: ShardedValue) -> str:
        return self.sums.get(held) or self.names[held.value, held.layout]

    def reach(self, phase: Phase) -> None:
        if not self.plan.marks_phases or phase is self.phase:
            return
        self.emit.scope = "specc.phase"
        if self.phase is Phase.FORWARD:
            self.emit.communicate(MARKER, [], [], phase=int(Phase.BACKWARD))
        if phase is Phase.UPDATE:
            self.add_parts()
        self.phase = phase

    def add_parts(self) -> None:
        """What is partial is added as it is, so that it is reduced only once."""
        updates = (action for action in self.plan.actions if action.phase is Phase.UPDATE)
        read = {it for each in updates for it in each.operands}
        sums = set(self.plan.sums)
        parts = {
            held: self.name(held)
            for held, at in self.made.items()
            if held in read and held.value in sums and at is not None
        }
        earlier = [self.emit.fresh(f"{name}/earlier") for name in parts.values()]
        self.emit.communicate(MARKER, list(parts.values()), earlier, phase=int(Phase.ADD))
        for (held, name), before in zip(parts.items(), earlier, strict=True):
            self.sums[held] = self.emit.op("Add", before, name)
            self.emit.types |= dict.fromkeys([name, before, self.sums[held]], (self.dtype(held), self.shape(held)))
        self.emit.communicate(MARKER, list(self.sums.values()), [], phase=int(Phase.UPDATE))

    def take_input(self, value: Value) -> None:
        held = ShardedValue(value, self.plan.inputs[value], self.stage)
        self.taken_inputs.add(value)
        self.note(held, is_empty=self.emit.is_empty(held.layout, value.dims))

    def note(self, held: ShardedValue, is_empty: bool = False) -> None:
        self.made[held] = None if is_empty else self.emit.collectives
        if is_empty or not self.has_symbols:
            return
        for dim, length in enumerate(rounded_up(self.emit.padded, held.layout, held.value.dims)):
            if not isinstance(length, int):
                self.lengths.setdefault(length, (held, dim))

    def read(self, held: ShardedValue) -> str | None:
        value, name = held.value, self.name(held)
        if held not in self.made:
            self.materialise(held)
        if (made_after := self.made[held]) is None:
            return None
        if made_after != self.emit.collectives and value.dtype and not value.constant:
            self.emit.types[name] = self.dtype(held), self.shape(held)
        return name

    def dtype(self, held: ShardedValue) -> int:
        return self.plan.shardings.partial_dtype(held.value) if held.layout.partial else held.value.dtype

    def shape(self, held: ShardedValue) -> Sequence[Size] | None:
        return None if held.value.sizes is None else self.emit.local_shape(held.layout, held.value.dims)

    def read_symbol(self, atom: Symbol) -> str:
        """The whole length, from a local tensor that has it or a part of it."""
        value, dim = self.plan.graph.origins[atom]
        if as_size(atom) not in self.lengths and value in self.plan.inputs:
            self.take_input(value)
        held, dim = self.lengths.get(as_size(atom)) or (ShardedValue(value, self.plan.inputs[value], self.stage), dim)
        length, pieces = self.emit.length_of(self.read(held) or self.name(held), dim), held.layout.pieces[dim]
        return length if pieces == 1 else self.emit.op("Mul", length, self.emit.sizes([pieces]))

    def materialise(self, held: ShardedValue) -> None:
        """A constant, or a list of sizes."""
        (value, layout, _), name = held, self.name(held)
        if self.emit.is_empty(layout, value.dims):
            self.note(held, is_empty=True)
            return
        if (constant := value.constant) is None:
            assert value.known is not None
            self.emit.node("Identity", [self.emit.folded(value.known, value.dtype)], [name])
        elif is_external(value):
            self.refer_to_weight(held, name)
        elif layout.is_replicated:
            self.emit.proto.initializer.append(constant.embedded())
            self.emit.proto.initializer[-1].name = name
        else:
            self.emit.per_rank_constant(lambda rank: slice_of(constant.array(), layout, constant.shape, rank), name)
        self.stored.append(held)
        self.note(held)

    def read_row(self, held: ShardedValue, row: int) -> str:
        value, layout, _ = held
        if (constant := value.constant) is None or bits_of(value.dtype) < 8:
            return self.emit.op("Gather", self.read(held) or "", self.emit.scalar(row))
        if not is_external(value):
            whole = constant.array()
            return self.emit.per_rank_constant(lambda rank: slice_of(whole, layout, whole.shape, rank)[row, ...])
        self.refer_to_weight(held, name := self.emit.fresh(f"{value.name}/{row}"), row)
        return name

    def refer_to_weight(self, held: ShardedValue, name: str, row: int | None = None) -> None:
        value = held.value
        assert value.constant is not None
        shape = value.constant.packed_shape([evaluate(length) for length in self.shape(held) or ()])
        weight_group, offset = self.weight_groups.place(value, held.layout)
        if row is not None:
            shape = shape[1:]
            offset += row * stored_bytes(value.dtype, math.prod(shape))
        tensor = self.emit.proto.initializer.add(
            name=name, data_type=value.dtype, dims=shape, data_location=onnx.TensorProto.EXTERNAL
        )
        self.locations.setdefault(weight_group, []).append(tensor.external_data.add(key="location"))
        tensor.external_data.add(key="offset", value=str(offset))
        tensor.external_data.add(key="length", value=str(stored_bytes(value.dtype, math.prod(shape))))

    def bind(self, held: ShardedValue, tensor: str | None, since: int) -> None:
        """Gives a tensor the name of `held`. It may be the result of a node from number `since` on."""
        if tensor is not None and tensor != (name := self.name(held)):
            self.emit.rename(tensor, name, since)
        self.note(held, is_empty=tensor is None)

    def compute(self, action: Compute) -> None:
        if action.stage == self.stage:
            self.emit.scope, since = action.node.name, len(self.emit.proto.node)
            with working_on(action.node):
                results = LocalNode(self.emit, action, self).run([self.name(h) if h else "" for h in action.results])
            for held, tensor in zip(action.results, results, strict=False):
                if held:
                    self.bind(held, tensor, since)

    def reshard(self, action: Reshard) -> None:
        value = action.source.value
        if action.source.stage == self.stage:
            tensor = self.read(action.source)
            self.emit.scope, since = value.name, len(self.emit.proto.node)
            if tensor and not value.constant:
                self.emit.types[tensor] = self.dtype(action.source), self.shape(action.source)
            for step in action.route:
                tensor = emit_step(self.emit, tensor, step, value.dims, action.dtype(step.source))
                tensor = tensor and self.emit.resolved(tensor, action.dtype(step.source), action.dtype(step.target))
            self.bind(action.target, tensor, since)

    def reduce_together(self, bucket: Sequence[Reshard]) -> None:
        first = bucket[0]
        if first.source.stage == self.stage:
            held = {
                each.target: (name, self.shape(each.source) or ())
                for each in bucket
                if (name := self.read(each.source))
            }
            self.emit.scope, since = f"{first.source.value.name}/bucket", len(self.emit.proto.node)
            reduced = emit_bucket(self.emit, list(held.values()), first.route[0], first.partial_dtype)
            casts = (
                self.emit.resolved(tensor, first.partial_dtype, first.dtype(first.target.layout)) for tensor in reduced
            )
            tensors = dict(zip(held, casts, strict=True))
            for each in bucket:
                self.bind(each.target, tensors.get(each.target), since)

    def send_to_stage(self, action: StageSend) -> None:
        source, target = action.source, action.target
        distance = (target.stage - source.stage) * self.plan.stage_axis.stride
        if source.stage == self.stage and (tensor := self.read(source)):
            self.emit.communicate(Collective.SEND, [tensor], [], peer=PerRank(lambda rank: rank + distance))
            self.emit.types[tensor] = source.value.dtype, self.shape(source)
        elif target.stage == self.stage:
            if not (is_empty := self.emit.is_empty(target.layout, target.value.dims)):
                self.emit.communicate(
                    Collective.RECV, [], [self.name(target)], peer=PerRank(lambda rank: rank - distance)
                )
                self.emit.types[self.name(target)] = target.value.dtype, self.shape(target)
            self.note(target, is_empty)

    def give_output(self, held: ShardedValue) -> None:
        if self.read(held) is None and held.value not in self.taken_inputs:
            self.emit.scope, since = held.value.name, len(self.emit.proto.node)
            self.emit.rename(self.emit.filled(0, held.value.dtype, self.shape(held) or ()), self.name(held), since)

    def declare(self) -> None:
        graph = self.model.graph
        inputs = [ShardedValue(value, self.plan.inputs[value], self.stage) for value in self.inputs]
        for declared, ports in ((graph.input, inputs), (graph.output, self.outputs)):
            for held in ports:
                declared.add(
                    name=held.value.name, type=held.value.container or write_type(held.value.dtype, self.shape(held))
                )
        written = {info.name: info.type.tensor_type for info in self.plan.graph.source.proto.graph.output}
        for info, held in zip(graph.output, self.outputs, strict=True):
            if held.value.dtype and held.value.sizes is None and written[info.name].HasField("shape"):
                # ONNX's checker wants a rank. onnxruntime holds a result to none, so the source's word will do.
                info.type.CopyFrom(
                    helper.make_tensor_type_proto(held.value.dtype, [None] * len(written[info.name].shape.dim))
                )
        given = {held.value.name for held in inputs}
        for name, (dtype, shape) in self.emit.types.items():
            if name not in given:
                graph.value_info.add(name=name, type=write_type(dtype, shape))
        self.emit.add_stamp(self.stamp_locations)

    def stamp_locations(self, rank: int) -> None:
        for weight_group, entries in self.locations.items():
            if entries[0].value != (file := weight_group.file(rank)):
                for entry in entries:
                    entry.value = file
