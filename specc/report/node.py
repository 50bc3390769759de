"""`specc explain --node`: how one node is split, why, and what the other ways would cost."""

from collections.abc import Iterable
from dataclasses import asdict

from specc.errors import UsageError, nearest, printable
from specc.ir.graph import Node, Value
from specc.layout.layout import Layout
from specc.plan.candidates import Candidate, candidates
from specc.plan.constraints.strategy import strategy_text, subjects
from specc.plan.cost import PlanCost
from specc.plan.plan import Plan
from specc.report.collectives import collective_data, collective_lines, transfer_spans
from specc.report.origins import node_origins, origin_data, origin_lines
from specc.report.plan import node_plan
from specc.report.replicated import per_rank_nodes, repeats, why_repeated
from specc.report.summary import assumptions_text, setting
from specc.report.text import Json, bytes_text, columns, labelled, listed, paragraphs, seconds_text, titled
from specc.spec.text.item import quoted

_MOST_CANDIDATES = 20


def node_named(plan: Plan, name: str) -> Node:
    """By its name, its module's path or a result's name. A module of several nodes stands for its linear layer."""
    nodes = plan.graph.nodes
    found = (
        [node for node in nodes if node.name == name]
        or [node for node in nodes if name and node.path == name]
        or [node for node in nodes if any(value.name == name for value in node.results)]
    )
    if found and found[0].name != name:
        found = main_nodes(plan, found)
    if len(found) == 1:
        return found[0]
    if found:
        results = listed(quoted(value.name) for node in found for value in node.results[:1])
        raise UsageError(f"{quoted(name)} names {len(found)} nodes", f"give a node's name or its result's: {results}")
    known = (each for node in nodes for each in (node.name, node.path) if each)
    raise UsageError(
        f"the plan has no node {quoted(name)}",
        printable(nearest(name, known)),
        "nodes that only work out shapes, or that no output needs, were folded away",
    )


def main_nodes(plan: Plan, nodes: list[Node]) -> list[Node]:
    """Returns the one linear layer among a module's nodes, or else all of them."""
    linear = [node for node in nodes if plan.shardings.rules[node].features]
    return linear if len(linear) == 1 else nodes


def node_data(price: PlanCost, node: Node) -> Json:
    plan, repeated = price.plan, repeats(price.plan)[node]
    spans = [
        span
        for span in transfer_spans(price)
        if (each := span.communication) and (each.node is node or each.value.producer() is node)
    ]
    rule = plan.shardings.rules[node]
    facts = {
        "module": node.path,
        "rule": None if rule.is_fallback else str(rule),
        "operands": [value.name for value in node.operands],
        "results": [value.name for value in node.results],
        "repeated_over": plan.mesh.label(repeated),
        "why_repeated": why_repeated(plan, node, repeated) if repeated else "",
    }
    return setting(price) | {
        "node": asdict(node_plan(plan, node)) | facts,
        "origins": [origin_data(plan, origin) for origin in node_origins(plan, node)],
        "collectives": [collective_data(price, span) for span in spans],
        "candidates": candidate_data(price, node),
    }


def candidate_data(price: PlanCost, node: Node) -> list[Json]:
    is_free = node not in per_rank_nodes(price.plan)
    return [_candidate(price.plan, node, each) for each in candidates(price, node) if is_free or each.is_chosen]


def _candidate(plan: Plan, node: Node, candidate: Candidate) -> Json:
    def texts(values: Iterable[Value | None], layouts: Iterable[Layout | None]) -> list[str]:
        return [layout.text(v.dims, plan.mesh) for v, layout in zip(values, layouts, strict=True) if v and layout]

    rule = plan.shardings.rules[node]
    return {
        "chosen": candidate.is_chosen,
        "strategy": [rule.layout(tensor, candidate.assignment).pieces for _, tensor in subjects(node, rule)],
        "operands": texts(node.reads, candidate.operands),
        "results": texts(node.writes, candidate.results),
        "seconds": candidate.seconds,
        "compute_seconds": candidate.compute_seconds,
        "transfer_seconds": candidate.transfer_seconds,
        "weight_bytes": round(candidate.weight_bytes),
    }


def node_text(data: Json) -> str:
    node, chosen = data["node"], next(each for each in data["candidates"] if each["chosen"])
    facts = [
        ("node", f"{node['name']} ({node['op']})"),
        ("module", node["module"]),
        ("rule", node["rule"] or "none"),
        ("stage", ", ".join(map(str, node["stages"])) * (data["stages"] > 1)),
        ("strategy", f"{strategy_text(node['strategy'])} on the device matrix {tuple(node['device_matrix'])}"),
        *(("reads", f"{name} {text}") for name, text in zip(node["operands"], chosen["operands"], strict=True)),
        *(("gives", f"{name} {text}") for name, text in zip(node["results"], chosen["results"], strict=True)),
        ("repeated", node["repeated_over"] and f"over {node['repeated_over']}: {node['why_repeated']}"),
        ("assuming", assumptions_text(data)),
    ]
    return paragraphs(
        labelled(facts),
        titled("split by", [*origin_lines(data["origins"])]),
        titled("collectives", [*collective_lines(data["collectives"])]),
        titled(
            "candidates, with the other nodes left as they are (* is the plan's)", _candidate_lines(data["candidates"])
        ),
    )


def _candidate_lines(found: list[Json]) -> list[str]:
    shown = [each for position, each in enumerate(found) if position < _MOST_CANDIDATES or each["chosen"]]
    rows = [
        [
            "*" * each["chosen"],
            *(seconds_text(each[key]) for key in ("seconds", "compute_seconds", "transfer_seconds")),
            bytes_text(each["weight_bytes"]),
            strategy_text(each["strategy"]),
            f"{', '.join(each['operands'])} -> {', '.join(each['results'])}",
        ]
        for each in shown
    ]
    header = ["", "total", "computing", "moving", "weights", "strategy", "layouts"]
    more = [f"  --json has all {len(found)}"] * (len(found) > len(shown))
    return columns([header, *rows], "<>>>><<", indent="") + more
