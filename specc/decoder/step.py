"""Rewriting a decoder as the step: `step(tokens, cached, new)` gives the logits at each row's last new token.

The two counts are the columns of one input, the *span*, which takes the place of the mask and the positions. A row's
tokens start at slot 0 of its caches, and `tokens` has padding only after the new ones. The passes raise
`UnsupportedError` for a decoder that cannot be called so.
"""

from functools import partial

import numpy as np

from specc.decoder.attention import fuse_attention
from specc.decoder.head import keep_last_position
from specc.decoder.inputs import DecoderInputs
from specc.decoder.switches import SwitchFinder
from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value, producers
from specc.layout.size import Size, symbol, symbols
from specc.passes.decompose.grouped import INDEX, LAST, PAST_KEY, PAST_VALUE, TOTAL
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
        *([*FUSING, partial(fuse_attention, decoder=old, longest=longest), remove_copies] if fuses else ()),
        partial(_tell_attention, span=span),
        partial(_compute_positions, old=old, span=span),
        partial(keep_last_position, logits=old.logits, pick=partial(_last_new_token, span)),
        partial(_drop_mask, old=old),
    ]
    run_passes(graph, passes)


def cached_and_new(emit: Editor, span: str) -> list[str]:
    """Returns the two counts, each as [rows, 1]."""
    return emit.ops(2, "Split", span, axis=1, split=[1, 1])


def positions_of(emit: Editor, span: str, offsets: str) -> str:
    """Padding repeats its row's last position, so that it looks up nothing beyond a table."""
    cached, new = cached_and_new(emit, span)
    last = _last_offsets(emit, new)
    return emit.op("Add", cached, emit.op("Where", emit.op("Less", offsets, last), offsets, last))


def _last_offsets(emit: Editor, new: str) -> str:
    """Returns the place of each row's last new token among the new ones, or 0 if it has none."""
    return emit.op("Sub", new, emit.op("Cast", emit.op("Greater", new, emit.constant(0, INDEX)), to=INDEX))


def _indices(emit: Editor, count: Size) -> str:
    return emit.op("Cast", emit.op("Range", emit.scalar(0), emit.scalar(count), emit.scalar(1)), to=INDEX)


def _add_span(graph: Graph, old: Decoder, step: Bundle) -> None:
    inputs = DecoderInputs(graph, old)
    if inputs.positions and inputs.positions.rank != 2:
        raise UnsupportedError("its rows share their positions")
    with_rows = (*inputs.caches, inputs.positions, graph.values.get(old.logits), *graph.inputs)
    rows = next((value.dims[0] for value in with_rows if value and value.rank > 1), symbol(step.decoder.span))
    graph.inputs.append(graph.define(Value(step.decoder.span, INDEX, (rows, 2))))
    if inputs.positions and not inputs.tokens:
        dtype = onnx_type(np.dtype(next(it.dtype for it in step.inputs if it.name == old.tokens)))
        graph.inputs.append(graph.define(Value(old.tokens, dtype, inputs.positions.sizes)))


def _look_up_switches(graph: Graph, old: Decoder, span: str, longest: int) -> None:
    """Gives each condition on the text's length from a table. One that holds for all texts becomes a constant."""
    emit = Editor(graph)
    for value, by_length in list(SwitchFinder(DecoderInputs(graph, old), longest).conditions()):
        emit.start(producers([value])[0])
        if len(by_length) == 1:
            condition = emit.constant(by_length.reshape(lengths(value)))
        else:
            length = emit.op("ReduceMax", emit.op("Add", *cached_and_new(emit, span)), keepdims=0)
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
            totals = emit.op("Add", emit.op("Gather", span, emit.scalar(0), axis=1), width)
            told.extend([emit.op("Sub", totals, emit.constant(1, INDEX)), emit.op("ReduceMax", totals, keepdims=0)])
        operands = input_names(node)
        operands[LAST], operands[TOTAL] = told
        return emit.again(node, *operands, sliding_window_cache=None)

    rewrite(graph, rule)


def _compute_positions(graph: Graph, old: Decoder, span: str) -> None:
    if (positions := graph.values.get(old.positions)) and positions.uses():
        emit = Editor(graph)
        emit.start(graph.nodes[0])
        computed = positions_of(emit, span, _indices(emit, graph.values[old.tokens].dims[1]))
        positions.replace_all_uses_with(emit.value(emit.cast(computed, INDEX, positions.dtype)))
        infer_shapes(graph)


def _last_new_token(span: str, emit: Editor, x: Value) -> str:
    rows, width, features = x.dims
    firsts = emit.op("Mul", _indices(emit, rows), emit.op("Cast", emit.scalar(width), to=INDEX))
    firsts = emit.op("Unsqueeze", firsts, axes=[1])
    lasts = emit.op("Add", firsts, _last_offsets(emit, cached_and_new(emit, span)[1]))
    return emit.op("Gather", emit.reshape(x.name, [rows * width, features]), lasts)


def _drop_mask(graph: Graph, old: Decoder) -> None:
    """Removes the mask and the positions. Only attention may know the caches, or how long the text is."""
    remove_dead_nodes(graph)
    inputs = DecoderInputs(graph, old)
    for past, present in inputs.caches.items():
        if present and 0 in past.dims:  # this rank has no head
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
