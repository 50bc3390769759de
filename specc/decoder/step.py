"""Rewriting a decoder as the step: `step(tokens, cached, new)` gives the logits at each row's last new token.

The two counts are columns of one input, the span. A row's tokens start at slot 0 of its caches, and `tokens` has
padding only after the new ones. State that each call replaces would take the padding in, so such a decoder gets none.
The passes raise `UnsupportedError` for a decoder that cannot be called so.
"""

from functools import partial

import numpy as np

from specc.decoder.attention import fuse_attention
from specc.decoder.bias import bias_at, bias_table
from specc.decoder.encodings import hide_padding
from specc.decoder.head import keep_last_position
from specc.decoder.inputs import DecoderInputs
from specc.decoder.positions import compute_positions, count_positions_by_row, measure_new_tokens
from specc.decoder.span import Column, column, indices, last_offsets
from specc.decoder.switches import SwitchFinder
from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value, producers
from specc.layout.size import symbol, symbols
from specc.passes.decompose.grouped import BIAS, INDEX, LAST, PAST_KEY, PAST_VALUE, TOTAL
from specc.passes.fold import fold_constants, infer_shapes, remove_dead_nodes
from specc.passes.fuse import FUSING
from specc.passes.fuse.copies import remove_copies
from specc.passes.inline import inline_branches
from specc.passes.pipeline import Pass, run_passes
from specc.passes.rewrite import Editor, input_names, lengths, rewrite
from specc.schemas.bundle_pb2 import Bundle, Decoder
from specc.source.constant import onnx_type


def make_step(graph: Graph, old: Decoder, step: Bundle, fuses: bool) -> None:
    """Rewrites one rank's graph. `old` describes it as it is, and `step` comes from `step_manifest`."""
    span, longest = step.decoder.span, step.decoder.longest
    passes: list[Pass] = [
        partial(_add_span, old=old, step=step),
        partial(_look_up_switches, old=old, span=span, longest=longest),
        partial(hide_padding, encoder=old.encoder, span=span),
        partial(measure_new_tokens, old=old),
        partial(count_positions_by_row, old=old, span=span),
        *([*FUSING, partial(fuse_attention, decoder=old, longest=longest), remove_copies] if fuses else ()),
        partial(_tell_attention, span=span),
        partial(compute_positions, old=old, span=span),
        partial(keep_last_position, logits=old.logits, pick=partial(_last_new_token, span)),
        partial(_drop_mask, old=old),
    ]
    run_passes(graph, passes)


def _add_span(graph: Graph, old: Decoder, step: Bundle) -> None:
    inputs = DecoderInputs(graph, old)
    if inputs.positions and inputs.positions.rank < 2:
        raise UnsupportedError("its rows share their positions")
    with_rows = (*inputs.caches, graph.values.get(old.logits), *graph.inputs)
    firsts = (it.dims[-2 if it is inputs.positions else 0] for it in with_rows if it and it.rank > 1)
    rows = next(firsts, symbol(step.decoder.span))
    graph.inputs.append(graph.define(Value(step.decoder.span, INDEX, (rows, len(Column)))))
    if inputs.positions and not inputs.tokens:
        dtype = onnx_type(np.dtype(next(it.dtype for it in step.inputs if it.name == old.tokens)))
        graph.inputs.append(graph.define(Value(old.tokens, dtype, inputs.positions.dims[-2:])))


def _look_up_switches(graph: Graph, old: Decoder, span: str, longest: int) -> None:
    """Gives each condition on the text's length from a table. One that holds for all texts becomes a constant."""
    emit = Editor(graph)
    for value, by_length in list(SwitchFinder(DecoderInputs(graph, old), longest).conditions()):
        emit.start(producers([value])[0])
        if len(by_length) == 1:
            condition = emit.constant(by_length.reshape(lengths(value)))
        else:
            length = emit.op("ReduceMax", column(emit, span, Column.TEXT), keepdims=0)
            index = emit.op("Min", length, emit.constant(len(by_length), INDEX))
            condition = emit.op("Gather", emit.constant(np.r_[False, by_length].reshape(-1, *lengths(value))), index)
        value.replace_all_uses_with(emit.value(condition))
    for run in (infer_shapes, inline_branches, infer_shapes, fold_constants, remove_dead_nodes):
        run(graph)


def _tell_attention(graph: Graph, span: str) -> None:
    """Tells GroupQueryAttention that all of `tokens` is new. It writes the padding where the next tokens overwrite it.

    A cache that slides would lose tokens to the padding, so it gets a slot for every token as the others do.
    """
    told: list[str] = []

    def rule(emit: Editor, node: Node) -> list[str] | None:
        if node.op != "GroupQueryAttention":
            return None
        if not node.attrs.get("causal", 1):
            raise UnsupportedError(f"{node.origin!r} is not causal")
        if not told:
            width = emit.op("Cast", emit.scalar(node.input().dims[1]), to=INDEX)
            totals = emit.op("Add", emit.op("Gather", span, emit.scalar(int(Column.CACHED)), axis=1), width)
            told.extend([emit.op("Sub", totals, emit.constant(1, INDEX)), emit.op("ReduceMax", totals, keepdims=0)])
        operands = input_names(node)
        operands[LAST], operands[TOTAL] = told
        return emit.again(node, *operands, sliding_window_cache=None)

    rewrite(graph, rule)


def spread_biases(graph: Graph, span: str) -> None:
    """Gives GroupQueryAttention the bias of each score, as its kernel takes it, in place of a table by distance."""
    emit, spread = Editor(graph), dict[Value, Value]()
    for node in graph.nodes:
        if node.op == "GroupQueryAttention" and (table := bias_table(node)):
            emit.start(node)
            if table not in spread:
                queries = emit.op("Add", column(emit, span, Column.CACHED), indices(emit, node.input().dims[1]))
                keys = emit.op("Range", emit.constant(0, INDEX), node.input(TOTAL).name, emit.constant(1, INDEX))
                spread[table] = emit.value(bias_at(emit, table, queries, emit.op("Unsqueeze", keys, axes=[0])))
            node.replace_input_with(BIAS, spread[table])
    infer_shapes(graph)


def cache_widths(graph: Graph, decoder: Decoder) -> dict[str, int]:
    """Returns the features of a head in each of the step's caches, which fusion may have padded."""
    caches = DecoderInputs(graph, decoder).caches
    return {past.name: width for past in caches if isinstance(width := past.dims[-1], int)}


def _last_new_token(span: str, emit: Editor, x: Value) -> str:
    rows, width, features = x.dims
    firsts = emit.op("Mul", indices(emit, rows), emit.op("Cast", emit.scalar(width), to=INDEX))
    firsts = emit.op("Unsqueeze", firsts, axes=[1])
    lasts = emit.op("Add", firsts, last_offsets(emit, span))
    return emit.op("Gather", emit.reshape(x.name, [rows * width, features]), lasts)


def _drop_mask(graph: Graph, old: Decoder) -> None:
    """Removes the mask and the positions. Only attention may know the caches, or how long the text is."""
    remove_dead_nodes(graph)
    inputs = DecoderInputs(graph, old)
    for past, present in inputs.caches.items():
        if present and 0 in past.dims:  # this rank has no head, and its empty buffer may have another's width
            past.sizes = (*past.dims[:-1], symbol(f"{past.name}.features"))
            graph.replace_output(present, graph.values[Editor(graph).op("Identity", past.name)])
        elif not _is_used_by_attention_alone(past, present):
            raise UnsupportedError(f'its cache "{past.name}" is not used by plain causal attention alone')
    for value in filter(None, (inputs.mask, inputs.positions)):
        graph.inputs.remove(value)
    infer_shapes(graph)
    remove_dead_nodes(graph)
    slots = {atom for past in inputs.caches for atom in symbols(past.dims[2])}
    for node in graph:
        counted = {atom for value in node.operands if value.known is not None for atom in value.symbols}
        if inputs.mask in node.operands or counted & slots or counted - graph.origins.keys():
            raise UnsupportedError(f"{node.origin!r} reads its mask, or the length of its text")


def _is_used_by_attention_alone(past: Value, present: Value | None) -> bool:
    if present is None or present.uses() or len(uses := past.uses()) != 1:
        return False
    ((node, index),) = uses
    is_cache = node.op == "GroupQueryAttention" and index in (PAST_KEY, PAST_VALUE)
    return is_cache and present in node.writes[index - PAST_KEY + 1 :][:1]
