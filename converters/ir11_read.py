"""Reading ONNX's own sharding fields (IR 11) into a Spec, with the checks that `onnx.checker` lacks."""

import glob
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx

from specc.converters.ir11_devices import Holders, axes_of, read_holders
from specc.converters.lost_details import LostDetails
from specc.errors import Faults, SpeccError, nearest
from specc.ir.graph import Call, Graph, Node, Value
from specc.layout.mesh import Axis
from specc.layout.size import symbols
from specc.plan.constraints.read import STAGE_AXIS
from specc.plan.constraints.strategy import data_operands
from specc.rules import rule_of
from specc.schemas import spec_pb2 as pb
from specc.spec.embedded import nested_nodes, node_name
from specc.spec.limits import LARGEST_NUMBER
from specc.spec.match.annotations import about
from specc.spec.validate import check_ranks, given_keys


class _Entry(NamedTuple):
    """What one node says under the configuration that is read."""

    name: str
    stage: int | None
    layouts: dict[str, pb.Layout]
    devices: set[frozenset[int]]  # the sets of devices that its tensors are on


def has_fields(model: onnx.ModelProto) -> bool:
    nodes = (*model.graph.node, *nested_nodes(model))
    return bool(model.configuration) or any(node.device_configurations for node in nodes)


def to_spec(graph: Graph, losses: LostDetails) -> pb.Spec:
    model, place = graph.source.proto, f"{graph.source.place}: IR 11"
    configuration = _configuration(model, place, losses)
    losses.add(
        "sharding inside functions and subgraphs is not read",
        *(node.name or node.op_type for node in nested_nodes(model) if node.device_configurations),
    )
    entries, faults = [], Faults()
    for index, proto in enumerate(model.graph.node):
        with faults.collect():
            if own := _own_configuration(proto, node_name(proto, index), model, place):
                entries.append(
                    _read_entry(proto, node_name(proto, index), own, configuration.num_devices, graph, place)
                )
    faults.raise_any()

    stages, axis = _pipeline(entries, configuration.num_devices, place, losses)
    spec = pb.Spec(devices=configuration.num_devices)
    if axis.size > 1:
        sizes = {"outer": spec.devices // axis.span, STAGE_AXIS: axis.size, "inner": axis.stride}
        spec.mesh.extend(pb.MeshAxis(name=name, size=size) for name, size in sizes.items() if size > 1)
    nodes: dict[str, Node | Call] = {node.name: node for node in graph.nodes}
    nodes |= {call.name: call for call in graph.calls}
    for entry in entries:
        annotation = _annotation(entry, nodes.get(entry.name), losses)
        if entry.stage in stages and entry.name in nodes:
            annotation.stage = stages[entry.stage]
        if given_keys(annotation):
            annotation.place = place
            spec.nodes.append(annotation)
    return spec


def _configuration(model: onnx.ModelProto, place: str, losses: LostDetails) -> onnx.DeviceConfigurationProto:
    if not model.configuration:
        raise SpeccError("nodes have device configurations, but the model declares none", place=place)
    first, *others = model.configuration
    if not first.name or len({one.name for one in model.configuration}) < len(model.configuration):
        raise SpeccError("each device configuration needs a name of its own", place=place)
    check_ranks([max(first.num_devices, 0)], place)
    if len(first.device) not in (0, first.num_devices):
        raise SpeccError(f'"{first.name}" has {first.num_devices} devices, but names {len(first.device)}', place=place)
    losses.add(
        f'only the first device configuration, "{first.name}", is read; these are not', *(o.name for o in others)
    )
    losses.add("devices become ranks, in order, and lose their names", *first.device)
    return first


def _own_configuration(
    node: onnx.NodeProto, name: str, model: onnx.ModelProto, place: str
) -> onnx.NodeDeviceConfigurationProto | None:
    declared = [configuration.name for configuration in model.configuration]
    found: dict[str, onnx.NodeDeviceConfigurationProto] = {}
    for own in node.device_configurations:
        subject = f'node "{name}" ({node.op_type}) has the device configuration "{own.configuration_id}"'
        if own.configuration_id not in declared:
            raise SpeccError(f"{subject}, which the model does not declare", place=place)
        if found.setdefault(own.configuration_id, own) != own:
            raise SpeccError(f"{subject} twice", place=place)
    return found.get(declared[0])


def _read_entry(
    node: onnx.NodeProto, name: str, own: onnx.NodeDeviceConfigurationProto, devices: int, graph: Graph, place: str
) -> _Entry:
    entry, faults = _Entry(name, own.pipeline_stage if own.HasField("pipeline_stage") else None, {}, set()), Faults()
    subject, tensors = f'node "{name}" ({node.op_type})', [tensor for tensor in (*node.input, *node.output) if tensor]
    if own.pipeline_stage < 0:
        faults.add(SpeccError(f"{subject} has the pipeline stage {own.pipeline_stage}", place=place))
    for sharding in own.sharding_spec:
        with faults.collect(), about(f'{subject} cannot use its sharding of "{sharding.tensor_name}"', place):
            if sharding.tensor_name not in tensors:
                raise SpeccError("the node has no such input or output", nearest(str(sharding.tensor_name), tensors))
            holders = read_holders(sharding, devices)
            layout = _read_layout(sharding, holders, graph.values[sharding.tensor_name])
            if entry.layouts.setdefault(sharding.tensor_name, layout) != layout:
                raise SpeccError("the node gives this tensor another sharding too")
            entry.devices.add(frozenset(device for members in holders for device in members))
    faults.raise_any()
    return entry


def _read_layout(sharding: onnx.ShardingSpecProto, holders: Holders, value: Value) -> pb.Layout:
    layout = pb.Layout(dims=[pb.Dimension() for _ in value.dims])
    factors, counts = [], []
    for sharded in sharding.sharded_dim:
        if not sharded.HasField("axis") or not -value.rank <= sharded.axis < value.rank:
            raise SpeccError(f"{value!r} has no axis {sharded.axis if sharded.HasField('axis') else 'that is given'}")
        if layout.dims[sharded.axis].factors or not sharded.simple_sharding:
            raise SpeccError(f"axis {sharded.axis} is listed twice, or with no `simple_sharding`")
        for simple in sharded.simple_sharding:
            if simple.num_shards < 1:
                raise SpeccError(
                    f"axis {sharded.axis} is cut in {simple.num_shards}", "`num_shards` must be at least 1"
                )
            factors.append(layout.dims[sharded.axis].factors.add())
            factors[-1].MergeFrom(_read_size(simple, value, sharded.axis, len(sharded.simple_sharding) == 1))
            counts.append(simple.num_shards)
    if math.prod(counts) == 1:  # every listed device holds all of it
        return pb.Layout(dims=[pb.Dimension() for _ in value.dims])
    if math.prod(counts) != len(holders):
        raise SpeccError(f"it makes {math.prod(counts)} shards, but lists {len(holders)} devices or groups")
    for factor, axes in zip(factors, axes_of(holders, tuple(counts)), strict=True):
        factor.axes.extend(pb.Axis(stride=axis.stride, size=axis.size) for axis in axes)
    return layout


def _read_size(simple: onnx.SimpleShardedDimProto, value: Value, axis: int, is_alone: bool) -> pb.Factor:
    """A `dim_param` may be a product, `12*batch`. One that the dimension does not know stands for what remains."""
    length = value.dims[axis]
    if simple.HasField("dim_value"):
        if not 0 <= simple.dim_value <= LARGEST_NUMBER or (
            is_alone and isinstance(length, int) and simple.dim_value != length
        ):
            raise SpeccError(f"axis {axis} of {value!r} does not have the length {simple.dim_value}")
        return pb.Factor(size=None if is_alone else simple.dim_value)
    known = {atom.name for atom in symbols(length)}
    parts = [simple.dim_param] if simple.dim_param in known else str(simple.dim_param).split("*")
    numbers = [int(part) for part in parts if part.isdecimal() and len(part) < 10]
    names = [part for part in parts if part in known]
    if is_alone or len(numbers) + len(names) < len(parts) or math.prod(numbers) > LARGEST_NUMBER:
        return pb.Factor()
    return pb.Factor(size=math.prod(numbers) if numbers else None, symbols=names)


def _pipeline(
    entries: Sequence[_Entry], devices: int, place: str, losses: LostDetails
) -> tuple[dict[int | None, int], Axis]:
    """The stage that each `pipeline_stage` becomes, and the axis along which the stages lie."""
    given = sorted({entry.stage for entry in entries if entry.stage is not None})
    used = {members for entry in entries for members in entry.devices}
    if used == {frozenset(range(devices))} or (not used and len(given) < 2):
        if len(given) > 1:
            losses.add("every stage uses all the devices, so these stages are not read", *map(str, given))
        return {}, Axis(devices, 1)
    count = devices // min(map(len, used)) if used else len(given)
    numbers = given if given and given[-1] < count else range(len(given))  # some tools count from 1
    stages: dict[int | None, int] = dict(zip(given, numbers, strict=True))
    if 0 < len(given) <= count and devices % count == 0:
        strides = (stride for stride in range(devices // count, 0, -1) if devices // count % stride == 0)
        for axis in (Axis(stride, count) for stride in strides):
            if _lie_along(axis, entries, stages, devices):
                return stages, axis
    culprit = next((entry.name for entry in entries if any(len(members) < devices for members in entry.devices)), None)
    raise SpeccError(
        f'node "{culprit}" has a tensor on only some of the {devices} devices'
        if culprit
        else f"{count} stages cannot share {devices} devices equally",
        "specc spreads each tensor over all the devices of its node's `pipeline_stage`",
        "the stages must be of one size, and in the order of their devices",
        place=place,
    )


def _lie_along(axis: Axis, entries: Iterable[_Entry], stages: dict[int | None, int], devices: int) -> bool:
    members: dict[int, set[int]] = {}
    for rank in range(devices):
        members.setdefault(axis.coordinate(rank), set()).add(rank)
    return all(
        entry.stage in stages and used == members[stages[entry.stage]] for entry in entries for used in entry.devices
    )


def _annotation(entry: _Entry, node: Node | Call | None, losses: LostDetails) -> pb.NodeAnnotation:
    """Tensors that the node does not list stay open."""
    sides: dict[str, list[tuple[str, Value]]] = {}
    if isinstance(node, Call):
        sides["inputs"] = list(zip(node.arguments, node.inputs, strict=False))
        sides["outputs"] = [(value.name, value) for value in node.writes]
    elif node:
        sides["inputs"] = [(value.name, value) for value, _ in data_operands(node, rule_of(node))]
        sides["outputs"] = [(value.name, value) for value in node.results]
    annotation, unread = pb.NodeAnnotation(pattern=glob.escape(entry.name)), dict(entry.layouts)
    for key, tensors in sides.items():
        if any(name in entry.layouts for name, _ in tensors) and all(value.sizes is not None for _, value in tensors):
            for name, value in tensors:
                unread.pop(name, None)
                free = pb.Layout(dims=[pb.Dimension(open=True) for _ in value.dims])
                getattr(annotation, key).layouts.append(entry.layouts.get(name, free))
    split = (name for name, layout in unread.items() if any(dim.factors for dim in layout.dims))
    losses.add(
        "these are constants, shapes, unused or of unknown rank where they are sharded, so that is not read", *split
    )
    return annotation
