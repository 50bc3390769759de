"""`--auto`: its options, and what it says when nothing fits."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict

from specc.cost.hardware import Hardware
from specc.cost.lengths import free_dims
from specc.errors import Faults, SpeccError, UsageError
from specc.ir.graph import Graph
from specc.layout.size import ASSUMED_LENGTH
from specc.plan.plan import Plan
from specc.report.text import bytes_text
from specc.rules import Rules
from specc.schemas.spec_pb2 import Spec
from specc.spec.limits import MOST_RANKS
from specc.spec.text.units import parse_bytes

if TYPE_CHECKING:
    from specc.strategy.search.auto import SearchRequest

_DEFAULT_SECONDS = 60
_ADVICE_SECONDS = 10  # at most, for each of the searches that only inform an error


class SearchOptions(TypedDict, total=False):
    """The flags that steer `--auto`."""

    auto: bool
    memory: str | int | None
    objective: str | None
    time_limit: float | None


def check_search_options(options: SearchOptions, faults: Faults) -> None:
    for flag in ("memory", "objective", "time_limit"):
        if options.get(flag) is not None and not options.get("auto"):
            faults.add(UsageError(f"--{flag.replace('_', '-')} steers --auto, which is not given"))
    if (memory := options.get("memory")) is not None:
        with faults.collect():
            parse_bytes(memory)
    if (objective := options.get("objective")) not in (None, "latency", "throughput"):
        faults.add(UsageError(f"the objective is latency or throughput, not {objective!r}"))
    if (seconds := options.get("time_limit")) is not None and not (isinstance(seconds, int | float) and seconds >= 0):
        faults.add(UsageError(f"the time limit must be a number of seconds from 0 up, not {seconds!r}"))


def search_for(
    graph: Graph,
    rules: Rules,
    spec: Spec,
    hardware: Hardware,
    collectives: Callable[[int], frozenset[str]],
    options: SearchOptions,
) -> Plan:
    from specc.strategy.search.auto import Search, SearchRequest

    given, seconds = options.get("memory"), options.get("time_limit")
    memory, seconds = parse_bytes(given or hardware.memory), _DEFAULT_SECONDS if seconds is None else seconds
    request = SearchRequest(
        graph, rules, spec, hardware, collectives, options.get("objective") or "latency", memory, seconds
    )
    search = Search(request)
    if plan := search.run():
        return plan
    is_complete, request = search.is_complete, request._replace(seconds=min(seconds, _ADVICE_SECONDS))
    leanest = Search(request._replace(objective="memory", memory=math.inf))
    leanest.run()
    if leanest.best is None:
        raise leanest.failure or SpeccError("the search found no plan that the target's collectives can run")
    if leanest.cost <= memory:
        return search.with_gap(leanest.best)
    devices = search.devices
    raise SpeccError(
        f"no plan {'fits' if is_complete else 'found within the time limit fits'} in {bytes_text(memory)} "
        f"on each of {devices} device{'s' * (devices > 1)}" + ("" if given else f" of type {hardware.name}"),
        f"--memory {_rounded_up(leanest.cost)} would do",
        *(f"so would --devices {count}" for count in _enough_devices(request, devices, search.bounds.weight_bytes)),
        *_assumptions(graph),
    )


def _enough_devices(request: "SearchRequest", devices: int, weight_bytes: int) -> list[int]:
    """The first of a few doublings that fits, if the mesh is the search's to choose."""
    from specc.strategy.search.auto import Search

    counts = [devices << shift for shift in range(1, MOST_RANKS.bit_length()) if devices << shift <= MOST_RANKS]
    for count in [] if request.spec.mesh else [n for n in counts if weight_bytes <= n * request.memory][:3]:
        spec = Spec()
        spec.CopyFrom(request.spec)
        spec.devices = count
        with suppress(SpeccError):  # the chip may not come in such a number
            if Search(request._replace(spec=spec, objective="fit")).run():
                return [count]
    return []


def _rounded_up(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 4)
    return f"{math.ceil(count / 1024**power * 10) / 10:g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _assumptions(graph: Graph) -> list[str]:
    names = free_dims(graph)
    return [f"this takes {' and '.join(names)} to be {ASSUMED_LENGTH}; bind with --dim"] if names else []
