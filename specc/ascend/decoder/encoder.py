"""The encoder as a variant of a decoder's package. It is padded as any model is, and its results end in zeros."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from specc.ascend.chips.target import Target
from specc.ascend.legalise.ranks import Ranks
from specc.ascend.pad.variants import Variant, choose_sizes, plan_variants
from specc.bundle.encoder import encoded_length, encoder_manifest
from specc.bundle.ports import tensor_named, unit_of
from specc.bundle.step import read_encoder
from specc.generate.speech import features_input, mel_of
from specc.generate.text import Text
from specc.ir.write import write_model
from specc.layout.formula import parse_size
from specc.layout.size import evaluate
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle
from specc.source.text_files import files_in


def encoder_variant(bundle: Program, dims: Mapping[str, int], longest: int, target: Target) -> Variant:
    """Returns the variant for one text on each rank, of up to `longest` tokens. `dims` has other inputs' lengths."""
    encoder, ranks = bundle.manifest.decoder.encoder, _EncoderRanks(bundle)
    inputs, program = list(ranks.manifest.inputs), replace(bundle, manifest=ranks.manifest)
    sizes = {length.symbol: dims[length.symbol] for it in inputs for length in it.shape[1:] if length.symbol in dims}
    if (features := features_input(inputs)) and not sizes and any(length.symbol for length in features.shape[1:]):
        mel = mel_of(Text(files_in(bundle.folder), str(bundle.folder)), features)
        sizes = dict(zip((it.symbol for it in features.shape[1:]), (mel.feature_size, mel.window_frames), strict=True))
    bounds = {name: (size, size) for name, size in sizes.items()}
    for name in filter(None, (encoder.tokens, encoder.mask) if encoder.tokens else ()):
        bounds[tensor_named(inputs, name).shape[1].symbol] = 1, min(longest, encoder.longest or longest)
    bounds[inputs[0].shape[0].symbol] = (unit_of(ranks.manifest, inputs[0].shape[0].symbol),) * 2
    bounds.pop("", None)
    (variant,) = plan_variants(program, ranks, choose_sizes(program, [bounds], 1), target)
    return variant


def encoded_room(bundle: Program, variant: Variant) -> dict[str, int]:
    """Returns the length that the encoder's variant pads the encodings to, by the name that the steps give it."""
    length = encoded_length(bundle.manifest.decoder)
    return {length: evaluate(parse_size(length, variant.dims) or 0)} if length else {}


class _EncoderRanks(Ranks):
    clears_padding = True

    def __init__(self, bundle: Program) -> None:
        super().__init__(bundle.folder, encoder_manifest(bundle.manifest))
        self._whole = bundle.manifest

    def model(self, bound: Bundle, rank: int) -> onnx.ModelProto:
        return write_model(read_encoder(self.folder, self._whole, rank))
