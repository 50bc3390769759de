"""The search over meshes: first the presets, then each mesh's integer program, the most promising first."""

import dataclasses
import glob
import heapq
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from specc.cost.hardware import Hardware
from specc.cost.lengths import assumed_lengths, generating
from specc.errors import Faults, SpeccError, SpeccWarning
from specc.ir.batch import batch_of
from specc.ir.collectives import Collective
from specc.ir.graph import Graph
from specc.layout.mesh import Axis, Mesh, divisors
from specc.plan.constraints.linear import Blocks
from specc.plan.constraints.read import STAGE_AXIS, constrain
from specc.plan.cost import CostModel, PlanCost
from specc.plan.pipeline.balance import StageLoad
from specc.plan.pipeline.stages import stages_of
from specc.plan.plan import Plan
from specc.plan.reshard.planner import Resharder
from specc.plan.steps import plan_for
from specc.rules import Rules, linear_in
from specc.schemas.spec_pb2 import MeshAxis, Spec
from specc.spec.match.annotations import match
from specc.spec.match.layouts import mesh_of
from specc.spec.merge import merge
from specc.strategy.presets import Presets, preset_spec
from specc.strategy.search.annotate import annotations
from specc.strategy.search.bounds import Bounds
from specc.strategy.search.groups import NodeGroups
from specc.strategy.search.integer_program import TOLERANCE
from specc.strategy.search.meshes import free_meshes, preset_meshes
from specc.strategy.search.options import Options
from specc.strategy.search.problem import Goal, Problem
from specc.strategy.search.usage import Usage

PLACE = "--auto"

_MOST_REPAIRS = 4

# Looks into some plans step by step. Before each step, it yields a lower bound on their cost.
_Lead = Iterator[float]


class SearchRequest(NamedTuple):
    """What to search for: the graph, the user's annotations, the hardware, the objective and the limits."""

    graph: Graph
    rules: Rules
    spec: Spec  # the user's
    hardware: Hardware
    collectives: Callable[[int], frozenset[str]]  # that the target offers to so many devices
    objective: str  # "latency" or "throughput"; "memory" for the plan that needs least, or "fit" for any that fits
    memory: float
    seconds: float  # after which the best plan so far is taken


class Search:
    """Finds the best plan for a request, within its time limit."""

    def __init__(self, request: SearchRequest) -> None:
        self.request, self.deadline = request, time.monotonic() + request.seconds
        graph, rules, spec = request.graph, request.rules, request.spec
        self.given, self.blocks, faults = mesh_of(spec), Blocks(rules), Faults()
        self.user = match(spec, graph, self.given, linear_in(rules), faults)
        with faults.collect():
            self.constraints = constrain(rules, self.given, self.user, self.blocks, faults)
            stages_of(graph, rules, self.constraints.stages)
        faults.raise_any()
        self.groups = NodeGroups(graph, rules, self.constraints)
        self.devices, self.is_pipelined = self.given.devices, request.objective == "throughput"
        self.is_timed = request.objective in ("latency", "throughput")
        resharder = Resharder(self.devices, request.collectives(self.devices))
        self.cost_model = CostModel(request.hardware, resharder, assumed_lengths(graph), generating(graph))
        self.bounds = Bounds(self.groups, self.cost_model)
        self.best: PlanCost | None = None
        self.cost = math.inf
        self.bound = 0.0  # below which no plan can cost, as far as the search has come
        self.failure: SpeccError | None = None  # why some plan could not be made
        self._staged: dict[tuple[int, float], tuple[Spec, Usage]] = {}
        self._seen: set[tuple[Mesh, Usage]] = set()

    def run(self) -> Plan | None:
        """The best plan that fits, if there is one."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SpeccWarning)  # they are about plans that may not be taken
            has_rows = (batch_of(self.request.graph) != 1 and self.groups.may_cut_batch) or bool(self.given.sizes)
            presets = [self._preset(mesh) for mesh in self._meshes(preset_meshes) if has_rows or "dp" not in mesh.axes]
            bound = self._follow([*presets, *([self._as_given()] if self.given.sizes or self._is_annotated else [])])
            order_matters = self._is_annotated or self.devices > self.request.hardware.devices_per_host
            meshes = self._meshes(lambda devices, stages: free_meshes(devices, stages, order_matters))
            leads = [self._layouts(mesh, share) for mesh in meshes if self.groups.all for share in self._balances(mesh)]
            self.bound = min(bound, self._follow(leads))
        return self.with_gap(self.best) if self.best else None

    def with_gap(self, price: PlanCost) -> Plan:
        cost = self._cost(price)
        gap = 1 - self.bound / cost if self.bound < cost * (1 - 2 * TOLERANCE) else 0.0
        return dataclasses.replace(price.plan, gap=gap)

    @property
    def is_complete(self) -> bool:
        return time.monotonic() <= self.deadline

    def _cost(self, price: PlanCost) -> float:
        if self.is_timed:
            return price.period if self.is_pipelined else price.latency
        return float(price.memory.max()) if self.request.objective == "memory" else 0

    def _follow(self, leads: list[_Lead]) -> float:
        """Always takes the step with the lowest bound. Returns the lowest that remains."""
        queue, settled = [(next(lead), index, lead) for index, lead in enumerate(leads)], math.inf
        heapq.heapify(queue)
        while queue and queue[0][0] < self.cost * (1 - TOLERANCE):
            if self.best and not self.is_complete:
                break
            bound, index, lead = heapq.heappop(queue)
            try:
                heapq.heappush(queue, (max(bound, next(lead)), index, lead))
            except StopIteration:
                settled = settled if self.is_complete else min(settled, bound)
            except SpeccError as error:  # as with more stages than layers, or a collective that the chip lacks
                self.failure = self.failure or error
        return min([settled, *(bound for bound, _, _ in queue)])

    @property
    def _is_annotated(self) -> bool:
        return bool(self.constraints.pins or self.constraints.node_constraints or self.constraints.stages)

    def _meshes(self, group: Callable[[int, int], Iterator[Mesh]]) -> list[Mesh]:
        """A strategy refers to the devices of one stage, so annotations settle the number of stages."""
        if self.given.sizes:
            return [self.given]
        is_settled = self._is_annotated or Collective.SEND not in self.cost_model.resharder.collectives
        counts = [self.constraints.stage_axis.size] if is_settled else divisors(self.devices)
        return [mesh for count in counts for mesh in group(self.devices, count)]

    def _balances(self, mesh: Mesh) -> list[float]:
        """How much weights count where stages are balanced. For latency, memory is all that stages are good for."""
        return [0.0, 0.5] if self.is_pipelined and STAGE_AXIS in mesh.axes else [1.0]

    def _least(self, mesh: Mesh, weight_bytes: float) -> float:
        if weight_bytes > self.request.memory:
            return math.inf
        if not self.is_timed:
            return weight_bytes
        return self.bounds.seconds(self.devices, _stage_axis(mesh).size, self.is_pipelined)

    def _as_given(self) -> _Lead:
        yield 0
        self._try(self.given, Spec())

    def _preset(self, mesh: Mesh) -> _Lead:
        copies = mesh.axes["dp"].size if "dp" in mesh.axes and not self._is_annotated else 1
        yield self._least(mesh, self.bounds.unbatched_weight_bytes * copies / self.devices)
        self._try(mesh, self._preset_spec(mesh, Presets(*(name in mesh.axes for name in ("dp", "tp", "pp"))), 0.5))

    def _preset_spec(self, mesh: Mesh, presets: Presets, share: float) -> Spec:
        graph, rules, load = self.request.graph, self.request.rules, StageLoad(self.request.hardware, share)
        return preset_spec(graph, rules, mesh, presets, self.user, self.blocks, load)

    def _stages(self, mesh: Mesh, share: float) -> tuple[Spec, Usage]:
        graph, rules, count = self.request.graph, self.request.rules, _stage_axis(mesh).size
        if (count, share) not in self._staged:
            is_open = count > 1 and not self.constraints.stages
            spec = self._preset_spec(mesh, Presets(pp=is_open), share)
            by_pattern = {annotation.pattern: annotation for annotation in spec.nodes}
            chosen = {node: found for node in graph.nodes if (found := by_pattern.get(glob.escape(node.name)))}
            stages = stages_of(graph, rules, chosen | self.constraints.stages)
            same = (found for found in self._staged.values() if found[1].count == count and found[1].stages == stages)
            self._staged[count, share] = next(same, None) or (spec, Usage(self.groups, stages, count))
        return self._staged[count, share]

    def _layouts(self, mesh: Mesh, share: float) -> _Lead:
        request, start = self.request, self.request.hardware.segment_seconds
        yield self._least(mesh, self.bounds.weight_bytes / self.devices)
        if not self.is_complete:
            return
        stages, usage = self._stages(mesh, share)
        if (mesh, usage) in self._seen:
            return
        self._seen.add((mesh, usage))
        axes = [axis for name, axis in mesh.axes.items() if name != STAGE_AXIS and axis.size > 1]
        goal = Goal(self.is_pipelined, request.memory, self.cost - start) if self.is_timed else Goal(False, None)
        problem = Problem(Options(self.groups, axes, self.cost_model), usage, _stage_axis(mesh), goal)
        if problem.slack >= 0:
            unit, start = (problem.program.unit, start) if self.is_timed else (problem.memory.unit, 0)
            yield from self._solutions(problem, mesh, stages, start, unit)

    def _solutions(self, problem: Problem, mesh: Mesh, stages: Spec, start: float, unit: float) -> _Lead:
        """A plan's cost is `start` plus so many of `unit` as the program's objective."""
        most = math.inf if self.is_timed else self.request.memory
        for _ in range(_MOST_REPAIRS):
            for solution in problem.program.solve(self.deadline, lambda: (min(self.cost, most) - start) / unit):
                if self.is_complete or solution.columns is None:  # or else there is no time to come back to it
                    yield start + solution.bound * unit
            if solution.columns is None:
                return
            spec = annotations(problem.decision(solution), self.groups, mesh)
            spec.nodes.extend(stages.nodes)
            if (excess := self._try(mesh, spec) - self.request.memory) <= 0:
                return
            # The program misses some copies that outlive their first reader.
            problem.memory.tighten(solution, excess)

    def _try(self, mesh: Mesh, added: Spec) -> float:
        """Plans and prices a spec with the real planner, and keeps it if it is the best. Returns its memory."""
        request = self.request
        added.mesh.extend(MeshAxis(name=name, size=size) for name, size in mesh.sizes)
        for written in (added.tensors, added.nodes):
            for annotation in written:
                annotation.place = PLACE
        spec = merge([added, request.spec])
        plan = plan_for(request.graph, request.rules, spec, self.cost_model.resharder.collectives, self.blocks)
        price = PlanCost(plan, self.cost_model)
        memory, cost = float(price.memory.max()), self._cost(price)
        if memory <= request.memory and cost < self.cost * (1 - TOLERANCE):
            self.best, self.cost = price, cost
        return memory


def _stage_axis(mesh: Mesh) -> Axis:
    return mesh.axes.get(STAGE_AXIS, Axis(mesh.devices, 1))
