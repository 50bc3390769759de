"""What `specc explain` says of a whole plan."""

from collections import Counter
from collections.abc import Sequence

from specc.plan.cost import PlanCost
from specc.report.collectives import collective_data, collective_lines, transfer_spans
from specc.report.mirrors import mirror_data, mirror_lines
from specc.report.remedies import remedy_lines
from specc.report.replicated import replicated_data, replicated_lines
from specc.report.text import Json, bytes_text, columns, counted, labelled, paragraphs, ranks_text, seconds_text, titled
from specc.spec.globs import grouped

_MOST_RANK_ROWS = 16


def setting(price: PlanCost) -> Json:
    """What every figure rests on."""
    plan, hardware = price.plan, price.cost_model.hardware
    return {
        "devices": plan.mesh.devices,
        "mesh": dict(plan.mesh.sizes),
        "stages": plan.stage_axis.size,
        "hardware": {"name": hardware.name, "source": hardware.source, "memory_bytes": hardware.memory},
        "bound": {dim.name: dim.size for dim in plan.spec.dims},
        "assumed": dict(price.cost_model.counter.lengths or {}),
    }


def figures(price: PlanCost) -> Json:
    """The totals of one call, each for the rank that has most."""
    return {
        "seconds": price.latency,
        "period_seconds": price.period,
        "transfer_seconds": float(price.transfers.max()),
        "traffic": round(price.received.max()),
        "memory_bytes": round(price.memory.max()),
        "cache_bytes": round(price.cache.max()),
    }


def _call_data(call: PlanCost) -> Json:
    return figures(call) | {"assumed": dict(call.cost_model.counter.lengths or {})}


def summary(price: PlanCost) -> Json:
    plan = price.plan
    return {
        **setting(price),
        "nodes": len(plan.graph.nodes),
        "split_nodes": sum(not assignment.is_replicated for assignment in plan.shardings.assignments.values()),
        **figures(price),
        "gap": plan.gap,
        "calls": {name: _call_data(call) for name, call in price.calls.items()},
        "ranks": [
            {
                "rank": rank,
                "stage": plan.stage_axis.coordinate(rank),
                "weight_bytes": round(price.weights[rank]),
                "activation_bytes": round(price.activations[rank]),
                "cache_bytes": round(price.cache[rank]),
                "received_bytes": round(price.received[rank]),
                "compute_seconds": float(price.compute[rank]),
                "transfer_seconds": float(price.transfers[rank]),
            }
            for rank in range(plan.mesh.devices)
        ],
        "collectives": [collective_data(price, span) for span in transfer_spans(price)],
        "replicated": replicated_data(price),
        "mirrors": mirror_data(plan),
    }


def summary_text(data: Json) -> str:
    period = f"; a full pipeline ends one every {seconds_text(data['period_seconds'])}" * (data["stages"] > 1)
    memory, capacity = data["memory_bytes"], data["hardware"]["memory_bytes"]
    shortage = f", which has only {bytes_text(capacity)}" if memory > capacity else ""
    facts = [
        ("mesh", mesh_text(data)),
        ("assuming", assumptions_text(data)),
        ("nodes", f"{data['split_nodes']} of {data['nodes']} split"),
        ("time", f"{seconds_text(data['seconds'])} a call, predicted{period}"),
        ("search", "" if data["gap"] is None else f"ended with a gap of {data['gap']:.1%}"),
        ("memory", f"{bytes_text(memory)} on the fullest rank{shortage}"),
        ("KV cache", f"{bytes_text(data['cache_bytes'])} a rank after the call" * bool(data["cache_bytes"])),
        ("traffic", f"{bytes_text(data['traffic'])} to the busiest rank"),
        ("collectives", counts_text(data["collectives"])),
    ]
    return paragraphs(
        labelled(facts),
        _rank_lines(data),
        columns(call_rows(data), "<>>>>><", indent="") if data["calls"] else [],
        titled("collectives", [*collective_lines(data["collectives"])]),
        titled("mirror groups", [*mirror_lines(data["mirrors"])]),
        titled("repeated work", [*replicated_lines(data["replicated"])]),
        titled("remedies", remedy_lines(data)),
    )


def mesh_text(data: Json) -> str:
    named = " x ".join(f"{name}={size}" for name, size in data["mesh"].items())
    return named or counted(data["devices"], "device") + f" in {data['stages']} stages" * (data["stages"] > 1)


def assumptions_text(data: Json) -> str:
    lengths = data["bound"] | data["assumed"]
    return ", ".join([data["hardware"]["name"], *(f"{name}={length}" for name, length in lengths.items())])


def counts_text(collectives: Sequence[Json]) -> str:
    counts = Counter(each["op"] for each in collectives if not each["joins"])
    return ", ".join(f"{count} {op}" for op, count in counts.most_common()) or "none"


def call_rows(data: Json) -> list[list[str]]:
    """A header, and a row for each of a decoder's two kinds of call with the lengths in which they differ."""
    calls = data["calls"].values()
    differing = [name for name in data["assumed"] if len({call["assumed"][name] for call in calls}) > 1]
    rows = [
        [
            name,
            *(seconds_text(call[key]) for key in ("seconds", "transfer_seconds")),
            *(bytes_text(call[key]) for key in ("traffic", "memory_bytes", "cache_bytes")),
            ", ".join(f"{dim}={call['assumed'][dim]}" for dim in differing),
        ]
        for name, call in data["calls"].items()
    ]
    return [["call", "time", "communicating", "traffic", "memory", "KV cache", "at"], *rows]


def _rank_lines(data: Json) -> list[str]:
    def cells(rank: Json) -> tuple[str, ...]:
        return (
            *[str(rank["stage"])] * (data["stages"] > 1),
            *(bytes_text(rank[key]) for key in ("weight_bytes", "activation_bytes", "received_bytes")),
            *(seconds_text(rank[key]) for key in ("compute_seconds", "transfer_seconds")),
        )

    groups = grouped(data["ranks"], cells)
    stage = ["stage"] if data["stages"] > 1 else []
    header = ["ranks", *stage, "weights", "activations", "receives", "computing", "communicating"]
    rows = [[ranks_text([rank["rank"] for rank in group]), *cells(group[0])] for group in groups[:_MOST_RANK_ROWS]]
    others = sum(map(len, groups[_MOST_RANK_ROWS:]))
    return columns([header, *rows], "<>>>>>>", indent="") + [f"--json has the other {others} ranks"] * bool(others)
