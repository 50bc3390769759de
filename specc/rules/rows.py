"""Proving that the rows of a batch are computed independently, so that it can be padded or run in parts."""

from collections.abc import Callable, Mapping

from specc.ir.batch import batch_dimensions, batch_of, depends_on
from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import EXPERTS, SPECC
from specc.layout.cut import Cut
from specc.layout.layout import Layout
from specc.layout.mesh import Axis
from specc.layout.size import Size, is_integral, quotient
from specc.rules import Rules, rule_of
from specc.rules.rule import Kind, Rule

_TAKE_A_SHAPE = ("AffineGrid", "ConstantOfShape", "Expand", "Reshape", "Resize", "Slice")
_PARTS = 2**31 - 1  # a prime, so that the cut can fall on no factor that is a number
_BY_ROWS = Cut(1, _PARTS, (Axis(1, _PARTS),))


def independent_batch(graph: Graph, rules: Rules) -> str:
    """The batch's symbol, if running the model on some of its rows gives just those rows of every output.

    That is so if a cut of the batch reaches the outputs with no communication, and no node needs to know which rows it
    has or how many there are.
    """
    if isinstance(batch := batch_of(graph), int):
        return ""
    layouts = {value: by_rows(value, dim, batch) for value, dim in batch_dimensions(graph)}
    if not all(_has_rows(value, layouts.get(value), batch) for value in graph.inputs):
        return ""
    if not all(_passes(node, rules[node], batch, layouts) for node in graph.nodes):
        return ""
    for value in graph.outputs:
        placed = list(layouts[value].placed()) if value in layouts else []
        if counts_rows(value, batch) or any(value.dims[dim] != batch or cut != _BY_ROWS for dim, cut in placed):
            return ""
    return str(batch)


def by_rows(value: Value, dim: int, batch: Size) -> Layout:
    """Returns the layout in which that dimension of the value is cut between the rows of the batch."""
    cut = Cut(1, batch, (Axis(1, batch),)) if isinstance(batch, int) else _BY_ROWS
    return Layout.of(value.rank, [(dim, cut)])


def _has_rows(value: Value, layout: Layout | None, batch: Size) -> bool:
    """Whether the cut is on a factor that is the batch, and the value has the batch nowhere else."""
    lengths = list(value.dims)
    for dim, cut in layout.placed() if layout else ():
        rest = quotient(lengths[dim], cut.outer * batch)
        if rest is None or not is_integral(rest):
            return False
        lengths[dim] = rest * cut.outer
    return not any(depends_on(length, batch) for length in lengths)


def counts_rows(value: Value, batch: Size) -> bool:
    """Whether the value's elements depend on the number of rows."""
    return value.known is not None and value.constant is None and any(depends_on(n, batch) for n in value.known.flat)


def _passes(node: Node, rule: Rule, batch: Size, layouts: dict[Value, Layout]) -> bool:
    is_drawing = node.is_random and (node.op != "Dropout" or rule.localise or rule.is_fallback)
    return not is_drawing and keeps_rows_apart(node, rule, batch, layouts)  # a generator goes on from part to part


def keeps_rows_apart(node: Node, rule: Rule, batch: Size, layouts: dict[Value, Layout]) -> bool:
    """Tells whether the node computes each row by itself, and adds the layouts of the results that have rows."""
    if (assignment := split_by_rows(node, rule, batch, layouts)) is None:
        return False
    split = [rule.loops[loop] for loop, _ in assignment.placed()]
    if any(loop.kind is not Kind.FREE for loop in split) or rule.is_shared(assignment):
        return False
    for value, tensor in zip(node.writes, rule.results, strict=True):
        if value and tensor and not (made := rule.layout(tensor, assignment)).is_replicated:
            layouts[value] = made
        if value and not (_has_rows(value, layouts.get(value), batch) and (value in layouts or not split)):
            return False
    return not split or node.op == EXPERTS or all(_body_passes(body, batch, layouts) for body in node.subgraphs)


def split_by_rows(node: Node, rule: Rule, batch: Size, layouts: Mapping[Value, Layout]) -> Layout | None:
    """Returns the assignment under which the node reads its operands as they are cut, if there is one."""
    assignment = _assignment(node, rule, batch, layouts)
    split = list(assignment.placed())
    if len(split) > 1 or (node.domain == SPECC and node.op != EXPERTS):
        return None
    for value, tensor in zip(node.reads, rule.operands, strict=True):
        if value is None or (isinstance(batch, int) and value not in layouts):  # a fixed batch is folded into constants
            continue
        needed = rule.layout(tensor, assignment) if tensor else Layout.replicated(value.rank)
        if needed != layouts.get(value, Layout.replicated(value.rank)):
            return None
        # The number of rows may only go into a target shape.
        if counts_rows(value, batch) and (tensor or node.op not in _TAKE_A_SHAPE or not split):
            return None
    return assignment


def _body_passes(body: Graph, batch: Size, layouts: dict[Value, Layout]) -> bool:
    for value in (value for value in body.inputs if batch in value.dims):
        layouts[value] = by_rows(value, value.dims.index(batch), batch)
    working = (node for node in body if not all(value.is_fixed for value in node.results))
    return not any(counts_rows(value, batch) for value in body.outputs) and all(
        _passes(node, rule_of(node), batch, layouts) for node in working
    )


def _assignment(node: Node, rule: Rule, batch: Size, layouts: Mapping[Value, Layout]) -> Layout:
    """The operands' cut, if the node takes it. A node that makes rows out of nothing, as Expand does, starts one."""
    offers = [
        rule.lift(tensor, layouts[value])
        for value, tensor in zip(node.reads, rule.operands, strict=True)
        if tensor and value and value in layouts
    ]
    own = [(loop, _BY_ROWS) for loop, size in enumerate(rule.sizes) if depends_on(size, batch)]
    return rule.extended(rule.unsplit, offers[0] if offers else Layout.of(len(rule.loops), own[:1]))


def pools_over(rule: Rule, is_along: Callable[[Size], bool]) -> bool:
    """Tells whether the node reduces, or takes statistics, over a loop whose length `is_along` accepts."""
    loops = [index for index, loop in enumerate(rule.loops) if is_along(loop.size)]
    is_reduced = not rule.moves and any(rule.loops[index].kind is Kind.REDUCED for index in loops)
    return is_reduced or any(index not in exchange.tensor.loops for exchange in rule.exchanges for index in loops)
