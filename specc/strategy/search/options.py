"""What each group can do on one mesh. A leader's options are numbered, and its followers have one for each."""

from collections.abc import Mapping, Sequence

from specc.layout.layout import Layout
from specc.layout.mesh import Axis
from specc.plan.candidates import assignments
from specc.plan.cost import CostModel
from specc.rules.rule import splittable_kinds
from specc.strategy.search.groups import GroupSlot, NodeGroup, NodeGroups


class Options:
    """The splits that each group may choose from on one mesh, with the layouts that follow from them."""

    def __init__(self, groups: NodeGroups, axes: Sequence[Axis], cost_model: CostModel) -> None:
        self.groups, self.axes, self.cost_model = groups, axes, cost_model
        self._kinds = splittable_kinds(cost_model.resharder.collectives)
        self.assignments: dict[NodeGroup, list[Layout]] = {}
        for group in groups.all:
            self.assignments[group] = self._following(group) if group.followed else self._leading(group)

    def _leading(self, group: NodeGroup) -> list[Layout]:
        rule = group.rule
        loops = {index for index, loop in enumerate(rule.loops) if loop.kind in self._kinds} - rule.only_if_annotated
        factors = [factor for factor in self.groups.factors[group] if factor.loop in loops]
        found = assignments(rule, self.axes, factors)
        if constraint := self.groups.constraints.node_constraints.get(group.node):
            grown = (rule.extended(constraint.assignment, offer, closed=constraint.closed) for offer in found)
            return list(dict.fromkeys(grown))
        return found

    def _following(self, group: NodeGroup) -> list[Layout]:
        assert group.followed
        rule, layouts = group.rule, self.layouts(group.followed)
        return [rule.taking(rule.unsplit, group.slot, layout.resolved, self._kinds) for layout in layouts]

    def layouts(self, port: GroupSlot) -> list[Layout]:
        """As the nodes read that operand, or make that result, under each option."""
        (group, slot), rule = port, port.group.rule
        value, own = (group.node.reads + group.node.writes)[slot], self.assignments[group]
        assert value
        if (tensor := (rule.operands + rule.results)[slot]) is None:
            return [Layout.replicated(value.rank)] * len(own)
        if slot < len(rule.operands) or not rule.reduction:
            return [rule.layout(tensor, assignment) for assignment in own]
        return [rule.layout(tensor, each).pending(rule.reduction, rule.reduced_axes(each)) for each in own]

    def keep(self, kept: Mapping[NodeGroup, Sequence[int]]) -> None:
        """Drops all but these options of each leader."""
        for group, own in self.assignments.items():
            self.assignments[group] = [own[index] for index in kept[group.leader]]
