"""The lengths of symbolic dimensions that follow from the graph, and those that costs assume of the rest."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Set

from specc.decoder.caches import decoder_of, slot_axis
from specc.ir.batch import ties
from specc.ir.graph import Graph
from specc.layout.size import ASSUMED_LENGTH, Size, as_size, evaluate, symbols, terms

Equation = tuple[Size, Size]


def assumed_lengths(graph: Graph, given: Mapping[str, int] | None = None) -> dict[str, int]:
    """Returns a length for every symbolic dimension: the given one, the one that the graph fixes, or the usual one."""
    given = given or {}
    lengths, tied = dict.fromkeys(graph.symbolic_dims, ASSUMED_LENGTH) | dict(given), tied_lengths(graph, given)
    for _ in tied:  # one may rest on another
        solved = {name: evaluate(size, lengths) for name, size in tied.items()}
        # Given lengths may leave nothing over, as where a cache and its mask are both given a buffer's length.
        lengths |= {name: length if length > 0 else ASSUMED_LENGTH for name, length in solved.items()}
    return lengths


def tied_lengths(graph: Graph, given: Collection[str] = ()) -> dict[str, Size]:
    """Returns the dimensions that are not given and not free, each as a number or in terms of the others.

    Attention fixes the size of a cache's heads, for example, and a mask is as long as the cache and the new tokens.
    """
    if not (names := set(graph.symbolic_dims)).difference(given):
        return {}
    nodes = {node.signature or node: node for node in graph.nodes}.values()
    equations = [*_mask_equations(graph), *((tie.left, tie.right) for node in nodes for tie in ties(node))]
    return solve(sorted(equations, key=lambda sides: not any(isinstance(n, int) for n in sides)), names, given)


def free_dims(graph: Graph) -> list[str]:
    """Returns the symbolic dimensions whose length costs can only assume."""
    tied = tied_lengths(graph)
    return [name for name in graph.symbolic_dims if name not in tied]


def generating(graph: Graph, given: Mapping[str, int] | None = None) -> list[tuple[float, dict[str, int]]]:
    """Returns the two kinds of call that answer a prompt with as many tokens: the prompt's, and then a token's.

    Each comes with its share of the calls and its lengths. Only a decoder that takes any number of tokens has them.
    """
    if (new := decoder_of(graph).token_symbol) is None:
        return []
    empty = {atom.name: 0 for length in _past_lengths(graph) for atom in symbols(length)}
    prompt, token = (assumed_lengths(graph, {**(given or {}), **own}) for own in (empty, {new.name: 1}))
    calls = ASSUMED_LENGTH + 1
    return [(1 / calls, prompt), (1 - 1 / calls, token)]


def solve(equations: Iterable[Equation], names: Set[str], given: Collection[str]) -> dict[str, Size]:
    """Solves each equation in turn for one of `names` that is neither given nor solved yet, where that is possible."""
    solved: dict[str, Size] = {}
    for left, right in dict.fromkeys(equations):
        for name, size in _solutions(left, right):
            sources = _sources(size, solved)
            if name in names - sources and name not in solved and name not in given and sources <= names:
                solved[name] = size
                break
    return solved


def _solutions(left: Size, right: Size) -> Iterator[tuple[str, Size]]:
    """`left = right`, solved for each symbol that is a term of its own. A side that is just a symbol comes first."""
    for one, other in sorted([(right, left), (left, right)], key=lambda sides: len(terms(sides[0]))):
        for monomial, coefficient in terms(one):
            if len(monomial) == 1 and coefficient == 1 and not monomial[0].operands:
                yield monomial[0].name, other - one + as_size(monomial[0])


def _sources(size: Size, solved: Mapping[str, Size]) -> set[str]:
    """The symbols that `size` rests on, directly or through those that are solved."""
    names = {atom.name for atom in symbols(size)}
    return names.union(*(_sources(solved[name], solved) for name in names if name in solved))


def _past_lengths(graph: Graph) -> list[Size]:
    """The number of tokens that each of a decoder's growing caches takes in."""
    axes = ((past, present, slot_axis(present)) for past, present in decoder_of(graph).caches.items())
    return [past.dims[axis] for past, present, axis in axes if past.dims[axis] != present.dims[axis]]


def _mask_equations(graph: Graph) -> Iterator[Equation]:
    """A decoder's mask has a place for each cached and new token. It is known by a last dimension of its own."""
    counts = Counter(length for value in graph.inputs for length in value.dims)
    ends = [value.dims[-1] for value in graph.inputs if value.rank > 1 and not isinstance(value.dims[-1], int)]
    for past in _past_lengths(graph)[:1]:
        tokens = decoder_of(graph).tokens
        yield from ((past + tokens, end) for end in ends if counts[end] == 1 and end != tokens)
