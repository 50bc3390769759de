"""Putting several models into one graph, in which each weight is stored once."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnx
import xxhash
from onnx import TensorProto, version_converter

from specc.errors import SpeccError
from specc.ir.names import fresh
from specc.ir.schema import normal_domain
from specc.source.constant import Constant, to_bytes
from specc.source.model import Source, read_bytes
from specc.source.walk import all_nodes, every_node, node_tensors, read_names, renamed, subgraphs

_SMALLEST_WEIGHT = 1024  # bytes. Smaller tensors are shapes and scales, or are equal by chance.


class Composer:
    """Builds a model from parts whose external data lies in `folder`. The `main` part keeps all its names."""

    def __init__(self, main: onnx.ModelProto, others: Iterable[onnx.ModelProto], folder: Path) -> None:
        parts = [main, *others]
        self.model = onnx.ModelProto(ir_version=max(part.ir_version for part in parts), producer_name="specc")
        self.model.graph.name, self.taken = main.graph.name, dict.fromkeys(names_in(main.graph), 0)
        self._node_names = dict.fromkeys((node.name for node in all_nodes(main.graph.node)), 0)
        self._folder, self._weights = folder, dict[tuple[int, ...], list[str]]()
        self._tensors, self._digest = dict[str, TensorProto](), cache(self._digest_of)
        opsets = sorted((it.version, normal_domain(it.domain)) for part in parts for it in part.opset_import)
        self.opsets = {domain: version for version, domain in opsets}
        self.model.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in self.opsets.items())
        self.model.functions.extend(_functions(parts))

    def add(self, part: onnx.ModelProto, feeds: Mapping[str, str], scope: str | None) -> dict[str, str]:
        """Copies a part's nodes, and returns what each of its outputs is now called.

        `feeds` has the tensor for each input. A name that is taken gets `scope` before it, which is `None` for
        the main part.
        """
        names = dict(feeds)

        def rename(name: str) -> str:
            if name not in names:
                names[name] = name if scope is None else _unique(self.taken, name, scope)
            return names[name]

        stored = [(it, rename(it.name)) for it in part.graph.initializer if it.name not in feeds]
        self._tensors.update((name, tensor) for tensor, name in stored)
        twins = {name: self._twin(name) for _, name in stored}
        for tensor, name in stored:
            names[tensor.name] = twins[name] or name
            if not twins[name]:
                self.model.graph.initializer.append(tensor)
                self.model.graph.initializer[-1].name = name
                self._weights.setdefault((tensor.data_type, *tensor.dims), []).append(name)
        for sparse in part.graph.sparse_initializer:
            self.model.graph.sparse_initializer.append(sparse)
            self.model.graph.sparse_initializer[-1].values.name = rename(sparse.values.name)
        for node in (renamed(node, rename) for node in part.graph.node):
            node.name = _unique(self._node_names, node.name, scope) if node.name and scope else node.name
            self.model.graph.node.append(node)
        return {info.name: rename(info.name) for info in part.graph.output}

    def _twin(self, name: str) -> str | None:
        """Returns an earlier part's weight that has the same elements."""
        tensor = self._tensors[name]
        if Constant(tensor, self._folder).nbytes < _SMALLEST_WEIGHT:
            return None
        alike = self._weights.get((tensor.data_type, *tensor.dims), ())
        starting = (other for other in alike if self._digest(other, False) == self._digest(name, False))
        return next((other for other in starting if self._digest(other, True) == self._digest(name, True)), None)

    def _digest_of(self, name: str, is_whole: bool) -> bytes:
        """Returns the hash of a weight, or of its first row."""
        digest = xxhash.xxh3_128()
        for _, block in Constant(self._tensors[name], self._folder).blocks(0, None if is_whole else 1):
            digest.update(repr(block.tolist()).encode() if block.dtype == object else to_bytes(block))
        return digest.digest()


def _unique(taken: dict[str, int], name: str, scope: str) -> str:
    return fresh(taken, f"/{scope}/{name.lstrip('/')}" if name in taken else name)


def names_in(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of a graph's tensors, with those of its subgraphs."""
    graphs = [graph, *(body for node in all_nodes(graph.node) for body in subgraphs(node))]
    named = (it.name for each in graphs for its in (each.input, each.initializer) for it in its)
    return {*named, *(name for each in graphs for node in each.node for name in node.output)}


def pruned(model: onnx.ModelProto, outputs: Iterable[str]) -> onnx.ModelProto:
    """Returns the part of a model that gives these outputs, without its declarations of inner tensors."""
    part, wanted = copy.deepcopy(model), set(outputs)
    makers = {name: node for node in model.graph.node for name in node.output}
    needed, pending = set(wanted), list(wanted)
    while pending:
        read = set(read_names(makers[name])) if (name := pending.pop()) in makers else set()
        pending += read - needed
        needed |= read
    for field in ("node", "input", "output", "initializer", "value_info"):
        part.graph.ClearField(field)
    part.graph.node.extend(node for node in model.graph.node if not needed.isdisjoint(node.output))
    for node in (node for node in part.graph.node if node.op_type == "Attention" and not any(node.input[4:])):
        if needed.isdisjoint(node.output[1:]):  # a cross-attention that would give its keys and values back
            del node.output[1:]
    part.graph.input.extend(info for info in model.graph.input if info.name in needed)
    part.graph.output.extend(info for info in model.graph.output if info.name in wanted)
    part.graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in needed)
    return part


def as_part(source: Source, folder: Path, opset: int) -> onnx.ModelProto:
    """Returns a graph in that opset, with its weights as external data relative to `folder`.

    A weight that is stored inside the file is referred to there, in `source` too. Parts then stay small however often
    they are copied, and their sum may pass the 2 GiB that one ONNX file can hold.
    """
    assert source.path is not None
    model, data, start = source.proto, read_bytes(source.path, "the model"), 0
    for tensor in [*node_tensors(model.graph.node), *model.graph.initializer]:  # in the order of the file
        if len(raw := tensor.raw_data) >= _SMALLEST_WEIGHT and (offset := data.find(raw, start)) >= 0:
            entries = [{"key": "location", "value": source.path.name}, {"key": "offset", "value": str(offset)}]
            outside = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, external_data=entries)
            outside.data_location, start = TensorProto.EXTERNAL, offset
            with suppress(SpeccError):  # the file may be a link that leads out of its folder
                tensor.CopyFrom(Constant(outside, source.folder).proto)
    part = copy.deepcopy(model)
    for tensor in [*part.graph.initializer, *node_tensors(every_node(part))]:
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            Constant(tensor, source.folder)  # refuses a way out of the graph's own folder
            entry.value = os.path.relpath(source.path.parent / entry.value, folder)
    try:
        return part if opset_of(part) == opset else version_converter.convert_version(part, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        message = f"this graph has opset {opset_of(part)}, and cannot be brought to the {opset} of the model's others"
        raise SpeccError(message, str(error)[:200], place=source.place) from None


def opset_of(model: onnx.ModelProto) -> int:
    return max((it.version for it in model.opset_import if not normal_domain(it.domain)), default=1)


def _functions(parts: Sequence[onnx.ModelProto]) -> Iterable[onnx.FunctionProto]:
    found: dict[tuple[str, ...], onnx.FunctionProto] = {}
    for function in (function for part in parts for function in part.functions):
        if found.setdefault((function.domain, function.name, function.overload), function) != function:
            raise SpeccError(f'the model\'s graphs define the function "{function.name}" in different ways')
    return found.values()
