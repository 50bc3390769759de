"""The inputs of a decoder that is called as its exporter meant, with a mask and positions."""

import numpy as np

from specc.bundle.ports import tensor_named
from specc.bundle.read import DTYPES
from specc.schemas.bundle_pb2 import Bundle, Decoder
from specc.source.constant import Array


def source_feeds(manifest: Bundle, tokens: Array, cached: int) -> dict[str, Array]:
    """Returns all inputs but the caches, for rows of new tokens that each follow `cached` others."""
    decoder, (rows, width) = manifest.decoder, tokens.shape
    feeds, tensors = {decoder.tokens: tokens}, {tensor.name: tensor for tensor in manifest.inputs}
    if decoder.mask:
        shown = np.arange(tensors[decoder.mask].shape[1].size or cached + width) < cached + width
        # In a cache of fixed length the padding comes first, unless each row's tokens start at slot 0.
        is_shared = all(cache.is_shared for cache in decoder.caches)
        feeds[decoder.mask] = np.tile(shown if is_shared else shown[::-1], (rows, 1))
    if decoder.positions:
        positions = np.arange(cached, cached + width)
        feeds[decoder.positions] = np.tile(positions, (rows, 1)[-len(tensors[decoder.positions].shape) :])
    return {name: array.astype(DTYPES[tensors[name].dtype]) for name, array in feeds.items()}


def cache_shape(manifest: Bundle, cache: Decoder.Cache, rows: int, slots: int) -> tuple[int, ...]:
    """Returns the shape of a cache's input. A length that it leaves open, such as a head's, is that of the output."""
    past, present = tensor_named(manifest.inputs, cache.past), tensor_named(manifest.outputs, cache.present)
    shape = [taken.size or given.size or rows for taken, given in zip(past.shape, present.shape, strict=True)]
    shape[cache.axis] = past.shape[cache.axis].size or slots
    return tuple(shape)
