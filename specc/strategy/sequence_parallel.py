"""Where `--sequence-parallel` splits the sequence, and where it must stay whole."""

from collections.abc import Iterator, Mapping

from specc.decoder.caches import decoder_of
from specc.ir.graph import Graph, Node, Value
from specc.ir.weights import is_stored_weight
from specc.rules import Rules

_Places = list[tuple[Value, int]]  # each a value and a dimension


def sequence_dimensions(graph: Graph, rules: Rules, roles: Mapping[Node, str]) -> tuple[_Places, _Places]:
    """Those to split, and those to keep whole. A decoder's ports stay whole, so that it can take a single token."""
    states = dict.fromkeys(_hidden_state(node) for node, role in roles.items() if role == "row")
    whole = [*_token_dimensions(graph), *_merged_tokens(graph, rules)]
    return [(state, 1) for state in states if state and (state, 1) not in whole], whole


def _token_dimensions(graph: Graph) -> list[tuple[Value, int]]:
    """Where a decoder's inputs and outputs have its new tokens."""
    if (decoder := decoder_of(graph)).token_symbol is None:
        return []
    ports = dict.fromkeys([*graph.inputs, *graph.outputs])
    return [(value, dim) for value in ports for dim, length in enumerate(value.dims) if length == decoder.tokens]


def _merged_tokens(graph: Graph, rules: Rules) -> Iterator[tuple[Value, int]]:
    """The rows of batch and sequence that go into a mixture of experts, and come out. Every rank routes them all."""
    routers = {node for node in graph.nodes if node.op == "TopK" or rules[node].experts is not None}
    before: set[Node | None] = set(routers)
    for node in (node for node in reversed(graph.nodes) if node in before):
        if _reshapes(node, 3, 2):
            yield node.output(), 0
        else:
            before.update(value.producer() for value in node.operands if value.rank == 2)
    after, rows = {node for node in routers if node.op == "TopK"}, {node.input().dims[:1] for node in routers}
    for node in (node for node in graph.nodes if node in after):
        if _reshapes(node, 2, 3) and node.input().dims[:1] in rows and node.output().dims[:1] not in rows:
            yield node.input(), 0
        else:
            after.update(use.node for value in node.results for use in value.uses())


def _reshapes(node: Node, source: int, target: int) -> bool:
    return node.op == "Reshape" and (node.input().rank, node.output().rank) == (source, target)


def _hidden_state(node: Node) -> Value | None:
    """The layer's result as `[batch, sequence, width]`, which may be a reshape away."""
    value = node.output()
    is_picked = any(it.is_weight and not is_stored_weight(it) for it in node.operands)
    if is_picked or any(atom.kind == "opaque" for atom in value.symbols):
        return None  # it is one expert's
    while value.rank == 2 and len(value.uses()) == 1:
        value = value.uses()[0].node.results[0]
    return value if value.rank == 3 and value.dims[1] != 1 and "Conv" not in node.op else None
