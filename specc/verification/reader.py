"""Running a decoder's source model on one text."""

from collections.abc import Mapping

import numpy as np

from specc.bundle.decoder_feeds import cache_shape, embedding_feeds, source_feeds
from specc.bundle.ports import tensor_named
from specc.bundle.read import DTYPES
from specc.ir.inputs import declared_inputs
from specc.runtime.backends.ort import Settings
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array
from specc.source.model import Source
from specc.verification.reference import Reference


class Reader:
    """One graph of the source, which is given a single text in each of its `rows`. It may take no cache."""

    def __init__(self, source: Source, manifest: Bundle, settings: Settings) -> None:
        self._manifest, graph = manifest, source.proto.graph
        self.rows = tensor_named(manifest.inputs, manifest.decoder.tokens).shape[0].size or 1
        self._taken = {value.name for value in declared_inputs(graph, {})} & {it.name for it in manifest.inputs}
        fixed = (it for it in manifest.fixed if any(info.name == it.name for info in graph.input))
        inputs, outputs = [{"name": name} for name in self._taken], [{"name": info.name} for info in graph.output]
        self._reference = Reference(source, Bundle(inputs=inputs, outputs=outputs, fixed=fixed), settings)

    def run(
        self, text: Array, inputs: Mapping[str, Array], start: int, caches: Mapping[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        """Reads the text from `start` on. Returns those tokens' logits, and the caches for the next call."""
        manifest, decoder = self._manifest, self._manifest.decoder
        feeds = source_feeds(manifest, np.tile(text[start:], (self.rows, 1)), start)
        feeds |= {name: np.stack([inputs[name]] * self.rows) for name in decoder.encoder.inputs}
        feeds |= embedding_feeds(manifest, len(text) - start, [(inputs, start)] * self.rows)
        for cache in decoder.caches:
            shape = cache_shape(manifest, cache, self.rows, cache.window)
            dtype = tensor_named(manifest.inputs, cache.past).dtype
            feeds[cache.past] = caches[cache.past] if caches else np.zeros(shape, DTYPES[dtype])
        values = self._reference.run({name: feeds[name] for name in self._taken}).values
        logits = values[decoder.logits][0]
        presents = {cache.past: values[cache.present] for cache in decoder.caches if cache.present in values}
        return logits.reshape(-1, logits.shape[-1]), presents
