"""Writing a plan into ONNX's own sharding fields (IR 11), for each node's operands, results and stage."""

from collections.abc import Iterator

import onnx

from specc.converters.ir11_devices import write_holders
from specc.converters.lost_details import LostDetails
from specc.ir.graph import Value
from specc.layout.cut import factors
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, count_of
from specc.layout.size import Size
from specc.plan.constraints.strategy import data_operands
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Compute, Reshard
from specc.spec.embedded import nested_nodes
from specc.spec.globs import grouped

_CONFIGURATION = "specc"
_IR_VERSION = 11


def clear_fields(model: onnx.ModelProto) -> None:
    del model.configuration[:]
    for node in (*model.graph.node, *nested_nodes(model)):
        del node.device_configurations[:]


def write_fields(model: onnx.ModelProto, plan: Plan, losses: LostDetails) -> None:
    """`model` is a copy of the plan's source."""
    clear_fields(model)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.configuration.add(name=_CONFIGURATION, num_devices=plan.mesh.devices)
    protos = {(node.op_type, *node.output): node for node in model.graph.node}
    computes = [action for action in plan.actions if isinstance(action, Compute)]
    for compute, *repeats in grouped(computes, lambda compute: compute.node):
        node, stage, layouts = compute.node, compute.stage, dict(_layouts(compute, plan, losses))
        proto = protos.get((node.op, *(value.name if value else "" for value in node.writes)))
        if repeats:
            losses.add("IR 11 gives a node one stage, so these, which run in several, get no fields", node.name)
        elif proto is not None and node.name == node.origin.name:
            own = proto.device_configurations.add(configuration_id=_CONFIGURATION)
            if plan.stage_axis.size > 1:
                own.pipeline_stage = stage
            ranks = [rank for rank in range(plan.mesh.devices) if plan.stage_axis.coordinate(rank) == stage]
            own.sharding_spec.extend(_sharding(value, layout, ranks) for value, layout in layouts.items())
        elif stage or not all(layout.is_replicated for layout in layouts.values()):
            losses.add(
                "the nodes of an inlined function or branch, and canonicalised ones, get no IR 11 fields", node.name
            )
    for action in plan.actions:
        if isinstance(action, Reshard) and action.source.value.producer() is None:
            losses.add(
                "IR 11 says how nodes read these inputs and weights, not how they are given", action.source.value.name
            )


def _layouts(compute: Compute, plan: Plan, losses: LostDetails) -> Iterator[tuple[Value, Layout]]:
    found: dict[Value, set[Layout]] = {}
    for value, tensor in data_operands(compute.node, compute.rule):
        found.setdefault(value, set()).add(compute.rule.layout(tensor, compute.assignment))
    for value, made, _ in filter(None, compute.results):
        # A pending sum is implicit: the shardings of the nodes that read it say where it ends up.
        if not (layout := plan.shardings.pinned(value) or made).partial:
            found[value] = {layout}
    for value, (layout, *others) in found.items():
        if others:
            losses.add("IR 11 has one sharding for each tensor of a node, but these are read in two", value.name)
        elif value.sizes is not None:
            if not all(cut.is_even for _, cut in layout.placed()):
                losses.add(
                    "IR 11 leaves the sizes of uneven shards to the reader; specc puts the longer first", value.name
                )
            yield value, layout


def _sharding(value: Value, layout: Layout, ranks: list[int]) -> onnx.ShardingSpecProto:
    sharding = onnx.ShardingSpecProto(tensor_name=value.name)
    axes: list[Axis] = []
    for dim, cuts in enumerate(layout.dims):
        if cuts:
            parts = factors(cuts, value.dims[dim])
            sharding.sharded_dim.add(axis=dim, simple_sharding=[_simple(size, count_of(over)) for size, over in parts])
            axes += [axis for part in parts for axis in part.axes]
    write_holders(sharding, tuple(axes), ranks)
    return sharding


def _simple(size: Size, shards: int) -> onnx.SimpleShardedDimProto:
    if isinstance(size, int):
        return onnx.SimpleShardedDimProto(dim_value=size, num_shards=shards)
    return onnx.SimpleShardedDimProto(dim_param=str(size), num_shards=shards)
