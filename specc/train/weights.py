"""Editing which of a model's weights are one, and which are several."""

import copy
import fnmatch
import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from specc.errors import SpeccError, nearest
from specc.ir.graph import FLOATS
from specc.ir.names import fresh
from specc.source.constant import Array, Constant, numpy_type
from specc.source.model import Source


def is_tie(node: onnx.NodeProto) -> bool:
    """Tells whether `Weights.tie` wrote the node, as in a model that has been trained before."""
    return bool(node.name == f"{node.output[0]}/{node.op_type}")


class Weights:
    """A copy of a model. `origins` has, for each new weight, the one that it was merged with, or nothing."""

    def __init__(self, source: Source) -> None:
        self.model = copy.deepcopy(source.proto)
        self.source, self.graph = replace(source, proto=self.model), self.model.graph
        self.stored = {tensor.name: tensor for tensor in self.graph.initializer}
        self.origins: dict[str, str] = {}
        self._taken = dict.fromkeys(
            [*self.stored, *(it for node in self.graph.node for it in (node.name, *node.output))], 0
        )

    def array(self, name: str) -> Array:
        return Constant(self.stored[name], self.source.folder).array()

    def fresh(self, hint: str) -> str:
        self._taken |= {name: 0 for name in self.stored if name not in self._taken}
        return fresh(self._taken, hint)

    def store_constants(self, wanted: list[str]) -> None:
        """Some exporters keep weights in Constant nodes. Elsewhere such a node is one only if it is `wanted`."""
        has_weights = any(tensor.dims and tensor.data_type in FLOATS for tensor in self.stored.values())
        for index, node in reversed(list(enumerate(self.graph.node))):
            tensor = node.attribute[0].t if node.op_type == "Constant" and node.attribute else onnx.TensorProto()
            if tensor.data_type in FLOATS and (
                node.output[0] in wanted or (math.prod(tensor.dims) > 1 and not has_weights)
            ):
                self._store(tensor, node.output[0])
                del self.graph.node[index]

    def copy(self, old: str, name: str) -> None:
        self._store(self.stored[old], name)
        self.origins[name] = self.origins.get(old, old)

    def add_bias(self, node: onnx.NodeProto, name: str) -> bool:
        """Adds a bias of zeros to a layer that has none, and tells whether it could."""
        weight = self.stored.get(node.input[1]) if len(node.input) == 2 else None
        if weight is None or node.op_type not in ("Conv", "Gemm", "LayerNormalization", "MatMul"):
            return False
        is_turned = node.op_type == "Conv" or any(it.name == "transB" and it.i for it in node.attribute)
        shape = weight.dims if node.op_type == "LayerNormalization" else [weight.dims[0 if is_turned else -1]]
        self._store(numpy_helper.from_array(np.zeros(shape, numpy_type(weight.data_type))), name)
        self.origins[name] = ""
        if node.op_type == "MatMul":
            result, node.output[0] = node.output[0], fresh(self._taken, node.output[0])
            self._insert(list(self.graph.node).index(node) + 1, "Add", [node.output[0], name], result)
        else:
            node.input.append(name)
        return True

    def tie(self, kept: str, dropped: str, is_transposed: bool | None = None) -> None:
        """Makes `dropped` a copy of `kept`, or by default its transpose where their shapes or elements say so."""
        first, second = (self.stored[self._known(name, "tie")] for name in (kept, dropped))
        is_alike, is_turned = first.dims == second.dims, len(first.dims) == 2 and first.dims[::-1] == list(second.dims)
        if kept == dropped or first.data_type != second.data_type or not (is_alike or is_turned):
            shapes = (
                f"they are {list(first.dims)} and {list(second.dims)}; two of one type and shape, or transposed, can be"
            )
            raise SpeccError(f'"{dropped}" cannot be tied to "{kept}"', shapes, place=self.source.place)
        if is_transposed is None:
            is_transposed = is_turned and (not is_alike or np.array_equal(self.array(kept).T, self.array(dropped)))
        del (
            self.graph.initializer[[tensor.name for tensor in self.graph.initializer].index(dropped)],
            self.stored[dropped],
        )
        for info in [info for info in self.graph.input if info.name == dropped]:
            self.graph.input.remove(info)
        self._insert(0, "Transpose" if is_transposed else "Identity", [kept], dropped)

    def untie(self, pattern: str) -> set[str]:
        """Gives each further reader of the matching weights a copy, and returns all their names."""
        copies = {
            it.output[0]: it.input[0]
            for it in self.graph.node
            if it.op_type == "Identity" and it.input[0] in self.stored
        }
        matched = [it for it in (*self.stored, *copies) if it == pattern or fnmatch.fnmatchcase(it, pattern)]
        names = {copies.get(name, name) for name in matched or [self._known(pattern, "untie")]}
        for name in sorted(names):
            uses = [(node, index) for node in self.graph.node for index, it in enumerate(node.input) if it == name]
            for node, index in uses[1:]:
                node.input[index] = fresh(self._taken, name)
                self.copy(name, node.input[index])
        return names | {new for new, old in self.origins.items() if old in names}

    def _known(self, name: str, verb: str) -> str:
        if name not in self.stored:
            raise SpeccError(
                f'there is no weight "{name}" to {verb}', nearest(name, self.stored), place=self.source.place
            )
        return name

    def _store(self, tensor: onnx.TensorProto, name: str) -> None:
        self.graph.initializer.append(tensor)
        self.stored[name] = self.graph.initializer[-1]
        self.stored[name].name = name
        self.model.ir_version = max(self.model.ir_version, 4)  # before it, an initializer had to be an input too

    def _insert(self, index: int, op: str, inputs: list[str], result: str) -> None:
        self.graph.node.insert(index, helper.make_node(op, inputs, [result], fresh(self._taken, f"{result}/{op}")))
