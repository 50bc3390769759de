"""Parting a decoder from the encoder that it was joined to.

Whatever follows from the encoder's inputs alone is computed once for each text. The *encodings* are those of its
results that the steps read, such as the keys and values of each cross-attention. They stay on their ranks.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from specc.decoder.inputs import DecoderInputs
from specc.decoder.interface import interface_of
from specc.errors import SpeccError
from specc.ir.batch import depends_on
from specc.ir.graph import Graph, Node, Value, downstream
from specc.ir.schema import SPECC
from specc.layout.size import Size, as_size, symbol
from specc.passes.fold import infer_shapes, remove_dead_nodes
from specc.passes.rewrite import Editor
from specc.schemas.bundle_pb2 import Decoder


class Sides(NamedTuple):
    """The values that only the encoder computes, and those that only the steps do. Either computes any other."""

    encoder: set[Value]
    step: set[Value]


def sides_of(graph: Graph, decoder: Decoder) -> Sides:
    """Divides the unsharded graph. An encoding must have a row for each text, so the steps compute one that has not."""
    inputs, rows = DecoderInputs(graph, decoder), graph.values[decoder.tokens].dims[0]
    given = {graph.values[name] for name in decoder.encoder.inputs}
    step = set(graph.inputs) - given
    step.update(value for value in graph.values.values() if inputs.counts_tokens(map(as_size, value.symbols)))
    while True:
        step = downstream(graph, step)
        encoder = downstream(graph, given) - step
        read = {value for node in graph if not step.isdisjoint(node.results) for value in node.operands}
        if not (rowless := {value for value in encoder & {*read, *graph.outputs} if not _has_rows(value, rows)}):
            return Sides(encoder, step)
        if not given.isdisjoint(rowless):
            raise SpeccError(f'its input "{min(it.name for it in given & rowless)}" has no row for each text')
        step |= rowless


def encoder_values(graph: Graph) -> set[Value]:
    """Returns the values that only the encoder computes, if the model has one and can generate."""
    decoder = interface_of(graph) if graph.source.notes is not None else None
    with suppress(SpeccError):
        return sides_of(graph, decoder).encoder if decoder and decoder.encoder.inputs else set()
    return set()


def _has_rows(value: Value, rows: Size) -> bool:
    return value.dims[:1] == (rows,) and not any(depends_on(length, rows) for length in value.dims[1:])


def keep_encoder(graph: Graph, encoder: Decoder.Encoder, rank: int) -> None:
    """Leaves of a rank's graph the part that takes the encoder's inputs and gives the encodings."""
    emit = Editor(graph)
    graph.remove(_transfers(graph, encoder.ranks[rank].step_transfers))
    graph.outputs.clear()
    for name, value in _encodings(graph, encoder, rank).items():
        emit.node("Identity", [value.name], [name])
        graph.outputs.append(graph.values[name])
    _keep_inputs(graph, [value for value in graph.inputs if value.name in encoder.inputs])


def drop_encoder(graph: Graph, encoder: Decoder.Encoder, rank: int) -> None:
    """Leaves of a rank's graph the part that takes the encodings as inputs. Each of their lengths becomes a symbol."""
    graph.remove(_transfers(graph, encoder.ranks[rank].encoder_transfers))
    inputs, lengths = [value for value in graph.inputs if value.name not in encoder.inputs], dict[Size, Size]()
    for name, value in _encodings(graph, encoder, rank).items():
        lengths |= {it: symbol(str(it)) for it in value.dims[1:] if not isinstance(it, int)}
        inputs.append(graph.define(Value(name, value.dtype, tuple(lengths.get(it, it) for it in value.dims))))
        value.replace_all_uses_with(inputs[-1])
    for value in (value for value in graph.values.values() if value.known is not None and not value.constant):
        value.known = np.vectorize(lambda size: lengths.get(size, size), [object])(value.known)
    _keep_inputs(graph, inputs)


def _transfers(graph: Graph, positions: Iterable[int]) -> list[Node]:
    wanted = set(positions)
    return [node for index, node in enumerate(node for node in graph if node.domain == SPECC) if index in wanted]


def _encodings(graph: Graph, encoder: Decoder.Encoder, rank: int) -> dict[str, Value]:
    held = {port.name for port in encoder.ranks[rank].encodings}
    names = {it.tensor.name: it.value for it in encoder.encodings if it.tensor.name in held}
    if missing := set(names.values()) - graph.values.keys():
        raise SpeccError(f'rank {rank} has no tensor "{min(missing)}", which the manifest lists', "compile it again")
    return {name: graph.values[value] for name, value in names.items()}


def _keep_inputs(graph: Graph, inputs: list[Value]) -> None:
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    graph.note_edit()
    remove_dead_nodes(graph)
    infer_shapes(graph)
    for node in graph:
        counted = {atom for value in node.operands if value.known is not None for atom in value.symbols}
        has_operands = all(value.is_fixed or value.producer() or value in inputs for value in node.operands)
        if counted - graph.origins.keys() or not has_operands:
            raise SpeccError(f"cannot generate from this decoder: {node.origin!r} ties its steps to its encoder")
