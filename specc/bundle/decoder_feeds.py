"""The inputs of a decoder that is called as its exporter meant, with a mask and positions."""

from collections.abc import Mapping, Sequence

import numpy as np

from specc.bundle.ports import tensor_named
from specc.bundle.read import DTYPES
from specc.schemas.bundle_pb2 import Bundle, Decoder
from specc.source.constant import Array


def source_feeds(manifest: Bundle, tokens: Array, cached: int) -> dict[str, Array]:
    """Returns the tokens, the mask and the positions, for rows of new tokens that each follow `cached` others."""
    decoder, (rows, width) = manifest.decoder, tokens.shape
    feeds, tensors = {decoder.tokens: tokens}, {tensor.name: tensor for tensor in manifest.inputs}
    if decoder.mask:
        shown = np.arange(tensors[decoder.mask].shape[1].size or cached + width) < cached + width
        # In a cache of fixed length the padding comes first, unless each row's tokens start at slot 0.
        is_shared = all(cache.is_shared or cache.is_replaced for cache in decoder.caches)
        feeds[decoder.mask] = np.tile(shown if is_shared else shown[::-1], (rows, 1))
    if decoder.positions:
        positions = np.arange(cached, cached + width)
        shape = tensors[decoder.positions].shape
        feeds[decoder.positions] = np.tile(positions, (shape[0].size, rows, 1)[-len(shape) :])
    return {name: array.astype(DTYPES[tensors[name].dtype]) for name, array in feeds.items()}


def embedding_feeds(manifest: Bundle, width: int, rows: Sequence[tuple[Mapping[str, Array], int]]) -> dict[str, Array]:
    """Returns the embeddings of `width` tokens, if the decoder takes any.

    Each row has its text's inputs and its count of cached tokens. A token that was given no embedding gets zeros.
    """
    if not (name := manifest.decoder.embeddings):
        return {}
    tensor = tensor_named(manifest.inputs, name)
    embeddings = np.zeros((len(rows), width, tensor.shape[2].size), DTYPES[tensor.dtype])
    for line, (inputs, cached) in zip(embeddings, rows, strict=True):
        if name in inputs:
            given = inputs[name][cached : cached + width]
            line[: len(given)] = given
    return {name: embeddings}


def cache_shape(manifest: Bundle, cache: Decoder.Cache, rows: int, slots: int) -> tuple[int, ...]:
    """Returns the shape of a cache's input. A length that it leaves open, such as a head's, is that of the output."""
    past, present = tensor_named(manifest.inputs, cache.past), tensor_named(manifest.outputs, cache.present)
    shape = [taken.size or given.size or rows for taken, given in zip(past.shape, present.shape, strict=True)]
    if not cache.is_replaced:
        shape[cache.axis] = past.shape[cache.axis].size or slots
    return tuple(shape)
