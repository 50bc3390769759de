"""The changes that verification makes to the source model and to the ranks alike, before it compares them.

`accuracy_level` is dropped: it only permits a kernel to round activations to 8 bits, which magnifies a difference in
their last bit. And a branch that no sample takes is forced.
"""

import copy
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace

import onnx

from specc.runtime.schedule import Program, Schedule, ScheduleStep, Segment
from specc.source.model import Source
from specc.source.walk import all_nodes, every_node
from specc.verification.branches import Conditions, force_branches


@dataclass(frozen=True)
class Edit:
    """The changes for one trial. `forced` collects the Ifs that were found in the ranks' segments."""

    conditions: Conditions = field(default_factory=dict)
    forced: set[str] = field(default_factory=set)

    def source(self, source: Source) -> Source:
        if not self.conditions and not any(_accuracy_levels(source.proto)):
            return source
        self._apply(model := copy.deepcopy(source.proto))
        return replace(source, proto=model)

    def program(self, program: Program) -> Program:
        def schedule(rank: int, neighbours: Set[int]) -> Schedule:
            original = program.schedule(rank, neighbours)
            return replace(original, steps=tuple(map(self._step, original.steps)))

        return replace(program, schedule=schedule)

    def _step(self, step: ScheduleStep) -> ScheduleStep:
        if not isinstance(step, Segment):
            return step
        model = step.proto()
        rounds, forced = any(_accuracy_levels(model)), self._apply(model)
        self.forced.update(forced)
        return replace(step, model=model) if rounds or forced else step

    def _apply(self, model: onnx.ModelProto) -> set[str]:
        for attribute in _accuracy_levels(model):
            attribute.i = 0
        return force_branches(model.graph, self.conditions) if self.conditions else set()


def _accuracy_levels(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    attributes = (attribute for node in all_nodes(every_node(model)) for attribute in node.attribute)
    return (attribute for attribute in attributes if attribute.name == "accuracy_level" and attribute.i)
