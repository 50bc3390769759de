"""Shortening a stack of equal layers, so that the passes see four of them however many there are.

A layer here is a part of a rank's graph that ends in a collective. Layers are equal if they have the same nodes, types
and small constants, and are wired alike. The first three and the last stay. The second and the third thus have equal
neighbours, as all the dropped ones had, and `package/repeat.py` writes the steps of those from theirs.

Each layer has weights of its own, so nothing may depend on their elements. They are sealed while the passes run.
"""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import NamedTuple
from uuid import uuid4

from onnx import TensorProto

from specc.ir.collectives import COLLECTIVES, POINT_TO_POINT
from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import SPECC
from specc.layout.size import Size
from specc.passes.fold import infer_shapes
from specc.passes.segment import runs_of
from specc.source.constant import Array, Constant

TEMPLATE = 2  # the layer that stands for those between it and the last
_FEWEST_LAYERS = 8  # with fewer, too little is saved to risk an attempt that fails
# A sealed weight's doc_string is this and its name. It is random, so that no model's own text can pass for it.
_SEAL = uuid4().hex


class UnequalLayersError(Exception):
    """The layers that were kept do not tell what the others become, so the whole graphs must be exported."""


class _Layer(NamedTuple):
    nodes: list[Node]
    own: list[Value]  # those that no earlier node reads or writes


class Stack:
    """What a shortened graph had. It holds only names and weights, so it also serves for copies of that graph."""

    def __init__(self, graph: Graph, layers: Sequence[_Layer]) -> None:
        self.dropped = len(layers) - TEMPLATE - 2
        self.inputs = [value.name for value in graph.inputs]
        self.weights = {it.name: it.constant for layer in layers for it in layer.own if it.constant and _is_weight(it)}
        # For each value of a dropped layer, the template has one in the same place.
        self.counterparts = {
            value.name: kept.name
            for layer in layers[TEMPLATE + 1 : -1]
            for value, kept in zip(layer.own, layers[TEMPLATE].own, strict=True)
        }
        self.inner_values = {value.name for layer in layers[1 : TEMPLATE + 1] for value in layer.own}
        self.transfers_before = _count_transfers(graph.nodes[: graph.position[layers[0].nodes[0]]])
        self.transfers_each = _count_transfers(layers[0].nodes)
        self._names = [[*(it.name for it in layer.nodes), *(it.name for it in layer.own)] for layer in layers]
        self._places = {name: (layer, at) for layer, names in enumerate(self._names) for at, name in enumerate(names)}

    def kept(self, name: str) -> str:
        """Returns the name of the value that stands for this one in the shortened graph."""
        return self.counterparts.get(name, name)

    def shifted(self, name: str, layers: int) -> str:
        """Returns the name of the same node or value so many layers later.

        What a pass writes for a node has that node's name before a slash.
        """
        stem = name
        while stem and stem not in self._places:
            stem = stem.rpartition("/")[0]
        layer, at = self._places.get(stem, (0, 0))
        if not 0 < layer <= TEMPLATE:
            raise UnequalLayersError
        return self._names[layer + layers][at] + name[len(stem) :]

    def seal(self, graph: Graph) -> None:
        """Makes the layers' own weights unreadable in the shortened graph, or in one that was read from its model."""
        for value in graph.values.values():
            if value.constant and (name := sealed_name(value.constant.proto) or value.name) in self.weights:
                value.constant = _Sealed(value.constant, name)


class _Sealed(Constant):
    """A weight that a model can refer to, and whose elements nothing can read."""

    def __init__(self, weight: Constant, name: str) -> None:
        super().__init__(TensorProto(data_type=weight.dtype, dims=weight.shape, doc_string=_SEAL + name))
        self.proto.external_data.extend(weight.proto.external_data)
        self.proto.data_location = TensorProto.EXTERNAL

    def embedded(self) -> TensorProto:
        raise UnequalLayersError

    def blocks(self, first: int = 0, stop: int | None = None) -> Iterator[tuple[int, Array]]:
        raise UnequalLayersError


def sealed_name(tensor: TensorProto) -> str:
    """Returns the name under which a stack has the tensor, or nothing if the tensor is not sealed."""
    return tensor.doc_string.removeprefix(_SEAL) if tensor.doc_string.startswith(_SEAL) else ""


def shorten(graph: Graph) -> Stack | None:
    """Drops the inner layers of the graph's longest stack, with their inputs and outputs, if it has a stack."""
    infer_shapes(graph)
    if not (layers := _equal_layers(graph)):
        return None
    stack, dropped = Stack(graph, layers), layers[TEMPLATE + 1 : -1]
    for node in layers[-1].nodes:
        for index, value in enumerate(node.inputs):
            if value and value.name in stack.counterparts:
                node.replace_input_with(index, graph.values[stack.kept(value.name)])
    for ports in (graph.inputs, graph.outputs):
        remaining = [value for value in ports if value.name not in stack.counterparts]
        ports.clear()
        ports.extend(remaining)
    graph.remove([node for layer in dropped for node in layer.nodes])
    for name in stack.counterparts:
        del graph.values[name]
    sizes = (value for node in graph for value in node.operands if value.known is not None)
    if any(atom not in graph.origins for value in sizes for atom in value.symbols):
        raise UnequalLayersError  # a length is read from a dropped layer
    stack.seal(graph)
    return stack


def _equal_layers(graph: Graph) -> list[_Layer]:
    """Finds the longest stack. Each value that its nodes read or write, once for each time, is a mention."""
    runs = [[*nodes, transfer] if transfer else list(nodes) for nodes, transfer in runs_of(graph.nodes)]
    mentions = [[value for node in run for value in (*node.operands, *node.results)] for run in runs]
    starts = [0, *accumulate(map(len, mentions))]
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    inputs, forms = set(graph.inputs), list[Hashable]()
    for run, values, start in zip(runs, mentions, starts, strict=False):
        wiring: list[Hashable] = []
        for at, value in enumerate(values, start):  # how far back a value was last mentioned does not depend on names
            wiring.append(at - last[value] if value in last else _value_form(value, value in inputs))
            first.setdefault(value, at)
            last[value] = at
        forms.append((*map(_node_form, run), *wiring))

    layers, bounds = [], _longest_repeat(forms)
    for index, part in enumerate(bounds):
        start, values = starts[part.start], list(chain.from_iterable(mentions[part]))
        own = [value for at, value in enumerate(values, start) if first[value] == at]
        if index < len(bounds) - 1 and any(last[value] >= start + 2 * len(values) for value in own):
            return []  # something after the next layer reads this one
        layers.append(_Layer(list(chain.from_iterable(runs[part])), own))
    # What the layers read from before the stack must be the same for all. Only the first has no layer before it.
    shared = {
        tuple(value for run in mentions[part] for value in run if first[value] < starts[bounds[0].start])
        for part in bounds[1:]
    }
    return layers if len(shared) == 1 else []


def _longest_repeat(forms: Sequence[Hashable]) -> list[slice]:
    """Returns the equal and adjacent parts of a sequence that leave the most to drop."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(form, len(numbers)) for form in forms]
    periods, latest = set(), dict[int, int]()
    for index, kind in enumerate(kinds):
        periods.add(index - latest.get(kind, index))
        latest[kind] = index
    best, most = [], 0
    for period in sorted(it for it in periods if 0 < it * _FEWEST_LAYERS <= len(kinds)):
        start = 0
        for repeats, stretch in groupby(a == b for a, b in zip(kinds, kinds[period:], strict=False)):
            length = len(list(stretch))
            count = length // period + 1
            if repeats and count >= _FEWEST_LAYERS and (saved := (count - TEMPLATE - 2) * period) > most:
                best, most = [slice(at, at + period) for at in range(start, start + count * period, period)], saved
            start += length
    return best


def _node_form(node: Node) -> Hashable:
    """Returns what equal nodes have in common. A node that no other may stand for is its own form."""
    is_single = node.domain == SPECC and (node.op not in COLLECTIVES or node.op in POINT_TO_POINT)
    return node if is_single or node.subgraphs or node.is_random else node.signature


def _value_form(value: Value, is_input: bool) -> Hashable:
    """Returns what equal values have in common, beyond what the signatures of their readers say."""
    if not value.dtype or value.sizes is None:
        return value
    declared, elements = value.declared and value.declared.tensor_type, None
    written = declared and (
        declared.elem_type,
        _lengths(value, (it.dim_param or it.dim_value for it in declared.shape.dim)),
    )
    if value.constant and value.known is None and not _is_weight(value):
        tensor = copy.copy(value.constant.embedded())
        tensor.ClearField("name")
        elements = tensor.SerializeToString()
    return value.dtype, _lengths(value, value.sizes), written, elements, is_input, value.is_graph_output()


def _lengths(value: Value, lengths: Iterable[Size | str]) -> tuple[Size | str | None, ...]:
    """Leaves out each length that only running tells and that is named after this value."""
    return tuple(
        it if isinstance(it, int) or str(it) != f"{value.name}.{dim}" else None for dim, it in enumerate(lengths)
    )


def _is_weight(value: Value) -> bool:
    is_external = value.constant is not None and value.constant.proto.data_location == TensorProto.EXTERNAL
    return is_external and value.known is None


def _count_transfers(nodes: Sequence[Node]) -> int:
    return sum(node.domain == SPECC for node in nodes)
