"""Fusing attention over a cache that grows into GroupQueryAttention, whose cache is written in place.

The match accounts for all arithmetic: scalings, one soft cap, and masks that are proved to be causal, perhaps within a
window or with a bias by distance. A trial then shows that the reshapes and transposes between them are the usual ones,
which no number affects.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from specc.decoder.bias import bias_at
from specc.decoder.inputs import CallSize, DecoderInputs
from specc.decoder.masks import place_dependent
from specc.decoder.span import indices
from specc.decoder.trial import Trials
from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value, made_by
from specc.ir.schema import CONTRIB, REARRANGING
from specc.layout.size import Size, evaluate, is_static
from specc.passes.decompose import decompose
from specc.passes.decompose.grouped import BIAS, INDEX, TOTAL
from specc.passes.fold import fold_constants, remove_dead_nodes
from specc.passes.fuse.heads import by_head, by_token
from specc.passes.rewrite import Editor, rewrite, scalar_of
from specc.schemas.bundle_pb2 import Decoder
from specc.source.constant import Array, numpy_type

_MOVES = (*REARRANGING, "Cast", "Expand", "Tile")
_HIDING = -1e4  # the least negative number that exporters hide a key with
_TRIALS = (CallSize(2, 3, 0), CallSize(2, 1, 5), CallSize(1, 4, 3))
_MOST_BIAS = 1e3  # a larger one could outweigh a key that is hidden by `_HIDING`
_PAST_KEY = 6  # among MultiHeadAttention's operands


class _Mask(NamedTuple):
    """An addend that hides or biases keys, or the condition of a Where that hides those for which it is `hides`."""

    value: Value
    scale: float  # what the scores are multiplied by afterwards
    hides: bool | None = None


@dataclass
class _Scores:
    """What is done to the product of queries and keys before the softmax."""

    scale: float = 1.0
    softcap: float = 0.0
    masks: list[_Mask] = field(default_factory=list)


def fuse_attention(graph: Graph, decoder: Decoder, longest: int) -> None:
    """Fuses each attention that matches, for texts of up to `longest` tokens."""
    if decompose(graph, _is_matched_in_parts):
        fold_constants(graph)
    graph.opsets.setdefault(CONTRIB, 1)
    fuser = _Fuser(inputs := DecoderInputs(graph, decoder), longest)
    rewrite(graph, fuser.rule)
    for past, present in inputs.caches.items():
        if present and past in fuser.presents:
            graph.replace_output(present, fuser.presents[past])
    remove_dead_nodes(graph)
    for past, padded in fuser.padded.items():
        padded.replace_all_uses_with(past)
        past.sizes = padded.sizes
    remove_dead_nodes(graph)


def _is_matched_in_parts(node: Node) -> bool:
    """Other fused attention over a cache is matched as the plain operators that it stands for."""
    if node.domain:
        return node.op == "MultiHeadAttention" and node.has_input(_PAST_KEY)
    return node.op == "CastLike" or (node.op == "Attention" and not node.input(1).is_graph_input())


class _Fuser:
    def __init__(self, inputs: DecoderInputs, longest: int) -> None:
        self._inputs, self._trials, self._longest = inputs, Trials(inputs), longest
        self._pasts = {_uncopied(present): past for past, present in inputs.caches.items() if present}
        self._place_dependent = place_dependent(inputs)
        self.presents: dict[Value, Value] = {}  # for each cache, what takes the place of its output
        self.padded: dict[Value, Value] = {}  # each cache of values that is to be as wide as its keys

    def rule(self, emit: Editor, node: Node) -> str | None:
        if node.op == "MatMul" and _unmoved(node.input(1)) in self._pasts:
            with suppress(UnsupportedError):
                return self._fused(emit, node)
        return None

    def _fused(self, emit: Editor, node: Node) -> str:
        """`node` multiplies the probabilities by the values."""
        scores = _Scores()
        product = self._product(self._softmax(node.input()).input(), scores)
        keys, values = _unscaled(product.input(1), scores, _MOVES), _unmoved(node.input(1))
        query = _unscaled(product.input(), scores, ())
        while query.rank != 4 and (move := made_by(query, *_MOVES)):
            query = _unscaled(move.input(), scores, ())
        (past_key, key), (past_value, value) = self._parts(keys), self._parts(values)
        if not query.rank == key.rank == value.rank == 4 or not is_static(
            [query.dims[1], *key.dims[1::2], value.dims[3]]
        ):
            raise UnsupportedError
        window, bias = self._visibility(scores.masks)
        table = None if bias is None else self._table(emit, bias, query)
        wide_value, wide_past = (_widened(emit, it, key.dims[3]) for it in (value, past_value))
        merged, *presents = emit.ops(
            3,
            "GroupQueryAttention",
            *(by_token(emit, x) for x in (query, key, wide_value)),
            past_key.name,
            wide_past.name,
            *_lengths_and_bias(emit, query, past_key.dims[2], table),
            domain=CONTRIB,
            num_heads=query.dims[1],
            kv_num_heads=key.dims[1],
            scale=scores.scale,
            softcap=scores.softcap,
            local_window_size=window,
        )
        attention, features = emit.added[-1], value.dims[3]
        attended, narrow = (
            _narrowed(emit, it, key.dims[3], features) for it in (by_head(emit, merged, query), presents[1])
        )
        fused = emit.reshape(attended, node.output().dims, (*query.dims[:3], features))
        pairs = {node.output(): fused, keys: presents[0], values: narrow}
        trials = [*_TRIALS, *[CallSize(1, 2, window)] * (window > 0)]
        if self._inputs.takes_one_token:
            trials = [CallSize(rows, 1, past and past + new - 1) for rows, new, past in trials]
        operands = [query, key, value, past_key, past_value]
        if not self._trials.agree({old: emit.value(new) for old, new in pairs.items()}, operands, trials):
            raise UnsupportedError
        if table:
            attention.replace_input_with(BIAS, table)
        self.presents |= dict(zip((past_key, past_value), map(emit.value, presents), strict=True))
        self.padded |= {past_value: wide_past} if wide_past is not past_value else {}
        return fused

    def _table(self, emit: Editor, bias: Array, query: Value) -> Value:
        """Stores the bias of [heads or 1, distances] up to its last change, once for all layers that have it."""
        changes = np.flatnonzero((bias[:, 1:] != bias[:, :-1]).any(0))
        kept = bias[:, : changes.max(initial=-1) + 2].astype(numpy_type(query.dtype))
        if len(kept) not in (1, query.dims[1]):
            raise UnsupportedError
        return emit.value(emit.constant(np.broadcast_to(kept, (evaluate(query.dims[1]), kept.shape[1]))))

    def _softmax(self, probabilities: Value) -> Node:
        """Exporters put zeros in a row that sees no key, which under a causal mask no row is."""
        value = _unmoved(probabilities)
        if where := made_by(value, "Where"):
            condition, value = where.input(0), where.input(2)
            is_test_for_nan = (test := made_by(condition, "IsNaN")) and test.input() is value
            if not is_test_for_nan and self._last_row(condition).any():
                raise UnsupportedError
        if (softmax := made_by(_unmoved(value), "Softmax")) is None:
            raise UnsupportedError
        return softmax

    def _product(self, value: Value, scores: _Scores) -> Node:
        """Goes back from the softmax to the product of queries and keys, and notes in `scores` what lies between."""
        while node := made_by(value := _unscaled(value, scores, _MOVES), "Add", "Tanh", "Where"):
            varying = [operand for operand in node.operands if operand in self._inputs.activations]
            if len(varying) != 1 or scores.softcap or scores.scale <= 0:
                raise UnsupportedError
            (value,), others = varying, [operand for operand in node.operands if operand not in varying]
            if node.op == "Tanh":
                scores.softcap = scores.scale
            elif node.op == "Add":
                scores.masks.append(_Mask(others[0], scores.scale))
            elif value is not node.input() and (scalar_of(others[1]) or 0) * scores.scale <= _HIDING:
                scores.masks.append(_Mask(node.input(), scores.scale, hides=value is node.input(2)))
            else:
                raise UnsupportedError
        if (product := made_by(value, "MatMul")) is None:
            raise UnsupportedError
        return product

    def _parts(self, present: Value) -> tuple[Value, Value]:
        """Returns the cache, and what is added to it."""
        node = made_by(present, "Concat")
        if node is None or len(node.inputs) != 2 or self._pasts.get(present) is not _uncopied(node.input()):
            raise UnsupportedError
        return self._pasts[present], node.input(1)

    def _last_row(self, mask: Value) -> Array:
        """Returns the mask of the longest text's last token, which has a key at every distance."""
        if mask in self._place_dependent:
            raise UnsupportedError
        return self._trials.value_of(mask, CallSize(1, 1, self._longest - 1))

    def _visibility(self, masks: Sequence[_Mask]) -> tuple[int, Array | None]:
        """Returns how many tokens each one sees, or -1 for all, and any bias as [heads or 1, distances]."""
        seen, biases = np.ones(self._longest, bool), list[Array]()
        for mask in masks:
            found = self._last_row(mask.value)
            found = found[:1] if found.ndim == 4 and (found == found[:1]).all() else found  # of a fixed batch
            rows = found.reshape(-1, *found.shape[-1:] or [1])
            shown = rows != mask.hides if mask.hides is not None else ~(rows <= np.float64(_HIDING / mask.scale))
            if rows.shape[1] not in (1, self._longest) or (shown != shown[0]).any():
                raise UnsupportedError
            seen &= shown[0]
            if mask.hides is None and rows[shown].any():
                biases.append(np.broadcast_to(rows, (len(rows), self._longest)).astype(np.float64) * mask.scale)
        if not (count := int(seen.sum())) or not seen[-count:].all() or len({len(it) for it in biases} - {1}) > 1:
            raise UnsupportedError
        bias = reduce(np.add, biases)[:, ::-1][:, :count] if biases else None
        if bias is not None and not (np.abs(bias) < _MOST_BIAS).all():
            raise UnsupportedError
        return -1 if count == self._longest else count, bias


def _uncopied(value: Value) -> Value:
    while (node := made_by(value, "Cast", "Identity")) and node.input().dtype == value.dtype:
        value = node.input()
    return value


def _unmoved(value: Value) -> Value:
    while node := made_by(value, *_MOVES):
        value = node.input()
    return value


def _unscaled(value: Value, scores: _Scores, moves: Sequence[str]) -> Value:
    """Goes back through these moves and through products with a number, which it adds to the scale."""
    while node := made_by(value, *moves, "Div", "Mul"):
        if node.op in moves:
            value = node.input()
        elif factor := scalar_of(node.input(1)):
            scores.scale, value = scores.scale * (factor if node.op == "Mul" else 1 / factor), node.input()
        elif node.op == "Mul" and (factor := scalar_of(node.input())):
            scores.scale, value = scores.scale * factor, node.input(1)
        else:
            break
    return value


def _widened(emit: Editor, x: Value, features: Size) -> Value:
    """Pads each head of values with zeros, since the fused operator needs it as wide as a key."""
    if (missing := evaluate(features - x.dims[3])) < 0:
        raise UnsupportedError
    padded = emit.value(emit.op("Pad", x.name, pads=[*[0] * 7, missing])) if missing else x
    padded.dtype, padded.sizes = x.dtype, (*x.dims[:3], features)
    return padded


def _narrowed(emit: Editor, tensor: str, width: Size, features: Size) -> str:
    return tensor if width == features else emit.op("Slice", tensor, starts=[0], ends=[features], axes=[3])


def _lengths_and_bias(emit: Editor, query: Value, past: Size, table: Value | None) -> list[str]:
    """Returns the operands from each row's last position on, for a call in which all rows have the same lengths."""
    rows, _, new, _ = query.dims
    last, total, cached = (emit.op("Cast", emit.scalar(it), to=INDEX) for it in (past + new - 1, past + new, past))
    operands = [emit.op("Expand", last, shape=[rows]), total]
    if table:
        queries, keys = emit.op("Add", indices(emit, new), cached), indices(emit, past + new)
        bias = bias_at(emit, table, *(emit.op("Unsqueeze", it, axes=[0]) for it in (queries, keys)))
        operands += [*[""] * (BIAS - TOTAL - 1), bias]
    return operands
