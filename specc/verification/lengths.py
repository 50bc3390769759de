"""Lengths to try for a model's symbolic dimensions. Only running the model tells whether it takes them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from specc.cost.lengths import possible_ties
from specc.errors import Faults, SpeccError, nearest
from specc.ir.graph import Graph, Node
from specc.layout.size import Shape, Size, evaluate, symbols
from specc.schemas.bundle_pb2 import Bundle

_IMAGE_SIDES = ((32, 64), (224,))  # the first as short as common networks take; the second as fixed ones need
_MOST_SUMS = 60
_FLOAT_BYTES = 4
_SPARE_BYTES = 128 << 20  # that a long sample may take, however small the model is
_SOFTMAX_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention", "QAttention")
_LONG = [2**power for power in range(4, 17)]  # a speech model takes no less than a frame of samples


def candidate_lengths(graph: Graph | None, manifest: Bundle, chosen: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The most telling come first: all different, so that no two can be mixed up unnoticed.

    Long ones come last, and only while a run takes little more memory than the weights or the first sample do.
    """
    axes = _first_axes(manifest)
    faults = Faults()
    for name in sorted(chosen.keys() - axes.keys()):
        faults.add(SpeccError(f'no input has a symbolic dimension "{name}"', nearest(name, axes)))
    faults.raise_any()
    units = {name: math.lcm(1, *(it.multiple_of for it in manifest.requires if it.dim == name)) for name in axes}
    ties = list(possible_ties(graph, axes.keys(), chosen)) if graph else []
    spatial = [name for name in axes if _is_spatial(manifest, name)]

    guesses, long = list(_guesses(axes, units, spatial)), list(_long_guesses(manifest, units))
    short = [_completed(guess, chosen, tied) for guess in guesses for tied in ties]
    short += [_completed(guess, chosen, {}) for guess in guesses]
    weights = sum(value.nbytes for value in graph.weights()) if graph else 0
    most = max(_SPARE_BYTES, weights, 2 * _working_bytes(graph, short[0]))
    longer = (_completed(guess, chosen, tied) for tied in (*ties, {}) for guess in long)
    seen: list[dict[str, int]] = []
    for lengths in itertools.chain(short, (it for it in longer if _working_bytes(graph, it) <= most)):
        free = (name for name in axes if name not in chosen)
        if lengths not in seen and all(lengths[name] >= 0 and lengths[name] % units[name] == 0 for name in free):
            seen.append(lengths)
            yield lengths


def _completed(guess: Mapping[str, int], chosen: Mapping[str, int], tied: Mapping[str, Size]) -> dict[str, int]:
    lengths = {**guess, **chosen}
    for _ in tied:  # one tie may rest on another
        lengths |= {name: evaluate(size, lengths) for name, size in tied.items()}
    return lengths


def _guesses(axes: Mapping[str, int], units: Mapping[str, int], spatial: Collection[str]) -> Iterator[dict[str, int]]:
    common = math.lcm(*units.values())
    distinct = _distinct(axes, units)
    images = [
        distinct | {name: side + -side % units[name] for name, side in zip(spatial, itertools.cycle(sides))}
        for sides in _IMAGE_SIDES
    ]
    plain = [
        *images[:1],
        distinct,
        _distinct(axes, dict.fromkeys(axes, common)),  # so that sums are multiples too
        {name: (2 + axis) * common for name, axis in axes.items()},
        *images[1:],
    ]
    yield from plain
    sums = ((total, parts) for total in axes for parts in itertools.combinations(sorted(axes.keys() - {total}), 2))
    for total, parts in itertools.islice(sums, _MOST_SUMS):
        yield distinct | {total: sum(distinct[part] for part in parts)}
    yield from (guess | {name: units[name] for name in axes if axes[name] == 0} for guess in plain)
    yield from (distinct | {name: least} for name in axes for least in (units[name], 0) if least or axes[name])
    yield from (dict.fromkeys(axes, 2 * common), dict(units))


def _long_guesses(manifest: Bundle, units: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Ever longer signals, in a batch of several and then of one."""
    common, lasts = math.lcm(*units.values()), [tensor.shape[-1].symbol for tensor in manifest.inputs if tensor.shape]
    sides = [name for name in units if name in lasts or _is_spatial(manifest, name)]
    firsts = {tensor.shape[0].symbol for tensor in manifest.inputs if len(tensor.shape) > 1}
    long = [name for name in sides if name not in firsts] or [name for name in units if name not in firsts]
    for short, length in itertools.product((2 * common, common), _LONG):
        yield dict.fromkeys(units, short) | dict.fromkeys(long, length + -length % common)


def _distinct(axes: Mapping[str, int], units: Mapping[str, int]) -> dict[str, int]:
    """Every rank gets two rows at least, since a length of 1 broadcasts."""
    lengths: dict[str, int] = {}
    for name in sorted(axes, key=axes.__getitem__):
        least = max(2 * units[name], 5 if axes[name] else 2)
        multiples = itertools.count(least + -least % units[name], units[name])
        lengths[name] = next(length for length in multiples if length not in lengths.values())
    return lengths


def _first_axes(manifest: Bundle) -> dict[str, int]:
    axes: dict[str, int] = {}
    for tensor in manifest.inputs:
        for axis, length in enumerate(tensor.shape):
            if length.symbol:
                axes.setdefault(length.symbol, axis)
    return axes


def _is_spatial(manifest: Bundle, name: str) -> bool:
    """Whether it is a side of an image, which pooling needs to be long."""
    sides = ([length.symbol for length in tensor.shape[2:]] for tensor in manifest.inputs)
    return any(name in names and len(names) > 1 and all(names) for names in sides)


def _working_bytes(graph: Graph | None, lengths: Mapping[str, int]) -> int:
    """Estimates what a run holds at once: its inputs and outputs, and the largest tensor between them.

    A length that only running tells is taken to be the longest. With no graph, that length is taken to be squared.
    """
    longest = max(lengths.values(), default=1)
    if graph is None:
        return _FLOAT_BYTES * longest**2

    def size_of(shape: Sequence[Size]) -> int:
        unknown = {atom.name: longest for size in shape for atom in symbols(size)}
        return _FLOAT_BYTES * math.prod(evaluate(size, {**unknown, **lengths}) for size in shape)

    nodes = {node.signature or node: node for each in (graph, *graph.subgraphs()) for node in each}.values()
    inner = {value.dims for node in nodes for value in node.results if not value.from_weights}
    inner |= {_scores_shape(node) for node in nodes if node.op in _SOFTMAX_ATTENTION and node.results[0].rank > 2}
    ports = sum(size_of(value.dims) for value in (*graph.inputs, *graph.outputs))
    return ports + max(map(size_of, inner), default=0)


def _scores_shape(node: Node) -> Shape:
    """Returns the shape of the scores that fused attention holds inside itself."""
    result, heads = node.results[0], node.attrs.get("num_heads") or node.attrs.get("q_num_heads", 1)
    keys = next((value for value in (*node.results[1:2], *node.operands[1:2]) if value.rank > 2), result)
    return *result.dims[:-1], heads if result.rank == 3 else 1, *keys.dims[-2:-1]
