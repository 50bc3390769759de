"""The inputs and outputs of a decoder that is told each row's span, and the lengths that it is built for."""

from collections.abc import Mapping
from typing import Any

from specc.ascend.decoder.cache import SLOT_AXIS, SWAPPED, padded_features
from specc.bundle.ports import part_of, tensor_named, unit_of
from specc.errors import SpeccError, UsageError
from specc.ir.limits import LONGEST_TEXT
from specc.ir.names import fresh
from specc.runtime.feeds import named_lengths
from specc.schemas.bundle_pb2 import Bundle, Decoder, Port, Rank, Tensor

CHUNK = 64  # tokens of a prompt in one call


class SpanError(Exception):
    """Why a decoder cannot be told a span: the rest of a sentence that starts with "since"."""


def check_lengths(manifest: Bundle, dims: Mapping[str, int], longest: int) -> None:
    batch, new = tensor_named(manifest.inputs, manifest.decoder.tokens).shape
    if others := sorted(dims.keys() - {batch.symbol}):
        raise UsageError(f'--max-length chooses every length but the batch, so leave out "{others[0]}"')
    if longest < 2:
        raise UsageError(f"the longest text must have 2 tokens or more, not {longest}")
    if longest > LONGEST_TEXT:
        raise UsageError(f"the longest text can have {LONGEST_TEXT} tokens at most, not {longest}")
    if new.size:
        raise SpeccError("this bundle takes a fixed number of tokens", "compile it with that length left symbolic")
    limits = (manifest.decoder.longest, *(need.at_most for need in manifest.requires if need.dim != batch.symbol))
    if longest > (most := min(filter(None, limits), default=longest)):
        raise SpeccError(f"this model has positions for {most} tokens, not {longest}", "give a lower --max-length")


def batch_of(manifest: Bundle, dims: Mapping[str, int]) -> int:
    length = tensor_named(manifest.inputs, manifest.decoder.tokens).shape[0]
    return length.size or dims.get(length.symbol, unit_of(manifest, length.symbol))


def widths(longest: int) -> list[int]:
    """The new tokens of each variant."""
    return sorted({min(CHUNK, longest - 1), 1}, reverse=True)


def span_bindings(manifest: Bundle, dims: Mapping[str, int], longest: int) -> list[dict[str, int]]:
    batch, new = tensor_named(manifest.inputs, manifest.decoder.tokens).shape
    rows = {batch.symbol: batch_of(manifest, dims)} if batch.symbol else {}
    return [rows | {new.symbol: width} for width in widths(longest)]


def window_bindings(manifest: Bundle, dims: Mapping[str, int], longest: int) -> list[dict[str, int]]:
    """For the decoder as it is: its cache is a window of `longest` slots, with padding on the left."""
    decoder, batch, bindings = manifest.decoder, batch_of(manifest, dims), []
    for width in widths(longest):
        shapes = {decoder.tokens: [batch, width], decoder.positions: [batch, width], decoder.mask: [batch, longest]}
        for cache in decoder.caches:
            shapes[cache.past] = [it.size or batch for it in _cache_shape(manifest, cache, longest - width)]
        bindings.append(named_lengths(manifest, {}, shapes))
    return bindings


def span_manifest(manifest: Bundle, longest: int) -> Bundle:
    """See `Decoder.span`. Only the batch and the number of new tokens stay symbolic."""
    changed, old = Bundle(), manifest.decoder
    changed.CopyFrom(manifest)
    taken = dict.fromkeys((tensor.name for tensor in (*manifest.inputs, *manifest.outputs)), 0)
    names: dict[str, Any] = {field: fresh(taken, f"specc.{field}") for field in ("span", "best_scores", "best_places")}
    caches = [Decoder.Cache(past=it.past, present=it.present, axis=SLOT_AXIS, is_shared=True) for it in old.caches]
    changed.decoder.CopyFrom(Decoder(tokens=old.tokens, logits=old.logits, caches=caches, longest=longest, **names))
    tokens, span = tensor_named(manifest.inputs, old.tokens), changed.decoder.span
    inputs = [tokens, Tensor(name=span, dtype="int32", shape=[tokens.shape[0], Tensor.Length(size=2)])]
    inputs += (_stored_cache(manifest, cache, longest) for cache in old.caches)
    for field in ("inputs", "requires"):
        changed.ClearField(field)
    changed.inputs.extend(inputs)
    changed.requires.extend(need for need in manifest.requires if need.dim == tokens.shape[0].symbol)
    cached = {name for cache in old.caches for name in (cache.past, cache.present)}
    for rank, before in zip(changed.ranks, manifest.ranks, strict=True):
        rank.ClearField("inputs")
        rank.inputs.extend(port for port in before.inputs if port.name not in (old.mask, old.positions))
        rank.inputs.append(_span_port(span, before, old))
        for port in (port for port in (*rank.inputs, *rank.outputs) if port.name in cached and port.dims):
            port.CopyFrom(Port(name=port.name, dims=[port.dims[axis] for axis in SWAPPED]))
    return changed


def _stored_cache(manifest: Bundle, cache: Decoder.Cache, slots: int) -> Tensor:
    shape, dtype = _cache_shape(manifest, cache, slots), tensor_named(manifest.inputs, cache.past).dtype
    if len(shape) != len(SWAPPED) or cache.axis != SWAPPED[SLOT_AXIS] or not (shape[1].size and shape[3].size):
        raise SpanError(f'its cache "{cache.past}" is not [batch, heads, tokens, features]')
    ports = [port for rank in manifest.ranks for port in rank.inputs if port.name == cache.past]
    shape[3] = Tensor.Length(size=padded_features(dtype, shape[1].size, shape[3].size, ports))
    return Tensor(name=cache.past, dtype=dtype, shape=[shape[axis] for axis in SWAPPED])


def head_sizes(manifest: Bundle, spanned: Bundle) -> dict[str, tuple[int, int]]:
    """Gives the features of each cache's heads in the bundle, and with the padding that `span_manifest` added."""
    return {
        it.past: (_cache_shape(manifest, it, 0)[3].size, tensor_named(spanned.inputs, it.past).shape[3].size)
        for it in manifest.decoder.caches
    }


def _span_port(name: str, rank: Rank, decoder: Decoder) -> Port:
    spanned = {
        decoder.positions,
        decoder.logits,
        *(it for cache in decoder.caches for it in (cache.past, cache.present)),
    }
    ports = [port for port in (*rank.inputs, *rank.outputs) if port.name in spanned]
    if len({next(iter(part_of(port)), ()) for port in ports}) > 1:
        raise SpanError("its caches, positions and logits split the batch in different ways")
    is_split = ports and any(part_of(ports[0])[:1])
    return Port(name=name, dims=[ports[0].dims[0], Port.Dimension()] if is_split else [])


def _cache_shape(manifest: Bundle, cache: Decoder.Cache, slots: int) -> list[Tensor.Length]:
    """A length that the input leaves open, such as the size of a head, is the output's."""
    batch = tensor_named(manifest.inputs, manifest.decoder.tokens).shape[0]
    pairs = zip(
        tensor_named(manifest.inputs, cache.past).shape,
        tensor_named(manifest.outputs, cache.present).shape,
        strict=True,
    )
    shape = [taken if taken.size else given if given.size else batch for taken, given in pairs]
    shape[cache.axis] = Tensor.Length(size=slots)
    return shape
