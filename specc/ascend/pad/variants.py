"""Planning a package's variants: their buckets, their ranks, and what a caller may give each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from specc.ascend.chips.target import Target
from specc.ascend.legalise.findings import Findings, cause_of
from specc.ascend.legalise.ranks import Ranks
from specc.ascend.package.variants import Bounds, bind
from specc.ascend.pad.buckets import DEFAULT_VARIANTS, TILE, Span, choose_buckets, worst_waste
from specc.ascend.pad.conditions import NeverRunsError
from specc.ascend.pad.extent import PaddingError
from specc.ascend.pad.ranks import PaddedRanks, padding
from specc.bundle.ports import unit_of
from specc.bundle.read import rank_source
from specc.errors import SpeccError, UsageError, flag_text, warn
from specc.ir.batch import ties
from specc.ir.graph import Node
from specc.layout.size import broadcast_parts, size_between
from specc.passes.load import RELOADING, load_graph
from specc.progress import progress
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle, Tensor
from specc.schemas.package_pb2 import Bucket

_MOST_ROWS = 32  # a first dimension whose range ends below this counts rows, and not positions


class Variant(NamedTuple):
    """One set of static shapes. With a `bucket` it takes other sizes too."""

    dims: dict[str, int]
    ranks: Ranks
    bucket: Bucket | None = None


class Choice(NamedTuple):
    """The sizes of one variant: some exact, and a part of each range."""

    exact: dict[str, int]
    spans: tuple[Span, ...]

    @property
    def dims(self) -> dict[str, int]:
        return self.exact | {dim: span.room for span in self.spans for dim in span.dims}

    def __str__(self) -> str:
        return " ".join(f"{dim}={span.low}~{span.high}" for span in self.spans for dim in span.dims)


def choose_sizes(bundle: Program, bounds: Sequence[Bounds], most: int | None) -> list[Choice]:
    """Divides the ranges into buckets, once for each set of exact sizes."""
    ranges = {dim: ends for dim, ends in bounds[0].items() if ends[0] < ends[1]}
    if most is not None and most < len(bounds):
        raise UsageError(f"the lists of sizes make {len(bounds)} variants, and --max-variants is {most}")
    spans = [_span(bundle.manifest, dims, *ranges[dims[0]]) for dims in _tied(bundle, ranges)]
    buckets = choose_buckets(spans, max(1, (most or DEFAULT_VARIANTS) // len(bounds)), is_fine=most is not None)
    exact = ({dim: low for dim, (low, _) in each.items() if dim not in ranges} for each in bounds)
    return list(itertools.starmap(Choice, itertools.product(exact, buckets)))


def plan_variants(bundle: Program, ranks: Ranks, choices: Sequence[Choice], target: Target) -> list[Variant]:
    """Pads the ranks for each bucket. One in which the source never runs is left out."""
    variants, findings, unusable = [], Findings(), dict[str, str]()
    bind(bundle.manifest, choices[0].dims, findings)
    findings.raise_any()
    with progress("Padding", len(choices)) as advance:
        for choice in choices:
            try:
                variants.append(_variant(bundle, ranks, choice, target))
            except NeverRunsError as error:
                unusable[str(choice)] = str(error)
            except PaddingError as error:
                problem, *advice = cause_of(error.cause)
                advice.append(_instead(bundle, choice, error.node))
                findings.refuse(error.node, f"cannot be padded exactly: it {problem}", *advice)
            advance(1)
    findings.report()
    if unusable:
        (sizes, cause), *others = unusable.items()
        sizes += f" and {len(others)} more" if others else ""
        if not variants:
            raise SpeccError(f"the model runs at no size in {sizes}", cause, "give a range of sizes that it takes")
        warn(f"the package leaves out what the model cannot run: {sizes}, where {cause}")
    return variants


def _variant(bundle: Program, ranks: Ranks, choice: Choice, target: Target) -> Variant:
    manifest = bundle.manifest
    batch = manifest.batch if manifest.pads_batch else ""
    ranged = {dim: span for span in choice.spans for dim in span.dims}
    if not ranged and not batch:
        return Variant(choice.dims, ranks)
    bucket = Bucket(signature=_signature(manifest, choice.dims, {batch, *ranged}), waste=worst_waste(choice.spans))
    padded = {dim: size_between(dim, span.low, span.room) for dim, span in ranged.items() if dim != batch}
    inputs: Mapping[str, str] = {}
    if not all(isinstance(size, int) for size in padded.values()):
        if target.aipp:
            raise UsageError("AIPP takes images of one size, so only the batch can be a range with --aipp")
        ranks = PaddedRanks(bundle, ranks, choice.dims | padded, scrubs=target.protects and target.narrows)
        bucket.paddings.extend(it for name, extents in ranks.ports.items() if (it := padding(name, extents)).axes)
        bucket.conditions.extend(ranks.conditions)
        inputs = ranks.length_inputs
    for dim, span in ranged.items():
        bucket.ranges.add(dim=dim, low=span.low, high=span.high, input=inputs.get(dim))
    if padded and ranks.manifest.decoder.caches:
        ranks.manifest.decoder.obstacle = "it was exported for ranges of lengths, and not with --max-length"
    return Variant(choice.dims, ranks, bucket)


def _signature(manifest: Bundle, dims: Mapping[str, int], free: set[str]) -> Bundle:
    """Returns the inputs and outputs with each dimension bound that is not `free`."""
    signature = Bundle(inputs=manifest.inputs, outputs=manifest.outputs)
    if manifest.pads_batch:
        signature.MergeFrom(Bundle(batch=manifest.batch, pads_batch=True, broadcasts_rows=manifest.broadcasts_rows))
    for length in (length for tensor in (*signature.inputs, *signature.outputs) for length in tensor.shape):
        if length.symbol in dims.keys() - free:
            length.CopyFrom(Tensor.Length(size=dims[length.symbol]))
    return signature


def _instead(bundle: Program, choice: Choice, node: Node) -> str:
    """Names the ranges that the node's lengths come from, or all where those are not known."""
    if bundle.manifest.decoder.caches:
        return "export a decoder with --max-length"
    ranged = [dim for span in choice.spans for dim in span.dims if dim != bundle.manifest.batch]
    read = {atom.name for value in (*node.operands, *node.results) for atom in value.symbols}
    flags = (flag_text("--dim", f"{dim}=SIZE,SIZE") for dim in [dim for dim in ranged if dim in read] or ranged)
    return f"a list of exact sizes needs no padding: {' '.join(flags)}"


def _span(manifest: Bundle, dims: tuple[str, ...], low: int, high: int) -> Span:
    is_first = any(tensor.shape and tensor.shape[0].symbol in dims for tensor in manifest.inputs)
    counts_rows = (manifest.pads_batch and manifest.batch in dims) or (is_first and high <= _MOST_ROWS)
    unit = max(unit_of(manifest, dim) for dim in dims)
    return Span(dims, low, high, unit, 1 if counts_rows else TILE)


def _tied(bundle: Program, ranges: Bounds) -> list[tuple[str, ...]]:
    """Groups the dimensions of equal range that a node needs to be equal, as a text and its mask are."""
    groups: dict[str, tuple[str, ...]] = {dim: (dim,) for dim in ranges}
    for names in _equal_lengths(bundle) if len(set(ranges.values())) < len(ranges) else ():
        if names <= ranges.keys() and len({ranges[name] for name in names}) == 1:
            joined = tuple(dim for dim in ranges if any(dim in groups[name] for name in names))
            groups |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(groups.values()))


def _equal_lengths(bundle: Program) -> Iterator[set[str]]:
    for rank in bundle.manifest.ranks:
        for node in load_graph(rank_source(bundle.folder, rank.model), passes=RELOADING):
            yield from ({str(part) for length in tie[:2] for part in broadcast_parts(length)} for tie in ties(node))
