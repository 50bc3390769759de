"""Collecting annotations from wherever they can be written."""

import os
from collections.abc import Callable
from functools import cache

from specc.converters import ir11_read, mindspore_file, mindspore_read
from specc.converters.losses import reporting_losses
from specc.errors import Faults
from specc.ir.graph import Graph
from specc.ir.source.model import Source
from specc.passes.load import load_graph
from specc.schemas import spec_pb2 as pb
from specc.spec.embedded import read_embedded
from specc.spec.text.document import parse, read_file
from specc.spec.text.read import SpecLike, read_document, read_spec


def gather_specs(source: Source, spec: SpecLike | None) -> list[pb.Spec]:
    """The layers for `merge`, weakest first: the model's IR 11 fields, its metadata, then the user's spec."""
    layers, faults = [], Faults()
    # The outside formats can only be read against a graph. The plan's own needs `dims` and `fix`, which come later.
    graph = cache(lambda: load_graph(source))
    with faults.collect():
        if ir11_read.has_fields(source.proto):
            with reporting_losses(source.place) as losses:
                layers.append(ir11_read.to_spec(graph(), losses))
    with faults.collect():
        layers.append(read_embedded(source))
    with faults.collect():
        if isinstance(spec, str | os.PathLike):
            layers.append(_read_any(read_file(spec), str(spec), graph))
        elif spec is not None:
            layers.append(read_spec(spec))
    faults.raise_any()
    return layers


def _read_any(content: bytes, name: str, graph: Callable[[], Graph]) -> pb.Spec:
    """A spec or a MindSpore strategy file, told apart by content."""
    with reporting_losses(name) as losses:
        if mindspore_file.is_binary_form(content):
            file = mindspore_file.from_binary(content, name, losses)
        elif mindspore_file.is_json_form(document := parse(content, name)):
            file = mindspore_file.from_json(document, losses)
        else:
            return read_document(document, name)
        return mindspore_read.to_spec(file, graph(), name, losses)
