"""The lengths of symbolic dimensions that follow from the graph, and those that costs assume of the rest."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Set

from specc.decoder.caches import decoder_of, slot_axis
from specc.ir.batch import ties
from specc.ir.graph import FLOATS, Graph
from specc.ir.roles import role_of
from specc.layout.size import ASSUMED_LENGTH, Size, as_size, evaluate, symbols, terms

Equation = tuple[Size, Size]

_JOINING = ("Attention", "Concat", "MultiHeadAttention")
_MOST_GUESSES = 9
_LENGTHS = range(1 << 24)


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
    return next(possible_ties(graph, set(graph.symbolic_dims), given))


def possible_ties(graph: Graph, names: Set[str], given: Collection[str]) -> Iterator[dict[str, Size]]:
    """Yields the ways in which some of `names` may follow from the others, the likeliest first. There is at least one.

    They differ in the lengths of masks that only a run can tell.
    """
    nodes = {node.signature or node: node for node in graph.nodes}.values() if names - set(given) else ()
    found = [(tie.left, tie.right) for node in nodes for tie in ties(node) if tie.left != tie.right]
    equations = sorted(found, key=lambda sides: not any(isinstance(n, int) for n in sides))
    unsolved = names - solve(equations, names, given).keys()
    choices = _mask_choices(graph, unsolved) if unsolved - set(given) else ()
    for guesses in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        yield solve([*equations, *guesses], names, given)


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
        if isinstance(other, int):
            yield from _inverted(one, other)


def _inverted(formula: Size, wanted: int) -> Iterator[tuple[str, int]]:
    """Solves a rising formula in one symbol, such as a strided convolution's length, for its roundest solution."""
    if len(atoms := set(symbols(formula))) != 1:
        return
    name = atoms.pop().name
    first, stop = (
        search(_LENGTHS, wanted, key=lambda length: evaluate(formula, {name: length}))
        for search in (bisect.bisect_left, bisect.bisect_right)
    )
    if 0 < first < stop < len(_LENGTHS):
        multiples = ((stop - 1) >> bits << bits for bits in reversed(range(stop.bit_length())))
        if evaluate(formula, {name: (roundest := next(n for n in multiples if n >= first))}) == wanted:
            yield name, roundest


def _sources(size: Size, solved: Mapping[str, Size]) -> set[str]:
    """The symbols that `size` rests on, directly or through those that are solved."""
    names = {atom.name for atom in symbols(size)}
    return names.union(*(_sources(solved[name], solved) for name in names if name in solved))


def _past_lengths(graph: Graph) -> list[Size]:
    """The number of tokens that each of a decoder's growing caches takes in."""
    axes = ((past, present, slot_axis(present)) for past, present in decoder_of(graph).caches.items())
    return [past.dims[axis] for past, present, axis in axes if past.dims[axis] != present.dims[axis]]


def _mask_choices(graph: Graph, unsolved: Set[str]) -> Iterator[list[Equation]]:
    """Yields, for each mask whose length no operator ties, what that may be: a cache with its new tokens, or a text."""
    integers = [value for value in graph.inputs if value.dtype not in FLOATS]
    cached = unsolved - {atom.name for value in integers for atom in value.symbols}
    joined = (size for node in graph.nodes if node.op in _JOINING for value in node.results for size in value.dims)
    sums = [size for size in dict.fromkeys(joined) if len(terms(size)) > 1]
    totals = [past + decoder_of(graph).tokens for past in _past_lengths(graph)[:1]]
    totals += [size for size in sums if any(atom.name in cached for atom in symbols(size))]
    roles = {value: role_of(value).kind for value in graph.inputs if value.rank > 1}
    texts = [value.dims[-1] for value, kind in roles.items() if kind == "index"]
    masks = [it for it, kind in roles.items() if kind == "mask" or (texts and it in integers and kind != "index")]
    taken = {size for value in graph.inputs if value not in masks for size in value.dims}
    for end in dict.fromkeys(value.dims[-1] for value in masks):
        if isinstance(end, int):
            lengths = totals if any(roles[mask] == "mask" and mask.dims[-1] == end for mask in masks) else []
        else:
            lengths = [*totals, *sums, *texts] if end not in taken and str(end) in unsolved else []
        if lengths:
            yield [(length, end) for length in dict.fromkeys(lengths)]
