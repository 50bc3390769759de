"""A training step's three phases, and the stages of its nodes. Its gradients go back through the stages."""

from collections.abc import Iterable, Mapping

from specc.errors import SpeccError
from specc.ir.graph import Graph, Node, Value, producers
from specc.ir.phases import Phase
from specc.plan.pipeline.stages import predecessors
from specc.schemas.spec_pb2 import NodeAnnotation
from specc.schemas.training_pb2 import TrainingStep
from specc.spec.training import TRAINING_KEY, carried

_Stages = dict[Node, tuple[int, ...]]


def phases_of(graph: Graph, step: TrainingStep) -> dict[Node, Phase]:
    loss, *gradients = (_value(graph, name) for name in step.sums)
    phases = dict.fromkeys(graph.nodes, Phase.UPDATE)
    phases |= dict.fromkeys(_ancestors(graph, gradients), Phase.BACKWARD)
    return phases | dict.fromkeys(_ancestors(graph, [loss]), Phase.FORWARD)


def step_stages(graph: Graph, step: TrainingStep, annotated: Mapping[Node, NodeAnnotation]) -> _Stages:
    """A node with no annotation runs in each stage that reads it, and state is updated in each stage that has it.

    So stages that share a weight exchange their gradients, and each updates a copy.
    """
    wanted: dict[Node, set[int]] = {node: set() for node in graph.nodes}
    pairs = [(_value(graph, old), _value(graph, new)) for old, new in carried(step).items()]

    def place() -> _Stages:
        stages: _Stages = {}
        for node in reversed(graph.nodes):
            stages[node] = (annotated[node].stage,) if node in annotated else tuple(sorted(wanted[node]))
            for producer in predecessors(node, graph):
                wanted[producer].update(stages[node])
        return stages

    for group in (pairs[: len(step.parameters)], pairs):  # the updates of weights tell where the other state is
        stages = place()
        for old, new in (pair for pair in group if pair[1].producer()):
            wanted[new.producer()].update(stage for node, _ in old.uses() for stage in stages[node])  # type: ignore[index]
    last = max(annotation.stage for annotation in annotated.values())
    for node in (node for node in producers(graph.outputs) if not wanted[node]):
        wanted[node].add(last)
    return {node: own or (last,) for node, own in place().items()}


def _ancestors(graph: Graph, values: Iterable[Value]) -> set[Node]:
    found = set(producers(values))
    for node in (node for node in reversed(graph.nodes) if node in found):
        found.update(predecessors(node, graph))
    return found


def _value(graph: Graph, name: str) -> Value:
    if name not in graph.values:
        message = f'the metadata {TRAINING_KEY} names "{name}", which the model does not have'
        raise SpeccError(message, place=graph.source.place)
    return graph.values[name]
