"""`--dp`, `--tp` and `--pp`. They only write annotations, for what the user has left alone."""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from specc.errors import SpeccError, warn
from specc.ir.batch import batch_dimensions, batch_of
from specc.ir.graph import Graph, Node, Value
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, Axis, Mesh
from specc.plan.constraints.linear import Blocks
from specc.plan.pipeline.balance import StageLoad, balance
from specc.plan.pipeline.stages import predecessors, trunk
from specc.plan.plan import Plan
from specc.rules import Rules
from specc.schemas.spec_pb2 import Spec
from specc.spec.match.annotations import Annotations
from specc.spec.match.layouts import ValueConstraint, write_axes, write_layout
from specc.spec.merge import PRESET_AXES
from specc.strategy.sequence_parallel import sequence_dimensions
from specc.strategy.tensor_parallel import TensorParallel


@dataclass(frozen=True)
class Presets:
    """Which of the mesh's axes `dp`, `tp` and `pp` to put to their usual use."""

    dp: bool = False
    tp: bool = False
    pp: bool = False
    sequence_parallel: bool = False
    expert_parallel: bool = False


def preset_variations(flags: Mapping[str, int]) -> list[dict[str, Any]]:
    """Returns the other ways to use the mesh that these flags make."""
    return [{**flags, option: True} for option in ("sequence_parallel", "expert_parallel") if "tp" in flags]


def tensor_axis(mesh: Mesh) -> Axis:
    """Returns the axis that `--tp` makes."""
    return mesh.axes["tp"]


def preset_spec(
    graph: Graph, rules: Rules, mesh: Mesh, presets: Presets, user: Annotations, blocks_: Blocks, load: StageLoad
) -> Spec:
    spec, pins = Spec(), _Pins(user)
    if presets.dp and mesh.axes["dp"].size > 1:
        if not batch_dimensions(graph):
            raise SpeccError("no input has a batch dimension", "a scalar cannot be split; leave out --dp")
        if isinstance(rows := batch_of(graph), int) and rows < (ranks := mesh.axes["dp"].size):
            warn(f"--dp {ranks} splits a batch of {rows}, which leaves {ranks - rows} of the ranks no rows")
        pins.add(batch_dimensions(graph), (mesh.axes["dp"],), "--dp", is_open=len(mesh.axes) > 1)
    if presets.tp and (tp := tensor_axis(mesh)).size > 1:
        found = TensorParallel(graph, rules, tp, user, blocks_, presets.expert_parallel)
        for node, role in found.roles.items():
            getattr(spec.nodes.add(pattern=glob.escape(node.name), place="--tp"), role).extend(write_axes([tp], mesh))
        pins.add(found.tables, (tp,), "--tp", is_open=False)
        if not (found.roles or found.tables or user.keys or user.pins or any(graph.weights())):
            warn("--tp found no linear layer or table to split, so its ranks repeat the same work")
        if presets.sequence_parallel:
            split, whole = sequence_dimensions(graph, rules, found.roles)
            pins.add(split, (tp,), "--sequence-parallel", is_open=True)
            pins.add(whole, (), "--sequence-parallel", is_open=True)
    for value, (layout, others, flag) in pins.found.items():
        written = write_layout(layout, value.dims, mesh, sorted(others))
        spec.tensors.add(pattern=glob.escape(value.name), layout=written, place=flag)
    if presets.pp and mesh.axes["pp"].size > 1:
        for node, stage in _stage_starts(graph, rules, mesh.axes["pp"].size, user, load).items():
            spec.nodes.add(pattern=glob.escape(node.name), stage=stage, place="--pp")
    return spec


def warn_of_idle_ranks(plan: Plan, presets: Presets) -> None:
    """Warns if the annotations split nothing, or nothing over an axis that only has the name of a preset."""
    mesh, source = plan.mesh, plan.graph.source
    if mesh.devices == 1 or source.is_traced or source.is_trained:
        return
    layouts = {*plan.shardings.assignments.values(), *(pin.layout for pin in plan.shardings.pins.values())}
    used = {axis for layout in layouts for axis in layout.axes} | {plan.stage_axis}
    named = {name: axis for name, axis in mesh.axes.items() if name in PRESET_AXES and axis.size > 1}
    idle = [name for name, axis in named.items() if all(map(axis.is_independent_of, used))]
    idle = [name for name in idle if not getattr(presets, name)]  # a preset that finds nothing says so itself
    flags = " ".join(f"--{name} {named[name].size}" for name in idle)
    if all(axis.size == 1 for axis in used) and presets == Presets():
        cause = f"the annotations split nothing, so all {mesh.devices} ranks repeat the same work"
        warn(f"{cause}; name an axis under `tensors` or `nodes`, or give {flags or '--auto'}")
    elif idle:
        cause = f"nothing is split over {' or '.join(idle)}, since an axis's name alone splits nothing"
        warn(f"{cause}; name it under `tensors` or `nodes`, or give {flags}")


class _Pins:
    """The layouts that the flags give values. Each flag settles one dimension."""

    def __init__(self, user: Annotations) -> None:
        self._user, self.found = user, dict[Value, ValueConstraint]()

    def add(self, places: Iterable[tuple[Value, int]], axes: Axes, flag: str, is_open: bool) -> None:
        for value, dim in (place for place in places if place[0] not in self._user.pins):
            others = frozenset(range(value.rank) if is_open else ())
            old = self.found.get(value) or ValueConstraint(Layout.replicated(value.rank), others, flag)
            cuts = [*old.layout.placed(), *((dim, cut) for cut in blocks(value.dims[dim], axes))]
            self.found[value] = old._replace(layout=Layout.of(value.rank, cuts), open=old.open - {dim})


def _stage_starts(graph: Graph, rules: Rules, count: int, user: Annotations, load: StageLoad) -> dict[Node, int]:
    """The stages of the nodes that would not get theirs by joining their latest producer."""
    given = {node: keys["stage"].stage for node in graph.nodes if "stage" in (keys := user.keys.get(node, {}))}
    balanced, nodes = balance(graph, rules, count, load), trunk(graph, rules, given)
    latest: dict[Node, int] = {}  # so that nothing that the user placed would read from a later stage
    for node in reversed(nodes):
        latest[node] = given.get(node, latest.get(node, count - 1))
        latest |= {it: min(latest[node], latest.get(it, count)) for it in predecessors(node, graph)}
    stages: dict[Node | None, int] = {}
    starts = {}
    for node in nodes:
        inherited = max((stages.get(producer, 0) for producer in predecessors(node, graph)), default=0)
        stages[node] = given.get(node, max(inherited, min(balanced.get(node, 0), latest[node])))
        if node not in given and stages[node] != inherited:
            starts[node] = stages[node]
    return starts
