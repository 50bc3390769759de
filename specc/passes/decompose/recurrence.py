"""The gated delta rule and its simpler kinds as plain operators, for a fixed number of tokens.

For each head and token, `S = exp(g) S`, then `S += k u` with the update `u = beta (v - k S)`, and the result is `q S`.
One token is written just so. More are taken in chunks (Yang et al., arXiv 2412.06464): within a chunk the updates solve
a triangular system, for all chunks at once, and only the state goes from chunk to chunk. All of it is in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from specc.errors import UnsupportedError
from specc.ir.infer.recurrence import Heads
from specc.passes.rewrite import Editor
from specc.source.constant import Array

_CHUNK = 64
_CHUNK_BY_FEATURE = 16  # a decay for each feature takes that many times the memory
_SWAPPED = (0, 1, 3, 2)


class Recurrence(NamedTuple):
    """A recurrence's float32 operands, in any shape that has their elements by row, token, head and feature."""

    rows: int
    tokens: int
    heads: Heads
    query: str  # scaled
    key: str
    value: str
    state: str  # by row, head, key feature and value feature; empty for zeros
    decay: str  # a logarithm; empty for none
    decay_size: int  # 1, or the features of a key
    beta: str  # empty where the update is the value itself
    beta_heads: int


def recur(emit: Editor, given: Recurrence) -> tuple[str, str]:
    """Returns the results, as [rows, tokens, heads, features], and the last state, as [rows, heads, key, value]."""
    if not given.rows * given.tokens:
        raise UnsupportedError("cannot be decomposed, as it has no tokens")
    heads, chunks = given.heads, _Chunks(emit, given)
    shape = [given.rows * heads.values, 1, heads.key_size, heads.value_size]
    state = emit.reshape(given.state, shape) if given.state else emit.filled(0, TensorProto.FLOAT, shape)
    result, state = chunks.one_token(state) if given.tokens == 1 else chunks.all_tokens(state)
    return chunks.by_token(result), emit.reshape(state, [given.rows, heads.values, *shape[2:]])


class _Chunks:
    """Holds the operands as [chunks x rows x value heads, the query heads of each or 1, a chunk's tokens, features]."""

    def __init__(self, emit: Editor, given: Recurrence) -> None:
        self.emit, self.given, heads = emit, given, given.heads
        self.count = -(-given.tokens // (_CHUNK if given.decay_size == 1 else _CHUNK_BY_FEATURE))
        self.length = -(-given.tokens // self.count)
        self.stack = self.count * given.rows * heads.values
        self.readers = max(heads.queries // heads.values, 1)
        self.query = self._by_chunk(given.query, heads.queries, heads.key_size)
        self.key = self._by_chunk(given.key, heads.keys, heads.key_size)
        self.value = self._by_chunk(given.value, heads.values, heads.value_size)
        self.decay = given.decay and self._by_chunk(given.decay, heads.values, given.decay_size)
        self.beta = given.beta and self._by_chunk(given.beta, given.beta_heads, 1)

    def _by_chunk(self, tensor: str, heads: int, features: int) -> str:
        """Zeros fill the last chunk. Such a token neither decays the state nor adds to it."""
        emit, rows, tokens, states = self.emit, self.given.rows, self.given.tokens, self.given.heads.values
        if heads < states:
            shared = emit.reshape(tensor, [rows * tokens, heads, 1, features])
            tensor, heads = emit.op("Expand", shared, shape=[rows * tokens, heads, states // heads, features]), states
        if spare := self.count * self.length - tokens:
            zeros = emit.filled(0, TensorProto.FLOAT, [rows, spare, heads * features])
            tensor = emit.op("Concat", emit.reshape(tensor, [rows, tokens, heads * features]), zeros, axis=1)
        if tokens > 1:
            tensor = emit.reshape(tensor, [rows, self.count, self.length, heads, features])
            tensor = emit.transpose(tensor, (1, 0, 3, 2, 4))
        return emit.reshape(tensor, [self.stack, heads // states, self.length, features])

    def by_token(self, result: str) -> str:
        emit, rows, tokens = self.emit, self.given.rows, self.given.tokens
        head = [self.given.heads.values * self.readers, self.given.heads.value_size]
        if tokens > 1:
            result = emit.reshape(result, [self.count, rows, head[0], self.length, head[1]])
            result = emit.transpose(result, (1, 0, 3, 2, 4))
        result = emit.reshape(result, [rows, self.count * self.length, *head])
        return result if self.count * self.length == tokens else _sliced(emit, result, 1, 0, tokens)

    def one_token(self, state: str) -> tuple[str, str]:
        emit, update = self.emit, self.value
        if self.decay:
            state = emit.op("Mul", state, emit.op("Exp", self._as_column(self.decay, self.given.decay_size)))
        if self.beta:
            update = emit.op("Mul", emit.op("Sub", update, emit.op("MatMul", self.key, state)), self.beta)
        state = emit.op("Add", state, emit.op("Mul", self._as_column(self.key, self.given.heads.key_size), update))
        return emit.op("MatMul", self.query, state), state

    def all_tokens(self, state: str) -> tuple[str, str]:
        emit, length, size = self.emit, self.length, self.given.decay_size
        between = self.decay and self._decays_between()
        so_far = self.decay and emit.op("Exp", emit.op("CumSum", self.decay, emit.scalar(2)))
        updates, reading = self.value, ""
        if self.beta:
            inverse = self._inverse(emit.op("Mul", self._scores(self.key, 1, between), self.beta))
            updates, reading = (
                emit.op("MatMul", inverse, emit.op("Mul", tensor, self.beta))
                for tensor in (self.value, self._times(self.key, so_far))
            )
        to_end = between and emit.reshape(_sliced(emit, between, 2, length - 1, length), [self.stack, 1, length, size])
        writing = emit.transpose(self._times(self.key, to_end), _SWAPPED)
        whole = so_far and self._as_column(_sliced(emit, so_far, 2, length - 1, length), size)

        firsts, found = [], []
        for update, reads, writes, decay in zip(*map(self._each, (updates, reading, writing, whole)), strict=True):
            firsts.append(state)
            found.append(emit.op("Sub", update, emit.op("MatMul", reads, state)) if reads else update)
            state = emit.op("Add", self._times(state, decay), emit.op("MatMul", writes, found[-1]))

        scores = emit.op("Mul", self._scores(self.query, self.readers, between), self._constant(np.tri(length)))
        carried = emit.op("MatMul", self._times(self.query, so_far), self._joined(firsts))
        return emit.op("Add", carried, emit.op("MatMul", scores, self._joined(found))), state

    def _decays_between(self) -> str:
        """Returns what is left at token t of a write at token s, as [stack, 1, t, s], and then by feature if need be.

        Each exponent is a sum of its own. A difference of running sums would lose digits, and be positive for s > t.
        """
        emit, size = self.emit, self.given.decay_size
        is_later, decay = np.tri(self.length, k=-1, dtype=bool), self.decay
        if size > 1:
            is_later, decay = is_later[..., None], emit.reshape(decay, [self.stack, 1, self.length, 1, size])
        terms = emit.op("Where", emit.constant(is_later), decay, self._constant(np.zeros(())))
        return emit.op("Exp", emit.op("CumSum", terms, emit.scalar(2)))

    def _scores(self, readers: str, count: int, between: str) -> str:
        """Returns each reader's product with each decayed key. Those with later keys mean nothing."""
        emit, length, size = self.emit, self.length, self.given.decay_size
        if size == 1:
            return self._times(emit.op("MatMul", readers, emit.transpose(self.key, _SWAPPED)), between)
        keys = emit.op("Mul", emit.reshape(self.key, [self.stack, 1, 1, length, size]), between)
        terms = emit.op("Mul", emit.reshape(readers, [self.stack, count, length, 1, size]), keys)
        return emit.op("ReduceSum", terms, axes=[4], keepdims=0)

    def _inverse(self, matrix: str) -> str:
        """Inverts the identity plus the part of the matrix below its diagonal, in blocks that double in size.

        A series in the matrix's powers takes as few products, but those grow past 1e17 where a token repeats.
        """
        emit, places = self.emit, np.arange(self.length)
        inverse = self._constant(np.eye(self.length))
        for level in range((self.length - 1).bit_length()):
            block = places >> level
            is_corner = (block[:, None] == block + 1) & (block % 2 == 0)
            corners = emit.op("Mul", matrix, self._constant(is_corner))
            corners = emit.op("MatMul", emit.op("MatMul", inverse, corners), inverse) if level else corners
            inverse = emit.op("Sub", inverse, corners)
        return inverse

    def _as_column(self, row: str, size: int) -> str:
        return self.emit.reshape(row, [self.stack, 1, size, 1])

    def _times(self, tensor: str, factor: str) -> str:
        return self.emit.op("Mul", tensor, factor) if factor else tensor

    def _each(self, tensor: str) -> list[str]:
        if not tensor or self.count == 1:
            return [tensor] * self.count
        return self.emit.ops(self.count, "Split", tensor, axis=0, split=[self.stack // self.count] * self.count)

    def _joined(self, chunks: Sequence[str]) -> str:
        return self.emit.op("Concat", *chunks, axis=0) if self.count > 1 else chunks[0]

    def _constant(self, elements: Array) -> str:
        return self.emit.constant(elements, TensorProto.FLOAT)


def _sliced(emit: Editor, tensor: str, axis: int, start: int, stop: int) -> str:
    return emit.op("Slice", tensor, starts=[start], ends=[stop], axes=[axis])
