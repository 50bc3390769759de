"""The step with static shapes, as a package has it: it only reads its caches, and it ranks the next token."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from specc.ascend.chips.target import Target
from specc.ascend.decoder.cache import SLOT_AXIS, AllHeads, as_stored
from specc.ascend.legalise.fused import prompt_attention
from specc.decoder.bias import bias_at, bias_table
from specc.decoder.span import Column, column, positions_of
from specc.errors import SpeccError, UndecidableError
from specc.ir.derived import ConstantPart
from specc.ir.graph import Graph, Node, Value, made_by
from specc.passes.decompose.grouped import COS, INDEX, PAST_KEY, PAST_VALUE, SIN, Grouped
from specc.passes.fold import infer_shapes
from specc.passes.pipeline import Pass
from specc.passes.rewrite import Editor, has_static_shape, is_empty, lengths, rewrite
from specc.schemas.bundle_pb2 import Decoder
from specc.source.constant import Array, Constant, numpy_type

_CANDIDATES = 64


def static_step_passes(decoder: Decoder, width: int, target: Target) -> list[Pass]:
    """Returns the passes for a step whose inputs have their lengths. `width` is the number of new tokens."""
    return [
        infer_shapes,
        partial(_read_caches_only, decoder=decoder, width=width, target=target),
        partial(_rank_candidates, decoder=decoder),
    ]


def _read_caches_only(graph: Graph, decoder: Decoder, width: int, target: Target) -> None:
    span, appended = graph.values[decoder.span], (cache for cache in decoder.caches if not cache.is_replaced)
    stored = {it.present: graph.values[it.past] for it in appended if it.past in graph.values}
    try:
        rewrite(graph, lambda emit, node: _attention(emit, node, span, stored, target))
        for present in [value for value in graph.outputs if value.name in stored and is_empty(value)]:
            batch, _, heads, features = lengths(stored[present.name])
            nothing = Constant.of(np.empty((batch, width, heads, features), numpy_type(present.dtype)))
            graph.replace_output(present, graph.values[Editor(graph).weight(present.name, nothing)])
    except UndecidableError:
        raise SpeccError("a shape in this decoder's attention is known only at run time") from None


def _attention(emit: Editor, node: Node, span: Value, stored: Mapping[str, Value], target: Target) -> list[str] | None:
    """Rewrites GroupQueryAttention so that it gives only the new rows. `stored` has the cache of each `present`."""
    if node.op != "GroupQueryAttention":
        return None
    grouped, caches = Grouped(emit, node), [stored[node.output(index).name] for index in (1, 2)]
    slots, offsets = lengths(caches[0])[SLOT_AXIS], np.arange(grouped.length)
    for index in (index for index in (COS, SIN) if node.has_input(index)):
        node.replace_input_with(index, emit.value(_first_rows(emit, node.input(index), slots)))
    operands = grouped.operands(positions_of(emit, span.name, emit.constant(offsets, INDEX)))
    table, visible_by_token = bias_table(node), partial(_visible, emit, grouped, span, slots, offsets[:, None])
    attended = None if table else prompt_attention(emit, node, grouped, operands, visible_by_token, target)
    if attended is None:
        visible = _visible(emit, grouped, span, slots, grouped.offsets)
        bias = _bias(emit, grouped, table, span, slots) if table else ""
        attended = _plain_attention(emit, node, grouped, operands, caches, visible, bias)
    rows = (as_stored(emit, new, grouped.features, cache) for new, cache in zip(operands[1:], caches, strict=True))
    return [grouped.merged(attended), *rows]


def _plain_attention(
    emit: Editor,
    node: Node,
    grouped: Grouped,
    operands: Sequence[str],
    caches: Sequence[Value],
    visible: str,
    bias: str,
) -> str:
    """The cached and the new keys meet only in the softmax. Only a prompt's chunk has the cache transposed for it."""
    (query, key, value), slots = operands, lengths(caches[0])[SLOT_AXIS]
    all_heads = AllHeads(emit, caches[0], caches[1], len(grouped.offsets), grouped.features)
    reads_stored = 1 in (grouped.length, grouped.kv_heads)
    if reads_stored:
        cached = grouped.capped(all_heads.scores(query))
    else:
        cached = grouped.scores(query, node.input(PAST_KEY).name)
    scores = emit.add_all(emit.op("Concat", cached, grouped.scores(query, key), axis=3), bias)
    scores = emit.op("Where", visible, scores, emit.like(node.input(), -np.inf))
    weights = grouped.weights(scores, slots + grouped.length)
    old, new = emit.ops(2, "Split", weights, axis=3, split=[slots, grouped.length])
    earlier = all_heads.attended(old) if reads_stored else emit.op("MatMul", old, node.input(PAST_VALUE).name)
    return emit.op("Add", earlier, emit.op("MatMul", new, value))


def _first_rows(emit: Editor, table: Value, count: int) -> str:
    """Returns the start of a rotary table. If an If chooses among stored tables, a Where does so instead."""
    if (choice := made_by(table, "If")) is not None:
        stored = [
            _stored(choice.attrs[side].outputs[choice.writes.index(table)]) for side in ("then_branch", "else_branch")
        ]
        if all(stored):
            starts = (emit.constant(it.array()[:count]) for it in stored if it)
            return emit.op("Where", choice.input().name, *starts)
    if table.constant and table.rank and not is_empty(table):  # folding a Slice would read all of it for each layer
        rows = range(min(count, table.constant.shape[0]))
        return emit.weight(f"{emit.scope}/rows", ConstantPart(table.constant, 0, rows))
    return emit.op("Slice", table.name, starts=[0], ends=[count], axes=[0])


def _stored(value: Value) -> Constant | None:
    while not value.constant and (copy := made_by(value, "Identity")):
        value = copy.input()
    return value.constant


def _bias(emit: Editor, grouped: Grouped, table: Value, span: Value, slots: int) -> str:
    """Returns the bias of the scores for the cached and the new keys."""
    starts = column(emit, span.name, Column.CACHED)
    queries = emit.op("Add", starts, emit.constant(np.arange(grouped.length), INDEX))
    cached = emit.constant(np.broadcast_to(np.arange(slots), (grouped.batch, slots)), INDEX)
    bias = bias_at(emit, table, queries, emit.op("Concat", cached, queries, axis=1))
    return emit.reshape(bias, [grouped.batch, grouped.kv_heads, len(grouped.offsets), slots + grouped.length])


def _visible(emit: Editor, grouped: Grouped, span: Value, slots: int, offsets: Array) -> str:
    """Returns which cached and new keys the queries at these offsets among the new tokens may see."""
    starts = emit.reshape(column(emit, span.name, Column.CACHED), [grouped.batch, 1, 1, 1])
    is_new = np.arange(slots + grouped.length) >= slots
    numbers = emit.constant(np.concatenate([np.arange(slots), np.arange(grouped.length)]), INDEX)
    places = emit.op("Add", numbers, emit.op("Mul", starts, emit.constant(is_new, INDEX)))
    ends = emit.op("Add", starts, emit.op("Mul", emit.constant(offsets + 1, INDEX), emit.constant(is_new, INDEX)))
    return grouped.in_window(
        emit.op("Less", places, ends), places, emit.op("Add", starts, emit.constant(offsets, INDEX))
    )


def _rank_candidates(graph: Graph, decoder: Decoder) -> None:
    """Adds the rank's best logits and their places as outputs, so that no others need to leave the NPU."""
    if (logits := graph.values.get(decoder.logits)) is None or not logits.is_graph_output():
        return
    if not has_static_shape(logits):
        raise SpeccError("the shape of this decoder's logits is known only at run time")
    emit, (batch, _, vocabulary) = Editor(graph), lengths(logits)
    if vocabulary:
        scores = emit.reshape(logits.name, [batch, vocabulary])
        # A NaN must rank first, so that the sampler notices it. IsNaN has no AI Core kernel on some chips.
        scores = emit.op("Where", emit.op("Equal", scores, scores), scores, emit.like(logits, np.inf))
        best = emit.ops(2, "TopK", scores, K=[min(_CANDIDATES, vocabulary)], axis=1)
        for name, value in zip((decoder.best_scores, decoder.best_places), map(emit.value, best), strict=True):
            graph.rename(value, name)
            graph.outputs.append(value)
