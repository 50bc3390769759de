"""The data that the page shows. The scripts only arrange it, so its figures are those that the terminal gets."""

from collections.abc import Sequence
from typing import Any

from specc.errors import printable
from specc.plan.cost import PlanCost
from specc.report.package import package_facts, variant_rows
from specc.report.page.costs import collectives_table, costliest, fullest_rank
from specc.report.page.layers import groups_of, layers_of
from specc.report.page.rows import PageRows
from specc.report.remedies import gain_text, remedies_note
from specc.report.summary import assumptions_text, call_rows, counts_text, mesh_text
from specc.report.text import Json, bytes_text, ranks_text, seconds_text
from specc.spec.globs import grouped

_MOST_SINGLE_BARS = 8
_MOST_PEAK_TENSORS = 6


def plan_page(name: str, price: PlanCost, whole: Json) -> Any:
    """Returns the page's data. `whole` is the plan's summary, with its remedies."""
    found = PageRows(price)
    layers = layers_of(found.layer_names)
    for index, layer in enumerate(layers):
        for row in layer["rows"]:
            found.rows[row]["layer"] = index
    groups, fullest, capacity = groups_of(layers, found.rows), fullest_rank(whole), whole["hardware"]["memory_bytes"]
    costs = costliest(whole, found.rows)
    data = {
        "name": name,
        "setting": f"{mesh_text(whole)}, predicted for {assumptions_text(whole)}",
        "figures": [
            ("time a call", seconds_text(whole["seconds"])),
            *[("period", seconds_text(whole["period_seconds"]))] * (whole["stages"] > 1),
            (f"fullest: rank {fullest['rank']}", bytes_text(whole["memory_bytes"])),
            *[("KV cache a rank", bytes_text(whole["cache_bytes"]))] * bool(whole["cache_bytes"]),
            ("traffic", bytes_text(whole["traffic"])),
            ("collectives", counts_text(whole["collectives"])),
            ("nodes split", f"{whole['split_nodes']} of {whole['nodes']}"),
        ],
        "costs": costs,
        "remedies": [it | {"gain": gain_text(it, whole)} for it in whole["remedies"]],
        "remedies_note": remedies_note(whole),
        "tables": [{"title": "Generating", "lines": call_rows(whole)}, collectives_table(whole, found.rows)],
        "devices": whole["devices"],
        "stage_axis": price.plan.stage_axis,
        "stages": [_stage(price, found, own) for own in grouped(whole["ranks"], lambda rank: rank["stage"])],
        "fullest_stage": fullest["stage"],
        "seconds": whole["seconds"],
        "memory": _memory_bars(whole["ranks"]),
        "capacity": {"bytes": capacity, "text": bytes_text(capacity)},
        "rows": found.rows,
        "values": found.values,
        "modules": found.modules,
        "layouts": found.layouts,
        "candidates": found.candidates,
        "layers": layers,
        "groups": groups,
        "first_row": next((cost["row"] for cost in costs if cost.get("row") is not None), 0),
    }
    return _visible(data)


def package_page(name: str, data: Json) -> Any:
    builds = [["model", "launches a call"], *([it["name"], str(it["launches"])] for it in data["builds"])]
    tables = [{"title": "Variants", "lines": variant_rows(data)}, {"title": "ATC builds", "lines": builds}]
    setting = f"an Ascend package for {data['devices']} x {data['soc']}; its bundle has the plan"
    return _visible({"name": name, "setting": setting, "figures": package_facts(data), "costs": [], "tables": tables})


def _stage(price: PlanCost, found: PageRows, ranks: Sequence[Json]) -> Json:
    """Its time, and its activations from each of its actions on."""
    stage, seconds = ranks[0]["stage"], max(rank["compute_seconds"] + rank["transfer_seconds"] for rank in ranks)
    live = price.live_bytes(ranks[0]["rank"])  # the first rank has the longest pieces
    positions = {id(action): at for at, action in enumerate(price.plan.actions)}
    points = [(it.start, live[positions[id(it.action)]]) for it in price.timeline if it.stage == stage]
    peak = int(live.argmax())
    alive = (it for it in price.lifetimes if it.held.stage == stage and it.first <= peak <= it.last)
    largest = sorted(alive, key=lambda it: -it.size)[:_MOST_PEAK_TENSORS]
    return {
        "ranks": _ranks(ranks),
        "time": seconds_text(seconds),
        "is_bottleneck": price.plan.stage_axis.size > 1 and seconds >= price.period,
        "points": [(start, round(size)) for start, size in points],
        "peak": {"bytes": round(live[peak]), "text": bytes_text(live[peak])},
        "peak_tensors": [found.link(it.held) | {"size": bytes_text(it.size)} for it in largest],
    }


def _ranks(ranks: Sequence[Json]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {ranks_text([rank['rank'] for rank in ranks])}"


def _memory_bars(ranks: Sequence[Json]) -> list[Json]:
    def bar(alike: Sequence[Json]) -> Json:
        weights, activations = alike[0]["weight_bytes"], alike[0]["activation_bytes"]
        return {
            "ranks": _ranks(alike),
            "weights": weights,
            "activations": activations,
            "text": f"{bytes_text(weights)} + {bytes_text(activations)}",
        }

    keys = ("rank",) if len(ranks) <= _MOST_SINGLE_BARS else ("stage", "weight_bytes", "activation_bytes")
    return [bar(alike) for alike in grouped(ranks, lambda rank: tuple(map(rank.get, keys)))]


def _visible(data: Any) -> Any:
    """With escapes for the characters in names that are invisible or turn the text round."""
    if isinstance(data, str):
        return data if data.isprintable() else printable(data)
    if isinstance(data, dict):
        return {key: _visible(value) for key, value in data.items()}
    return [*map(_visible, data)] if isinstance(data, list | tuple) else data
