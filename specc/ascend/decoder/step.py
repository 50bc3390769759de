"""One call of a decoder, with static shapes: it reads its caches, gives their new rows, and ranks the next token."""

import numpy as np

from specc.ascend.chips.target import Target
from specc.ascend.decoder.spans import last_offsets, positions_of, starts_and_counts
from specc.ascend.legalise.fused import prompt_attention
from specc.errors import SpeccError
from specc.ir.constant import Array, Constant, numpy_type
from specc.ir.graph import Graph, Node, Value
from specc.layout.size import UndecidableError
from specc.passes.decompose.grouped import COS, INDEX, PAST_KEY, PAST_VALUE, SIN, Grouped
from specc.passes.fold import infer_shapes
from specc.passes.last_position import keep_last_position
from specc.passes.rewrite import Editor, is_empty, lengths, rewrite
from specc.schemas.bundle_pb2 import Decoder

_CANDIDATES = 64


def make_step(graph: Graph, decoder: Decoder, width: int, target: Target) -> None:
    """Takes a graph of `with_span`, whose inputs have their lengths. `width` is the number of new tokens."""
    infer_shapes(graph)
    if (span := graph.values.get(decoder.span)) is None:
        return
    try:
        rewrite(graph, lambda emit, node: _attention(emit, node, span, target))
        for present in (graph.values.get(cache.present) for cache in decoder.caches):
            if present and present.is_graph_output() and is_empty(present):
                batch, heads, _, features = lengths(present)
                nothing = Constant.of(np.empty((batch, heads, width, features), numpy_type(present.dtype)))
                graph.replace_output(present, graph.values[Editor(graph).weight(present.name, nothing)])
        if decoder.logits in (value.name for value in graph.outputs):
            _rank_candidates(graph, decoder, span)
    except UndecidableError:
        raise SpeccError("a shape in this decoder's attention or head is known only at run time") from None


def _attention(emit: Editor, node: Node, span: Value, target: Target) -> list[str] | None:
    """The cached and the new keys meet only in the softmax, so that the cache is never copied."""
    if node.op != "GroupQueryAttention":
        return None
    grouped, like = Grouped(emit, node), node.input()
    (past_key, past_value), length = (node.input(index) for index in (PAST_KEY, PAST_VALUE)), grouped.length
    slots = lengths(past_key)[2]
    for index in (index for index in (COS, SIN) if node.has_input(index)):
        table = emit.op("Slice", node.input(index).name, starts=[0], ends=[slots], axes=[0])
        node.replace_input_with(index, emit.value(table))
    query, key, value = grouped.operands(positions_of(emit, span.name, emit.constant(np.arange(length), INDEX)))
    if attended := prompt_attention(
        emit,
        node,
        grouped,
        [query, key, value],
        lambda: _visible(emit, grouped, span, slots, np.arange(length)[:, None]),
        target,
    ):
        return [grouped.merged(attended), key, value]
    scores = emit.op("Concat", grouped.scores(query, past_key.name), grouped.scores(query, key), axis=3)
    visible = _visible(emit, grouped, span, slots, grouped.offsets)
    weights = grouped.weights(emit.op("Where", visible, scores, emit.like(like, -np.inf)), slots + length)
    old, new = emit.ops(2, "Split", weights, axis=3, split=[slots, length])
    attended = emit.op("Add", emit.op("MatMul", old, past_value.name), emit.op("MatMul", new, value))
    return [grouped.merged(attended), key, value]


def _visible(emit: Editor, grouped: Grouped, span: Value, slots: int, offsets: Array) -> str:
    """For the queries at these offsets among the new tokens: the cache's slots, then the new tokens."""
    starts = emit.reshape(starts_and_counts(emit, span.name)[0], [grouped.batch, 1, 1, 1])
    is_new = np.arange(slots + grouped.length) >= slots
    numbers = emit.constant(np.concatenate([np.arange(slots), np.arange(grouped.length)]), INDEX)
    places = emit.op("Add", numbers, emit.op("Mul", starts, emit.constant(is_new, INDEX)))
    ends = emit.op("Add", starts, emit.op("Mul", emit.constant(offsets + 1, INDEX), emit.constant(is_new, INDEX)))
    return grouped.in_window(
        emit.op("Less", places, ends), places, emit.op("Add", starts, emit.constant(offsets, INDEX))
    )


def _rank_candidates(graph: Graph, decoder: Decoder, span: Value) -> None:
    def last_token(emit: Editor, x: Value) -> str:
        batch, length, features = lengths(x)
        last = last_offsets(emit, starts_and_counts(emit, span.name)[1])
        rows = emit.op("Add", last, emit.constant(np.arange(batch)[:, None] * length, INDEX))
        return emit.op("Gather", emit.reshape(x.name, [batch * length, features]), rows)

    if lengths(logits := graph.values[decoder.logits])[1] > 1:
        keep_last_position(graph, decoder.logits, last_token)
    emit = Editor(graph)
    if lengths(logits)[1] > 1:
        graph.replace_output(logits, logits := emit.value(last_token(emit, logits)))
        graph.refresh()
        infer_shapes(graph)
    batch, _, vocabulary = lengths(logits)
    if vocabulary:
        scores = emit.reshape(logits.name, [batch, vocabulary])
        scores = emit.op("Where", emit.op("IsNaN", scores), emit.like(logits, np.inf), scores)  # so that it is noticed
        best = emit.ops(2, "TopK", scores, K=[min(_CANDIDATES, vocabulary)], axis=1)
        for name, value in zip((decoder.best_scores, decoder.best_places), map(emit.value, best), strict=True):
            graph.rename(value, name)
            graph.outputs.append(value)
    graph.refresh()
