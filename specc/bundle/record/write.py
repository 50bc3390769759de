"""Writing the record of a plan that a bundle keeps. `read` restores it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from specc.bundle.record.tables import Table, TableWriter
from specc.cost.profiles import profile_text
from specc.ir.graph import Graph, Node, Value
from specc.layout.layout import Layout
from specc.layout.mesh import Axes
from specc.lower.names import LocalNames
from specc.plan.mirrors import gradients_of
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Action, Compute, Reshard, ShardedValue
from specc.rules.rule import Rule
from specc.schemas.plan_pb2 import PlanCause, PlanForm, PlanHeld, PlanRecord
from specc.spec.training import read_training

RECORD_FORMAT = 1

_LONGEST_LIST = 16


def record_bytes(plan: Plan, names: LocalNames) -> bytes:
    data = _Recorder(plan).record_all(names).SerializeToString(deterministic=True)
    return data + seal(data)


def seal(data: bytes) -> bytes:
    """The field that ends a record, always of one length. Protobuf reads two messages in a row as one."""
    return PlanRecord(checksum=xxhash.xxh3_64_intdigest(data)).SerializeToString()


def _without_folder(place: str) -> str:
    return place.rpartition("/")[2]


def _values_in_use(graph: Graph) -> Iterable[Value]:
    touched = [value for node in graph.nodes for value in node.reads + node.writes if value]
    return dict.fromkeys([*graph.inputs, *touched, *graph.outputs, *gradients_of(graph).values()])


class _Form(NamedTuple):
    op: str
    domain: str
    opset: int
    rule: Rule
    assignment: Layout
    layouts: tuple[int, ...]
    carried: tuple[int, ...]


class _Recorder:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.record = plan, PlanRecord(format=RECORD_FORMAT, spec=plan.spec, gap=plan.gap)
        self.tables = TableWriter(self.record)
        self.forms: Table[_Form] = Table(self.record.forms, self.form)
        self.causes: Table[tuple[str, Axes]] = Table(
            self.record.causes,
            lambda cause: PlanCause(place=_without_folder(cause[0]), axes=[axis._asdict() for axis in cause[1]]),
        )
        self.values = {value: index for index, value in enumerate(_values_in_use(plan.graph))}
        self.positions = plan.graph.position

    def record_all(self, names: LocalNames) -> PlanRecord:
        plan, record = self.plan, self.record
        for annotations in (record.spec.tensors, record.spec.nodes):
            for annotation in annotations:
                annotation.place = _without_folder(annotation.place)
        record.stage_axis.stride, record.stage_axis.size = plan.stage_axis
        record.collectives.extend(sorted(plan.collectives))
        record.hardware = profile_text(plan.hardware)
        if step := read_training(plan.graph.source):
            record.training.CopyFrom(step)
        self.add_holdings(names)
        for value in self.values:
            self.add_value(value)
        computed = {action.node: action for action in plan.actions if isinstance(action, Compute)}
        for node in plan.graph.nodes:
            self.add_node(computed[node])
        for action in plan.actions:
            self.add_action(action)
        record.inputs.extend(self.held(ShardedValue(value, layout, 0)) for value, layout in plan.inputs.items())
        record.outputs.extend(map(self.held, plan.outputs))
        return record

    def add_holdings(self, names: LocalNames) -> None:
        for value, layout, stage in self.plan.holdings():
            if value.known is None and value.dtype:
                node = value.producer()
                self.record.holdings.add(
                    value=value.name,
                    local_name=names[value, layout],
                    layout=self.tables.layouts[layout],
                    stage=stage,
                    node=node and node.name,
                    op=node and node.op,
                )

    def add_value(self, value: Value) -> None:
        stored = self.record.values.add(
            name=value.name,
            dtype=value.dtype,
            shape=None if value.sizes is None else self.tables.shapes[value.sizes],
            is_constant=value.constant is not None,
            is_known=value.known is not None,
            from_weights=value.from_weights,
        )
        self.add_reasons(value, stored, self.positions)
        if pinned := self.plan.shardings.pinned(value):
            pin, layouts = self.plan.shardings.pins[value], self.tables.layouts
            stored.pin.cause = self.causes[pin.place, pin.layout.axes]
            stored.pin.asked_layout, stored.pin.layout = layouts[pin.layout], layouts[pinned]
            stored.pin.open.extend(sorted(pin.open))

    def add_node(self, action: Compute) -> None:
        node = action.node
        layouts = tuple([self.tables.layouts[held.layout] for held in action.operands + action.results if held])
        carried = self.plan.shardings.carried.get(node, ())
        form = _Form(node.op, node.domain, node.opset, action.rule, action.assignment, layouts, carried)
        stored = self.record.nodes.add(
            name=node.name,
            path=node.path,
            attributes=_attributes(node) if node.attrs else "",
            form=self.forms[form],
            operands=self.numbers(node.reads),
            results=self.numbers(node.writes),
        )
        self.add_reasons(node, stored, self.values)

    def add_reasons(self, subject: Node | Value, stored: Any, neighbours: Mapping[Any, int]) -> None:
        for place, axes, neighbour in self.plan.reasons.get(subject, ()):
            stored.reasons.add(cause=self.causes[place, axes], neighbour=neighbours.get(neighbour))

    def add_action(self, action: Action) -> None:
        positions, layouts = self.positions, self.tables.layouts
        if isinstance(action, Compute):
            self.record.actions.add(node=positions[action.node], stage=action.stage)
            return
        stored = self.record.actions.add(
            node=action.reader and positions[action.reader],
            stage=action.target.stage,
            source=self.held(action.source),
            target_layout=layouts[action.target.layout],
            joins=isinstance(action, Reshard) and action.joins,
        )
        for step in action.route if isinstance(action, Reshard) else ():
            stored.steps.add(op=step.op, source_layout=layouts[step.source], target_layout=layouts[step.target])

    def form(self, form: _Form) -> PlanForm:
        fields: dict[str, Any] = form._asdict() | {"rule": self.tables.rules[form.rule]}
        return PlanForm(layout=self.tables.layouts[fields.pop("assignment")], **fields)

    def held(self, held: ShardedValue) -> PlanHeld:
        return PlanHeld(value=self.values[held.value], layout=self.tables.layouts[held.layout], stage=held.stage)

    def numbers(self, values: Iterable[Value | None]) -> list[int]:
        return [self.values[value] if value else -1 for value in values]


def _attributes(node: Node) -> str:
    def is_plain(value: object) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return len(items) <= _LONGEST_LIST and all(isinstance(item, int | float | str) for item in items)

    plain = {name: value for name, value in node.attrs.items() if is_plain(value)}
    return json.dumps(plain) if plain else ""
