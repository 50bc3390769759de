"""Making the texts on which a decoder's steps are verified."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specc.bundle.ports import tensor_named
from specc.bundle.read import DTYPES
from specc.ir.graph import Graph
from specc.runtime.feeds import named_lengths
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array
from specc.verification.samples import Sampler, Style

_ENCODED_TOKENS, _EMBEDDED_TOKENS = 36, 5


class Texts(NamedTuple):
    """Rows of tokens, and what else each has: the inputs of an encoder, or the embeddings of its first tokens."""

    tokens: Array
    inputs: Sequence[Mapping[str, Array]]


def encoder_rows(
    graph: Graph, manifest: Bundle, rows: int, shapes: Mapping[str, Sequence[int]], longest: int
) -> list[dict[str, Array]]:
    """Makes an encoder's inputs in these shapes, or as texts of up to `longest` tokens. Their lengths then differ."""
    if not (encoder := manifest.decoder.encoder).inputs:
        return [{} for _ in range(rows)]
    sampler, made = Sampler(graph, manifest, named_lengths(manifest, {}, shapes)), []
    matrices = (tensor_named(manifest.inputs, name) for name in (encoder.tokens, encoder.mask) if name)
    counts = [tensor.shape[1].symbol for tensor in matrices if encoder.tokens]
    for row in range(rows):
        count = max(min(_ENCODED_TOKENS, longest - 1, encoder.longest or longest) - 3 * (row % 4), 1)
        feeds = sampler.feeds({**sampler.lengths[0], **dict.fromkeys(counts, count)}, {}, Style(row))
        made.append({name: feeds[name][-(row % 2)] for name in encoder.inputs})  # a sample's last mask has zeros
    return made


def random_texts(manifest: Bundle, inputs: Sequence[Mapping[str, Array]], length: int, ids: range, seed: int) -> Texts:
    """Draws a row of tokens for each of the `inputs`. A decoder that takes embeddings gets some at the start."""
    random = np.random.default_rng(seed)
    tokens = random.integers(ids.start, ids.stop, size=(len(inputs), length))
    if (name := manifest.decoder.embeddings) and not manifest.decoder.encoder.inputs:
        tensor, tokens[:, :_EMBEDDED_TOKENS] = tensor_named(manifest.inputs, name), -1
        shape = _EMBEDDED_TOKENS, tensor.shape[2].size
        inputs = [{name: (random.normal(size=shape) / 8).astype(DTYPES[tensor.dtype])} for _ in inputs]
    return Texts(tokens, inputs)
