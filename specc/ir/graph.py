"""The graph that the compiler works on. It is onnx-ir's, with symbolic sizes and lazy constants on its values."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import onnx
import onnx_ir
from onnx import TensorProto, helper

from specc.errors import SpeccError, UndecidableError
from specc.ir.names import fresh
from specc.ir.schema import input_positions
from specc.layout.size import Shape, Size, Symbol, evaluate, product, shape_text, symbols
from specc.source.constant import Array, Constant, numpy_type, stored_bytes
from specc.source.model import Source
from specc.source.seeds import RANDOM

HALVES = frozenset([TensorProto.FLOAT16, TensorProto.BFLOAT16])
FLOATS = HALVES | {TensorProto.FLOAT, TensorProto.DOUBLE}

# Parameters that are lists, though onnxruntime may take them in a tensor of any rank.
LISTS = frozenset(["axes", "ends", "pads", "repeats", "scales", "shape", "sizes", "starts", "steps"])
# The inputs that decide a shape or a branch.
SETTINGS = LISTS | set("axis cond delta depth frame_length frame_step K limit size split start".split())  # noqa: SIM905


_View = TypeVar("_View")

INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
_MOST_INDICES = 256
_MOST_SCALES = 8


def is_small(dtype: int, shape: Sequence[Size | None] | None) -> bool:
    """Whether a tensor could be a shape, a list of axes or a scale, and so is worth knowing while compiling."""
    if shape is None or not all(isinstance(length, int) for length in shape):
        return False
    elements = math.prod(shape)  # type: ignore[arg-type]
    if dtype in (*INDEX_TYPES, TensorProto.BOOL):
        return elements <= _MOST_INDICES
    is_native = dtype not in (TensorProto.UNDEFINED, TensorProto.STRING) and numpy_type(dtype).kind in "fiu"
    return is_native and len(shape) <= 1 and elements <= _MOST_SCALES


@cache
def _type_name(dtype: int) -> str:
    return numpy_type(dtype).name  # NumPy works the name out anew each time


@cache
def _input_name(op: str, opset: int, operand: int) -> str:
    return next((name for name, index in input_positions(op, opset).items() if index == operand), "")


class Use(NamedTuple):
    """A place where a node reads a value."""

    node: "Node"
    operand: int  # a position in `node.reads`

    @property
    def parameter(self) -> str:
        """The operand's name in the schema of a standard operator, or else nothing."""
        return "" if self.node.domain else _input_name(self.node.op, self.node.opset, self.operand)

    @property
    def is_list(self) -> bool:
        """Whether the node reads the operand as a list of settings, such as axes or scales."""
        return self.parameter in LISTS

    @property
    def is_setting(self) -> bool:
        """Whether the operand configures the node, as a shape or a bound does, and is no data."""
        return self.parameter in SETTINGS or (self.node.op, self.operand) in (("ConstantOfShape", 0), ("Trilu", 1))


class Value(onnx_ir.Value):
    """An input, a constant, a list of sizes that shape folding worked out, or a node's result."""

    __slots__ = ("constant", "container", "declared", "dtype", "from_weights", "is_weight", "known", "sizes")
    name: str
    dtype: int  # type: ignore[assignment]

    def __init__(
        self,
        name: str,
        dtype: int = TensorProto.UNDEFINED,
        sizes: Shape | None = None,
        container: onnx.TypeProto | None = None,
    ) -> None:
        super().__init__(name=name)
        self.dtype, self.sizes = dtype, sizes
        self.container = container  # the type of a sequence, map or optional, which has no `dtype`
        self.declared: onnx.TypeProto | None = None  # what the file says, which may be stale
        self.constant: Constant | None = None
        self.known: Array | None = None  # the elements, if few; of dtype object if some are symbolic sizes
        self.from_weights = False  # a constant, or computed from constants alone
        self.is_weight = False  # that, an input that is used as a weight, or the experts that were picked from either

    if TYPE_CHECKING:

        def producer(self) -> "Node | None": ...

    def uses(self) -> list[Use]:  # type: ignore[override]
        """Returns its uses in its own graph. A use inside a body counts as one by the node that holds the body."""
        found = []
        for use in cast(Iterable[Use], self._uses):
            holder = _outermost(use.node, self)
            if holder is use.node:
                found.append(use)
            elif holder and (outer := Use(holder, len(holder.inputs) + holder.captured.index(self))) not in found:
                found.append(outer)
        return found

    def slots(self) -> list[tuple["Node", int]]:
        """Returns its readers and then its producer, each with the value's position along `reads + writes`."""
        producer = self.producer()
        return [*self.uses(), (producer, producer.slot(self))] if producer else [*self.uses()]

    def _add_usage(self, use: Any, index: int) -> None:
        """Stores a `Use` where onnx-ir would store its own pair, so that `uses` need not convert each one."""
        self._uses[Use(use, index)] = None  # type: ignore[index]

    def replace_all_uses_with(self, replacement: Any, /, replace_graph_outputs: bool = False) -> None:
        """Redirects the nodes that read it, in bodies too. `Graph.replace_output` replaces an output."""
        for node, index in super().uses():
            node.replace_input_with(index, replacement)

    def store(self, constant: Constant) -> "Value":
        """Makes this value that constant."""
        self.dtype, self.sizes, self.constant = constant.dtype, constant.shape, constant
        self.from_weights = self.is_weight = True
        self.known = constant.array() if is_small(constant.dtype, constant.shape) else None
        return self

    @property  # type: ignore[misc]
    def shape(self) -> Any:  # type: ignore[override]
        """`sizes`, as onnx-ir has shapes."""
        return None if self.sizes is None else onnx_ir.Shape([n if isinstance(n, int) else str(n) for n in self.sizes])

    @property
    def dims(self) -> Shape:
        """The dimensions that a layout covers: none where even the rank is unknown."""
        return self.sizes or ()

    @property
    def rank(self) -> int:
        return len(self.sizes or ())

    @property
    def symbols(self) -> Iterator[Symbol]:
        """The symbols in its lengths, and in its elements where those are sizes."""
        elements = self.known.flat if self.known is not None and self.constant is None else ()
        return (atom for size in (*self.dims, *elements) if not isinstance(size, int) for atom in symbols(size))

    @property
    def is_fixed(self) -> bool:
        """Whether a rank can have any part of it without computing or receiving anything."""
        return self.constant is not None or self.known is not None

    @property
    def is_read(self) -> bool:
        return bool(self.uses()) or self.is_graph_output()

    @property
    def nbytes(self) -> int:
        """Its size in bytes, with unbound dimensions at their assumed length."""
        return stored_bytes(self.dtype, evaluate(product(self.sizes or ()))) if self.dtype else 0

    @property
    def type_name(self) -> str:
        return _type_name(self.dtype) if self.dtype else ""

    def __repr__(self) -> str:
        return f"{self.name} {shape_text(self.sizes)}"

    __str__ = __repr__


class Attribute(onnx_ir.Attr):
    """A node's attribute. It keeps the proto that it was read from, to be written again; a subgraph has none."""

    __slots__ = ("plain", "proto")
    __eq__, __hash__ = object.__eq__, object.__hash__  # the reader makes one for all that are equal

    def __init__(self, name: str, value: Any, proto: onnx.AttributeProto | None = None) -> None:
        super().__init__(name, onnx_ir.AttributeType(proto.type if proto else onnx.AttributeProto.GRAPH), value)
        self.proto, self.plain = proto, value  # onnx-ir makes a tuple of a list, which then equals no list


class Node(onnx_ir.Node):
    """One operation of a graph. An optional operand or result that is left out is `None` in `reads` and `writes`."""

    __slots__ = (
        *("attrs", "calls", "op", "opset", "origin", "path", "settings", "signature"),
        *("results", "source", "subgraphs", "writes"),
    )
    name: str
    inputs: tuple[Value | None, ...]
    graph: "Graph"

    def __init__(
        self,
        name: str,
        op: str,
        domain: str,
        opset: int,
        inputs: Sequence[Value | None],
        writes: Sequence[Value | None],
        attributes: Sequence[Attribute] = (),
    ) -> None:
        super().__init__(domain, op, inputs, attributes, outputs=[value or Value("") for value in writes], name=name)
        self.op, self.opset, self.writes = op, opset, tuple(writes)
        self.attrs = {attribute.name: attribute.plain for attribute in attributes}
        self.settings = tuple(attributes)
        self.subgraphs: list[Graph] = [attribute.value for attribute in attributes if attribute.proto is None]
        self.path = ""  # the module that it came from, as `encoder.layer.0.output.dense`
        self.source: onnx.NodeProto | None = None  # for its metadata
        self.origin = self  # the node of the source model that it does the work of
        self.calls: tuple[Call, ...] = ()  # the functions that it was inlined from
        self.signature: Hashable = None  # equal for nodes that differ only in names and large weights
        self.results = list(filter(None, writes))
        for body in self.subgraphs:
            body.holder = self

    @property
    def captured(self) -> tuple[Value, ...]:
        """The values that its bodies read from outside."""
        return tuple(dict.fromkeys(value for body in self.subgraphs for value in body.outer_values))

    @property
    def reads(self) -> tuple[Value | None, ...]:
        """Its inputs, and then what it captures."""
        return self.inputs + self.captured if self.subgraphs else self._inputs  # type: ignore[return-value]

    @property
    def operands(self) -> list[Value]:
        """`reads` without the gaps."""
        return list(filter(None, self.reads))

    @property
    def is_random(self) -> bool:
        return self.op in RANDOM or any(inner.is_random for graph in self.subgraphs for inner in graph)

    def replace_input_with(self, index: int, value: Any) -> None:
        super().replace_input_with(index, value)
        if self.graph:
            self.graph.note_edit()

    def write(self, index: int, value: Value) -> None:
        """Makes `value` a result of this node. It keeps its name and its uses, whatever gave it before.

        onnx-ir has no public way to do so, and annotations need a value to outlive the node that a pass replaces.
        """
        self.release(self.writes[index : index + 1])
        self.writes = (*self.writes[:index], value, *self.writes[index + 1 :])
        self.results = list(filter(None, self.writes))
        self._outputs = (*self._outputs[:index], value, *self._outputs[index + 1 :])
        value._producer, value._index = self, index
        self.signature = None  # the value has yet to get its type

    def set_attribute(self, name: str, value: Any) -> None:
        """Gives another value to an attribute that it has."""
        self.attributes[name] = attribute = Attribute(name, value, helper.make_attribute(name, value))
        self.attrs[name], self.settings = value, tuple(attribute if it.name == name else it for it in self.settings)

    def release(self, results: Iterable[Value | None]) -> None:
        """Leaves these results without a producer, unless another node gives them by now."""
        for value in results:
            if value and value.producer() is self:
                value._producer = value._index = None

    def slot(self, result: Value) -> int:
        """Returns the position of one of its results along `reads + writes`."""
        return len(self.reads) + self.writes.index(result)

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int = 0) -> Value:
        value = self.inputs[index] if index < len(self.inputs) else None
        if value is None:
            raise UndecidableError
        return value

    def output(self, index: int = 0) -> Value:
        value = self.writes[index] if index < len(self.writes) else None
        if value is None:
            raise UndecidableError
        return value

    def parameter(self, name: str, default: Any = None) -> Any:
        """An attribute, or the elements of the input that replaced it in this opset.

        Raises `UndecidableError` if only running the model would tell.
        """
        index = input_positions(self.op, self.opset, self.domain).get(name)
        if index is None or not self.has_input(index):
            return self.attrs.get(name, default)
        known = self.input(index).known
        if known is None:
            raise UndecidableError
        return (known.reshape(-1) if name in LISTS else known).tolist()

    def axis(self, default: int = 0, name: str = "axis") -> int:
        """An axis of the first operand, counted from the front."""
        axis = self.parameter(name, default)
        axis = axis[0] if isinstance(axis, list) else axis
        return int(axis + self.input().rank if axis < 0 else axis)

    def __repr__(self) -> str:
        return f'node "{self.name}" ({self.op})'

    __str__ = __repr__


@dataclass(eq=False)
class Call:
    """A function that was inlined. Its operands and results pass through values of their own, to be annotated."""

    name: str
    op: str
    path: str
    graph: "Graph"
    arguments: list[str]  # the names of the values that `inputs` are copies of
    inputs: list[Value] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)

    def __repr__(self) -> str:
        return f'node "{self.name}" ({self.op})'


class _view(Generic[_View]):  # noqa: N801 - it is used as a decorator
    """A property of a graph that is worked out from its nodes on demand, and kept until the next edit."""

    def __init__(self, compute: "Callable[[Graph], _View]") -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, graph: "Graph", _: object = None) -> _View:
        views: dict[str, _View] = graph._views
        if self._name not in views:
            views[self._name] = self._compute(graph)
        return views[self._name]


class Graph(onnx_ir.Graph):
    """A model's graph, or the body of one of its nodes. Every edit takes effect at once."""

    inputs: list[Value]  # type: ignore[assignment]
    outputs: list[Value]  # type: ignore[assignment]

    def __init__(self, source: Source, opsets: Mapping[str, int], name: str = "", parent: "Graph | None" = None):
        self._views: dict[str, Any] = {}
        self.source, self.opsets, self.parent = source, dict(opsets), parent
        super().__init__((), (), nodes=(), name=name)
        self.values: dict[str, Value] = {}  # dead ones too: a spec may name them
        self.taken: dict[str, int] = parent.taken if parent else {}  # every name in the model
        self.shared: dict[Hashable, Any] = parent.shared if parent else {}  # what repeated layers work out once
        self.holder: Node | None = None  # the node whose body it is
        self.calls: list[Call] = []
        self.removed: list[Node] = []  # replaced, folded or unused, but still there for a spec to name
        self.kept: set[Node | Value] = set()  # annotated, so that no pass may replace or drop them
        self.tensor_ranks = 1  # how many ranks the plan is to split linear layers over
        self.deals_experts = False  # the plan is to give ranks whole experts
        self.defaults: list[Value] = []  # inputs with a stored value; one that is `known` is folded in
        self.longest: dict[str, int] = {}  # what the graph takes some symbols never to exceed
        self.batch_aliases: dict[str, Size] = {}  # the model's other names for the batch
        self.broadcasts_rows = False  # one row of an input stands for the whole batch

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Node]: ...

    def subgraphs(self) -> Iterator["Graph"]:
        """Yields the bodies of its nodes, each followed by those inside it."""
        for node in self.nodes:
            for body in node.subgraphs:
                yield body
                yield from body.subgraphs()

    def __bool__(self) -> bool:
        return True  # a sequence with no nodes would not be

    def define(self, value: Value) -> Value:
        if self.values.setdefault(name := value.name, value) is not value:
            raise SpeccError(f'two values are named "{name}"')
        self.taken.setdefault(name, 0)
        return value

    def find(self, name: str) -> Value | None:
        """Returns the value of that name in this graph, or in one around it."""
        return self.values.get(name) or (self.parent.find(name) if self.parent else None)

    def rename(self, value: Value, name: str) -> None:
        del self.values[value.name]
        value.name = name
        self.define(value)

    def replace_output(self, old: Value, new: Value) -> None:
        """`new` takes its place and its name."""
        self.outputs[self.outputs.index(old)], name = new, old.name
        self.rename(old, fresh(self.taken, name))
        self.rename(new, name)

    def retire(self, nodes: Sequence[Node]) -> None:
        """Removes nodes that a spec may still name."""
        self.remove(nodes)
        self.removed += nodes

    def append(self, node: Any, /) -> None:
        self.extend([node])

    def extend(self, nodes: Any, /) -> None:
        super().extend(nodes)
        self.note_edit()

    def insert_before(self, node: Any, new_nodes: Any, /) -> None:
        super().insert_before(node, new_nodes)
        self.note_edit()

    def insert(self, nodes: Sequence[Node], before: Node | None) -> None:
        """Adds nodes before one of the graph's, or else at its end."""
        if before:
            self.insert_before(before, nodes)
        else:
            self.extend(nodes)

    def remove(self, nodes: Any, /, safe: bool = False) -> None:
        super().remove(nodes, safe=safe)
        self.note_edit()

    def note_edit(self) -> None:
        """Drops the views, here and in the graphs around it. Each method that edits a graph calls this."""
        self._views.clear()
        if self.parent:
            self.parent.note_edit()

    @_view
    def nodes(self) -> list[Node]:
        """A list of the nodes in their order, which later edits leave as it is."""
        return cast(list[Node], list(self))

    @_view
    def outer_values(self) -> list[Value]:
        """The values of the graphs around it that it reads."""
        return [value for node in self for value in node.operands if self.values.get(value.name) is not value]

    @_view
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @_view
    def bodies(self) -> dict[Call, list[Node]]:
        """For each function that was inlined, the nodes that are left of it."""
        bodies: dict[Call, list[Node]] = {call: [] for call in self.calls}
        for node in self:
            for call in node.calls:
                bodies.setdefault(call, []).append(node)
        return bodies

    @_view
    def heirs(self) -> dict[object, list[Node]]:
        """For each node that a pass replaced, those that do its work under other names."""
        heirs: dict[object, list[Node]] = {}
        for node in (node for node in self.nodes if node.origin is not node and node.name != node.origin.name):
            heirs.setdefault(node.origin, []).append(node)
        return heirs

    @_view
    def origins(self) -> dict[Symbol, tuple[Value, int]]:
        """The first dimension that each symbol is the length of."""
        origins: dict[Symbol, tuple[Value, int]] = {}
        seen: set[Shape | None] = set()
        for value in (*self.inputs, *(value for node in self.nodes for value in node.writes)):
            if value and value.sizes not in seen:
                seen.add(value.sizes)
                for dim, length in enumerate(value.dims):
                    origins.update((atom, (value, dim)) for atom in symbols(length) if atom not in origins)
        return origins

    def weights(self) -> Iterator[Value]:
        """The constants in use, apart from small ones such as shapes and scales."""
        return (value for value in self.values.values() if value.constant and value.known is None and value.uses())

    @property
    def symbolic_dims(self) -> list[str]:
        """The names of the inputs' dimensions that are not bound."""
        return [atom.name for atom in self.origins if atom.kind == "input"]


def _outermost(node: Node, value: Value) -> Node | None:
    """Returns the node, or the one that holds it in the graph of the value. A removed node gives `None`."""
    while (graph := node.graph) is not None:
        if graph.holder is None or graph.values.get(value.name) is value:
            return node
        node = graph.holder
    return None


def producers(values: Iterable[Value]) -> list[Node]:
    """Returns the nodes that give these values. An input or a constant has none."""
    return [node for value in values if (node := value.producer())]


def downstream(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Returns these values and all that follow from them. The results of one node stay together."""
    found = set(values)
    for node in graph.nodes:
        if not found.isdisjoint([*node.operands, *node.results]):
            found.update(node.results)
    return found


def made_by(value: Value, *ops: str) -> Node | None:
    """Returns the node that gives the value, if it is one of these standard operators."""
    node = value.producer()
    return node if node and node.op in ops and not node.domain else None
