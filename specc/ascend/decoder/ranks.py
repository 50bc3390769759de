"""Choosing how a decoder is exported for texts up to some length."""

import copy
from collections.abc import Mapping, Sequence

import onnx

from specc.ascend.chips.target import Target
from specc.ascend.decoder.interface import (
    SpanError,
    check_lengths,
    head_sizes,
    span_bindings,
    span_manifest,
    window_bindings,
)
from specc.ascend.decoder.spans import with_span
from specc.ascend.decoder.step import make_step
from specc.ascend.legalise.ranks import Ranks
from specc.bundle.ports import part_of, piece_shape, tensor_named
from specc.errors import SpeccError, warn
from specc.ir.graph import Graph
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle


def decoder_ranks(
    bundle: Program, batches: Sequence[Mapping[str, int]], longest: int, takes_left_padding: bool
) -> tuple[Ranks, list[dict[str, int]]]:
    """The ranks, and the lengths of each variant, for each of the batches that the user named."""
    manifest = bundle.manifest
    check_lengths(manifest, batches[0], longest)
    try:
        return _SpanRanks(bundle, longest), [it for dims in batches for it in span_bindings(manifest, dims, longest)]
    except SpanError as error:
        if not takes_left_padding:
            advice = "give each length with --dim, or export the model with position_ids"
            raise SpeccError(f"this decoder cannot be built for any prompt, since {error}", advice) from None
        warn(f"this decoder's cache will be copied on every token, since {error}")
        return Ranks(bundle.folder, manifest), [
            it for dims in batches for it in window_bindings(manifest, dims, longest)
        ]


class _SpanRanks(Ranks):
    def __init__(self, bundle: Program, longest: int) -> None:
        super().__init__(bundle.folder, span_manifest(bundle.manifest, longest))
        old, self._longest = bundle.manifest.decoder, longest
        if any(it.name == old.logits and len(it.shape) != 3 for it in self.manifest.outputs):
            raise SpanError("it gives logits only for the end of a chunk")
        new, sizes = self.manifest.decoder, head_sizes(bundle.manifest, self.manifest)
        self._models = [with_span(self.folder, it.model, old, new, sizes) for it in self.manifest.ranks]
        self._replaced = old.mask, old.positions

    def model(self, bound: Bundle, rank: int) -> onnx.ModelProto:
        model, (batch, width) = copy.deepcopy(self._models[rank]), _token_shape(bound)
        span = next(port for port in bound.ranks[rank].inputs if port.name == bound.decoder.span)
        rows = piece_shape(span.name, (batch, 2), part_of(span))[0]
        for name, length in zip(self._replaced, (self._longest, width), strict=True):
            for dims in (info.type.tensor_type.shape.dim for info in model.graph.input if info.name == name):
                dims[0].dim_value, dims[1].dim_value = rows, length
        return model

    def prepare(self, graph: Graph, bound: Bundle, target: Target) -> None:
        make_step(graph, bound.decoder, _token_shape(bound)[1], target)


def _token_shape(bound: Bundle) -> list[int]:
    return [length.size for length in tensor_named(bound.inputs, bound.decoder.tokens).shape]
