"""From a model and the PLAN options to a plan."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np

from specc.api.gather import drop_unusable_bindings, gather_specs, read_given
from specc.api.searching import SearchOptions, check_search_options, search_for
from specc.cost.hardware import Hardware
from specc.cost.profiles import DEFAULT, hardware_named
from specc.errors import Faults, SpeccError, UsageError, warning_once
from specc.files import PathLike
from specc.gc_pause import gc_paused
from specc.ir.collectives import EVERY_COLLECTIVE
from specc.ir.graph import Graph
from specc.ir.inputs import bound_dims
from specc.passes.join.model import open_model
from specc.passes.load import canonicalise
from specc.passes.pipeline import dumping
from specc.plan.batch import load_with_one_batch
from specc.plan.constraints.linear import Blocks
from specc.plan.pipeline.balance import StageLoad
from specc.plan.plan import Plan
from specc.plan.steps import plan_for
from specc.report.unsplit import warn_of_unsplit
from specc.report.waste import warn_of_waste
from specc.rules import Rules, linear_in, rules_of
from specc.rules.traced import refuse_untraced
from specc.schemas.spec_pb2 import BoundDim, FixedInput, MeshAxis, Spec
from specc.source.model import ModelLike, Source
from specc.spec.faults import SpecFaults
from specc.spec.match.annotations import annotated_in_detail, check_patterns, match
from specc.spec.match.layouts import mesh_of
from specc.spec.merge import PRESET_AXES, merge
from specc.spec.text.read import SpecLike
from specc.spec.validate import REDUCE_IN
from specc.strategy.presets import Presets, preset_spec, tensor_axis, warn_of_idle_ranks

Preflight = Callable[[Plan], None]

_WITH_TP = ("sequence_parallel", "expert_parallel")


class ModelOptions(TypedDict, total=False):
    """The PLAN flags that `export` hands on as they are."""

    spec: SpecLike | None
    dtype: str | None
    tp: int | None
    dp: int | None
    pp: int | None
    sequence_parallel: bool
    expert_parallel: bool
    devices: int | None
    reduce_in: str | None
    fix: Mapping[str, Any] | None
    hardware: PathLike | None


class PlanOptions(ModelOptions, SearchOptions, total=False):
    """The command line's PLAN flags."""

    dim: Mapping[str, int] | None
    input_shape: Mapping[str, Sequence[int]] | None
    soc: str | None
    dump_passes: PathLike | None


@warning_once()
def make_plan(model: ModelLike | Source, **options: Unpack[PlanOptions]) -> Plan:
    check_options(options, faults := SpecFaults())
    faults.raise_any()  # before a model is fetched
    return plan_model(model, options, faults)


@gc_paused()
def plan_model(
    model: ModelLike | Source, options: PlanOptions, faults: SpecFaults, preflight: Preflight | None = None
) -> Plan:
    """Plans for the options' own target, or raises `faults` with all that it adds to them."""
    hardware, soc = DEFAULT, options.get("soc")
    with faults.collect():
        hardware = hardware_named(options.get("hardware"), soc)
    with dumping(options.get("dump_passes")):
        try:
            source = open_model(model, options.get("dtype"))
        except SpeccError as error:
            faults.add(error)
            read_given(options.get("spec"), None, faults)
            raise faults.error from None
        return plan_on(source, options, hardware, partial(_collectives, soc), faults, preflight)


def plan_on(
    source: Source,
    options: PlanOptions,
    hardware: Hardware,
    collectives: Callable[[int], frozenset[str]],
    faults: SpecFaults | None = None,
    preflight: Preflight | None = None,
) -> Plan:
    """Plans for a given target in place of the options' own. `collectives` are those it offers to so many devices.

    Each phase goes on with what is valid, so that all independent errors are raised together. If there are any,
    `preflight` is given the plan for one device, to add those that the model has however it is split.
    """
    faults = faults or SpecFaults()
    with faults.collect():
        refuse_untraced(source)
        spec = merge([*gather_specs(source, options.get("spec"), faults), _flag_spec(source, options, faults)])
        drop_unusable_bindings(source, spec, faults)
        graph = graph_for(source, spec, options.get("tp") or 1, bool(options.get("expert_parallel")))
        rules = rules_of(graph, spec.reduce_in)
        with faults.collect():
            if plan := _plan_graph(graph, rules, spec, options, hardware, collectives, faults):
                return plan
        if preflight:
            preflight(plan_for(graph, rules, Spec(devices=1, dims=spec.dims, fix=spec.fix)))
    raise faults.error


def _plan_graph(
    graph: Graph,
    rules: Rules,
    spec: Spec,
    options: PlanOptions,
    hardware: Hardware,
    collectives: Callable[[int], frozenset[str]],
    faults: SpecFaults,
) -> Plan | None:
    """Returns the plan, unless there are `faults` before or after it."""
    mesh, offered, blocks = None, EVERY_COLLECTIVE, Blocks(rules)
    with faults.collect():
        mesh = None if faults.lacks_mesh else mesh_of(spec)
    if faults.unread:
        check_patterns(faults.unread, graph, faults)
    if mesh is None:
        match(spec, graph, None, linear_in(rules), faults)
        return None
    with faults.collect():
        offered = collectives(mesh.devices)

    presets = Presets(*(bool(options.get(flag)) for flag in ("dp", "tp", "pp", *_WITH_TP)))
    user = match(spec, graph, mesh, linear_in(rules), Faults()) if presets != Presets() else None  # reported below
    if user and not faults.unread:  # a preset would annotate what the user meant to
        with faults.collect():
            spec = merge(
                [preset_spec(graph, rules, mesh, presets, user, blocks, StageLoad.usual(graph, hardware)), spec]
            )

    if options.get("auto") and not faults.count:
        plan = search_for(graph, rules, spec, hardware, collectives, options)
        if options.get("dump_passes"):  # the search planned others after the winner
            plan_for(graph, rules, plan.spec, plan.collectives, blocks)
    else:
        plan = plan_for(graph, rules, spec, offered, blocks)
    if faults.count:
        return None
    plan = dataclasses.replace(plan, hardware=hardware)
    warn_of_waste(plan, is_searched=bool(options.get("auto")))
    if user and presets.tp and not options.get("auto"):
        warn_of_unsplit(plan, tensor_axis(mesh), user, presets.expert_parallel)
    if not options.get("auto"):
        warn_of_idle_ranks(plan, presets)
    return plan


def graph_for(source: Source, spec: Spec, tensor_ranks: int = 1, expert_parallel: bool = False) -> Graph:
    """Loads and canonicalises a model. The last two arguments say what the presets will add to the spec."""
    dims, fix = {dim.name: dim.size for dim in spec.dims}, {fixed.name: fixed.value for fixed in spec.fix}
    graph = load_with_one_batch(source, dims, fix)
    if not source.is_trained:  # a step has its weights as inputs, and must match its forward pass
        splitting = {axis.name for annotation in spec.nodes for axis in (*annotation.column, *annotation.row)}
        graph.tensor_ranks = math.lcm(tensor_ranks, math.prod(it.size for it in spec.mesh if it.name in splitting))
        graph.deals_experts = expert_parallel or any(annotation.experts for annotation in spec.nodes)
        graph.kept = annotated_in_detail(spec, graph)
        canonicalise(graph)
    return graph


def _counts(options: PlanOptions) -> dict[str, Any]:
    return {flag: count for flag in (*PRESET_AXES, "devices") if (count := options.get(flag)) is not None}


def check_options(options: PlanOptions, faults: Faults) -> None:
    """Adds contradictions to `faults`, and raises for a value with which nothing can be planned."""
    if unknown := options.keys() - PlanOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    check_search_options(options, faults)
    counts, dims = _counts(options), options.get("dim") or {}
    for name, count, least in [*((*item, 1) for item in counts.items()), *((*item, 0) for item in dims.items())]:
        if not isinstance(count, int | np.integer) or not least <= count < 2**31:
            raise UsageError(f"{name} must be a whole number from {least} up, not {count!r}")
    for flag in () if options.get("tp") else filter(options.get, _WITH_TP):
        faults.add(UsageError(f"--{flag.replace('_', '-')} splits over the ranks of --tp, which is not given"))
    if (wide := options.get("reduce_in")) not in (None, *REDUCE_IN):
        raise UsageError(f"partial sums can be kept in float32 or float16, not in {wide!r}")


def _flag_spec(source: Source, options: PlanOptions, faults: Faults) -> Spec:
    counts, fix = _counts(options), (options.get("fix") or {}).items()
    dims = options.get("dim") or {}
    for name, shape in (options.get("input_shape") or {}).items():
        with faults.collect():
            dims = bound_dims(source.proto.graph, dims, {name: shape})
    return Spec(
        mesh=[MeshAxis(name=name, size=size) for name, size in counts.items() if name != "devices"],
        devices=options.get("devices"),
        reduce_in=options.get("reduce_in"),
        dims=[BoundDim(name=name, size=size) for name, size in dims.items()],
        fix=[FixedInput(name=n, value=v if isinstance(v, str) else json.dumps(np.asarray(v).tolist())) for n, v in fix],
    )


def _collectives(soc: str | None, devices: int) -> frozenset[str]:
    if soc is None:
        return EVERY_COLLECTIVE
    from specc.ascend.chips.socs import collectives_of

    return collectives_of(soc, devices)
