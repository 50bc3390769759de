"""Making a graph ready for its gradients, and adding nodes to it."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from specc.ir.builder import Builder
from specc.ir.graph import Graph, Value
from specc.ir.write import name_nodes_apart
from specc.layout.size import Shape, Size
from specc.passes.fold import fold_constants
from specc.passes.load import LOADING, load_graph
from specc.passes.opset import change_opset
from specc.passes.rewrite import Editor
from specc.source.model import Source

_OLDEST_OPSET = 16  # where ScatterND learnt to add


def load_for_gradients(
    source: Source,
    weights: Collection[str],
    dims: Mapping[str, Size] | None = None,
    fix: Mapping[str, str] | None = None,
) -> Graph:
    """The initializers among `weights` are its last inputs: as constants, small ones would be folded away."""
    return load_graph(source, dims, fix, weights, (*LOADING, _raise_opset, name_nodes_apart))


def _raise_opset(graph: Graph) -> None:
    if graph.opsets[""] < _OLDEST_OPSET:
        change_opset(graph, _OLDEST_OPSET)
        fold_constants(graph)


class Writer(Builder):
    """A builder that names each node after its result, so that a spec can refer to it."""

    @cached_property
    def _results(self) -> dict[tuple[Any, ...], str]:
        return {}

    def op(self, op: str, *inputs: str, domain: str = "", **parameters: Any) -> str:
        """Within one scope, the same node is written once."""
        key = (self.scope, op, inputs, domain, repr(parameters))
        if key not in self._results:
            self._results[key] = self.fresh(f"{self.scope}/{op.lower()}")
            self.define(self._results[key], op, *inputs, domain=domain, **parameters)
        return self._results[key]

    def define(self, name: str, op: str, *inputs: str, domain: str = "", **parameters: Any) -> str:
        """Emits a node that has the name of its one result."""
        self.node(op, inputs, [name], domain, parameters).name = name
        return name


class Appender(Writer, Editor):
    """A writer that adds to the end of a graph. It infers no types, since the model is loaded again."""

    def add_input(self, hint: str, dtype: int, shape: Shape | None) -> Value:
        self.graph.inputs.append(self.graph.define(Value(self.fresh(hint), dtype, shape)))
        return self.graph.inputs[-1]

    def add_output(self, hint: str, tensor: str, like: Value, renames: bool = False) -> str:
        """Renaming a tensor that nothing reads yet saves onnxruntime a copy of it."""
        if renames and (value := self.value(tensor)).producer():
            self.graph.rename(value, self.fresh(hint))
        else:
            value = self.value(self.define(self.fresh(hint), "Identity", tensor))
        value.dtype, value.sizes = like.dtype, like.sizes
        self.graph.outputs.append(value)
        return value.name
