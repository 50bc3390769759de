"""Compiling a model on the way, for a verb that takes either a model or a bundle."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from specc.api.compile import compile
from specc.api.gather import gather_specs
from specc.api.planning import ModelOptions
from specc.ascend.package.variants import Dims, Shapes, bounds_of_sizes
from specc.bundle.read import MANIFEST
from specc.errors import SpeccError, UsageError
from specc.files import PathLike, real_path, scratch_beside
from specc.ir.inputs import bound_dims, declared_inputs
from specc.passes.join.model import open_model
from specc.source.model import ModelLike, Source
from specc.spec.faults import SpecFaults
from specc.spec.merge import PRESET_AXES


class ModelPlan(ModelOptions, total=False):
    """The options of `compile` that `export` does not have itself."""

    auto: bool
    objective: str | None
    time_limit: float | None
    tokenizer: PathLike | None


class Sizes(NamedTuple):
    """What `--dim` and `--input-shape` say."""

    dims: Dims
    shapes: Shapes


@contextmanager
def bundle_for(
    model: ModelLike, output: Path, sizes: Sizes, plan: ModelPlan, soc: str, memory: str | int | None
) -> Iterator[tuple[Path, Sizes]]:
    """Yields a bundle, and the sizes that it leaves to bind. A model's is made beside `output`, and removed after."""
    if unknown := plan.keys() - ModelPlan.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if isinstance(model, str | os.PathLike) and is_compiled(model, plan):
        yield Path(model), sizes
        return
    source = open_model(model, plan.get("dtype"))
    if source.path and source.path.resolve().is_relative_to(real_path(output)):
        raise SpeccError("the package would replace the model that it is made from", place=str(output))
    bound, open_sizes = _bound_early(source, sizes)
    options: dict[str, Any] = {**plan, "soc": soc, "dim": bound, "memory": memory if plan.get("auto") else None}
    with scratch_beside(output, "bundle") as folder:
        yield compile(source, folder / "bundle", **with_devices(source, options)).path, open_sizes


def _bound_early(source: Source, sizes: Sizes) -> tuple[dict[str, int], Sizes]:
    """Binds each dimension of one size before planning. A batch stays open, so that its rows can be proved apart."""
    graph = source.proto.graph
    bounds = bounds_of_sizes(*sizes, partial(bound_dims, graph))
    firsts = {str(length) for value in declared_inputs(graph, {}) for length in value.dims[:1]}
    seen = {name: {end for each in bounds for end in each[name]} for name in bounds[0]}
    early = {name: min(ends) for name, ends in seen.items() if len(ends) == 1 and name not in firsts}
    late: dict[str, str | list[int]] = {
        name: f"{low}~{high}" if low < high else [each[name][0] for each in bounds]
        for name, (low, high) in bounds[0].items()
        if name not in early
    }
    return early, Sizes(late, {})


def is_compiled(model: PathLike, plan: Mapping[str, Any]) -> bool:
    """Tells a bundle or a package, which takes no plan, from a model."""
    if not Path(model, MANIFEST).exists():
        return False
    if given := [name for name, value in plan.items() if value]:
        flag = f"--{given[0].replace('_', '-')}"
        raise UsageError(f"{flag} is for a model, and this bundle has its plan", "give the model, or leave it out")
    return True


def with_devices(source: Source, plan: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options, for one device unless they or the model give a number."""
    return {**plan} if _counts_devices(source, plan) else {**plan, "devices": 1}


def _counts_devices(source: Source, plan: Mapping[str, Any]) -> bool:
    """Tells whether the options or the model say how many devices there are."""
    if any(plan.get(flag) is not None for flag in (*PRESET_AXES, "devices")) or plan.get("auto"):
        return True
    return any(spec.mesh or spec.HasField("devices") for spec in gather_specs(source, plan.get("spec"), SpecFaults()))
