"""The manifest of a decoder's bundle once its ranks are rewritten as the step."""

import copy
from pathlib import Path

from specc.bundle.ports import tensor_named
from specc.bundle.read import rank_source
from specc.errors import UnsupportedError
from specc.ir.graph import Graph
from specc.ir.names import fresh
from specc.layout.size import Size, symbol
from specc.passes.load import RELOADING, load_graph
from specc.schemas.bundle_pb2 import Bundle, Decoder, Port, Rank, Tensor


def step_manifest(manifest: Bundle, longest: int) -> Bundle:
    """Returns the manifest of a bundle whose ranks have been through `make_step`."""
    step, old = copy.deepcopy(manifest), manifest.decoder
    taken = dict.fromkeys((tensor.name for tensor in (*manifest.inputs, *manifest.outputs)), 0)
    span, tokens = fresh(taken, "specc.span"), tensor_named(manifest.inputs, old.tokens)
    caches = [Decoder.Cache(past=it.past, present=it.present, axis=it.axis, is_shared=True) for it in old.caches]
    step.decoder.CopyFrom(Decoder(tokens=old.tokens, logits=old.logits, caches=caches, longest=longest, span=span))
    del step.inputs[:]
    step.inputs.extend(tensor for tensor in manifest.inputs if tensor.name not in (old.mask, old.positions))
    step.inputs.add(name=span, dtype="int32", shape=[tokens.shape[0], Tensor.Length(size=2)])
    for rank, before in zip(step.ranks, manifest.ranks, strict=True):
        del rank.inputs[:]
        rank.inputs.extend(port for port in before.inputs if port.name not in (old.mask, old.positions))
        rows, names = _row_split(before, old), {port.name for port in before.inputs}
        rank.inputs.add(name=span, dims=rows)
        if old.positions in names and old.tokens not in names:  # their shape tells how many positions to make
            rank.inputs.add(name=old.tokens, dims=rows)
    return step


def _row_split(rank: Rank, decoder: Decoder) -> list[Port.Dimension]:
    """Returns the part of a matrix with a line for each row that the rank takes."""
    names = {decoder.positions, decoder.logits, *(it for cache in decoder.caches for it in (cache.past, cache.present))}
    rows = [
        port.dims[0] if port.dims else Port.Dimension() for port in (*rank.inputs, *rank.outputs) if port.name in names
    ]
    if any(other != rows[0] for other in rows):
        raise UnsupportedError("its caches, positions and logits split the batch in different ways")
    return [rows[0], Port.Dimension()] if rows and rows[0].factors else []


def read_decoder(folder: Path, manifest: Bundle, rank: int) -> Graph:
    """Reads a rank's graph with one symbol for the number of new tokens, which the positions may name differently."""
    decoder, listed, dims = manifest.decoder, manifest.ranks[rank], dict[str, Size]()
    if any(port.name == decoder.positions for port in listed.inputs):
        own, width = (tensor_named(manifest.inputs, it).shape[-1].symbol for it in (decoder.positions, decoder.tokens))
        dims = {own: symbol(width)} if own and width else {}
    return load_graph(rank_source(folder, listed.model), dims, passes=RELOADING)
