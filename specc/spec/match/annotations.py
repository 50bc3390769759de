"""Matching a spec's annotations to the values and nodes of a graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from specc.errors import Faults, SpeccError, nearest
from specc.ir.graph import Call, Graph, Node, Value
from specc.ir.schema import MIXTURES
from specc.ir.weights import weights_behind
from specc.layout.mesh import Mesh
from specc.schemas.spec_pb2 import NodeAnnotation, Spec, TensorAnnotation
from specc.spec.match.layouts import ValueConstraint, check_rank, read_layout
from specc.spec.match.names import Named, Names
from specc.spec.merge import replaced_by
from specc.spec.validate import given_keys

INHERITED = ("column", "experts", "stage")  # the keys that mean the same for the nodes that a pass makes of one


@dataclass
class Annotations:
    """A spec as it applies to one graph: the layouts of values, and the annotations of nodes."""

    pins: dict[Value, ValueConstraint] = field(default_factory=dict)
    keys: dict[Named, dict[str, NodeAnnotation]] = field(default_factory=dict)  # which annotation gives each key

    def constrains(self, node: Node) -> bool:
        """Whether they say how to split the node or its weights."""
        has_pin = bool(self.pins) and not self.pins.keys().isdisjoint(weights_behind([node]))
        return has_pin or (node in self.keys and bool(self.keys[node].keys() - {"stage"}))


@contextmanager
def about(subject: str, place: str) -> Iterator[None]:
    """Turns each error's message into a cause of `subject`."""
    try:
        yield
    except SpeccError as error:
        causes = [line for fault in error.faults for line in (fault.message, *fault.details)]
        raise SpeccError(subject, *causes, place=place) from None


def match(
    spec: Spec, graph: Graph, mesh: Mesh | None, is_linear: Callable[[Node], bool], faults: Faults
) -> Annotations:
    """Returns what holds for each value and node. An annotation of higher priority overrides; equal ones must agree.

    Without a `mesh`, which an error may have hidden, a layout is only checked for its number of entries.
    """
    if not spec.tensors and not spec.nodes:
        return Annotations()
    names, found = Names(graph), Annotations()
    priorities: dict[Value, int] = {}
    for tensor in sorted(spec.tensors, key=lambda annotation: -annotation.priority):
        for value in _matching(tensor, names, faults):
            if priorities.setdefault(value, tensor.priority) == tensor.priority:
                with faults.collect(), about(f"tensor {value!r} cannot take this layout", tensor.place):
                    check_rank(tensor.layout, value)
                    if mesh:
                        pin = read_layout(tensor.layout, value, mesh)
                        add_pin(found.pins, value, pin._replace(place=tensor.place), mesh)

    for annotation in sorted(spec.nodes, key=lambda annotation: -annotation.priority):
        nodes = _matching(annotation, names, faults)
        for key in given_keys(annotation) if nodes else ():
            with faults.collect():
                for node in targets(annotation, key, nodes, graph, is_linear):
                    _add_key(found.keys.setdefault(node, {}), key, annotation, node)
    return found


def annotated_in_detail(spec: Spec, graph: Graph) -> set[Node | Value]:
    """The values and nodes whose annotations would not fit what a canonicalising pass made of them."""
    detailed = [annotation for annotation in spec.nodes if set(given_keys(annotation)).difference(INHERITED)]
    if not (detailed or spec.tensors):
        return set()
    names = Names(graph)
    nodes = (node for annotation in detailed for node in names.nodes(annotation.pattern) if isinstance(node, Node))
    return {*nodes, *(value for tensor in spec.tensors for value in names.values(tensor.pattern))}


def add_pin(pins: dict[Value, ValueConstraint], value: Value, pin: ValueConstraint, mesh: Mesh) -> None:
    earlier = pins.setdefault(value, pin)
    if earlier[:2] != pin[:2]:
        given = earlier.layout.text(value.dims, mesh)
        raise SpeccError(f'{earlier.place or "another annotation"} already gives "{value.name}" the layout {given}')


def check_patterns(annotations: Iterable[TensorAnnotation | NodeAnnotation], graph: Graph, faults: Faults) -> None:
    """Reports the patterns that match nothing, of annotations that could not be read."""
    names = Names(graph)
    for annotation in annotations:
        _matching(annotation, names, faults)


def _matching(annotation: TensorAnnotation | NodeAnnotation, names: Names, faults: Faults) -> list[Any]:
    """Returns the values or nodes that the pattern matches. It is an error if there are none."""
    is_tensor, pattern = isinstance(annotation, TensorAnnotation), annotation.pattern
    found: list[Any] = names.values(pattern) if is_tensor else names.nodes(pattern)
    if not found:
        known = names.values_by_name if is_tensor else [*names.nodes_by_name, *names.nodes_by_path]
        message = f'no {"tensor" if is_tensor else "node or module"} matches "{pattern}"'
        faults.add(
            SpeccError(message, nearest(pattern, known), "`specc inspect` lists the names", place=annotation.place)
        )
    return found


def targets(
    annotation: NodeAnnotation, key: str, nodes: Sequence[Named], graph: Graph, is_linear: Callable[[Node], bool]
) -> Sequence[Named]:
    """A module has several nodes. What says how to split it is meant for its linear layer, if it has one."""
    calls = [node for node in nodes if isinstance(node, Call)]
    inside = dict.fromkeys(inner for call in calls for inner in graph.bodies[call])
    heirs = [heir for node in nodes for heir in graph.heirs.get(node, ())] if key in INHERITED else []
    live = [
        node for node in dict.fromkeys([*nodes, *inside, *heirs]) if isinstance(node, Node) and node in graph.position
    ]
    if key == "stage":
        return live
    if key == "experts":
        if not (mixtures := [node for node in live if node.op in MIXTURES]):
            message = f'`experts` needs a mixture of experts, but "{annotation.pattern}" matches none'
            raise SpeccError(message, "--expert-parallel --emit-spec FILE writes their names", place=annotation.place)
        return mixtures
    linear = [node for node in live if is_linear(node)]
    if key in ("column", "row"):
        if not linear:
            found = ", ".join(sorted({node.op for node in nodes}))
            message = f'`{key}` needs a MatMul, Gemm or the like, but "{annotation.pattern}" matches only {found}'
            raise SpeccError(message, place=annotation.place)
        return [node for node in linear if any(value.is_weight for value in node.operands)] or linear
    modules = {node.path for node in linear if node.path}
    return calls + [
        node
        for node in live
        if node not in inside and (node in linear or node.path not in modules or node.name == annotation.pattern)
    ]


def _add_key(keys: dict[str, NodeAnnotation], key: str, annotation: NodeAnnotation, node: Named) -> None:
    if any(given.priority > annotation.priority and key in replaced_by(name) for name, given in keys.items()):
        return
    earlier = keys.setdefault(key, annotation)
    if getattr(earlier, key) != getattr(annotation, key):
        raise SpeccError(
            f"{node!r} is given two values of `{key}`",
            f'one by "{annotation.pattern}", and one by "{earlier.pattern}" at {earlier.place or "another place"}',
            place=annotation.place,
        )
