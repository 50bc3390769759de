"""MindSpore's strategies: checking one against a rule, and the assignment that it stands for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from specc.errors import SpeccError
from specc.ir.graph import Node, Value
from specc.layout.cut import blocks
from specc.layout.layout import Layout
from specc.layout.mesh import Axes, row_major
from specc.layout.size import Shape, can_divide, shape_text
from specc.rules.rule import Indexing, Kind, Rule

Strategy = Sequence[Sequence[int]]


class Subject(NamedTuple):
    """The operand or result that one tuple of a strategy describes."""

    value: Value
    tensor: Indexing

    def __repr__(self) -> str:
        return f"{self.value.name} {shape_text(self.tensor.shape)}"


def strategy_text(strategy: Strategy) -> str:
    def text(items: Sequence[object]) -> str:
        return f"({','.join(map(str, items))}{',' * (len(items) == 1)})"

    return text([text(pieces) for pieces in strategy])


def subjects(node: Node, rule: Rule) -> list[Subject]:
    if rule.strategy_on_result and rule.results[0]:
        return [Subject(node.output(), rule.results[0]), *(Subject(v, Indexing((), ())) for v in node.operands[1:])]
    return data_operands(node, rule)


def data_operands(node: Node, rule: Rule) -> list[Subject]:
    """Under a fallback rule that is every operand, with nothing that can be cut."""
    if rule.is_fallback:
        return [Subject(value, Indexing(value.dims, ((),) * value.rank)) for value in node.inputs if value]
    return [Subject(value, tensor) for value, tensor in zip(node.reads, rule.operands, strict=True) if value and tensor]


def check_pieces(strategy: Strategy, shapes: Sequence[tuple[object, Shape]], what: str = "data operand") -> None:
    """The checks that need no rule. Each shape comes with how to name its tensor."""
    if len(strategy) != len(shapes):
        listed = ", ".join(str(name) for name, _ in shapes)
        raise SpeccError(f"it has {len(strategy)} tuples, but needs one for each {what}: {listed}")
    for pieces, (name, shape) in zip(strategy, shapes, strict=True):
        if len(pieces) != len(shape):
            raise SpeccError(f"{name} has {len(shape)} dimensions, but its tuple has {len(pieces)} entries")
        for dim, (count, length) in enumerate(zip(pieces, shape, strict=True)):
            if count < 1:
                raise SpeccError(f"dimension {dim} of {name} is cut in {count}", "each entry must be at least 1")
            if not can_divide(count, length):
                fits = [n for n in range(1, 65) if can_divide(n, length)]
                fix = (
                    "a dimension of 1, broadcast or not, stays whole"
                    if length == 1
                    else f"it can be cut in {_either(fits)}"
                )
                raise SpeccError(f"dimension {dim} of {name} cannot be cut evenly in {count}", fix)


def device_axes(matrix: Sequence[int], devices: int) -> Axes:
    """The axes of a device matrix. Ranks that repeat a calculation are neighbours: their axis goes last."""
    if devices % math.prod(matrix):
        raise SpeccError(
            f"its device matrix {tuple(matrix)} needs {math.prod(matrix)} devices, which does not divide {devices}",
            f"make the product of the cuts {_either([n for n in range(1, devices + 1) if devices % n == 0])}",
        )
    return row_major([*matrix, devices // math.prod(matrix)])[:-1]


def gathers_weight(strategy: Strategy, node: Node, devices: int) -> bool:
    """MindSpore's one exception to cutting alike: with the rows of both on all devices, the second is gathered."""
    is_plain = node.op == "MatMul" or (node.op == "Gemm" and not any(map(node.attrs.get, ("transA", "transB"))))
    return is_plain and devices > 1 and list(map(list, strategy[:2])) == [[devices, 1]] * 2


def assignment_of(strategy: Strategy, node: Node, rule: Rule, devices: int) -> Layout:
    described = subjects(node, rule)
    check_pieces(strategy, [(subject, subject.tensor.shape) for subject in described])
    counts: dict[int, tuple[int, str]] = {}
    for pieces, subject in zip(strategy, described, strict=True):
        for dim, (count, loops) in enumerate(zip(pieces, subject.tensor.dims, strict=True)):
            here, loop = f"dimension {dim} of {subject}", _leading(rule, loops)
            if count > 1 and (loop is None or rule.loops[loop].kind is Kind.WHOLE):
                raise SpeccError(f"{here} is cut in {count}", why_whole(node, rule))
            if loop is not None and (earlier := counts.setdefault(loop, (count, here)))[0] != count:
                raise SpeccError(
                    f"{earlier[1]} is cut in {earlier[0]}, but {here} is cut in {count}",
                    f"{_why_alike(node, rule, loop)}; try {strategy_text(_agreeing(strategy, described, rule))}",
                )

    order = [*rule.matrix, *(loop for loop in counts if loop not in rule.matrix)]
    axes = device_axes([counts.get(loop, (1,))[0] for loop in order], devices)
    assignment = rule.unsplit
    for loop, axis in zip(order, axes, strict=True):
        if axis.size > 1:
            cuts = blocks(rule.loops[loop].size, [axis])
            grown = rule.with_cut(assignment, (loop, cuts[0]))
            if grown is None or not cuts[0].is_even:
                raise SpeccError(
                    f"{counts[loop][1]} is cut in {axis.size}, but {node.op} cannot work on those pieces",
                    f"its rule is {rule}, and {rule.loops[loop].name} has length {rule.loops[loop].size}",
                )
            assignment = grown
    return assignment


def result_layouts(out_strategy: Strategy, node: Node, rule: Rule, assignment: Layout) -> list[Layout]:
    """Each result is cut as the strategy leaves it, or further on one dimension by all the reduced axes."""
    check_pieces(out_strategy, [(value, value.dims) for value in node.results], "result")
    reduced, layouts = rule.reduced_axes(assignment), []
    tensors = [tensor for value, tensor in zip(node.writes, rule.results, strict=True) if value]
    for pieces, value, tensor in zip(out_strategy, node.results, tensors, strict=True):
        natural = rule.layout(tensor, assignment) if tensor else Layout.replicated(value.rank)
        options = {natural.pieces: natural}
        for dim, cuts in enumerate(natural.dims):
            scattered = blocks(value.dims[dim], [*(axis for cut in cuts for axis in cut.axes), *reduced])
            layout = Layout((*natural.dims[:dim], scattered, *natural.dims[dim + 1 :]))
            options.setdefault(layout.pieces, layout)
        if tuple(pieces) not in options:
            listed = _either([strategy_text([option]) for option in options])
            raise SpeccError(f"the strategy can leave {value!r} only as {listed}", "for another layout, use `outputs`")
        layouts.append(options[tuple(pieces)])
    return layouts


def why_whole(node: Node, rule: Rule) -> str:
    if rule.is_fallback:
        return f"specc has no rule for splitting this {node.op}, so it runs replicated"
    return f"{node.op} needs that dimension whole; its rule is {rule}"


def _leading(rule: Rule, loops: Sequence[int]) -> int | None:
    """The loop that contiguous blocks of a dimension fall on."""
    return next((loop for loop in loops if rule.loops[loop].size != 1), None)


def _why_alike(node: Node, rule: Rule, loop: int) -> str:
    if rule.loops[loop].kind is Kind.REDUCED:
        return f"{node.op} contracts these dimensions, so they must be cut alike"
    return f"operands of {node.op} must be cut alike wherever neither is broadcast"


def _agreeing(strategy: Strategy, described: Sequence[Subject], rule: Rule) -> Strategy:
    """The strategy with each loop cut as where it first appears."""
    counts: dict[int | None, int] = {None: 1}
    return [
        [
            counts.setdefault(_leading(rule, loops), count)
            for count, loops in zip(pieces, subject.tensor.dims, strict=True)
        ]
        for pieces, subject in zip(strategy, described, strict=True)
    ]


def _either(options: Sequence[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last
