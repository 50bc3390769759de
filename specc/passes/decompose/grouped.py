"""The parts of GroupQueryAttention that do not depend on how its cache is held."""

import numpy as np
from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.schema import CONTRIB
from specc.passes.decompose.attention import merge_heads, scaled_query, scores_of, split_heads
from specc.passes.decompose.registry import refuse_extras
from specc.passes.rewrite import Editor, lengths

INDEX = TensorProto.INT32  # it has more AI Core kernels than int64
_QUERY, _KEY, _VALUE, PAST_KEY, PAST_VALUE, LAST, TOTAL, COS, SIN, _POSITIONS, BIAS, SINKS = range(12)
_QUERY_NORM, _KEY_NORM = 14, 15
_NORM_EPSILON = 1e-6


def refuse_variations(node: Node) -> None:
    is_table = node.has_input(BIAS) and node.input(BIAS).rank == 2  # only the step has one, and adds it itself
    unknown = (*[BIAS] * (not is_table), *range(SINKS + 1, _QUERY_NORM), *range(_KEY_NORM + 1, len(node.inputs)))
    refuse_extras(node, inputs=unknown, outputs=(3,), attributes=["kv_cache_bit_width"])
    if not node.attrs.get("causal", 1):
        raise UnsupportedError("cannot be decomposed, as it is not causal")


class Grouped:
    """Writes the pieces of one GroupQueryAttention.

    The heads that share a key are rows of one product, so the cache is not repeated.

    Norms and rotations are written as onnxruntime's operators, which have decompositions of their own.
    """

    def __init__(self, emit: Editor, node: Node) -> None:
        refuse_variations(node)
        self._emit, self._node = emit, node
        self.batch, self.length, _ = lengths(node.input())
        self.heads, self.kv_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
        self.features, self.window = lengths(node.output())[2] // self.heads, node.attrs.get("local_window_size", -1)
        self.offsets = np.tile(np.arange(self.length), self.heads // self.kv_heads)[:, None]  # each row's token
        if node.has_input(_KEY) and lengths(node.input(_KEY))[1] != self.length:
            raise UnsupportedError("cannot be decomposed, as its queries and new keys differ in number")

    def operands(self, positions: str) -> list[str]:
        """The scaled query, the key and the value, each as [batch, heads, length, features]."""
        emit, node, heads = self._emit, self._node, [self.heads, self.kv_heads, self.kv_heads]
        if node.has_input(_KEY):
            flat = [node.input(index).name for index in (_QUERY, _KEY, _VALUE)]
        else:
            flat = emit.ops(3, "Split", node.input().name, axis=2, split=[count * self.features for count in heads])
        query, key, value = (
            split_heads(emit, x, [self.batch, self.length, count * self.features], count)
            for x, count in zip(flat, heads, strict=True)
        )
        query, key = self._normalised(query, _QUERY_NORM, "q"), self._normalised(key, _KEY_NORM, "k")
        if node.attrs.get("do_rotary"):
            given = node.has_input(_POSITIONS)
            places = node.input(_POSITIONS).name if given else emit.op("Cast", positions, to=TensorProto.INT64)
            tables, interleaved = (node.input(COS).name, node.input(SIN).name), node.attrs.get("rotary_interleaved", 0)
            query, key = (
                emit.op("RotaryEmbedding", x, places, *tables, domain=CONTRIB, interleaved=interleaved)
                for x in (query, key)
            )
        return [scaled_query(emit, node, query, self.features), key, value]

    def scores(self, query: str, key: str) -> str:
        rows = self._emit.reshape(query, [self.batch, self.kv_heads, len(self.offsets), self.features])
        return self.capped(scores_of(self._emit, rows, key))

    def capped(self, scores: str) -> str:
        emit, like = self._emit, self._node.input()
        if cap := self._node.attrs.get("softcap"):
            scores = emit.times(emit.op("Tanh", emit.times(scores, like, 1 / cap)), like, cap)
        return scores

    def in_window(self, visible: str, slots: str, positions: str) -> str:
        emit = self._emit
        if self.window < 0:
            return visible
        return emit.op(
            "And", visible, emit.op("Greater", slots, emit.op("Sub", positions, emit.constant(self.window, INDEX)))
        )

    @property
    def has_sinks(self) -> bool:
        return self._node.has_input(SINKS) or self._node.attrs.get("smooth_softmax") == 1

    def weights(self, scores: str, slots: int) -> str:
        """A sink is one more score for each head, whose weight goes to no value."""
        emit, node = self._emit, self._node
        if not self.has_sinks:
            return emit.op("Softmax", scores, axis=3)
        sinks = node.input(SINKS).name if node.has_input(SINKS) else emit.like(node.input(), np.zeros(self.heads))
        by_row = emit.op("Gather", sinks, emit.constant(np.arange(self.heads).repeat(self.length)))
        shape = [self.kv_heads, len(self.offsets), 1]
        column = emit.op("Expand", emit.reshape(by_row, shape), shape=[self.batch, *shape])
        weights = emit.op("Softmax", emit.op("Concat", scores, column, axis=3), axis=3)
        return emit.op("Slice", weights, starts=[0], ends=[slots], axes=[3])

    def merged(self, attended: str) -> str:
        by_head = self._emit.reshape(attended, [self.batch, self.heads, self.length, self.features])
        return merge_heads(self._emit, by_head, self._node.output())

    def _normalised(self, x: str, index: int, side: str) -> str:
        if not self._node.has_input(index):
            return x
        attrs, weight = self._node.attrs, self._node.input(index).name
        epsilon = attrs.get(f"{side}_norm_epsilon", attrs.get("qk_norm_epsilon", _NORM_EPSILON))
        return self._emit.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=epsilon, stash_type=1)
