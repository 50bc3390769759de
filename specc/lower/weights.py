"""Where each slice of each weight is stored. Ranks that hold the same slices share a file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import TensorProto

from specc.ir.graph import Value
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, group, position, unordered
from specc.layout.size import evaluate
from specc.plan.plan import Plan
from specc.source.constant import Constant, stored_bytes

_ALIGNMENT = 64


class WeightSlot(NamedTuple):
    """A weight in one layout. Its slices stand at the same offset in each file of their group."""

    constant: Constant
    layout: Layout
    offset: int


@dataclass(eq=False)
class WeightGroup:
    """The weights that the same stages hold, split over the same axes: one file for each position along those."""

    number: int
    axes: Axes
    slots: list[WeightSlot] = field(default_factory=list)
    end: int = 0

    def file(self, rank: int) -> str:
        return f"weights{self.number}-{position(self.axes, rank)}.bin"

    def holders(self) -> tuple[int, ...]:
        """A rank for each file."""
        return group(self.axes, 0)


def is_external(value: Value) -> bool:
    """Small constants and lists of settings stay inside the graph, where shape inference can read them."""
    is_weight = value.constant is not None and value.known is None and not any(use.is_list for use in value.uses())
    return is_weight and value.dtype != TensorProto.STRING and 0 not in value.dims


class WeightGroups:
    """Gives each slice of a weight its group and its offset there."""

    def __init__(self, plan: Plan) -> None:
        stages: dict[tuple[Value, Layout], set[int]] = {}
        for value, layout, stage in plan.holdings():
            if is_external(value):
                stages.setdefault((value, layout), set()).add(stage)
        self._stages = stages
        self._groups: dict[tuple[frozenset[int], Axes], WeightGroup] = {}
        self._places: dict[tuple[Value, Layout], tuple[WeightGroup, int]] = {}

    def __iter__(self) -> Iterator[WeightGroup]:
        return iter(self._groups.values())

    def place(self, value: Value, layout: Layout) -> tuple[WeightGroup, int]:
        """The group and offset of a weight, which is stored only if some rank asks."""
        if (value, layout) not in self._places:
            assert value.constant is not None
            key = frozenset(self._stages[value, layout]), unordered(layout.axes)
            weight_group = self._groups.setdefault(key, WeightGroup(len(self._groups), key[1]))
            offset = -(-weight_group.end // _ALIGNMENT) * _ALIGNMENT
            weight_group.slots.append(WeightSlot(value.constant, layout, offset))
            shape = value.constant.packed_shape([evaluate(length) for length in layout.local_shape(value.dims)])
            weight_group.end = offset + stored_bytes(value.dtype, math.prod(shape))
            self._places[value, layout] = weight_group, offset
        return self._places[value, layout]
