"""A hash that tells one model from another."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from threading import Event

import onnx
import xxhash

from specc.source.constant import Constant, DataFiles, to_bytes
from specc.source.model import Source

_Chunks = Iterator[bytes | memoryview]


def fingerprint(source: Source) -> str:
    """Covers what the model computes. Annotations, node names and where the weights are stored do not enter it."""
    return _digest(_model(source))


@contextmanager
def fingerprinting(source: Source) -> Iterator[Callable[[], str]]:
    """Works the fingerprint out beside the block, which calls for it when it is done. Leaving early stops the work."""
    left = Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(_digest, takewhile(lambda _: not left.is_set(), _model(source))).result
        finally:
            left.set()


def _digest(chunks: _Chunks) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _model(source: Source) -> _Chunks:
    """A joined model is its parts, however a version of specc joins them."""
    for part in source.parts or [source]:
        yield _text(sorted((opset.domain, opset.version) for opset in part.proto.opset_import))
        yield from _graph(part.proto.graph, part.folder)
        for function in part.proto.functions:
            for node in function.node:
                yield from _node(node, part.folder)


def _text(facts: object) -> bytes:
    return repr(facts).encode()


def _tensor(tensor: onnx.TensorProto, folder: Path | None, files: DataFiles | None = None) -> _Chunks:
    yield _text((tensor.data_type, tensor.dims[:]))
    for _, block in Constant(tensor, folder, files).blocks():
        yield _text(block.tolist()) if block.dtype == object else to_bytes(block)


def _node(node: onnx.NodeProto, folder: Path | None) -> _Chunks:
    yield _text((node.domain, node.op_type, node.input[:], node.output[:]))
    for attribute in node.attribute[:]:
        if attribute.HasField("t"):
            yield from _tensor(attribute.t, folder)
        elif attribute.HasField("g"):
            yield from _graph(attribute.g, folder)
        else:
            yield attribute.SerializeToString()


def _graph(graph: onnx.GraphProto, folder: Path | None) -> _Chunks:
    yield _text([[value.name for value in values] for values in (graph.input, graph.output)])
    files: DataFiles = {}
    for tensor in sorted(graph.initializer, key=lambda tensor: tensor.name):
        yield _text(tensor.name)
        yield from _tensor(tensor, folder, files)
    for sparse in graph.sparse_initializer:
        yield from _tensor(sparse.values, folder)
        yield from _tensor(sparse.indices, folder)
    for node in graph.node[:]:
        yield from _node(node, folder)
