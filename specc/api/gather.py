"""Collecting annotations from wherever they can be written."""

import os
from collections.abc import Callable
from functools import cache

from specc.converters import ir11_read, mindspore_file, mindspore_read
from specc.converters.lost_details import reporting_lost_details
from specc.errors import Faults, SpeccError
from specc.ir.graph import Graph
from specc.ir.inputs import declared_inputs, fixed_arrays
from specc.passes.load import load_graph
from specc.schemas import spec_pb2 as pb
from specc.source.model import Source
from specc.spec.embedded import salvage_embedded
from specc.spec.faults import SpecFaults
from specc.spec.text.document import parse, read_file
from specc.spec.text.read import SpecLike, salvage_document, salvage_spec


def gather_specs(source: Source, spec: SpecLike | None, faults: SpecFaults) -> list[pb.Spec]:
    """Returns the layers for `merge`, weakest first: the model's IR 11 fields, its metadata, then the user's spec.

    Each layer has what is valid of it. The errors of the rest go to `faults`.
    """
    layers = []
    # The outside formats can only be read against a graph. The plan's own needs `dims` and `fix`, which come later.
    graph = cache(lambda: load_graph(source))
    with faults.collect_in_mesh():
        if ir11_read.has_fields(source.proto):
            with reporting_lost_details(source.place) as losses:
                layers.append(ir11_read.to_spec(graph(), losses))
    with faults.collect_in_mesh():
        layers.append(salvage_embedded(source, faults))
    return [*layers, *read_given(spec, graph, faults)]


def read_given(spec: SpecLike | None, graph: Callable[[], Graph] | None, faults: SpecFaults) -> list[pb.Spec]:
    """Returns the layer of the user's spec, if there is one. A MindSpore strategy file is read only with a `graph`."""
    with faults.collect_in_mesh():
        if isinstance(spec, str | os.PathLike):
            return [_read_any(read_file(spec), str(spec), graph, faults)]
        if spec is not None:
            return [salvage_spec(spec, faults)]
    return []


def _read_any(content: bytes, name: str, graph: Callable[[], Graph] | None, faults: SpecFaults) -> pb.Spec:
    """Reads a spec or a MindSpore strategy file, told apart by content."""
    with reporting_lost_details(name) as losses:
        if mindspore_file.is_binary_form(content):
            file = mindspore_file.from_binary(content, name, losses)
        elif mindspore_file.is_json_form(document := parse(content, name, faults)):
            file = mindspore_file.from_json(document, losses)
        else:
            return salvage_document(document, name, faults)
        return mindspore_read.to_spec(file, graph(), name, losses) if graph else pb.Spec()


def drop_unusable_bindings(source: Source, spec: pb.Spec, faults: Faults) -> None:
    """Reports and removes the `dims` and `fix` that do not suit the model's inputs, so that the graph can be read."""

    def passes(check: Callable[..., object], *args: object) -> bool:
        try:
            check(*args)
        except SpeccError as error:
            for fault in error.faults:
                fault.place = fault.place or source.place
            faults.add(error)
            return False
        return True

    model, dims = source.proto, {dim.name: dim.size for dim in spec.dims}
    if dims and not passes(declared_inputs, model.graph, dims):
        dims = {name: size for name, size in dims.items() if passes(declared_inputs, model.graph, {name: size})}
    fix = {it.name: it.value for it in spec.fix if passes(fixed_arrays, model, {it.name: it.value}, dims)}
    del spec.dims[:], spec.fix[:]
    spec.dims.extend(pb.BoundDim(name=name, size=size) for name, size in dims.items())
    spec.fix.extend(pb.FixedInput(name=name, value=value) for name, value in fix.items())
