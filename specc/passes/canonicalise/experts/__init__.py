"""Rewriting a mixture of experts as one `Experts` node, so that a layout can deal whole experts out.

The node's body is one expert: it takes a total and gives that total with the expert's work added. The first operand
is the total to start from, which is zeros. The last `stacks` operands have a row for each expert, and the body gets
that row. The first `rows` operands have a row for each token, and tokens do not meet.
"""

from specc.ir.graph import Graph
from specc.passes.canonicalise.experts.looped import stack_looped
from specc.passes.canonicalise.experts.picked import group_picked


def stack_experts(graph: Graph) -> bool:
    return graph.deals_experts and stack_looped(graph) | group_picked(graph)
