"""Lengths to try for a model's symbolic dimensions. Only running the model tells whether it takes them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Set

from specc.cost.lengths import solve
from specc.errors import Faults, SpeccError, nearest
from specc.ir.batch import ties as ties_of
from specc.ir.graph import Graph
from specc.layout.size import Size, evaluate, terms
from specc.schemas.bundle_pb2 import Bundle

_IMAGE_SIDES = ((32, 64), (224,))  # the first as short as common networks take; the second as fixed ones need
_MOST_SUMS = 60
_MOST_ELEMENTS = 1 << 22  # of a long input
_LONG = [2**power for power in range(4, 17)]  # a speech model takes no less than a frame of samples


def candidate_lengths(
    graph: Graph | None, manifest: Bundle, masks: Collection[str], chosen: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    """The most telling come first: all different, so that no two can be mixed up unnoticed."""
    axes = _first_axes(manifest)
    faults = Faults()
    for name in sorted(chosen.keys() - axes.keys()):
        faults.add(SpeccError(f'no input has a symbolic dimension "{name}"', nearest(name, axes)))
    faults.raise_any()
    units = {name: math.lcm(1, *(it.multiple_of for it in manifest.requires if it.dim == name)) for name in axes}
    ties = _ties(graph, masks, axes.keys(), chosen) if graph else {}
    spatial = [name for name in axes if _is_spatial(manifest, name)]
    seen: list[dict[str, int]] = []
    for tied in (ties, {}):
        for guess in (*_guesses(axes, units, spatial), *_long_guesses(manifest, units)):
            lengths = guess | dict(chosen)
            for _ in tied:  # one tie may rest on another
                lengths |= {name: evaluate(size, lengths) for name, size in tied.items()}
            free = (name for name in axes if name not in chosen)
            if lengths not in seen and all(lengths[name] >= 0 and lengths[name] % units[name] == 0 for name in free):
                seen.append(lengths)
                yield lengths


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
        lengths = dict.fromkeys(units, short) | dict.fromkeys(long, length + -length % common)
        shapes = ([lengths.get(it.symbol, it.size) for it in tensor.shape] for tensor in manifest.inputs)
        if max(map(math.prod, shapes), default=0) <= _MOST_ELEMENTS:
            yield lengths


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


def _ties(graph: Graph, masks: Collection[str], names: Set[str], chosen: Collection[str]) -> dict[str, Size]:
    """The symbols that follow from others, or that a weight fixes."""
    pairs = [(tie.left, tie.right) for node in graph.nodes for tie in ties_of(node)]
    return solve([*pairs, *_mask_lengths(graph, masks)], names, chosen)


def _mask_lengths(graph: Graph, masks: Collection[str]) -> Iterator[tuple[Size, Size]]:
    """A length that only masks have is that of what they mask: a cache joined with the new tokens."""
    others = {size for value in graph.inputs if value.name not in masks for size in value.dims}
    joined = (size for node in graph.nodes if node.op == "Concat" for value in node.results for size in value.dims)
    if (total := next((size for size in joined if len(terms(size)) > 1), None)) is not None:
        ends = (value.dims[-1] for value in graph.inputs if value.name in masks and value.rank > 1)
        yield from ((total, end) for end in ends if isinstance(end, int) or end not in others)
