"""A plan as text, for `--dump-passes`: the graph with its layouts and, once they are scheduled, its collectives."""

from specc.ir.graph import Node, Value
from specc.ir.text import graph_text
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Communication, Compute


def plan_text(plan: Plan) -> str:
    before: dict[Node | None, list[str]] = {}
    waiting: list[str] = []
    for action in plan.actions:
        waiting += [_communication(plan, each) for each in action.communications()]
        if isinstance(action, Compute):
            before[action.node], waiting = [*before.get(action.node, ()), *waiting], []

    def shape(value: Value) -> str:
        return (plan.shardings.pinned(value) or plan.shardings.made(value)).text(value.dims, plan.mesh)

    def note(node: Node) -> str:
        return f", stage {' and '.join(map(str, plan.stages[node]))}" if plan.stage_axis.size > 1 else ""

    return f"mesh {plan.mesh}\n" + graph_text(plan.graph, shape, note, before | {None: waiting})


def _communication(plan: Plan, each: Communication) -> str:
    source, target = (layout.text(each.shape, plan.mesh) for layout in (each.step.source, each.step.target))
    return f"{each.step.op} {each.value.name}: {source} -> {target}{', in the same bucket' * each.joins}"
