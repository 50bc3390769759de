"""Fusing attention over a cache that grows into GroupQueryAttention, whose cache is written in place.

The match accounts for all arithmetic: scalings, one soft cap, and masks that are proved to be causal, perhaps within a
window. A trial then shows that the reshapes and transposes between them are the usual ones, which no number affects.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from specc.decoder.inputs import CallSize, DecoderInputs
from specc.decoder.masks import place_dependent
from specc.decoder.trial import Trials
from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value, made_by
from specc.ir.schema import CONTRIB, REARRANGING
from specc.passes.decompose import decompose
from specc.passes.fold import fold_constants, remove_dead_nodes
from specc.passes.fuse.heads import by_head, by_token
from specc.passes.rewrite import Editor, rewrite, scalar_of
from specc.schemas.bundle_pb2 import Decoder
from specc.source.constant import Array

_MOVES = (*REARRANGING, "Cast", "Expand", "Tile")
_HIDING = -1e4  # the least negative number that exporters hide a key with
_TRIALS = (CallSize(2, 3, 0), CallSize(2, 1, 5), CallSize(1, 4, 3))


class _Mask(NamedTuple):
    """What hides keys: an addend, or else the condition of a Where, which hides those for which it is `hides`."""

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
    if decompose(graph, lambda node: not node.domain and node.op in ("Attention", "CastLike")):
        fold_constants(graph)  # the standard's Attention is matched by its function's body
    graph.opsets.setdefault(CONTRIB, 1)
    fuser = _Fuser(DecoderInputs(graph, decoder), longest)
    rewrite(graph, fuser.rule)
    for present, fused in fuser.presents.items():
        graph.replace_output(present, fused)
    remove_dead_nodes(graph)


class _Fuser:
    def __init__(self, inputs: DecoderInputs, longest: int) -> None:
        self._inputs, self._trials, self._longest = inputs, Trials(inputs), longest
        self._pasts = {present: past for past, present in inputs.caches.items()}
        self._place_dependent = place_dependent(inputs)
        self.presents: dict[Value, Value] = {}  # each cache's output, and what takes its place

    def rule(self, emit: Editor, node: Node) -> str | None:
        if node.op == "MatMul" and self._inputs.mask and _unmoved(node.input(1)) in self._pasts:
            with suppress(UnsupportedError):
                return self._fused(emit, node, self._inputs.mask)
        return None

    def _fused(self, emit: Editor, node: Node, mask: Value) -> str:
        """`node` multiplies the probabilities by the values."""
        scores = _Scores()
        product = self._product(self._softmax(node.input()).input(), scores)
        keys, values = _unscaled(product.input(1), scores, _MOVES), _unmoved(node.input(1))
        query = _unscaled(product.input(), scores, () if product.input().rank == 4 else _MOVES)
        (past_key, key), (past_value, value) = self._parts(keys), self._parts(values)
        if not query.rank == key.rank == value.rank == 4 or not isinstance(query.dims[1] * key.dims[1], int):
            raise UnsupportedError
        window = self._window(scores.masks)
        merged, *presents = emit.ops(
            3,
            "GroupQueryAttention",
            *(by_token(emit, x) for x in (query, key, value)),
            past_key.name,
            past_value.name,
            *_lengths(emit, mask),
            domain=CONTRIB,
            num_heads=query.dims[1],
            kv_num_heads=key.dims[1],
            scale=scores.scale,
            softcap=scores.softcap,
            local_window_size=window,
        )
        fused = emit.reshape(by_head(emit, merged, query), node.output().dims, query.dims)
        shared = dict(zip((keys, values), map(emit.value, presents), strict=True))
        trials = [*_TRIALS, *[CallSize(1, 2, window)] * (window > 0)]
        operands = [query, key, value, past_key, past_value]
        if not self._trials.agree({node.output(): emit.value(fused), **shared}, operands, trials):
            raise UnsupportedError
        self.presents |= shared
        return fused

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
        if node is None or len(node.inputs) != 2 or self._pasts.get(present) is not node.input():
            raise UnsupportedError
        return node.input(0), node.input(1)

    def _last_row(self, mask: Value) -> Array:
        """Returns the mask of the longest text's last token, which has a key at every distance."""
        if mask in self._place_dependent:
            raise UnsupportedError
        return self._trials.value_of(mask, CallSize(1, 1, self._longest - 1))

    def _window(self, masks: Sequence[_Mask]) -> int:
        """Returns how many tokens each one sees, or -1 for all."""
        seen = np.ones(self._longest, bool)
        for mask in masks:
            found = self._last_row(mask.value)
            rows = found.reshape(-1, *found.shape[-1:] or [1])
            shown = rows == 0 if mask.hides is None else rows != mask.hides
            is_biased = mask.hides is None and not (rows[~shown].astype(np.float64) * mask.scale <= _HIDING).all()
            if is_biased or rows.shape[1] not in (1, self._longest) or (shown != shown[0]).any():
                raise UnsupportedError
            seen &= shown[0]
        if not (count := int(seen.sum())) or not seen[-count:].all():
            raise UnsupportedError
        return -1 if count == self._longest else count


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


def _lengths(emit: Editor, mask: Value) -> list[str]:
    """Returns each row's last position, and the most tokens that a row can have."""
    counts = emit.op("ReduceSum", emit.cast(mask.name, mask.dtype, TensorProto.INT64), axes=[1], keepdims=0)
    numbers = emit.op("Sub", counts, emit.scalar(1)), emit.scalar(mask.dims[1])
    return [emit.cast(number, TensorProto.INT64, TensorProto.INT32) for number in numbers]
