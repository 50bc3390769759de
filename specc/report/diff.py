"""`specc explain --diff`: how two plans differ."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specc.plan.cost import PlanCost
from specc.plan.schedule.actions import Compute, ShardedValue
from specc.report.collectives import collective_lines
from specc.report.summary import assumptions_text, counts_text, mesh_text, summary
from specc.report.text import (
    Json,
    bytes_text,
    columns,
    common_name,
    counted,
    job_of,
    paragraphs,
    seconds_text,
    times,
    titled,
)
from specc.spec.globs import grouped

_MOST_NODES = 12

_FIGURES: dict[str, tuple[Callable[[Json], Any], Callable[[Any], str]]] = {
    "time": (lambda side: side["seconds"], seconds_text),
    "computing": (lambda side: max(rank["compute_seconds"] for rank in side["ranks"]), seconds_text),
    "communicating": (lambda side: max(rank["transfer_seconds"] for rank in side["ranks"]), seconds_text),
    "memory": (lambda side: side["memory_bytes"], bytes_text),
    "weights": (lambda side: max(rank["weight_bytes"] for rank in side["ranks"]), bytes_text),
    "traffic": (lambda side: side["traffic"], bytes_text),
}


def diff_data(first: PlanCost, second: PlanCost, is_same_model: bool) -> Json:
    one, other = summary(first), summary(second)
    before, after = _splits(first), _splits(second)
    return {
        "same_model": is_same_model,
        "first": one,
        "second": other,
        "only_in_first": _unmatched(one["collectives"], other["collectives"]),
        "only_in_second": _unmatched(other["collectives"], one["collectives"]),
        "nodes": [
            {"node": key[0], "op": key[1], "module": key[2], "first": before.get(key), "second": after.get(key)}
            for key in before | after
            if key not in before or key not in after or _differ(before[key], after[key])
        ],
    }


def _differ(one: Json, other: Json) -> bool:
    return any(one[key] != other[key] for key in ("operands", "results", "stages"))


def _splits(price: PlanCost) -> dict[tuple[str, ...], Json]:
    """Nodes need not have distinct names, but their results do."""
    plan = price.plan

    def texts(tensors: Sequence[ShardedValue | None]) -> list[str]:
        return [held.layout.text(held.value.dims, plan.mesh) for held in tensors if held and held.value.known is None]

    return {
        (node.name, node.op, node.path, *(value.name for value in node.results)): {
            "operands": texts(action.operands),
            "results": texts(action.results),
            "stages": plan.stages[node],
            "seconds": price.cost_model.compute(node, action.rule, action.assignment),
        }
        for action in plan.actions
        if isinstance(action, Compute) and (node := action.node)
    }


def _unmatched(collectives: Sequence[Json], others: Sequence[Json]) -> list[Json]:
    def identity(each: Json) -> tuple[Any, ...]:
        return tuple(each[key] for key in ("op", "tensor", "axes", "group_size", "source", "target"))

    spare, found = Counter(map(identity, others)), []
    for each in collectives:
        spare[identity(each)] -= 1
        if spare[identity(each)] < 0:
            found.append(each)
    return found


def diff_text(data: Json) -> str:
    sides = data["first"], data["second"]
    rows = [["", "first", "second", ""], ["mesh", *map(mesh_text, sides), ""]]
    for label, (figure, text) in _FIGURES.items():
        one, other = map(figure, sides)
        rows.append([label, text(one), text(other), f"{other / one - 1:+.0%}" if one and one != other else ""])
    rows.append(["collectives", *(counts_text(side["collectives"]) for side in sides), ""])
    notes = [f"assuming {' and '.join(dict.fromkeys(map(assumptions_text, sides)))}; figures are the busiest rank's"]
    notes += ["the bundles are of different models; nodes are matched by name"] * (not data["same_model"])
    return paragraphs(
        [*columns(rows, "<<<>", indent=""), *notes],
        titled("collectives only in the first", [*collective_lines(data["only_in_first"])]),
        titled("collectives only in the second", [*collective_lines(data["only_in_second"])]),
        titled(f"{counted(len(data['nodes']), 'node')} planned differently", [*_node_lines(data)])
        or ["every node has the same layouts in both"],
    )


def _node_lines(data: Json) -> Iterator[str]:
    has_stages = max(data[side]["stages"] for side in ("first", "second")) > 1

    def text(split: Json | None) -> str:
        if split is None:
            return "absent"
        stages = f" in stage {', '.join(map(str, split['stages']))}" * has_stages
        return f"{', '.join(split['operands'])} -> {', '.join(split['results'])}{stages}"

    def job(node: Json) -> tuple[str, ...]:
        return node["op"], job_of(node["module"], node["node"]), text(node["first"]), text(node["second"])

    groups = grouped(data["nodes"], job)
    groups.sort(key=lambda group: -sum((node["first"] or node["second"])["seconds"] for node in group))
    for group in groups[:_MOST_NODES]:
        yield f"  {times(len(group), group[0]['op'])} {common_name(node['node'] for node in group)}"
        yield f"    first   {text(group[0]['first'])}"
        yield f"    second  {text(group[0]['second'])}"
    if others := sum(map(len, groups[_MOST_NODES:])):
        yield f"  --json has the other {others}"
