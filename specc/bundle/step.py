"""The manifest of a decoder's bundle once its ranks are rewritten as the step."""

import copy
import math
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from specc.bundle.encoder import decoder_manifest, encoded_length
from specc.bundle.ports import part_of, tensor_named
from specc.bundle.read import rank_source
from specc.decoder.encoder import drop_encoder, keep_encoder
from specc.decoder.span import Column
from specc.errors import UnsupportedError
from specc.ir.graph import Graph
from specc.ir.names import fresh
from specc.layout.formula import parse_size
from specc.layout.size import Size, symbol
from specc.passes.load import RELOADING, load_graph
from specc.schemas.bundle_pb2 import Bundle, Decoder, Port, Rank, Tensor


def step_manifest(manifest: Bundle, longest: int) -> Bundle:
    """Returns the manifest of a bundle whose ranks have been through `make_step`."""
    _check_encodings(manifest)
    manifest = decoder_manifest(manifest)
    step, old = copy.deepcopy(manifest), manifest.decoder
    taken = dict.fromkeys((tensor.name for tensor in (*manifest.inputs, *manifest.outputs)), 0)
    span, tokens = fresh(taken, "specc.span"), tensor_named(manifest.inputs, old.tokens)
    for field in ("mask", "positions", "counts_tokens"):
        step.decoder.ClearField(field)
    step.decoder.longest, step.decoder.span = longest, span
    for cache in step.decoder.caches:
        cache.is_shared, cache.window = not cache.is_replaced, 0
    del step.inputs[:]
    step.inputs.extend(tensor for tensor in manifest.inputs if tensor.name not in (old.mask, old.positions))
    step.inputs.add(name=span, dtype="int32", shape=[tokens.shape[0], Tensor.Length(size=len(Column))])
    for rank, before in zip(step.ranks, manifest.ranks, strict=True):
        del rank.inputs[:]
        rank.inputs.extend(port for port in before.inputs if port.name not in (old.mask, old.positions))
        rows, names = _row_split(before, old), {port.name for port in before.inputs}
        rank.inputs.add(name=span, dims=rows)
        if old.positions in names and old.tokens not in names:  # their shape tells how many positions to make
            rank.inputs.add(name=old.tokens, dims=rows)
    return step


def widen_caches(step: Bundle, found: Iterable[Mapping[str, int]]) -> None:
    """Gives the caches the features that `cache_widths` has found in some ranks' graphs."""
    for name, width in (item for widths in found for item in widths.items()):
        tensor_named(step.inputs, name).shape[-1].size = width * feature_pieces(step, name)


def feature_pieces(manifest: Bundle, cache: str) -> int:
    """Returns into how many pieces the ranks cut each head of a cache, as they may if they outnumber the heads."""
    port = next(port for rank in manifest.ranks for port in rank.inputs if port.name == cache)
    return math.prod(share.pieces for shares in part_of(port)[-1:] for share in shares)


def _check_encodings(manifest: Bundle) -> None:
    """The step pads the encodings along one length, which it must know before it has them."""
    shapes = [[it.symbol for it in each.tensor.shape[1:] if it.symbol] for each in manifest.decoder.encoder.encodings]
    length, dims = encoded_length(manifest.decoder), (it.symbol for each in manifest.inputs for it in each.shape)
    if any(shape != [length] for shape in shapes if shape):
        raise UnsupportedError("its encoder's results have several symbolic lengths")
    if length and parse_size(length, dict.fromkeys(dims, 1)) is None:
        raise UnsupportedError("the length of its encoder's results is known only at run time")


def _row_split(rank: Rank, decoder: Decoder) -> list[Port.Dimension]:
    """Returns the part of a matrix with a line for each row that the rank takes."""
    names = {decoder.positions, decoder.logits, *(it for cache in decoder.caches for it in (cache.past, cache.present))}
    names |= {encoding.tensor.name for encoding in decoder.encoder.encodings}
    ports = (port for port in (*rank.inputs, *rank.outputs) if port.name in names)
    rows = [
        (it.dims[-2:] if it.name == decoder.positions else it.dims)[0] if it.dims else Port.Dimension() for it in ports
    ]
    if any(other != rows[0] for other in rows):
        raise UnsupportedError("its caches, positions and logits split the batch in different ways")
    return [rows[0], Port.Dimension()] if rows and rows[0].factors else []


def read_decoder(folder: Path, manifest: Bundle, rank: int) -> Graph:
    """Reads a rank's graph with one symbol for the number of new tokens, which the positions may name differently.

    It takes the encodings in place of any encoder's inputs.
    """
    decoder, listed, dims = manifest.decoder, manifest.ranks[rank], dict[str, Size]()
    if any(port.name == decoder.positions for port in listed.inputs):
        own, width = (tensor_named(manifest.inputs, it).shape[-1].symbol for it in (decoder.positions, decoder.tokens))
        dims = {own: symbol(width)} if own and width else {}
    parting = [partial(drop_encoder, encoder=decoder.encoder, rank=rank)] if decoder.encoder.inputs else []
    return load_graph(rank_source(folder, listed.model), dims, passes=[*RELOADING, *parting])


def read_encoder(folder: Path, manifest: Bundle, rank: int) -> Graph:
    parting = partial(keep_encoder, encoder=manifest.decoder.encoder, rank=rank)
    return load_graph(rank_source(folder, manifest.ranks[rank].model), passes=[*RELOADING, parting])
