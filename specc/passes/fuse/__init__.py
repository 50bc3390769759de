"""Fusing a decoder's plain operators into onnxruntime's own."""

from specc.ir.graph import Graph
from specc.ir.schema import CONTRIB
from specc.passes.decompose import decompose
from specc.passes.fold import fold_constants
from specc.passes.fuse.attention import fuse_attention
from specc.passes.fuse.copies import remove_copies
from specc.passes.fuse.norms import fuse_norms
from specc.passes.fuse.rotary import fuse_rotations
from specc.passes.fuse.trial import Trials
from specc.schemas.bundle_pb2 import Decoder


def fuse(graph: Graph, decoder: Decoder, longest: int = 0) -> bool:
    """With a `longest` text, attention is fused too. If that fails, the result is false and the graph is spoilt."""
    graph.opsets.setdefault(CONTRIB, 1)
    if longest and decompose(graph, lambda node: not node.domain and node.op in ("Attention", "CastLike")):
        fold_constants(graph)  # the standard's Attention is matched by its function's body
    trials = Trials(graph, decoder)
    remove_copies(graph)
    fuse_norms(graph, trials)
    fuse_rotations(graph, trials)
    if longest and not fuse_attention(graph, decoder, trials, longest):
        return False
    remove_copies(graph)
    return True
