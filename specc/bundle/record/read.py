"""Restoring a bundle's plan from its record. Nothing is decided again: even the rules are the stored ones.

The plan can be costed and explained, but not lowered. Its nodes have no subgraphs, and its constants no elements.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from specc.bundle.read import read_manifest, read_record
from specc.bundle.record.tables import TableReader
from specc.bundle.record.write import seal
from specc.cost.profiles import read_profile
from specc.errors import SpeccError
from specc.files import PathLike, inside
from specc.ir.collectives import Collective
from specc.ir.graph import Graph, Node, Value
from specc.layout.cut import fit
from specc.layout.mesh import Axis
from specc.plan.plan import Plan
from specc.plan.propagate.shardings import Shardings
from specc.plan.propagate.spread import Reason
from specc.plan.reshard.exchange import transfer_between
from specc.plan.reshard.steps import ReshardStep
from specc.plan.schedule.actions import Action, Compute, Reshard, ShardedValue, StageSend
from specc.schemas.plan_pb2 import PlanAction, PlanHeld, PlanNode, PlanReason, PlanRecord, PlanValue
from specc.source.constant import Constant, bits_of
from specc.source.model import Source
from specc.spec.match.layouts import ValueConstraint, mesh_of
from specc.spec.text.document import parse
from specc.spec.training import write_training

_SEAL_BYTES = len(seal(b""))
_NO_ELEMENTS = np.empty(0)


def read_plan(bundle: PathLike) -> Plan:
    folder = Path(bundle)
    manifest = read_manifest(folder)
    record, path = read_record(folder, manifest), inside(folder, manifest.plan)
    data, fix = path.read_bytes(), "copy or compile the bundle again"
    if seal(data[:-_SEAL_BYTES]) != data[-_SEAL_BYTES:]:
        raise SpeccError("the record of the plan is damaged: its checksum differs", fix, place=str(path))
    try:
        plan = _Restorer(record).plan()
        is_valid = _is_coherent(plan)
    except (LookupError, ValueError, TypeError, ArithmeticError, SpeccError):
        is_valid = False
    if not is_valid:
        raise SpeccError("the record of the plan is invalid", fix, place=str(path))
    if plan.mesh.devices != len(manifest.ranks):
        raise SpeccError(f"this is the plan for {plan.mesh}, not for {len(manifest.ranks)} ranks", fix, place=str(path))
    return plan


def _is_coherent(plan: Plan) -> bool:
    """The checksum catches accidents. This catches a record that some other program wrote wrongly."""
    shardings, holdings, ranks = plan.shardings, set(plan.holdings()), Axis(1, plan.mesh.devices)
    shaped = {(held.layout, held.value.dims) for held in holdings}
    shaped.update((shardings.assignments[node], shardings.rules[node].sizes) for node in plan.graph.nodes)
    shaped.update((shardings.needed(*use), value.dims) for value in plan.graph.values.values() for use in value.uses())
    shaped.update(
        (shardings.pinned(value) or shardings.made(value), value.dims) for value in plan.graph.values.values()
    )
    shaped.update(
        (layout, each.shape) for each in plan.communications for layout in (each.step.source, each.step.target)
    )
    axes = {plan.stage_axis, *(axis for layout, _ in shaped for axis in layout.axes)}
    return (
        all(fit(cuts, length) for layout, shape in shaped for cuts, length in zip(layout.dims, shape, strict=True))
        and all(ranks.contains(axis) for axis in axes)
        and all(
            held.stage < plan.stage_axis.size and (not held.value.dtype or bits_of(held.value.dtype))
            for held in holdings
        )
        and all(node.results and plan.stages[node] for node in plan.graph.nodes)
    )


class _Restorer:
    def __init__(self, record: PlanRecord) -> None:
        self.record, self.tables = record, TableReader(record)
        self.values = [self.value(stored) for stored in record.values]
        self.nodes = [self.node(stored) for stored in record.nodes]
        self.loaded = self.graph(*([self.values[it.value] for it in side] for side in (record.inputs, record.outputs)))
        self.split = self.shardings()

    def plan(self) -> Plan:
        record = self.record
        actions = [self.action(stored) for stored in record.actions]
        stages: dict[Node, tuple[int, ...]] = dict.fromkeys(self.nodes, ())
        for action in actions:
            if isinstance(action, Compute):
                stages[action.node] += (action.stage,)
        inputs = {value: layout for value, layout, _ in map(self.held, record.inputs)}
        outputs = [self.held(stored) for stored in record.outputs]
        return Plan(
            graph=self.loaded,
            spec=record.spec,
            mesh=mesh_of(record.spec),
            stage_axis=Axis(record.stage_axis.stride, record.stage_axis.size),
            stages=stages,
            shardings=self.split,
            reasons=self.reasons(self.values, record.values, self.nodes)
            | self.reasons(self.nodes, record.nodes, self.values),
            actions=actions,
            inputs=inputs,
            outputs=outputs,
            collectives=frozenset(record.collectives),
            hardware=read_profile(parse(record.hardware, "hardware")),
            gap=record.gap if record.HasField("gap") else None,
        )

    def value(self, stored: PlanValue) -> Value:
        shape = self.tables.shapes[stored.shape] if stored.HasField("shape") else None
        value = Value(stored.name, stored.dtype, shape)
        value.from_weights = stored.from_weights
        if stored.is_constant:
            value.constant = Constant(onnx.TensorProto(data_type=stored.dtype, dims=shape))  # type: ignore[arg-type]
        if stored.is_known:
            value.known = _NO_ELEMENTS
        return value

    def node(self, stored: PlanNode) -> Node:
        form = self.record.forms[stored.form]
        reads, outputs = (
            tuple(self.values[index] if index >= 0 else None for index in side)
            for side in (stored.operands, stored.results)
        )
        node = Node(stored.name, form.op, form.domain, form.opset, reads, outputs)
        node.path, node.signature = stored.path, form.rule
        node.attrs = dict(json.loads(stored.attributes or "{}"))
        return node

    def graph(self, inputs: list[Value], outputs: list[Value]) -> Graph:
        graph = Graph(Source(onnx.ModelProto()), {})
        if self.record.HasField("training"):
            write_training(graph.source.proto, self.record.training)
        graph.values = {value.name: value for value in self.values}
        graph.inputs.extend(inputs)
        graph.outputs.extend(outputs)
        graph.extend(self.nodes)
        return graph

    def shardings(self) -> Shardings:
        record, layouts = self.record, self.tables.layouts
        forms = {node: record.forms[stored.form] for node, stored in zip(self.nodes, record.nodes, strict=True)}
        pins = {value: s.pin for value, s in zip(self.values, record.values, strict=True) if s.HasField("pin")}
        shardings = Shardings(
            rules={node: self.tables.rules[form.rule] for node, form in forms.items()},
            assignments={node: layouts[form.layout] for node, form in forms.items()},
            pins={
                value: ValueConstraint(layouts[pin.asked_layout], frozenset(pin.open), record.causes[pin.cause].place)
                for value, pin in pins.items()
            },
            hints={value: layouts[pin.layout] for value, pin in pins.items()},
        )
        for node, form in forms.items():
            if form.carried:
                shardings.carry(node, tuple(form.carried))
        return shardings

    def reasons(
        self,
        subjects: Iterable[Node | Value],
        stored: Iterable[PlanNode | PlanValue],
        neighbours: list[Node] | list[Value],
    ) -> dict[Node | Value, list[Reason]]:
        causes = [(cause.place, tuple(Axis(a.stride, a.size) for a in cause.axes)) for cause in self.record.causes]

        def reason(one: PlanReason) -> Reason:
            place, axes = causes[one.cause]
            return Reason(place, axes, neighbours[one.neighbour] if one.HasField("neighbour") else None)

        return {subject: list(map(reason, s.reasons)) for subject, s in zip(subjects, stored, strict=True) if s.reasons}

    def action(self, stored: PlanAction) -> Action:
        if not stored.HasField("source"):
            return self.compute(stored.node, stored.stage)
        source, reader = self.held(stored.source), self.nodes[stored.node] if stored.HasField("node") else None
        target = ShardedValue(source.value, self.tables.layouts[stored.target_layout], stored.stage)
        if target.stage != source.stage:
            return StageSend(source, target, reader)
        route = tuple(self.step(step, source.value) for step in stored.steps)
        return Reshard(source, target, route, reader, self.split.partial_dtype(source.value), stored.joins)

    def compute(self, position: int, stage: int) -> Compute:
        node, form = self.nodes[position], self.record.forms[self.record.nodes[position].form]
        layouts = [self.tables.layouts[layout] for layout in form.layouts]
        operands, results = (
            tuple(ShardedValue(value, layouts.pop(0), stage) if value else None for value in side)
            for side in (node.reads, node.writes)
        )
        return Compute(node, self.tables.rules[form.rule], self.tables.layouts[form.layout], stage, operands, results)

    def step(self, stored: PlanAction.Step, value: Value) -> ReshardStep:
        source, target = self.tables.layouts[stored.source_layout], self.tables.layouts[stored.target_layout]
        transfer = transfer_between(value.dims, source, target) if stored.op == Collective.ALL_TO_ALL_V else None
        return ReshardStep(stored.op, source, target, transfer)

    def held(self, stored: PlanHeld) -> ShardedValue:
        return ShardedValue(self.values[stored.value], self.tables.layouts[stored.layout], stored.stage)
