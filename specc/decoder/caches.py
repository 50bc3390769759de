"""Recognising a decoder: a model that takes its KV cache in, and gives it out with the new tokens added."""

import itertools
from typing import NamedTuple

from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import CONTRIB
from specc.layout.size import Shape, Size, Symbol, as_size, is_static, symbols

# For each result of an operator that is a cache, the operand that it continues.
_CONTINUED = {
    ("", "Attention"): {1: 4, 2: 5},
    ("", "Concat"): {0: 0},
    ("", "TensorScatter"): {0: 0},
    (CONTRIB, "Attention"): {1: 4},
    (CONTRIB, "GroupQueryAttention"): {1: 3, 2: 4},
    (CONTRIB, "MultiHeadAttention"): {1: 6, 2: 7},
}
# The operators whose second result is the state that their next call takes.
_STATEFUL = ("CausalConvWithState", "GatedDeltaNet", "LinearAttention")
_COPYING = ("Cast", "Identity", "Slice")


class DecoderCaches(NamedTuple):
    caches: dict[Value, Value]  # each input that is state, with the output that it is next time
    tokens: Size  # how many are new in a call

    @property
    def token_symbol(self) -> Symbol | None:
        """`None` where the number is fixed, and so cannot differ between a prompt and a step."""
        return next((atom for atom in symbols(self.tokens) if as_size(atom) == self.tokens), None)


def decoder_of(graph: Graph) -> DecoderCaches:
    """Any other model has no caches."""
    caches, tokens = dict[Value, Value](), list[Size]()
    for present in (value for value in graph.outputs if value.rank > 2):
        if (node := (made := _original(present)).producer()) is None:
            continue
        index = _CONTINUED.get((node.domain, node.op), {}).get(node.writes.index(made))
        past = _original(node.input(index)) if index is not None and node.has_input(index) else None
        if past and past.is_graph_input() and past.rank == present.rank and len(node.operands) > 1:
            caches[past] = present
            tokens += _new_tokens(node)
    return DecoderCaches(caches, tokens[0] if tokens else 1)


def replaced_states(graph: Graph) -> dict[Value, Value]:
    """Returns each input that is state of a fixed size, with the output that replaces it.

    It is that of a known operator, a convolution's that is spelt with Concat and Slice, or else named as exporters do.
    """
    caches, inputs = decoder_of(graph).caches, {value.name: value for value in graph.inputs}
    states = {past: present for past, present in caches.items() if past.rank == 3 and _is_like(past, present)}
    for present in (value for value in graph.outputs if value not in caches.values()):
        node = _original(present).producer()
        read = map(_original, node.operands) if node and node.op in _STATEFUL else ()
        named = (inputs.get(present.name.replace("present", it, 1)) for it in ("past", "past_key_values"))
        pasts = (it for it in (*read, *named) if it and it.is_graph_input() and it not in (*caches, *states, present))
        states.update((past, present) for past in itertools.islice((it for it in pasts if _is_like(it, present)), 1))
    return states


def _is_like(past: Value, present: Value) -> bool:
    return past.rank > 1 and past.dims == present.dims and past.dtype == present.dtype and is_static(past.dims[1:])


def cache_writer(present: Value) -> Node:
    """The node that adds the new tokens to one of a decoder's caches."""
    node = _original(present).producer()
    assert node is not None
    return node


def slot_axis(present: Value) -> int:
    """Returns the dimension of a decoder's cache that has a slot for each token."""
    node = cache_writer(present)
    return node.axis(-2) if node.op in ("Concat", "TensorScatter") else present.rank - 2


def _original(value: Value) -> Value:
    while (node := value.producer()) and (node.op in _COPYING or (node.op, len(node.inputs)) == ("Concat", 1)):
        value = node.input()
    return value


def _new_tokens(node: Node) -> Shape:
    if node.op in ("Concat", "TensorScatter"):
        return node.input(1).dims[node.axis(-2) :][:1]
    return node.input().dims[-2:-1]
