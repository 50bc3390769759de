"""Telling whether a decoder with static shapes can take a shorter text with padding before it."""

from specc.decoder.inputs import DecoderInputs
from specc.decoder.masks import place_dependent
from specc.decoder.switches import SwitchFinder
from specc.ir.graph import Graph, Use
from specc.schemas.bundle_pb2 import Decoder


def padding_obstacle(graph: Graph, decoder: Decoder, longest: int) -> str:
    """Returns why padding a text to `longest` slots could change its answer, or else nothing.

    The graph must have its lengths symbolic.
    """
    inputs = DecoderInputs(graph, decoder)
    if first := SwitchFinder(inputs, longest).switches.first:
        return f"it changes how it treats a text at {first} tokens, which static shapes cannot follow"
    if all(cache.is_shared or cache.is_replaced for cache in decoder.caches):  # its padding comes after the text
        return ""
    dependent = place_dependent(inputs, with_positions=False)
    for node in graph:
        data = (value for index, value in enumerate(node.reads) if not Use(node, index).is_setting)
        if not inputs.activations.isdisjoint(node.operands) and not dependent.isdisjoint(data):
            return f"{node.origin!r} depends on which slots a text lies in, so padding would change its answer"
    return ""
