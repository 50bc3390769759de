"""Planning, as a list of steps. Each makes a new plan from the one before, and changes nothing in that."""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from specc.decoder.encoder import encoder_values
from specc.errors import Faults
from specc.ir.collectives import EVERY_COLLECTIVE
from specc.ir.graph import Graph, Node
from specc.passes.pipeline import dump
from specc.plan.constraints.linear import Blocks
from specc.plan.constraints.read import Constraints, constrain
from specc.plan.pipeline.phases import phases_of, step_stages
from specc.plan.pipeline.stages import stages_of
from specc.plan.plan import Plan
from specc.plan.propagate.overlap import overlap_groups
from specc.plan.propagate.partials import delay_reductions
from specc.plan.propagate.refine import refine
from specc.plan.propagate.shardings import Shardings
from specc.plan.propagate.spread import propagate
from specc.plan.reshard.planner import Resharder
from specc.plan.schedule.buckets import bucket_reductions
from specc.plan.schedule.scheduler import schedule
from specc.plan.text import plan_text
from specc.rules import Rules, linear_in
from specc.rules.rule import Kind, splittable_kinds
from specc.schemas.spec_pb2 import Spec
from specc.spec.match.annotations import Annotations, match
from specc.spec.match.layouts import mesh_of
from specc.spec.training import read_training


class _Context(NamedTuple):
    constraints: Constraints
    resharder: Resharder
    kinds: frozenset[Kind]  # of the loops that may be split without an annotation
    detailed: Set[Node] | None  # the nodes that the spec lays out itself, or `None` if no cut may overlap


def plan_for(
    graph: Graph,
    rules: Rules,
    spec: Spec,
    collectives: frozenset[str] = EVERY_COLLECTIVE,
    blocks: Blocks | None = None,
    may_overlap: bool = True,
) -> Plan:
    """Validates the spec against the graph, and decides all that it leaves open."""
    mesh, faults, step = mesh_of(spec), Faults(), read_training(graph.source)
    annotations = match(spec, graph, mesh, linear_in(rules), faults)
    with faults.collect():
        constraints = constrain(rules, mesh, annotations, blocks or Blocks(rules), faults)
        is_pipelined = step and step.sums and constraints.stages
        stages = (
            step_stages(graph, step, constraints.stages)
            if step and is_pipelined
            else stages_of(graph, rules, constraints.stages)
        )
    faults.raise_any()
    # The gradient of a shared KV head would be partial on the ranks that hold it.
    detailed = _detailed(annotations, constraints) if may_overlap and not graph.source.is_trained else None
    context = _Context(constraints, Resharder(mesh.devices, collectives), splittable_kinds(collectives), detailed)
    plan = Plan(graph, spec, mesh, Shardings(rules, {}, constraints.pins, {}), constraints.stage_axis, stages)
    plan = replace(plan, collectives=collectives)
    if step and step.sums:
        plan = replace(plan, phases=phases_of(graph, step), sums=[graph.values[it] for it in step.sums if step.share])
    for name, run in _STEPS.items():
        dump(name, plan_text, plan := run(plan, context))
    for communication in plan.communications:
        context.resharder.require(communication.step.op)
    return plan


def _detailed(annotations: Annotations, constraints: Constraints) -> set[Node]:
    """`column` and `row` leave it to the compiler how the features are dealt out."""
    roles = {node for node, keys in annotations.keys.items() if keys.keys() <= {"column", "row", "stage"}}
    return constraints.node_constraints.keys() - roles


def _annotate(plan: Plan, context: _Context) -> Plan:
    rules, given = plan.shardings.rules, context.constraints.node_constraints
    assignments = {node: given[node].assignment if node in given else rules[node].unsplit for node in plan.graph.nodes}
    return replace(plan, shardings=replace(plan.shardings, assignments=assignments))


def _propagate(plan: Plan, context: _Context) -> Plan:
    found = propagate(plan.graph, plan.shardings, context.constraints, context.kinds)
    shardings = replace(plan.shardings, assignments=found.assignments, hints=found.hints)
    return replace(plan, shardings=shardings, reasons=found.reasons)


def _refine(plan: Plan, context: _Context) -> Plan:
    given = context.constraints.node_constraints
    return replace(plan, shardings=refine(plan.graph, plan.shardings, given, context.resharder, context.kinds))


def _overlap(plan: Plan, context: _Context) -> Plan:
    return (
        plan if context.detailed is None else replace(plan, shardings=overlap_groups(plan.shardings, context.detailed))
    )


def _delay_reductions(plan: Plan, _: _Context) -> Plan:
    return replace(plan, shardings=delay_reductions(plan.graph, plan.shardings, plan.stages, set(plan.sums)))


def _schedule(plan: Plan, context: _Context) -> Plan:
    actions, inputs, outputs = schedule(plan.graph, plan.shardings, plan.stages, plan.phases, context.resharder)
    return replace(plan, actions=actions, inputs=inputs, outputs=outputs)


def _bucket_reductions(plan: Plan, _: _Context) -> Plan:
    return replace(plan, actions=bucket_reductions(plan.actions, encoder_values(plan.graph)))


_STEPS = {
    "annotate": _annotate,
    "propagate": _propagate,
    "refine": _refine,
    "overlap": _overlap,
    "delay_reductions": _delay_reductions,
    "schedule": _schedule,
    "bucket_reductions": _bucket_reductions,
}
