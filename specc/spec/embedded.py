"""Annotations inside a model, as `metadata_props`."""

import glob
import json
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from google.protobuf import json_format

from specc.errors import SpeccError, printable
from specc.schemas import spec_pb2 as pb
from specc.source.model import Source
from specc.source.walk import all_nodes, subgraphs
from specc.spec.faults import SpecFaults
from specc.spec.limits import FORMAT
from specc.spec.merge import merge
from specc.spec.text.document import parse
from specc.spec.text.item import Item
from specc.spec.text.notation import read_strategy
from specc.spec.text.read import salvage_document
from specc.spec.validate import check_ranks

SPEC_KEY = "specc.spec"
DEVICES_KEY = "specc.devices"
STRATEGY_KEY = "specc.strategy"
PLACE_KEY = "specc.place"  # on a traced node or tensor: the source line that errors in its annotation point to


def node_name(node: onnx.NodeProto, index: int) -> str:
    """What a spec calls the node at `index` of its graph."""
    return node.name or f"{node.op_type}_{index}"


def read_embedded(source: Source) -> pb.Spec:
    """Returns `specc.spec` over the keys that are written by hand, which is empty if the model has none of them."""
    found = salvage_embedded(source, faults := SpecFaults())
    faults.raise_any()
    return found


def salvage_embedded(source: Source, faults: SpecFaults) -> pb.Spec:
    """Returns the valid part of what `read_embedded` reads, and adds the errors of the rest to `faults`."""
    layers, place = [_read_by_hand(source, faults)], f"{source.place}: {SPEC_KEY}"
    with faults.collect_in_mesh():
        if (text := _lookup(source.proto.metadata_props, SPEC_KEY, place)) is not None:
            layers.append(_read_stored(text, place, _source_lines(source.proto.graph), faults))
    return merge(layers)


def clear_embedded(model: onnx.ModelProto) -> None:
    for entries in (model.metadata_props, *(node.metadata_props for node in (*model.graph.node, *nested_nodes(model)))):
        for entry in [entry for entry in entries if entry.key in (SPEC_KEY, DEVICES_KEY, STRATEGY_KEY)]:
            entries.remove(entry)


def write_embedded(model: onnx.ModelProto, spec: pb.Spec) -> None:
    """Makes `spec` the model's only annotations in metadata."""
    clear_embedded(model)
    data: dict[str, Any] = {"format": FORMAT} | json_format.MessageToDict(spec, preserving_proto_field_name=True)
    for annotation in (*data.get("tensors", ()), *data.get("nodes", ())):
        annotation.pop("place", None)
    model.metadata_props.add(key=SPEC_KEY, value=json.dumps(data, separators=(",", ":"), ensure_ascii=False))


def _source_lines(graph: onnx.GraphProto) -> dict[str, str]:
    """By the pattern that matches just that node or tensor."""
    named: list[Any] = [*graph.node, *graph.input, *graph.initializer]
    lines = ((each.name, _lookup(each.metadata_props, PLACE_KEY, each.name)) for each in named if each.metadata_props)
    return {glob.escape(name): printable(line) for name, line in lines if line and isinstance(name, str)}


def _read_stored(text: str, place: str, lines: Mapping[str, str], faults: SpecFaults) -> pb.Spec:
    spec = salvage_document(parse(text, place, faults), place, faults)
    for tensor in spec.tensors:
        tensor.place = lines.get(tensor.pattern, place)  # the JSON has no lines that a user could look up
    for node in spec.nodes:
        node.place = lines.get(node.pattern, place)
    return spec


def _read_by_hand(source: Source, faults: SpecFaults) -> pb.Spec:
    spec = pb.Spec(format=FORMAT)
    with faults.collect_in_mesh():
        if (text := _lookup(source.proto.metadata_props, DEVICES_KEY, source.place)) is not None:
            check_ranks([devices := Item(text, source.place).number(DEVICES_KEY)], source.place)
            spec.devices = devices
    place = f"{source.place}: {STRATEGY_KEY}"
    for index, node in enumerate(source.proto.graph.node):
        if not node.metadata_props:
            continue
        with faults.collect():
            if (text := _lookup(node.metadata_props, STRATEGY_KEY, place)) is not None:
                name = node_name(node, index)
                strategy = read_strategy(Item(text, place), f'the strategy of node "{name}"')
                spec.nodes.add(pattern=glob.escape(name), strategy=strategy, place=place)
    for node in nested_nodes(source.proto):
        if any(entry.key == STRATEGY_KEY for entry in node.metadata_props):
            subject = f'node "{node.name}" ({node.op_type}) is inside a function or subgraph'
            faults.add(SpeccError(subject, "annotate the node that calls it, or name it in a spec file", place=place))
    return spec


def nested_nodes(model: onnx.ModelProto) -> Iterable[onnx.NodeProto]:
    """The nodes of functions and subgraphs."""
    yield from all_nodes(node for function in model.functions for node in function.node)
    bodies = (graph for node in model.graph.node if node.attribute for graph in subgraphs(node))
    yield from all_nodes(inner for graph in bodies for inner in graph.node)


def _lookup(entries: Iterable[onnx.StringStringEntryProto], key: str, place: str) -> str | None:
    values = {entry.value for entry in entries if entry.key == key}
    if len(values) > 1:
        raise SpeccError(f"the metadata gives {key} twice, with different values", place=place)
    value = next(iter(values), None)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
