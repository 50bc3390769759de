"""Finding remedies for `explain`: each is planned as `compile` would plan it, priced, and kept only if it is better."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from specc.api.planning import plan_on
from specc.ascend.chips.socs import family_of
from specc.errors import SpeccError, SpeccWarning, flag_text
from specc.ir.batch import batch_of
from specc.layout.mesh import divisors
from specc.layout.size import evaluate
from specc.plan.cost import PlanCost, price
from specc.plan.plan import Plan
from specc.report.remedies import Remedies, Remedy
from specc.runtime.rows import row_unit
from specc.schemas.bundle_pb2 import Bundle
from specc.source.model import Source
from specc.spec.merge import PRESET_AXES
from specc.strategy.presets import preset_variations
from specc.strategy.search.meshes import preset_meshes

_GAIN = 0.95  # the share of a call's time that a remedy must get below; the cost model cannot tell closer plans apart
_MOST_PLANS_SHOWN = 3
_MOST_DOUBLINGS = 6  # of the devices, where the plan does not fit
_MOST_MICROBATCHES = 4  # for each stage

_Options = dict[str, Any]  # PLAN flags, as keywords


def find_remedies(own: PlanCost, manifest: Bundle, source: Source | None) -> Remedies:
    """Returns what would improve on the plan. Without its source model, no other plan can be made."""
    running = [*_microbatches(own, manifest)]
    if source is None:
        return Remedies(running, plans_priced=None)
    priced, better = 0, list[tuple[_Options, PlanCost]]()
    for devices in (own.plan.mesh.devices << shift for shift in range(_MOST_DOUBLINGS + 1)):
        for options, other in _priced(own, source, _alternatives(own.plan, devices), devices):
            priced += 1
            if _is_better(other, own) and not any(_costs_alike(other, kept) for _, kept in better):
                better.append((options, other))
        if better or _fits(own):
            break
    best = sorted(better, key=lambda pair: pair[1].latency)[:_MOST_PLANS_SHOWN]
    compiling = [
        Remedy("compile", _flags(options), other.latency, round(other.memory.max()), other.plan.mesh.devices)
        for options, other in best
    ]
    return Remedies(sorted(compiling + running, key=lambda remedy: remedy.seconds), priced)


def _alternatives(plan: Plan, devices: int) -> Iterator[_Options]:
    """Yields the flags of other plans for that many devices, the simplest first. One device may be faster than many."""
    sizes, has_as_many = dict(plan.mesh.sizes), 1 < devices == plan.mesh.devices
    if has_as_many:
        yield {"devices": 1}
    for stages in dict.fromkeys([1, plan.stage_axis.size, devices]):
        yield from (dict(mesh.sizes) for mesh in preset_meshes(devices, stages) if mesh.sizes)
    if has_as_many and sizes.keys() <= set(PRESET_AXES):
        yield from preset_variations(sizes)
    if has_as_many and plan.gap is None:  # or else the search made this plan
        yield {"auto": True, "devices": devices}


def _priced(
    own: PlanCost, source: Source, alternatives: Iterable[_Options], devices: int
) -> Iterator[tuple[_Options, PlanCost]]:
    """Yields those that can be planned, on no more devices, and can run at the lengths that `own` is priced at."""
    spec, lengths = own.plan.spec, own.cost_model.counter.lengths or {}
    bindings: _Options = {
        "dim": {dim.name: dim.size for dim in spec.dims},
        "fix": {fixed.name: fixed.value for fixed in spec.fix},
        "reduce_in": spec.reduce_in or None,
    }
    for options in (alternative | bindings for alternative in alternatives):
        plan = _replanned(own.plan, source, options)
        if plan is None or plan.mesh.devices > devices:  # the model's own annotations may add axes
            continue
        has_rows = evaluate(batch_of(plan.graph), lengths) >= options.get("dp", 0)
        if has_rows and all(lengths.get(name, 0) % multiple == 0 for name, multiple in plan.requires.items()):
            yield options, price(plan, own.cost_model.hardware, own.given)


def _replanned(plan: Plan, source: Source, options: Any) -> Plan | None:
    """Returns the model's plan under other flags and for the same target, or `None` if `compile` would refuse them."""

    def collectives(devices: int) -> frozenset[str]:
        if devices == plan.mesh.devices:
            return plan.collectives
        family = family_of(plan.hardware.name)
        family.check_devices(plan.hardware.name, devices)
        return family.collectives(devices)

    with warnings.catch_warnings(action="ignore", category=SpeccWarning), suppress(SpeccError):
        return plan_on(source, options, plan.hardware, collectives)
    return None


def _fits(cost: PlanCost) -> bool:
    return bool(cost.memory.max() <= cost.cost_model.hardware.memory)


def _is_better(other: PlanCost, own: PlanCost) -> bool:
    """Tells whether the other plan fits where this one does not, or else is faster and loses nothing for it."""
    if not _fits(other) or not _fits(own):
        return _fits(other)
    # The limit that a search had is not recorded, so only the memory that its plan takes is known to be there.
    if own.plan.gap is not None and other.memory.max() > own.memory.max():
        return False
    is_slower = any(call.latency > own.calls[name].latency for name, call in other.calls.items())
    return other.latency < _GAIN * own.latency and other.period <= own.period and not is_slower


def _costs_alike(one: PlanCost, other: PlanCost) -> bool:
    return (one.latency, one.memory.max()) == (other.latency, other.memory.max())


def _flags(options: _Options) -> str:
    """Returns the keywords as the command line has them."""
    words = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if isinstance(value, dict):
            words += [flag_text(flag, f"{name}={each}") for name, each in value.items()]
        elif value:
            words.append(flag if value is True else flag_text(flag, value))
    return " ".join(words)


def _microbatches(own: PlanCost, manifest: Bundle) -> Iterator[Remedy]:
    """Yields the best number of parts to run a pipeline's batch in. After the first part, one ends in each period."""
    stages, rows = own.plan.stage_axis.size, own.given.get(manifest.batch, 0)
    if stages == 1 or not manifest.pads_batch or not rows or not _fits(own):
        return

    def seconds(count: int) -> float:
        part = price(own.plan, own.cost_model.hardware, {**own.given, manifest.batch: rows // count})
        return part.latency + (count - 1) * part.period

    counts = [count for count in divisors(rows // row_unit(manifest)) if count <= _MOST_MICROBATCHES * stages]
    fastest, count = min((seconds(count), count) for count in counts)
    if fastest < _GAIN * own.latency:
        yield Remedy("run", flag_text("--microbatches", count), fastest, None, own.plan.mesh.devices)
