"""`--auto` for training: the plan of the forward pass whose whole step is fastest, and fits."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from specc.api.planning import PlanOptions, make_plan
from specc.api.searching import SearchOptions
from specc.errors import SpeccError, SpeccWarning
from specc.layout.mesh import divisors
from specc.plan.cost import price
from specc.plan.plan import Plan
from specc.report.text import bytes_text
from specc.source.model import Source
from specc.spec.merge import PRESET_AXES
from specc.spec.text.units import parse_bytes
from specc.strategy.search.meshes import preset_meshes


class _Candidate(NamedTuple):
    seconds: float
    memory: float
    forward: Plan
    shard_optimizer: bool


def best_for_training(
    forward: Source, options: PlanOptions, following: Callable[[Plan, bool], Source], shard_optimizer: bool, parts: int
) -> tuple[Plan, bool]:
    """The search's own plan competes with each mesh of --dp and --tp, and with --pp where a batch has parts.

    `following` makes a plan's step. The optimiser is sharded too where that is better, or was asked for.
    """
    searched, candidates = make_plan(forward, **options), []
    room = parse_bytes(options.get("memory") or searched.hardware.memory)
    with warnings.catch_warnings(action="ignore", category=SpeccWarning):
        for plan in (searched, *_presets(forward, options, searched.mesh.devices, parts)):
            for is_sharded in dict.fromkeys([shard_optimizer, shard_optimizer or "dp" in plan.mesh.axes]):
                with suppress(SpeccError):
                    cost = price(make_plan(following(plan, is_sharded), soc=options.get("soc")), searched.hardware)
                    stages = plan.stage_axis.size  # the parts overlap in them, apart from filling and draining
                    seconds = cost.latency * (parts + stages - 1) / (parts * stages)
                    candidates.append(_Candidate(seconds, float(cost.memory.max()), plan, is_sharded))
    if not candidates:
        return searched, shard_optimizer  # making its step will say why
    if not (fitting := [each for each in candidates if each.memory <= room]):
        least = bytes_text(min(each.memory for each in candidates))
        advice = "try --recompute, --shard-parameters, a smaller batch with --dim, or more devices"
        raise SpeccError(f"no training step fits in {bytes_text(room)}: the leanest needs {least}", advice)
    return min(fitting, key=lambda each: each.seconds)[2:]


def _presets(forward: Source, options: PlanOptions, devices: int, parts: int) -> Iterator[Plan]:
    """Yields the plan of each mesh of presets, unless the user has chosen the mesh."""
    if any(options.get(axis) is not None for axis in PRESET_AXES):
        return
    rest: Any = {key: it for key, it in options.items() if key not in SearchOptions.__annotations__}
    for stages in divisors(devices) if parts > 1 else [1]:
        for mesh in preset_meshes(devices, stages):
            with suppress(SpeccError):
                yield make_plan(forward, **rest | dict(mesh.sizes))
