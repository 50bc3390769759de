"""What the annotations require of each value and node, checked against the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specc.errors import Faults, SpeccError
from specc.ir.graph import Call, Node, Value
from specc.layout.cut import blocks, fit
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, Mesh, are_independent
from specc.plan.constraints.functions import function_layouts
from specc.plan.constraints.linear import Blocks
from specc.plan.constraints.strategy import (
    Strategy,
    assignment_of,
    check_pieces,
    data_operands,
    device_axes,
    gathers_weight,
    result_layouts,
    strategy_text,
    why_whole,
)
from specc.rules import Rules
from specc.rules.equation import is_movable
from specc.rules.rule import Rule
from specc.schemas import spec_pb2
from specc.spec.match.annotations import Annotations, about, add_pin
from specc.spec.match.layouts import ValueConstraint, read_axes, read_layout

STAGE_AXIS = "pp"

_Keys = Mapping[str, spec_pb2.NodeAnnotation]


class NodeConstraint(NamedTuple):
    """The cuts that an annotation gives a node. Propagation may add others, except on the `closed` loops."""

    assignment: Layout
    closed: frozenset[int]
    place: str


@dataclass
class Constraints:
    """The layouts, splits and stages that the annotations fix, from which propagation starts."""

    stage_axis: Axis
    pins: dict[Value, ValueConstraint]
    node_constraints: dict[Node, NodeConstraint] = field(default_factory=dict)
    stages: dict[Node, spec_pb2.NodeAnnotation] = field(default_factory=dict)


def constrain(rules: Rules, mesh: Mesh, found: Annotations, blocks_: Blocks, faults: Faults) -> Constraints:
    stages = {node: keys["stage"] for node, keys in found.keys.items() if "stage" in keys and isinstance(node, Node)}
    constraints = Constraints(mesh.axes.get(STAGE_AXIS, Axis(mesh.devices, 1)), dict(found.pins))
    with faults.collect():  # the other annotations are checked even if a stage does not exist
        constraints.stage_axis, constraints.stages = _stage_axis(mesh, list(stages.values())), stages
    for boundary, rule in rules.items():
        if rule.fixed:
            constraints.node_constraints[boundary] = NodeConstraint(
                rule.fixed, frozenset(range(len(rule.loops))), boundary.name
            )
    reader = _Reader(rules, mesh, constraints, blocks_)
    for node, keys in found.keys.items():
        with faults.collect():
            if isinstance(node, Call):
                reader.read_call(node, keys)
            else:
                reader.read_node(node, keys)
    for value, pin in constraints.pins.items():
        with faults.collect(), about(f"tensor {value!r} cannot take this layout", pin.place):
            reader.check_axes(pin.layout)
            if not pin.layout.is_replicated and not is_movable(value.dtype) and value.constant is None:
                raise SpeccError(f"ONNX cannot slice or join tensors of type {value.type_name}")
    return constraints


def _stage_axis(mesh: Mesh, annotations: Sequence[spec_pb2.NodeAnnotation]) -> Axis:
    last = max(annotations, key=lambda annotation: annotation.stage, default=None)
    if last is None or (not last.stage and STAGE_AXIS not in mesh.axes):
        return Axis(mesh.devices, 1)
    if not mesh.axes and mesh.devices % (last.stage + 1) == 0:
        return Axis(mesh.devices // (last.stage + 1), last.stage + 1)
    if STAGE_AXIS in mesh.axes and last.stage < mesh.axes[STAGE_AXIS].size:
        return mesh.axes[STAGE_AXIS]
    raise SpeccError(
        f"there is no stage {last.stage} on {mesh}",
        f'stages count from 0 along the mesh axis "{STAGE_AXIS}"; give it a size of {last.stage + 1} or more',
        place=last.place,
    )


def _strategy(message: spec_pb2.Strategy) -> Strategy:
    return [list(operand.pieces) for operand in message.operands]


class _Reader:
    def __init__(self, rules: Rules, mesh: Mesh, constraints: Constraints, blocks_: Blocks) -> None:
        self.rules, self.mesh, self.constraints, self.blocks = rules, mesh, constraints, blocks_

    @property
    def stage_devices(self) -> int:
        if self.constraints.stage_axis.span != self.mesh.devices:
            raise SpeccError(f'a strategy needs each stage on neighbouring ranks: put "{STAGE_AXIS}" first in the mesh')
        return self.constraints.stage_axis.stride

    def check_axes(self, layout: Layout) -> None:
        stages = self.constraints.stage_axis
        if stages.size > 1 and not all(stages.is_independent_of(axis) for axis in layout.axes):
            raise SpeccError(
                f"{self.mesh.label([stages])} numbers the pipeline stages, so it cannot split a tensor too"
            )

    def read_node(self, node: Node, keys: _Keys) -> None:
        rule, node_constraints = self.rules[node], []
        for key in ("strategy", "inputs", "column", "row", "experts"):
            if annotation := keys.get(key):
                text = (
                    f"strategy {strategy_text(_strategy(annotation.strategy))}"
                    if key == "strategy"
                    else f"this `{key}`"
                )
                with about(f"{node!r} cannot use {text}", annotation.place):
                    node_constraints.append(self.constraint(node, rule, key, annotation))
                    self.check_axes(node_constraints[-1].assignment)
                    self.constraints.node_constraints[node] = _combined(rule, node_constraints)
        if annotation := keys.get("out_strategy"):
            strategy = _strategy(annotation.out_strategy)
            with about(f"{node!r} cannot use out_strategy {strategy_text(strategy)}", annotation.place):
                if "strategy" not in keys:
                    raise SpeccError("it needs a `strategy` too, whose device matrix it refers to")
                layouts = result_layouts(strategy, node, rule, node_constraints[0].assignment)
                self.pin(node.results, [ValueConstraint(layout) for layout in layouts], annotation.place)
        self.read_layouts(node, node.results, keys, "outputs")

    def read_call(self, call: Call, keys: _Keys) -> None:
        values: list[Value] = []
        strategy: list[Sequence[int]] = []
        for key, side in (("strategy", call.inputs), ("out_strategy", call.writes)):
            if annotation := keys.get(key):
                given = _strategy(getattr(annotation, key))
                with about(f"{call!r} cannot use {key} {strategy_text(given)}", annotation.place):
                    check_pieces(
                        given, [(value, value.dims) for value in side], "operand" if key == "strategy" else "result"
                    )
                    values, strategy = values + side, [*strategy, *given]
                    layouts = function_layouts(
                        call.graph.bodies[call], values, strategy, self.rules, self.stage_devices
                    )
                    self.pin(
                        side,
                        [ValueConstraint(layout) for layout in layouts[len(values) - len(side) :]],
                        annotation.place,
                    )
        self.read_layouts(call, call.inputs, keys, "inputs")
        self.read_layouts(call, call.writes, keys, "outputs")

    def read_layouts(self, node: Node | Call, values: Sequence[Value], keys: _Keys, key: str) -> None:
        if annotation := keys.get(key):
            with about(f"{node!r} cannot use this `{key}`", annotation.place):
                self.pin(values, self.layouts(getattr(annotation, key), values), annotation.place)

    def layouts(self, given: spec_pb2.Layouts, values: Sequence[Value]) -> list[ValueConstraint]:
        if len(given.layouts) != len(values):
            raise SpeccError(
                f"it has {len(given.layouts)} layouts, but needs one for each of {', '.join(map(repr, values))}"
            )
        pins = []
        for layout, value in zip(given.layouts, values, strict=True):
            with about(f"{value!r} cannot take its layout", ""):
                pins.append(read_layout(layout, value, self.mesh))
        return pins

    def pin(self, values: Sequence[Value], pins: Sequence[ValueConstraint], place: str) -> None:
        for value, pin in zip(values, pins, strict=True):
            add_pin(self.constraints.pins, value, pin._replace(place=place), self.mesh)

    def constraint(self, node: Node, rule: Rule, key: str, annotation: spec_pb2.NodeAnnotation) -> NodeConstraint:
        if key == "strategy":
            strategy, devices = list(_strategy(annotation.strategy)), self.stage_devices
            if gathers_weight(strategy, node, devices):
                weight = node.input(1)
                check_pieces(strategy[1:2], [(weight, weight.dims)])
                stored = Layout((blocks(weight.dims[0], device_axes([devices], devices)), ()))
                self.pin([weight], [ValueConstraint(stored)], annotation.place)
                strategy[1] = (1, 1)
            assignment = assignment_of(strategy, node, rule, devices)
            return NodeConstraint(assignment, frozenset(range(len(rule.loops))), annotation.place)
        if key == "inputs":
            return self.constraint_of_inputs(node, rule, annotation)
        if key == "experts" and rule.experts is not None:
            loop = rule.experts
        elif key != "experts" and rule.features:
            loop = rule.features[key == "column"]
        else:
            raise SpeccError("specc has no rule for splitting it")
        axes = read_axes(getattr(annotation, key), self.mesh)
        block = self.blocks.around(node, loop, axes)
        cuts = (block and block.cuts(node, loop)) or blocks(rule.loops[loop].size, axes)
        assignment = Layout.of(len(rule.loops), ((loop, cut) for cut in cuts))
        if not are_independent(axes):
            raise SpeccError("it names an axis twice")
        if not rule.loops[loop].admits(cuts) or not fit(cuts, rule.loops[loop].size):
            raise SpeccError(f"those features, {rule.loops[loop].name}, cannot be split", f"the node's rule is {rule}")
        return NodeConstraint(assignment, frozenset(), annotation.place)

    def constraint_of_inputs(self, node: Node, rule: Rule, annotation: spec_pb2.NodeAnnotation) -> NodeConstraint:
        operands = data_operands(node, rule)
        pins = self.layouts(annotation.inputs, [operand.value for operand in operands])
        assignment, closed = rule.unsplit, set[int]()
        for (_, tensor), pin in zip(operands, pins, strict=True):
            assignment = rule.extended(assignment, rule.lift(tensor, pin.layout))
            closed.update(loop for dim, loops in enumerate(tensor.dims) if dim not in pin.open for loop in loops)
        for (value, tensor), pin in zip(operands, pins, strict=True):
            needed = rule.layout(tensor, assignment)
            if not pin.allows(needed):
                is_alone = rule.layout(tensor, rule.extended(rule.unsplit, rule.lift(tensor, pin.layout))) != pin.layout
                raise SpeccError(
                    f"{value.name} is given as {pin.layout.text(value.dims, self.mesh)}, "
                    f"but the node would need it as {needed.text(value.dims, self.mesh)}",
                    why_whole(node, rule) if is_alone else f"the operands must be split alike on each loop of {rule}",
                )
        return NodeConstraint(assignment, frozenset(closed), annotation.place)


def _combined(rule: Rule, node_constraints: Sequence[NodeConstraint]) -> NodeConstraint:
    """Several keys on one node, such as `column` on one axis and `row` on another."""
    assignment = node_constraints[0].assignment
    for constraint in node_constraints[1:]:
        assignment = rule.extended(assignment, constraint.assignment)
    for constraint in node_constraints:
        is_same = all(assignment.dims[loop] == constraint.assignment.dims[loop] for loop in constraint.closed)
        if not is_same or not assignment.covers(constraint.assignment):
            raise SpeccError(f"it contradicts the node's annotation at {node_constraints[0].place or 'another place'}")
    return NodeConstraint(
        assignment,
        frozenset().union(*(constraint.closed for constraint in node_constraints)),
        node_constraints[0].place,
    )
