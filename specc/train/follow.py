"""Annotating a training step from the plan of its forward pass.

Each forward node is split as it was planned. Its backward nodes read its tensors, and their gradients, in the layouts
that it did. State leaves in the layout that it came in. The planner then finds the collectives, as for any model.
"""

import glob
from collections.abc import Iterator, Mapping
from typing import Any

from specc.errors import Faults, warn
from specc.ir.batch import batch_dimensions
from specc.ir.graph import Graph, Node, Value
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, count_of
from specc.layout.size import evaluate
from specc.plan.constraints.strategy import data_operands
from specc.plan.plan import Plan
from specc.rules import linear_in, rules_of, slots
from specc.rules.rule import ANY_KIND, Kind, Rule
from specc.schemas.spec_pb2 import Layouts, Spec, Strategy
from specc.schemas.training_pb2 import TrainingStep
from specc.spec.match.annotations import match
from specc.spec.match.layouts import write_layout
from specc.train.lineage import Lineage, StepModel, key_of

_Layouts = Mapping[str, Layout]  # by the names of values, which the forward graph and the step share


def step_spec(step: StepModel, graph: Graph, forward: Plan, shard_optimizer: bool, shard_parameters: bool) -> Spec:
    """`graph` is the step's. Only what propagation might decide otherwise is written down."""
    mesh, axes = forward.mesh, _batch_axes(forward) if shard_optimizer or shard_parameters else ()
    spec = Spec(format=forward.spec.format, mesh=forward.spec.mesh, devices=None if mesh.axes else mesh.devices)
    if mesh.devices == 1:
        return spec
    follower = Follower(step.lineage, graph, forward)
    follower.pin_state(step.description, axes, shard_parameters)
    follower.follow()
    for value, layout in follower.pins.items():
        if value.sizes is not None:
            spec.tensors.add(pattern=glob.escape(value.name), layout=write_layout(layout, value.dims, mesh))
    for node in graph.nodes:
        keys: dict[str, Any] = {"stage": step.lineage.stages.get(key_of(node))}
        op, strategy = follower.annotated.get(key_of(node), ("", None))
        keys |= {"strategy": strategy} if strategy and op == node.op else {"inputs": follower.inputs(node)}
        if any(given is not None for given in keys.values()):
            spec.nodes.add(pattern=glob.escape(node.name), **keys)
    return spec


class Follower:
    """Walks a step's graph, and gives each node the split of the forward node that it belongs to."""

    def __init__(self, lineage: Lineage, graph: Graph, forward: Plan) -> None:
        self.lineage, self.backward, self.graph, self.mesh = lineage, lineage.backward, graph, forward.mesh
        self.rules, shardings = rules_of(graph), forward.shardings
        self.assignments: dict[Node, Layout] = {}
        self.decisive: set[Node] = set()  # the nodes whose splits must be written down
        # What each node is to follow, under the name of its first result.
        self.guides = {
            key_of(n): _layouts(n, shardings.rules[n], shardings.assignments[n]) for n in forward.graph.nodes
        }
        self.annotated = _annotated(forward)
        self.pins = {graph.values[name]: layout for name, layout in _pins(graph, forward)}
        self.held: dict[Value, Layout] = {}

    def pin_state(self, step: TrainingStep, batch_axes: Axes, shard_parameters: bool) -> None:
        values, lineage = self.graph.values, self.lineage
        for parameter in step.parameters:
            weight = values[parameter.input]
            updated = _scattered(weight, self.pins[weight], batch_axes)
            self.pins[weight] = self.pins[values[parameter.output]] = updated if shard_parameters else self.pins[weight]
            self.pins |= {values[name]: updated for name in lineage.moments[weight.name]}
            for name in lineage.updates[weight.name]:
                if node := values[name].producer():
                    self.guides[name] = {value.name: updated for value in node.operands if value.rank}
        self.pins |= {values[name]: self.pins[values[lineage.twins[name]]] for name in lineage.stored_copies}
        self.pins |= {values[each.output]: self.pins[values[each.input]] for each in step.statistics}

    def follow(self) -> None:
        self.held = dict(self.pins)
        for node in self.graph.nodes:
            self.assign(node)
            origin = key_of(self.backward.made_for.get(key_of(node), node))
            # A sum that took its reader's cuts would have each of its partial terms reduced on its own.
            if self.twin(origin) in self.annotated or key_of(node) in self.backward.sums:
                self.decisive.add(node)

    def inputs(self, node: Node) -> Layouts | None:
        """What to annotate the node's operands with, if anything."""
        rule = self.rules[node]
        operands = data_operands(node, rule) if node in self.decisive else ()
        layouts = [
            write_layout(rule.layout(it, self.assignments[node]), value.dims, self.mesh) for value, it in operands
        ]
        return Layouts(layouts=layouts) if layouts else None

    def twin(self, name: str) -> str:
        return self.lineage.twins.get(name, name)

    def guide(self, node: Node) -> _Layouts:
        if (origin := self.backward.made_for.get(key := key_of(node))) is None:
            return self.guides.get(self.lineage.originals.get(key, key)) or self.guides.get(self.twin(key), {})
        layouts = self.guides.get(key_of(origin), {})
        mirrors = {name: self.twin(value.name) for name, value in self.backward.mirrors[origin].items()}
        return {**layouts, **{name: layouts[value] for name, value in mirrors.items() if value in layouts}}

    def assign(self, node: Node) -> None:
        rule, guide = self.rules[node], self.guide(node)
        # A gradient slides along an image in another way than its forward node does.
        kinds = ANY_KIND - {Kind.WINDOWED} if key_of(node) in self.backward.made_for else ANY_KIND
        assignment = rule.unsplit
        for slot, value, _ in slots(node, rule):
            if layout := guide.get(self.twin(value.name)) or (self.held.get(value) if slot < len(node.reads) else None):
                assignment = rule.taking(assignment, slot, layout, kinds)
        self.assignments[node] = assignment
        layouts = _layouts(node, rule, assignment)
        self.guides[key_of(node)] = {self.twin(name): layout for name, layout in layouts.items()}
        for value in node.operands:
            if (held := self.held.get(value)) and held != layouts[value.name]:
                self.note_change(value, node, is_slice=layouts[value.name].covers(held))
        for value in node.results:
            self.held.setdefault(value, layouts[value.name])
            if self.held[value] != layouts[value.name]:
                self.decisive.add(node)

    def note_change(self, value: Value, reader: Node, is_slice: bool) -> None:
        """Fixes the splits of all nodes around a change of layout, so that data moves just there."""
        self.decisive.add(reader)
        if not is_slice:
            self.decisive.update(use.node for use in value.uses())
            self.decisive.update(filter(None, [value.producer()]))


def _layouts(node: Node, rule: Rule, assignment: Layout) -> _Layouts:
    whole = {value.name: Layout.replicated(value.rank) for value in (*node.operands, *node.results)}
    return whole | {value.name: rule.layout(tensor, assignment) for _, value, tensor in slots(node, rule)}


def _pins(graph: Graph, forward: Plan) -> Iterator[tuple[str, Layout]]:
    """Yields the layouts of the step's inputs, and of the values that annotations hold to one."""
    shardings, known = forward.shardings, forward.graph.values
    for value in graph.inputs:
        yield value.name, shardings.made(known[value.name]) if value.name in known else Layout.replicated(value.rank)
    for value in shardings.pins:
        if value.name in graph.values and (pinned := shardings.pinned(value)):
            yield value.name, pinned if value.producer() else shardings.made(value)


def _annotated(plan: Plan) -> dict[str, tuple[str, Strategy | None]]:
    """The nodes whose splits are annotated, with their operators and their strategies, which are kept as written."""
    rules = plan.shardings.rules
    found = match(plan.spec, plan.graph, plan.mesh, linear_in(rules), Faults())
    return {
        key_of(node): (node.op, keys["strategy"].strategy if "strategy" in keys else None)
        for node, keys in found.keys.items()
        if isinstance(node, Node) and keys.keys() - {"stage"}
    }


def _batch_axes(forward: Plan) -> Axes:
    value, dim = batch_dimensions(forward.graph)[0]
    axes = tuple(axis for cut in forward.inputs[value].dims[dim] for axis in cut.axes)
    if not axes:
        warn("the batch is not split, so there is no axis to shard the state over; give --dp")
    return axes


def _scattered(weight: Value, stored: Layout, axes: Axes) -> Layout:
    """The layout with one more dimension cut by `axes`, evenly if possible. A vector is left to the buckets."""
    count, lengths = count_of(axes), [evaluate(length) for length in weight.dims]
    whole = [dim for dim, length in enumerate(lengths) if not stored.dims[dim] and length >= count]
    if not axes or weight.rank < 2 or not whole:
        return stored
    dim = min(whole, key=lambda dim: lengths[dim] % count > 0)
    return stored.extended(Layout.of(weight.rank, ((dim, cut) for cut in blocks(lengths[dim], axes))), weight.dims)
