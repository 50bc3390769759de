"""The `ai.specc` operators that only the Python front end writes.

Per-rank code stands between `ToLocal` and `FromLocal`. Neither gives its local tensor any loop, so propagation never
reaches the code between them: it looks replicated, and each rank runs it as written, on its own data. An explicit
collective is a `FromLocal` and a `ToLocal` in two layouts, which the planner then has to connect.
"""

from typing import Any

from specc.errors import SpeccError
from specc.ir.graph import Node
from specc.ir.schema import SPECC
from specc.layout.cut import Cut
from specc.layout.layout import Layout
from specc.layout.mesh import Axis, count_of
from specc.rules.registry import rule_for
from specc.rules.rule import Indexing, Kind, Loop, Rule
from specc.source.model import Source
from specc.source.walk import all_nodes, every_node


def boundary_attributes(layout: Layout) -> dict[str, Any]:
    """Four numbers for each cut, which must be even. Partial axes stand as cuts of one more dimension."""
    cuts = [number for dim, cut in layout.placed() for number in (dim, cut.outer, *cut.axes[0])]
    for index, axis in enumerate(layout.partial):
        cuts += [len(layout.dims), count_of(layout.partial[:index]), *axis]
    return {"cuts": cuts, "reduction": layout.reduction}


def boundary_layout(node: Node, rank: int) -> Layout:
    """With the partial axes as its last dimension."""
    numbers = node.attrs["cuts"]
    cuts = [numbers[start : start + 4] for start in range(0, len(numbers), 4)]
    return Layout.of(rank + 1, ((dim, Cut(outer, n, (Axis(stride, n),))) for dim, outer, stride, n in cuts))


@rule_for("ToLocal FromLocal", SPECC)
def boundary(node: Node) -> Rule:
    shape = (node.input() if node.op == "ToLocal" else node.output()).dims
    fixed = boundary_layout(node, len(shape))
    whole = Indexing(shape, tuple((dim,) for dim in range(len(shape))))
    loops = [Loop(f"d{dim}", length, Kind.FREE) for dim, length in enumerate(shape)]
    return Rule(
        loops=(*loops, Loop("members", fixed.pieces[-1], Kind.REDUCED)),
        operands=(whole if node.op == "ToLocal" else None,),
        results=(None if node.op == "ToLocal" else whole,),
        matrix=tuple(range(len(shape) + 1)),
        reduction=node.attrs["reduction"],
        localise=lambda local: local.input(),
        fixed=fixed,
    )


@rule_for("HostCall", SPECC)
def host_call(node: Node) -> Rule:
    return Rule((), (None,) * len(node.reads), (None,) * len(node.writes))


def refuse_untraced(source: Source) -> None:
    """A stored model with such nodes is some rank's graph, whose groups mean nothing to the planner."""
    nodes = every_node(source.proto)
    for node in () if source.is_traced else all_nodes(nodes):
        if node.domain == SPECC:
            raise SpeccError(
                f"the model has a node {SPECC}.{node.op_type}, so it is a rank's graph and is sharded already",
                "compile the source model, or write explicit collectives with specc.per_rank",
                place=source.place,
            )
