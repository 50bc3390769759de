"""What must hold of a model before anything walks it: well-formed parts, and a bounded size once it is inlined."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx
from onnx import AttributeProto

from specc.errors import SpeccError
from specc.source import limits
from specc.source.constant import DTYPES, check_lengths, check_tensor, stored_bytes

FunctionKey = tuple[str, str, str]

_ATTRIBUTE_TYPES = frozenset(AttributeProto.AttributeType.values()) - {AttributeProto.UNDEFINED}


class _Extent(NamedTuple):
    """What some nodes amount to, with every function inlined."""

    nodes: int = 0
    depth: int = 0
    copied_bytes: int = 0
    dense_bytes: int = 0


_NOTHING, _ONE_NODE = _Extent(), _Extent(1)


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def callee(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def check_structure(model: onnx.ModelProto, place: str) -> None:
    """Takes time in proportion to the file, however large the model would be once inlined."""
    try:
        _check_model(model)
    except SpeccError as error:
        error.place = place
        raise


def _check_model(model: onnx.ModelProto) -> None:
    for opset in (*model.opset_import, *(opset for function in model.functions for opset in function.opset_import)):
        _check_text(opset.domain)
        if not 0 <= opset.version < 2**31:
            raise SpeccError(f'the domain "{opset.domain}" has the impossible opset {opset.version}')
    _check_text(entries=model.metadata_props)
    walk = _Walk(model)
    total = walk.graph(model.graph, 0, 0)
    for key in walk.functions:  # those that nothing calls are still hashed and copied
        walk.function(key, 0)
    if total.nodes > limits.MOST_NODES:
        raise SpeccError(f"with its functions inlined, the model has over {limits.MOST_NODES:,} nodes")
    if total.copied_bytes > limits.MOST_BYTES:
        raise SpeccError("inlined, the model's functions take over 2 GiB", "pass their large constants as operands")
    if total.dense_bytes > limits.MOST_DENSE_BYTES:
        raise SpeccError(f"made dense, the model's sparse tensors take over {limits.MOST_DENSE_BYTES >> 30} GiB")


class _Walk:
    """`depth` counts the calls and subgraphs around a part; `nesting`, the subgraphs since the last call."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions = functions_of(model)
        self.measured: dict[FunctionKey, _Extent] = {}
        self.open: list[FunctionKey] = []

    def graph(self, graph: onnx.GraphProto, depth: int, nesting: int) -> _Extent:
        if nesting > limits.DEEPEST_SUBGRAPH:
            raise SpeccError(f"subgraphs nest over {limits.DEEPEST_SUBGRAPH} deep")
        for info in (*graph.input, *graph.output):
            if not info.name:
                raise SpeccError(f'an input or output of the graph "{graph.name}" has no name')
        for info in (*graph.input, *graph.output, *graph.value_info):
            _check_text(
                info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim), entries=info.metadata_props
            )
            if (dtype := info.type.tensor_type.elem_type) and dtype not in DTYPES:
                raise SpeccError(f'"{info.name}" has the unknown element type {dtype}')
        for tensor in graph.initializer:
            _check_text(tensor.name, entries=tensor.external_data)
            check_tensor(tensor)
        _check_text(graph.name, *(sparse.values.name for sparse in graph.sparse_initializer))
        return _total([*map(_sparse, graph.sparse_initializer), *(self.node(n, depth, nesting) for n in graph.node)])

    def node(self, node: onnx.NodeProto, depth: int, nesting: int) -> _Extent:
        key, attributes = callee(node), node.attribute[:]
        _check_text(node.name, *key, *node.input[:], *node.output[:], entries=node.metadata_props)
        held = _NOTHING
        if attributes:
            held = self.attributes(attributes, f'node "{node.name}" ({node.op_type})', depth, nesting)
        if key not in self.functions:
            return _ONE_NODE if held == _NOTHING else _Extent(held.nodes + 1, *held[1:])
        function, body = self.functions[key], self.function(key, depth + 1)
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise SpeccError(f'node "{node.name}" has more operands or results than the function "{function.name}"')
        _check_depth(depth + 1 + body.depth + held.depth)
        # Any node of the body may refer to a graph that the call hands it.
        return _total([body, _Extent(1), _Extent(*(count * body.nodes for count in held))])._replace(
            depth=1 + body.depth + held.depth
        )

    def function(self, key: FunctionKey, depth: int) -> _Extent:
        function = self.functions[key]
        if key in self.open:
            raise SpeccError(f'function "{function.name}" calls itself')
        if key not in self.measured:
            _check_depth(depth)
            _check_text(*key, *function.input, *function.output)
            if not function.output or not all((*function.input, *function.output)):
                raise SpeccError(f'function "{function.name}" has no result, or an operand or result with no name')
            self.open.append(key)
            defaults = self.attributes(function.attribute_proto, f'function "{function.name}"', depth, 0)
            nodes = [self.node(node, depth, 0) for node in function.node]
            self.measured[key] = _total([defaults, *nodes, _Extent(copied_bytes=function.ByteSize())])
            self.open.pop()
        return self.measured[key]

    def attributes(self, attributes: Sequence[AttributeProto], owner: str, depth: int, nesting: int) -> _Extent:
        parts = []
        for attribute in attributes:
            _check_text(attribute.name, attribute.ref_attr_name)
            if attribute.type not in _ATTRIBUTE_TYPES:
                raise SpeccError(f'the attribute "{attribute.name}" of {owner} has no type')
            if attribute.ref_attr_name and not self.open:
                raise SpeccError(f'the attribute "{attribute.name}" of {owner} refers to a function that it is not in')
            if attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name:
                check_tensor(attribute.t)
            if attribute.type == AttributeProto.SPARSE_TENSOR and not attribute.ref_attr_name:
                parts.append(_sparse(attribute.sparse_tensor))
            for graph in (attribute.g, *attribute.graphs) if attribute.HasField("g") else attribute.graphs[:]:
                _check_depth(depth + 1)
                inner = self.graph(graph, depth + 1, nesting + 1)
                parts.append(inner._replace(depth=inner.depth + 1))
        return _total(parts) if parts else _NOTHING


def _check_text(*names: object, entries: Sequence[onnx.StringStringEntryProto] = ()) -> None:
    """ONNX's own classes hand out as bytes what is not UTF-8."""
    for entry in entries[:]:
        names += (entry.key, entry.value)
    if bytes in map(type, names):
        raise SpeccError("this is not an ONNX model, or it is damaged: a name in it is not UTF-8")


def _check_depth(depth: int) -> None:
    if depth > limits.DEEPEST:
        raise SpeccError(f"functions and subgraphs nest over {limits.DEEPEST} deep")


def _total(parts: Iterable[_Extent]) -> _Extent:
    nodes, depths, copied, dense = zip(_NOTHING, *parts, strict=True)
    return _Extent(sum(nodes), max(depths), sum(copied), sum(dense))


def _sparse(sparse: onnx.SparseTensorProto) -> _Extent:
    check_tensor(sparse.values)
    check_tensor(sparse.indices)
    check_lengths(sparse.values.name, sparse.dims)
    return _Extent(dense_bytes=stored_bytes(sparse.values.data_type, math.prod(sparse.dims)))
