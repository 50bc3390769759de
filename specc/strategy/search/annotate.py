"""Writing the search's decision as annotations."""

import glob

from specc.layout.mesh import Mesh
from specc.plan.candidates import whole_loops
from specc.plan.constraints.strategy import data_operands
from specc.schemas.spec_pb2 import Layouts, Spec
from specc.spec.match.layouts import write_layout
from specc.strategy.search.groups import NodeGroup, NodeGroups
from specc.strategy.search.problem import Decision


def annotations(decision: Decision, groups: NodeGroups, mesh: Mesh) -> Spec:
    """The operands' layouts of every node that could be split, so that nothing is left to propagation."""
    spec = Spec()
    for value, layout in decision.stored.items():
        spec.tensors.add(pattern=glob.escape(value.name), layout=write_layout(layout, value.dims, mesh))
    written: dict[NodeGroup, Layouts] = {}
    for node in groups.graph.nodes:
        if (group := groups.of[node]) not in written:
            rule, assignment = group.rule, decision.assignments[node]
            operands = data_operands(group.node, rule) if whole_loops(rule) else []
            layouts = (write_layout(rule.layout(tensor, assignment), value.dims, mesh) for value, tensor in operands)
            written[group] = Layouts(layouts=layouts)
        if written[group].layouts and node not in groups.constraints.node_constraints:
            spec.nodes.add(pattern=glob.escape(node.name), inputs=written[group])
    return spec
