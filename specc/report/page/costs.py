"""What costs most in a plan, and why. The page opens on this."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specc.report.collectives import folded_collectives
from specc.report.text import Json, bytes_text, common_name, counted, job_of, listed, seconds_text, times
from specc.spec.globs import grouped

_SHOWN = 3


class Cost(NamedTuple):
    seconds: float
    what: str
    cause: str
    row: int | None = None


def costliest(whole: Json, rows: Sequence[Json]) -> list[Json]:
    """Memory that does not fit comes before any time."""
    found = sorted([*_transfers(whole, rows), *_work(rows), *_waiting(whole)], key=lambda cost: -cost.seconds)
    cards = [
        {"figure": f"{seconds_text(it.seconds)}, {it.seconds / whole['seconds']:.0%} of a call"} | it._asdict()
        for it in found
        if it.seconds > 0
    ]
    return [*_shortage(whole), *cards][:_SHOWN]


def _shortage(whole: Json) -> Iterator[Json]:
    rank, capacity = fullest_rank(whole), whole["hardware"]["memory_bytes"]
    if whole["memory_bytes"] > capacity:
        weights, activations = bytes_text(rank["weight_bytes"]), bytes_text(rank["activation_bytes"])
        cause = f"it holds {weights} of weights and {activations} of activations"
        what = f"The memory of rank {rank['rank']}, which has only {bytes_text(capacity)}"
        yield {"figure": bytes_text(whole["memory_bytes"]), "what": what, "cause": cause, "is_warning": True}


def fullest_rank(whole: Json) -> Json:
    return dict(max(whole["ranks"], key=lambda rank: rank["weight_bytes"] + rank["activation_bytes"]))


def folded_transfers(whole: Json, rows: Sequence[Json]) -> list[list[Json]]:
    """The collectives of repeated layers together, each with its row, costliest first."""
    indices = [index for index, row in enumerate(rows) if row["is_transfer"]]
    groups = folded_collectives(each | {"row": row} for each, row in zip(whole["collectives"], indices, strict=True))
    return sorted(groups, key=lambda group: -_seconds(group))


def _transfers(whole: Json, rows: Sequence[Json]) -> Iterator[Cost]:
    for group in folded_transfers(whole, rows):
        first, places = group[0], listed(place for each in group for place in each["annotations"])
        what = f"{times(len(group), first['op'])} of {common_name(each['tensor'] for each in group)}"
        yield Cost(_seconds(group), what, first["why"] + f"; from {places}" * bool(places), first["row"])


def _work(rows: Sequence[Json]) -> Iterator[Cost]:
    nodes: list[Json] = [row | {"row": index} for index, row in enumerate(rows) if row["is_node"]]
    for group in grouped(nodes, lambda row: (row["op"], job_of(row["module"], row["name"]), row["repeated"])):
        first = group[0]
        cause = f"repeated {first['repeated']}" if first["repeated"] else "no two ranks repeat this work"
        name = common_name(row["module"] or row["name"] for row in group)
        yield Cost(_seconds(group), f"{times(len(group), first['op'])} in {name}", cause, first["row"])


def _waiting(whole: Json) -> Iterator[Cost]:
    if whole["stages"] > 1:
        what = f"Even the busiest of {counted(whole['stages'], 'stage')} waits for the others"
        yield Cost(whole["seconds"] - whole["period_seconds"], what, "one call passes through the stages in turn")


def _seconds(group: Sequence[Json]) -> float:
    return float(sum(each["seconds"] for each in group))


def collectives_table(whole: Json, rows: Sequence[Json]) -> Json:
    def cells(group: Sequence[Json]) -> list[str]:
        first, places = group[0], listed(place for each in group for place in each["annotations"])
        kind, name = f"{times(len(group), first['op'])} over {first['axes']}", common_name(it["tensor"] for it in group)
        return [seconds_text(_seconds(group)), kind, bytes_text(first["bytes"]), name, places]

    groups = folded_transfers(whole, rows)
    lines = [["time", "collective", "each", "tensor", "from"], *map(cells, groups)]
    return {"title": "Collectives, costliest first", "lines": lines, "rows": [group[0]["row"] for group in groups]}
