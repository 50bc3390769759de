"""Rewriting exact names as module paths and globs over repeated layers, where that changes nothing."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial

from specc.errors import SpeccError
from specc.ir.graph import Graph, Node
from specc.schemas import spec_pb2 as pb
from specc.spec.globs import fold_layers, grouped
from specc.spec.match.annotations import INHERITED, targets
from specc.spec.match.names import Names
from specc.spec.merge import Annotation
from specc.spec.validate import given_keys

_Effect = Callable[[str], frozenset[Hashable]]  # what a pattern would put an annotation on


def shorten(spec: pb.Spec, graph: Graph, is_linear: Callable[[Node], bool]) -> pb.Spec:
    """A spec that says the same of every value and node of `graph`. `is_linear` is as for `match`."""
    names = Names(graph)

    def on_values(pattern: str) -> frozenset[Hashable]:
        return frozenset(names.values(pattern))

    def on_nodes(annotation: pb.NodeAnnotation, pattern: str) -> frozenset[tuple[str, Hashable]]:
        probe, nodes = pb.NodeAnnotation(pattern=pattern), names.nodes(pattern)
        if set(given_keys(annotation)).difference(INHERITED) and any(node in graph.heirs for node in nodes):
            return frozenset()  # it would keep the source's node from being canonicalised
        try:
            return frozenset((k, n) for k in given_keys(annotation) for n in targets(probe, k, nodes, graph, is_linear))
        except SpeccError:
            return frozenset()

    short = pb.Spec()
    short.CopyFrom(spec)
    del short.tensors[:], short.nodes[:]
    for tensors in grouped(spec.tensors, _content):
        short.tensors.extend(_rewritten(tensors, cache(on_values), lambda _: ()))
    for nodes in grouped(spec.nodes, _content):
        effect = cache(partial(on_nodes, nodes[0]))
        short.nodes.extend(_rewritten(nodes, effect, partial(_wider_names, names, given_keys(nodes[0]) == ["stage"])))

    said = {(value, one.priority) for one in short.tensors for value in on_values(one.pattern)}
    said |= {((key == "stage", node), one.priority) for one in short.nodes for key, node in on_nodes(one, one.pattern)}
    if len(said) == len({subject for subject, _ in said}):  # no annotation overrides another
        for annotations in (short.tensors, short.nodes):
            for annotation in annotations:
                annotation.ClearField("priority")
    return short


def _content(annotation: Annotation) -> bytes:
    return _renamed(annotation, "", "").SerializeToString(deterministic=True)


def _renamed(annotation: Annotation, pattern: str, place: str) -> Annotation:
    copy = type(annotation)()
    copy.CopyFrom(annotation)
    copy.pattern, copy.place = pattern, place
    return copy


def _rewritten(
    alike: Sequence[Annotation], effect: _Effect, wider: Callable[[str], Iterable[str]]
) -> Iterator[Annotation]:
    """The annotations differ in their patterns only, so a new pattern may match anything that one of them does."""
    allowed = frozenset().union(*(effect(annotation.pattern) for annotation in alike))

    def fits(pattern: str, replaced: Sequence[str]) -> bool:
        return (
            bool(effect(pattern))
            and effect(pattern) <= allowed
            and all(effect(old) <= effect(pattern) for old in replaced)
        )

    places: dict[str, str] = {}
    for annotation in alike:
        old = annotation.pattern
        places.setdefault(next((new for new in wider(old) if fits(new, [old])), old), annotation.place)
    for pattern, replaced in fold_layers(places, fits).items():
        yield _renamed(alike[0], pattern, places[replaced[0]])


def _wider_names(names: Names, is_stage: bool, name: str) -> Iterator[str]:
    """What might stand for the node of this name, widest first. A stage is usually all that lies under some module."""
    for node in names.nodes_by_name.get(name, ()):
        parts = node.path.split(".") if node.path else []
        if is_stage:
            yield from (".".join([*parts[:length], "*"]) for length in range(1, len(parts)))
        if node.path:
            yield node.path
