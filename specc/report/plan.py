"""A plan as `check` and `compile` report it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from typing import Any

from specc.cost.lengths import free_dims
from specc.errors import printable
from specc.ir.collectives import Collective
from specc.ir.graph import Node, Value
from specc.ir.names import fold_repeats
from specc.layout.layout import Layout
from specc.layout.mesh import count_of
from specc.plan.constraints.device_matrix import device_matrix, tensor_map
from specc.plan.constraints.strategy import Subject, subjects
from specc.plan.cost import price
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Communication
from specc.report.text import assuming_text, bytes_text, seconds_text

_MOST_PORTS = 6

ShapeData = tuple[int | str, ...]
TensorMap = tuple[int | tuple[int, ...], ...]


@dataclass(frozen=True)
class NodePlan:
    """How one node is split, in MindSpore's terms and in specc's notation. Slice shapes are the largest rank's."""

    name: str
    op: str
    strategy: tuple[tuple[int, ...], ...]
    device_matrix: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...]
    slice_shapes: tuple[ShapeData, ...]
    layouts: tuple[str, ...]
    out_strategy: tuple[tuple[int, ...], ...]
    out_tensor_maps: tuple[TensorMap, ...]
    out_slice_shapes: tuple[ShapeData, ...]
    out_layouts: tuple[str, ...]
    stages: tuple[int, ...]


@dataclass(frozen=True)
class CollectiveRow:
    op: str
    tensor: str
    node: str  # that needs it; empty where an annotation or an output does
    axes: str
    group_size: int
    source: str
    target: str
    bytes: int  # that the busiest rank receives
    joins: bool  # it is small, and travels in the same AllReduce as the one before


@dataclass(frozen=True)
class Prediction:
    """What the cost model expects of one call."""

    hardware: str
    latency_seconds: float
    period_seconds: float  # between the calls that a full pipeline finishes
    memory_bytes: int  # on the fullest rank: weights, and the most activations that are live at once


class PlanReport:
    """What specc decided. Byte counts take each free dimension to be 64, unless `traffic` is told otherwise."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def requires(self) -> dict[str, int]:
        """What each split symbolic dimension must be a multiple of."""
        return dict(self._plan.requires)

    @cached_property
    def nodes(self) -> dict[str, NodePlan]:
        return {node.name: node_plan(self._plan, node) for node in self._plan.graph.nodes}

    @cached_property
    def collectives(self) -> list[CollectiveRow]:
        return [collective(self._plan, each) for each in self._plan.communications]

    def traffic(self, dim: Mapping[str, int] | None = None) -> int:
        """The bytes that the busiest rank receives, for these lengths of the symbolic dimensions."""
        return self._plan.traffic(dim)

    @cached_property
    def predicted(self) -> Prediction:
        cost = price(self._plan)
        return Prediction(self._plan.hardware.name, cost.latency, cost.period, math.ceil(cost.memory.max()))

    @property
    def gap(self) -> float | None:
        """After `auto`, the share of the cost that the search might still have saved: 0 if it ran to the end."""
        return self._plan.gap

    def as_dict(self) -> dict[str, Any]:
        plan = self._plan
        return {
            "devices": plan.mesh.devices,
            "mesh": dict(plan.mesh.sizes),
            "requires": [{"dim": name, "multiple_of": multiple} for name, multiple in plan.requires.items()],
            "assumed": dict(plan.assumed),
            "traffic": self.traffic(),
            "weight_bytes": [round(size) for size in plan.weight_bytes()],
            "predicted": asdict(self.predicted),
            "gap": self.gap,
            "inputs": self._ports(plan.inputs),
            "outputs": self._ports({held.value: held.layout for held in plan.outputs}),
            "collectives": [asdict(each) for each in self.collectives],
            "nodes": [asdict(node) for node in self.nodes.values()],
        }

    def __str__(self) -> str:
        plan, shardings = self._plan, self._plan.shardings.assignments.values()
        counts = Counter(
            each.step.op.replace(Collective.RECV, Collective.SEND) for each in plan.communications if not each.joins
        )
        whole, assumed = sum(value.nbytes for value in plan.graph.weights()), free_dims(plan.graph)
        rows = [
            ("mesh", str(plan.mesh)),
            ("nodes", f"{sum(not split.is_replicated for split in shardings)} of {len(shardings)} split"),
            ("weights", f"{bytes_text(plan.weight_bytes().max())} on the fullest rank, of {bytes_text(whole)}"),
            ("collectives", ", ".join(f"{count} {op}" for op, count in counts.most_common()) or "none"),
            ("traffic", f"{bytes_text(self.traffic())} to the busiest rank" + assuming_text(assumed if counts else ())),
            ("predicted", self._prediction_text() + assuming_text(() if counts else assumed)),
            *([] if self.gap is None else [("search", _gap_text(self.gap))]),
            *(("requires", f"{name} to be a multiple of {multiple}") for name, multiple in plan.requires.items()),
            *(("input", text) for text in _folded(self._ports(plan.inputs))),
            *(("output", text) for text in _folded(self._ports({held.value: held.layout for held in plan.outputs}))),
        ]
        return "\n".join(f"{label:<12} {printable(text)}" for label, text in rows)

    def _prediction_text(self) -> str:
        hardware, latency, period, memory = astuple(self.predicted)
        pipelined = f" ({seconds_text(period)} when pipelined)" if self._plan.stage_axis.size > 1 else ""
        return f"{seconds_text(latency)} a call{pipelined} and {bytes_text(memory)} a rank on {hardware}"

    def _ports(self, layouts: Mapping[Value, Layout]) -> dict[str, str]:
        return {value.name: layout.text(value.dims, self._plan.mesh) for value, layout in layouts.items()}


def node_plan(plan: Plan, node: Node) -> NodePlan:
    rule, assignment = plan.shardings.rules[node], plan.shardings.assignments[node]
    stages = plan.stage_axis
    matrix = device_matrix(rule, assignment, stages.stride if stages.span == plan.mesh.devices else plan.mesh.devices)
    operands = [(subject, rule.layout(subject.tensor, assignment)) for subject in subjects(node, rule)]
    results = [(value, plan.shardings.pinned(value) or plan.shardings.made(value)) for value in node.results]

    def described(tensors: Sequence[tuple[Subject | Value, Layout]]) -> tuple[Any, ...]:
        shaped = [(of.tensor.shape if isinstance(of, Subject) else of.dims, layout) for of, layout in tensors]
        return (
            tuple(layout.pieces for _, layout in shaped),
            tuple(tensor_map(layout, matrix) for _, layout in shaped),
            tuple(
                tuple(n if isinstance(n, int) else str(n) for n in layout.local_shape(shape))
                for shape, layout in shaped
            ),
            tuple(layout.text(shape, plan.mesh) for shape, layout in shaped),
        )

    strategy, *rest = described(operands)
    sizes = tuple(axis.size for axis in matrix)
    return NodePlan(node.name, node.op, strategy, sizes, *rest, *described(results), plan.stages[node])  # type: ignore[call-arg]


def collective(plan: Plan, each: Communication) -> CollectiveRow:
    step = each.step
    axes = (plan.stage_axis,) if step.op == Collective.RECV else step.axes
    return CollectiveRow(
        op=step.op.replace(Collective.RECV, Collective.SEND),
        tensor=each.value.name,
        node=each.node.name if each.node else "",
        axes=plan.mesh.label(axes),
        group_size=2 if step.op == Collective.RECV else count_of(axes),
        source=step.source.text(each.shape, plan.mesh),
        target=step.target.text(each.shape, plan.mesh),
        bytes=round(plan.received(each).max()),
        joins=each.joins,
    )


def _gap_text(gap: float) -> str:
    return f"gap {gap:.1%}: a cheaper plan may exist" if gap else "gap 0%: none of the plans it considers is cheaper"


def _folded(ports: Mapping[str, str]) -> list[str]:
    lines = [
        f"{pattern if all(ports[name] == ports[names[0]] for name in names) else name} {ports[name]}"
        for pattern, names in fold_repeats(ports).items()
        for name in names
    ]
    lines = list(dict.fromkeys(lines))
    return (
        lines if len(lines) <= _MOST_PORTS else [*lines[: _MOST_PORTS - 1], f"and {len(lines) - _MOST_PORTS + 1} more"]
    )
