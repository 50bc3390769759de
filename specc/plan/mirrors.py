"""Which ranks add up each parameter's gradient: what MindSpore calls its mirror group.

Nothing is decided here. A gradient comes out partial over the axes that split the work which used its parameter, and
the planner resolves it like any other value.
"""

from collections.abc import Mapping

from specc.errors import SpeccError
from specc.ir.graph import Graph, Node, Value
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Communication, Reshard
from specc.spec.training import TRAINING_KEY, read_training


def gradients_of(graph: Graph) -> dict[Value, Value]:
    """The gradient of each parameter. Empty unless the model is a training step."""
    step, found = read_training(graph.source), {}
    for parameter in step.parameters if step else ():
        if missing := {parameter.input, parameter.gradient} - graph.values.keys():
            message = f'the metadata {TRAINING_KEY} names "{min(missing)}", which the model does not have'
            raise SpeccError(message, place=graph.source.place)
        found[graph.values[parameter.input]] = graph.values[parameter.gradient]
    return found


def mirror_reductions(plan: Plan, gradients: Mapping[Value, Value]) -> dict[Value, list[Communication]]:
    """For each parameter, the AllReduce or ReduceScatter of its gradient, if it has one. `step.axes` is the group."""
    reductions: dict[Value, list[Communication]] = {}
    for action in plan.actions:
        for each in action.communications() if isinstance(action, Reshard) else ():
            if each.step.source.partial != each.step.target.partial:
                reductions.setdefault(each.value, []).append(each)
    return {parameter: _last_reductions(gradient, reductions) for parameter, gradient in gradients.items()}


def _last_reductions(gradient: Value, reductions: Mapping[Value, list[Communication]]) -> list[Communication]:
    """The sum may be taken a few nodes early, on a value that serves only this gradient."""
    found, queue = [], [gradient]
    own: set[Node] = set()
    for value in queue:
        if value in reductions:
            found += reductions[value]
        elif node := value.producer():
            own.add(node)
            queue += [
                operand
                for operand in dict.fromkeys(node.operands)
                if operand not in queue and (value is gradient or all(use.node in own for use in operand.uses()))
            ]
    return found
