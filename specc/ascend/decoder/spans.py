"""A rank's graph with a span for each row in place of its mask and its positions. Its lengths are still symbolic."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import TensorProto

from specc.ascend.decoder.cache import take_stored
from specc.ascend.decoder.interface import SpanError
from specc.bundle.read import read_graph
from specc.ir.graph import Graph, Node, Value
from specc.ir.source.model import Source
from specc.ir.write import write_model
from specc.layout.size import symbols
from specc.passes.decompose.grouped import INDEX, LAST, PAST_KEY, PAST_VALUE, TOTAL, refuse_variations
from specc.passes.fold import infer_shapes, remove_dead_nodes
from specc.passes.fuse import fuse
from specc.passes.load import RELOADING, load_graph
from specc.passes.rewrite import Editor, UnsupportedError, rewrite
from specc.schemas.bundle_pb2 import Decoder


def with_span(
    folder: Path, file: str, old: Decoder, new: Decoder, head_sizes: Mapping[str, tuple[int, int]]
) -> onnx.ModelProto:
    """Every cache is GroupQueryAttention's afterwards, which is told where each row's new tokens start.

    The mask and the positions stay as inputs that only give lengths, until those are bound. The caches are taken in
    their stored layout.
    """
    graph = load_graph(Source(read_graph(folder, file), folder / file), passes=RELOADING)
    if not fuse(graph, old, 0 if old.counts_tokens else new.longest):
        raise SpanError("its attention is not plain causal attention, or its positions are not an input")
    inputs = {value.name: value for value in graph.inputs}
    caches = {inputs[it.past]: graph.values.get(it.present) for it in old.caches if it.past in inputs}
    if (rows := next((it.dims[0] for it in (*caches, *graph.inputs, *graph.outputs) if it.rank > 1), None)) is None:
        return write_model(graph, typed=bool)
    graph.inputs.append(span := graph.define(Value(new.span, INDEX, (rows, 2))))
    rewrite(graph, lambda emit, node: _told(emit, node, span, new.longest))
    if positions := inputs.get(old.positions):
        _compute_positions(graph, positions, span)
    for past, present in caches.items():
        if present and 0 in past.dims:  # this rank has no head
            graph.replace_output(present, graph.values[Editor(graph).op("Identity", past.name)])
        else:
            _check_direct(past, present)
    graph.refresh()
    remove_dead_nodes(graph)
    _check_unread(graph, inputs.get(old.mask), list(caches))
    for past in caches:
        take_stored(graph, past, *head_sizes[past.name])
    graph.refresh()
    infer_shapes(graph)
    return write_model(graph, typed=bool)


def starts_and_counts(emit: Editor, span: str) -> list[str]:
    """Each as [batch, 1]."""
    return emit.ops(2, "Split", span, axis=1, split=[1, 1])


def last_offsets(emit: Editor, counts: str) -> str:
    """Of each row's last new token, or 0 if it has none."""
    return emit.op("Sub", counts, emit.op("Cast", emit.op("Greater", counts, emit.constant(0, INDEX)), to=INDEX))


def positions_of(emit: Editor, span: str, offsets: str) -> str:
    """Padding repeats its row's last position, so that it looks up nothing beyond a table."""
    starts, counts = starts_and_counts(emit, span)
    last = last_offsets(emit, counts)
    return emit.op("Add", starts, emit.op("Where", emit.op("Less", offsets, last), offsets, last))


def _told(emit: Editor, node: Node, span: Value, longest: int) -> list[str] | None:
    if node.op != "GroupQueryAttention":
        return None
    try:
        refuse_variations(node)
    except UnsupportedError as error:
        raise SpanError(f"{node.origin!r} {error.args[0]}") from None
    operands = [value.name if value else "" for value in node.inputs]
    operands[LAST] = emit.op("Gather", span.name, emit.scalar(0), axis=1)
    operands[TOTAL] = emit.constant(longest, TensorProto.INT32)
    return emit.again(node, *operands, sliding_window_cache=None)


def _compute_positions(graph: Graph, positions: Value, span: Value) -> None:
    if positions.rank != 2:
        raise SpanError("its rows share their positions")
    if not positions.readers:
        return
    emit = Editor(graph)
    emit.start(graph.nodes[0])
    offsets = emit.op("Range", emit.scalar(0), emit.scalar(positions.dims[1]), emit.scalar(1))
    computed = positions_of(emit, span.name, emit.op("Cast", offsets, to=INDEX))
    positions.replace_all_uses_with(emit.value(emit.cast(computed, INDEX, positions.dtype)))
    graph.refresh()


def _check_direct(past: Value, present: Value | None) -> None:
    node, index = past.readers[0] if len(past.readers) == 1 else (None, 0)
    is_continued = node and node.op == "GroupQueryAttention" and index in (PAST_KEY, PAST_VALUE)
    if not (node and is_continued and present in node.writes[index - PAST_KEY + 1 :][:1]) or (
        present and present.readers
    ):
        raise SpanError(f'its cache "{past.name}" is not used by attention alone')


def _check_unread(graph: Graph, mask: Value | None, caches: list[Value]) -> None:
    growing = {atom for value in caches for atom in symbols(value.dims[2])}
    growing.update(symbols(mask.dims[1]) if mask else ())
    for node in graph.nodes:
        counted = {atom for value in node.operands if value.known is not None for atom in value.symbols}
        if mask in node.operands or counted & growing:
            raise SpanError(f"{node.origin!r} reads its mask, or the length of its text")
