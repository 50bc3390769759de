"""The slots of a KV cache that GroupQueryAttention never wrote. They hold whatever was in memory."""

import numpy as np
import onnx

from specc.runtime.backend import HostValue
from specc.source.constant import Array


def cache_writers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """For each value that is a cache or a copy of one, the node that wrote it."""
    writers: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        if node.op_type == "GroupQueryAttention" and any(node.input[5:6]):
            writers.update(dict.fromkeys(filter(None, node.output[1:3]), node))
        elif node.op_type in ("Cast", "Identity") and node.input[0] in writers:
            writers[node.output[0]] = writers[node.input[0]]
    return writers


def written_slots(node: onnx.NodeProto, cache: Array, last_positions: Array) -> Array:
    """Each row's tokens start at slot 0. A sliding cache that is full drops as many as it holds beyond its window."""
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    tokens, slots = last_positions.reshape(-1, 1, 1, 1).astype(np.int64) + 1, cache.shape[2]
    if attributes.get("sliding_window_cache"):
        dropped = slots - attributes["local_window_size"] + 1
        tokens += dropped * (np.minimum(slots - tokens, 0) // dropped)
    return np.broadcast_to(np.arange(slots)[:, None] < tokens, cache.shape)


def blanked(value: HostValue, specified: Array | None) -> HostValue:
    if specified is None or getattr(value, "shape", None) != specified.shape:
        return value
    return np.where(specified, value, np.zeros((), value.dtype))
