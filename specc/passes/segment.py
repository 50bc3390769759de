"""Cutting a rank's graph at its `ai.specc` nodes into plain ONNX segments.

It works on protos, so that running a bundle infers nothing again.
"""

from collections.abc import Collection, Iterator, Sequence

import onnx
from onnx import helper

from specc.errors import SpeccError
from specc.ir.schema import SPECC
from specc.ir.source.walk import read_names

_OLDEST_IR = 4  # before it, every initializer had to be an input too


class Segmenter:
    """What the graph does not declare has no type in the segments. The values in `keep` become outputs."""

    def __init__(self, model: onnx.ModelProto, keep: Collection[str]) -> None:
        self.model = model
        graph = model.graph
        self.nodes = list(graph.node)
        self.dense = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.stored = self.dense.keys() | self.sparse.keys()
        self.declared = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output)}
        self.inputs = tuple(info.name for info in graph.input if info.name not in self.stored)
        kept = (name for node in self.nodes for name in node.output if name in keep)
        self.outputs = tuple(dict.fromkeys([*(info.name for info in graph.output), *kept]))
        self.available = set(self.inputs)
        self.reads = list(map(read_names, self.nodes))
        self.last_read = {name: index for index, names in enumerate(self.reads) for name in names}
        self.last_read.update(dict.fromkeys(self.outputs, len(self.nodes)))
        self.count = 0

    def __iter__(self) -> Iterator[onnx.ModelProto | onnx.NodeProto]:
        """The segments, and the nodes between them."""
        start = 0
        for end, node in enumerate(self.nodes):
            if node.domain == SPECC:
                yield from self.segment(start, end, node.input)
                yield node
                self.available.update(node.output)
                start = end + 1
        yield from self.segment(start, len(self.nodes), self.outputs)

    def segment(self, start: int, end: int, wanted: Sequence[str]) -> Iterator[onnx.ModelProto]:
        """The nodes from `start` to `end`, if anything needs them. It also gives the initializers among `wanted`."""
        made = dict.fromkeys(name for node in self.nodes[start:end] for name in node.output if name)
        constants = [name for name in dict.fromkeys(wanted) if name in self.stored and name not in self.available]
        outputs = (*(name for name in made if self.last_read.get(name, -1) >= end), *constants)
        read = dict.fromkeys(name for names in self.reads[start:end] for name in names if name not in made)
        inputs = tuple(name for name in read if name not in self.stored)
        for name in (*inputs, *wanted):
            if name not in self.available and name not in outputs:
                raise SpeccError(f'"{name}" is read before anything gives it')
        self.available.update(outputs)
        if not outputs:
            return
        needed = dict.fromkeys([*read, *constants])
        graph = helper.make_graph(
            self.nodes[start:end],
            f"segment{self.count}",
            [self.info(name) for name in inputs],
            [self.info(name) for name in outputs],
            [self.dense[name] for name in needed if name in self.dense],
            value_info=[self.declared[name] for name in made if name in self.declared and name not in outputs],
            sparse_initializer=[self.sparse[name] for name in needed if name in self.sparse],
        )
        self.count += 1
        yield self.wrap(graph)

    def info(self, name: str) -> onnx.ValueInfoProto:
        if name in self.dense:
            return helper.make_tensor_value_info(name, self.dense[name].data_type, self.dense[name].dims)
        return self.declared.get(name) or onnx.ValueInfoProto(name=name)

    def wrap(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        return onnx.ModelProto(
            ir_version=max(self.model.ir_version, _OLDEST_IR),
            opset_import=[opset for opset in self.model.opset_import if opset.domain != SPECC],
            graph=graph,
            functions=self.model.functions,
        )
