"""The manifest of a decoder's package, and the lengths that its variants are built for."""

import copy
from collections.abc import Mapping

from specc.ascend.decoder.cache import SLOT_AXIS, SWAPPED, padded_features
from specc.bundle.decoder_feeds import cache_shape
from specc.bundle.ports import tensor_named, unit_of
from specc.bundle.step import feature_pieces
from specc.errors import SpeccError, UnsupportedError, UsageError
from specc.ir.names import fresh
from specc.runtime.feeds import named_lengths
from specc.schemas.bundle_pb2 import Bundle, Decoder, Port, Tensor
from specc.source.limits import LONGEST_TEXT

CHUNK = 64  # tokens of a prompt in one call
_SHORT_CHUNK = 8  # for the rest of a prompt, where no call may be padded


def check_lengths(manifest: Bundle, dims: Mapping[str, int], longest: int) -> None:
    batch, new = tensor_named(manifest.inputs, manifest.decoder.tokens).shape
    encoder = [tensor for tensor in manifest.inputs if tensor.name in manifest.decoder.encoder.inputs]
    free = (
        {length.symbol for tensor in encoder for length in tensor.shape} if not manifest.decoder.encoder.tokens else ()
    )
    if others := sorted(dims.keys() - {batch.symbol, *free}):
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


def widths(decoder: Decoder, longest: int) -> list[int]:
    """The new tokens of each variant."""
    if decoder.takes_one_token:
        return [1]
    if any(cache.is_replaced for cache in decoder.caches):
        return [width for width in (CHUNK, _SHORT_CHUNK, 1) if width < longest]
    return sorted({min(CHUNK, longest - 1), 1}, reverse=True)


def span_bindings(manifest: Bundle, dims: Mapping[str, int], longest: int) -> list[dict[str, int]]:
    batch, new = tensor_named(manifest.inputs, manifest.decoder.tokens).shape
    rows = {batch.symbol: batch_of(manifest, dims)} if batch.symbol else {}
    return [rows | {new.symbol: width} for width in widths(manifest.decoder, longest)]


def window_bindings(manifest: Bundle, dims: Mapping[str, int], longest: int) -> list[dict[str, int]]:
    """Returns the variants of a decoder that is not the step, whose cache has `longest` slots and padding first."""
    decoder, batch, bindings = manifest.decoder, batch_of(manifest, dims), []
    for width in widths(manifest.decoder, longest):
        shapes = {decoder.tokens: [batch, width], decoder.positions: [batch, width], decoder.mask: [batch, longest]}
        shapes |= {decoder.embeddings: [batch, width, -1]} if decoder.embeddings else {}
        for cache in decoder.caches:
            shapes[cache.past] = list(cache_shape(manifest, cache, batch, longest - width))
        bindings.append(named_lengths(manifest, {}, shapes))
    return bindings


def package_manifest(step: Bundle) -> Bundle:
    """Returns the step's manifest with a package's caches and candidates. The batch and the width stay symbolic."""
    manifest, decoder = copy.deepcopy(step), step.decoder
    taken = dict.fromkeys((tensor.name for tensor in (*step.inputs, *step.outputs)), 0)
    manifest.decoder.best_scores = fresh(taken, "specc.best_scores")
    manifest.decoder.best_places = fresh(taken, "specc.best_places")
    appended = [cache for cache in manifest.decoder.caches if not cache.is_replaced]
    batch = tensor_named(step.inputs, decoder.tokens).shape[0]
    for cache in appended:
        tensor_named(manifest.inputs, cache.past).CopyFrom(_stored_cache(step, cache, batch, decoder.longest))
        cache.axis = SLOT_AXIS
    del manifest.decoder.encoder.ranks[:]
    del manifest.requires[:]
    manifest.requires.extend(
        it for it in step.requires if it.dim == tensor_named(step.inputs, decoder.span).shape[0].symbol
    )
    cached = {name for cache in appended for name in (cache.past, cache.present)}
    for rank in manifest.ranks:
        for port in (port for port in (*rank.inputs, *rank.outputs) if port.name in cached and port.dims):
            port.CopyFrom(Port(name=port.name, dims=[port.dims[axis] for axis in SWAPPED]))
    return manifest


def _stored_cache(step: Bundle, cache: Decoder.Cache, batch: Tensor.Length, longest: int) -> Tensor:
    shape, dtype = cache_shape(step, cache, 0, 0), tensor_named(step.inputs, cache.past).dtype
    if len(shape) != len(SWAPPED) or cache.axis != SWAPPED[SLOT_AXIS] or not (shape[1] and shape[3]):
        raise UnsupportedError(f'its cache "{cache.past}" is not [batch, heads, tokens, features]')
    ports = [port for rank in step.ranks for port in rank.inputs if port.name == cache.past]
    pieces = feature_pieces(step, cache.past)
    sizes = longest, shape[1], padded_features(dtype, shape[1], shape[3] // pieces, ports) * pieces
    return Tensor(name=cache.past, dtype=dtype, shape=[batch, *(Tensor.Length(size=size) for size in sizes)])
