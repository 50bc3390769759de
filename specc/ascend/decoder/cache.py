"""The layout of a package's KV cache, and attention over it.

A model has its cache as [batch, heads, slots, features]. A package stores [batch, slots, heads, padded features], so
that a row's new tokens are one copy. The padding makes each slot a multiple of the alignment that such a copy needs.
"""

import math
from collections.abc import Sequence

import numpy as np

from specc.ascend.device.libraries import COPY_ALIGNMENT
from specc.ascend.device.memory import byte_size
from specc.bundle.ports import part_of, piece_shape
from specc.ir.graph import Graph, Value
from specc.ir.names import fresh
from specc.passes.decompose.grouped import INDEX
from specc.passes.rewrite import Editor, lengths
from specc.schemas.bundle_pb2 import Port

SLOT_AXIS = 1
SWAPPED = (0, 2, 1, 3)  # turns either layout into the other


def padded_features(dtype: str, heads: int, features: int, ports: Sequence[Port]) -> int:
    """Finds the least size of a head that aligns the slots of every rank. `ports` are in the model's layout."""
    own_heads = (piece_shape(port.name, (heads,), part_of(port)[1:2])[0] for port in ports)
    unit = COPY_ALIGNMENT // math.gcd(COPY_ALIGNMENT, *(byte_size(dtype, (count,)) for count in own_heads))
    return features + -features % unit


def take_stored(graph: Graph, past: Value, features: int, padded: int) -> None:
    """Gives the graph an input in the stored layout in place of `past`, which its reader then computes from it."""
    name, (batch, heads, slots, _) = past.name, past.dims
    graph.rename(past, fresh(graph.taken, name))
    stored = graph.define(Value(name, past.dtype, (batch, slots, heads, padded)))
    graph.inputs[graph.inputs.index(past)] = stored
    emit = Editor(graph)
    for reader, index in list(past.uses()):
        emit.start(reader)
        by_head = emit.transpose(_cropped(emit, name, features, padded), SWAPPED)
        reader.replace_input_with(index, emit.value(by_head))


def as_stored(emit: Editor, by_head: str, features: int, stored: Value) -> str:
    """Puts new keys or values into the layout of the cache that they will be copied to."""
    return _padded(emit, emit.transpose(by_head, SWAPPED), features, lengths(stored)[3])


class AllHeads:
    """Products with a stored cache that treat each slot's heads as one vector, so that the cache is not transposed.

    Each query has zeros in the places of the other heads. That multiplies the arithmetic by the number of heads,
    which pays for a single token, whose time goes into reading the cache. `queries` counts those of one head.
    """

    def __init__(self, emit: Editor, key: Value, value: Value, queries: int, features: int) -> None:
        self._emit, self._key, self._value, self._queries, self._features = emit, key, value, queries, features
        self._batch, self._slots, self._heads, self._padded = lengths(key)

    def scores(self, query: str) -> str:
        """Gives the product of the queries and the cached keys, as [batch, heads, queries, slots]."""
        emit, batch, heads, queries = self._emit, self._batch, self._heads, self._queries
        spread = _padded(emit, query, self._features, self._padded)
        if heads > 1:
            own_head = emit.like(self._key, np.eye(heads).reshape(heads, 1, heads, 1))
            spread = emit.op("Mul", emit.reshape(spread, [batch, heads, queries, 1, self._padded]), own_head)
        spread = emit.reshape(spread, [batch, heads * queries, heads * self._padded])
        scores = emit.op("MatMul", spread, emit.transpose(self._by_slot(self._key), (0, 2, 1)))
        return emit.reshape(scores, [batch, heads, queries, self._slots])

    def attended(self, weights: str) -> str:
        """Gives the product of such weights and the cached values, as [batch, heads, queries, features]."""
        emit, batch, heads, queries = self._emit, self._batch, self._heads, self._queries
        rows = emit.reshape(weights, [batch, heads * queries, self._slots])
        mixed = emit.op("MatMul", rows, self._by_slot(self._value))
        if heads > 1:
            own_head = np.arange(heads * queries) * heads + np.arange(heads).repeat(queries)
            every_head = emit.reshape(mixed, [batch, heads * queries * heads, self._padded])
            mixed = emit.op("Gather", every_head, emit.constant(own_head, INDEX), axis=1)
        return _cropped(emit, emit.reshape(mixed, [batch, heads, queries, self._padded]), self._features, self._padded)

    def _by_slot(self, cache: Value) -> str:
        return self._emit.reshape(cache.name, [self._batch, self._slots, self._heads * self._padded])


def _padded(emit: Editor, tensor: str, features: int, padded: int) -> str:
    return tensor if padded == features else emit.op("Pad", tensor, pads=[*[0] * 7, padded - features])


def _cropped(emit: Editor, tensor: str, features: int, padded: int) -> str:
    return tensor if padded == features else emit.op("Slice", tensor, starts=[0], ends=[features], axes=[3])
