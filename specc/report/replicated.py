"""The nodes whose work several ranks repeat."""

from collections import Counter
from collections.abc import Iterator, Sequence

from specc.ir.graph import Node
from specc.layout.mesh import Axes, Axis, without
from specc.plan.cost import PlanCost
from specc.plan.plan import Plan
from specc.report.origins import node_origins, overlap
from specc.report.text import Json, common_name, counted, job_of, listed, seconds_text, times
from specc.rules.rule import Kind
from specc.spec.globs import grouped

_COSTLIEST_SHOWN = 3


def per_rank_nodes(plan: Plan) -> set[Node]:
    """The code that each rank runs as written, on its own data, with its boundaries. It only looks replicated."""
    boundaries = {node for node in plan.graph.nodes if plan.shardings.rules[node].fixed}
    local = {node for node in boundaries if plan.shardings.rules[node].operands[0]}
    for node in plan.graph.nodes:
        if node not in boundaries and any(value.producer() in local for value in node.operands):
            local.add(node)
    return boundaries | local


def repeats(plan: Plan) -> dict[Node, Axes]:
    """For each node, the axes along which ranks do the very same work."""
    found: dict[Node, Axes] = {}
    per_rank = per_rank_nodes(plan)
    for node in plan.graph.nodes:
        pending = plan.shardings.made(node.results[0]).partial if node in plan.shardings.carried else ()
        used = (plan.stage_axis, *plan.shardings.assignments[node].axes, *pending)
        found[node] = () if node in per_rank else without((Axis(1, plan.mesh.devices),), used)
    return found


def replicated_data(price: PlanCost) -> list[Json]:
    plan = price.plan
    return [
        {
            "node": node.name,
            "op": node.op,
            "module": node.path,
            "axes": plan.mesh.label(axes),
            "seconds": price.cost_model.compute(node, plan.shardings.rules[node], plan.shardings.assignments[node]),
            "why": why_repeated(plan, node, axes),
        }
        for node, axes in repeats(plan).items()
        if axes
    ]


def why_repeated(plan: Plan, node: Node, axes: Axes) -> str:
    shardings, rule = plan.shardings, plan.shardings.rules[node]
    if rule.is_fallback:
        return "specc has no rule for splitting it"
    if own := [origin.place for origin in node_origins(plan, node) if origin.is_own and not origin.axes]:
        return f"{own[0]} keeps it whole"
    found = (shardings.pinned(value) or shardings.made(value) for value in node.operands)
    if any(overlap(layout.resolved.axes, axes) for layout in found):
        return "its operands are gathered for it"
    if all(loop.kind is Kind.WHOLE or loop.size == 1 for loop in rule.loops):
        return "it has nothing to split"
    return "no split reaches it"


def replicated_lines(nodes: Sequence[Json]) -> Iterator[str]:
    def seconds(group: Sequence[Json]) -> float:
        return float(sum(node["seconds"] for node in group))

    for group in sorted(grouped(nodes, lambda node: (node["axes"], node["why"])), key=seconds, reverse=True):
        first, operators = group[0], Counter(node["op"] for node in group)
        yield f"  {counted(len(group), 'node')} over {first['axes']}, {seconds_text(seconds(group))}: {first['why']}"
        jobs = grouped(group, lambda node: (node["op"], job_of(node["module"], node["node"])))
        jobs.sort(key=seconds, reverse=True)
        for job in jobs[:_COSTLIEST_SHOWN]:
            name = common_name(node["module"] or node["node"] for node in job)
            yield f"    {times(len(job), job[0]['op'])} {'in ' * bool(job[0]['module'])}{name}"
            operators[job[0]["op"]] -= len(job)
        if +operators:
            yield "    also " + listed(f"{count} {op}" for op, count in (+operators).most_common())
