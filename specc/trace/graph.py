"""The graph that a trace builds. The compiler's own inference gives each node its shapes as it comes."""

import glob
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from specc.errors import SpeccError
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.node import infer_node
from specc.ir.schema import SPECC
from specc.ir.write import write_model
from specc.ir.write_node import write_type
from specc.layout.size import Shape, Size, symbols
from specc.passes.rewrite import Editor
from specc.schemas.spec_pb2 import Spec
from specc.source.constant import Array, Constant, onnx_type
from specc.source.model import Source
from specc.spec.embedded import PLACE_KEY, write_embedded
from specc.spec.match.layouts import mesh_of
from specc.trace.places import error_here, place
from specc.train.exporters import TRACED_KEY

OPSET = 24
_IR_VERSION = 12

_active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class ArrayType(NamedTuple):
    """All that a trace knows of an array that comes at run time."""

    dtype: np.dtype[Any]
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


class HostFunction(NamedTuple):
    """A Python function that the graph calls, on whole tensors or on each rank's pieces."""

    call: Callable[..., Sequence[Array]]
    is_per_rank: bool


class Failure(NamedTuple):
    """An error that a call raises if its values or lengths are such that NumPy would, or would differ."""

    kind: type[Exception]
    message: str


class Scope(Protocol):
    def captured(self, whole: Value) -> Value:
        """What a value from outside is inside."""


class Trace(Editor):
    """Builds the graph of a traced function.

    `spec` gives the devices. With `for_storing` every parameter is a weight, even one that is being trained.
    """

    def __init__(self, spec: Spec, paths: Mapping[Any, str], for_storing: bool) -> None:
        super().__init__(Graph(Source(onnx.ModelProto(ir_version=_IR_VERSION)), {"": OPSET, SPECC: 1}))
        self.spec, self.mesh = Spec(mesh=spec.mesh, devices=spec.devices or None), mesh_of(spec)
        self.paths, self.for_storing = paths, for_storing  # where the function holds each `Parameter`
        self.parameters: dict[Any, Value] = {}
        self.host_functions: dict[str, HostFunction] = {}
        self.value_checks: dict[str, Failure] = {}  # by the node that fails
        self.length_checks: dict[Size, Failure] = {}  # by the size that must not be 0
        self.sharded_calls: dict[str, list[str]] = {}  # the nodes that each call's operands enter by
        self.staged: set[Node] = set()
        self.region: Scope | None = None  # the per-rank code that is being traced

    def add_input(self, hint: str, form: ArrayType) -> Value:
        self.graph.inputs.append(self.graph.define(Value(self.fresh(hint), onnx_type(form.dtype), form.shape)))
        return self.graph.inputs[-1]

    def add_weight(self, hint: str, array: Array) -> Value:
        self.graph.kept.add(value := self.value(self.weight(hint, Constant.of(array))))
        return value

    def literal(self, value: Value) -> Array | None:
        """The elements of a small constant. A parameter or a variable has none, even where inference knows them."""
        return value.known if value.name in self._constants.values() else None

    def add(
        self,
        op: str,
        inputs: Sequence[str],
        parameters: Mapping[str, Any] | None = None,
        results: int | Sequence[ArrayType] = 1,
        hint: str = "",
    ) -> list[Value]:
        """A node, named as its first result is. Those of `ai.specc` state their results' forms; others, how many."""
        count = results if isinstance(results, int) else len(results)
        names = [self.fresh(hint or op) for _ in range(count)]
        self.node(op, inputs, names, "" if isinstance(results, int) else SPECC, parameters)
        values = list(map(self.value, names))
        for value, form in () if isinstance(results, int) else zip(values, results, strict=True):
            value.declared = write_type(onnx_type(form.dtype), form.shape)
        self.infer(self.added[-1])
        if any(
            it.sizes is None or any(atom.kind == "opaque" for n in it.sizes for atom in symbols(n)) for it in values
        ):
            raise error_here(
                f"the shape of what {op} gives here depends on values, and a trace needs every shape",
                "give sizes and axes as Python or NumPy constants, and select with numpy.where",
            )
        return values

    def infer(self, node: Node) -> None:
        assert node.source is not None
        node.source.metadata_props.add(key=PLACE_KEY, value=place())
        try:
            infer_node(node)
        except SpeccError as error:
            self.graph.remove(node)  # the caller may catch this and go on
            error.place = place()
            raise

    def nodes_since(self, count: int) -> list[Node]:
        """`count` is what `len(trace.added)` was."""
        return [node for node in self.added[count:] if node.graph]

    def annotate(self, node: str, **keys: Any) -> None:
        self._check_is_global()
        self.spec.nodes.add(pattern=glob.escape(node), **keys)

    def pin(self, value: Value, layout: Any) -> None:
        self._check_is_global()
        self.spec.tensors.add(pattern=glob.escape(value.name), layout=layout)
        value.metadata_props[PLACE_KEY] = place()

    def _check_is_global(self) -> None:
        if self.region:
            raise error_here("per-rank code works on local pieces, which cannot be sharded again")

    def finish(self, name: str, outputs: Sequence[tuple[str, Value]]) -> onnx.ModelProto:
        self.graph.name = name
        return self.model([self.add("Identity", [value.name], hint=hint)[0] for hint, value in outputs])

    def model(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        """What has been traced so far."""
        opsets = self.graph.opsets
        self.graph.outputs.extend(outputs)
        if outputs and all(node.domain != SPECC for node in self.graph):
            del opsets[SPECC]
        model = write_model(self.graph)
        self.graph.outputs.clear()
        opsets[SPECC] = 1
        model.metadata_props.add(key=TRACED_KEY, value=json.dumps([it.name for it in self.parameters.values()]))
        write_embedded(model, self.spec)
        return model


def line_of(node: onnx.NodeProto) -> str:
    return next(entry.value for entry in node.metadata_props if entry.key == PLACE_KEY)


def active() -> Trace | None:
    return _active.get()


def current() -> Trace:
    if (trace := _active.get()) is None:
        raise error_here("this works only while a function is being traced", "call it from a function under specc.jit")
    return trace


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    token = _active.set(trace)
    try:
        yield
    finally:
        _active.reset(token)
