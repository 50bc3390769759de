"""The collective operators of the domain `ai.specc`, and all that the compiler and the runtime know of each."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple


class Collective(StrEnum):
    """The kinds of collective. Each value is the operator's name, as graphs and stored files have it."""

    ALL_REDUCE = "AllReduce"
    ALL_GATHER = "AllGather"
    REDUCE_SCATTER = "ReduceScatter"
    ALL_TO_ALL = "AllToAll"
    ALL_TO_ALL_V = "AllToAllV"
    SEND = "Send"
    RECV = "Recv"

    __repr__ = str.__repr__


class Semantics(NamedTuple):
    attributes: tuple[str, ...]
    split: str = ""  # the attribute with the axis along which the operand is dealt out in equal pieces
    joined: str = ""  # the one with the axis along which what arrives is joined
    # By ring algorithms, how many times its piece a member of a group of that size receives.
    traffic: Callable[[int], float] = lambda _: 1


COLLECTIVES: Mapping[str, Semantics] = {
    Collective.ALL_REDUCE: Semantics(("group", "reduction"), traffic=lambda n: 2 * (n - 1) / n),
    Collective.ALL_GATHER: Semantics(("group", "axis"), joined="axis", traffic=lambda n: n - 1),
    Collective.REDUCE_SCATTER: Semantics(("group", "reduction", "axis"), split="axis", traffic=lambda n: n - 1),
    Collective.ALL_TO_ALL: Semantics(
        ("group", "split_axis", "concat_axis"), "split_axis", "concat_axis", lambda n: (n - 1) / n
    ),
    Collective.ALL_TO_ALL_V: Semantics(("group", "send_counts", "recv_counts")),
    Collective.SEND: Semantics(("peer",)),
    Collective.RECV: Semantics(("peer",)),
}
EVERY_COLLECTIVE = frozenset(COLLECTIVES)
POINT_TO_POINT = frozenset([Collective.SEND, Collective.RECV])
REDUCTIONS = ("sum", "prod", "max", "min")
