"""Concat, Split and Slice. Their axis is viewed as whole chunks of a common length, which may be split within."""

import math
from collections.abc import Sequence

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.ir.infer.shapes import clamped, windows
from specc.layout.size import Size, divide, evaluate, is_static
from specc.rules.equation import leading
from specc.rules.local import Local
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule, Window


def _chunk(lengths: Sequence[Size]) -> int:
    return math.gcd(*lengths) if is_static(lengths) else 0  # type: ignore[arg-type]


def _in_chunks(length: Size, chunk: int, axis: int) -> str:
    return f"{divide(length, chunk)}*d{axis}" if chunk else "_"


@rule_for("Concat Split")
def concat_or_split(node: Node) -> Rule:
    axis, rank = node.axis(), node.input().rank
    parts, joined = (node.operands, node.output()) if node.op == "Concat" else (node.results, node.input())
    if any(value.sizes is None for value in (*parts, joined)) or None in node.writes:
        raise UnsupportedError
    lengths = [value.dims[axis] for value in parts]
    chunk = _chunk(lengths)
    whole, *pieces = (dims(rank, {axis: _in_chunks(value.dims[axis], chunk, axis)}) for value in (joined, *parts))
    if node.op == "Concat":
        return loops(node, f"{', '.join(pieces)} -> {whole}", linear=(tuple(range(len(parts))),))

    def localise(local: Local) -> Sequence[str]:
        if not chunk or not local.is_split(f"d{axis}"):
            return local.again()
        return local.again(split=[local.result_shape(index)[axis] for index in range(len(parts))], num_outputs=None)

    return loops(node, f"{whole}, - -> {', '.join(pieces)}", moves=True, localise=localise)


@rule_for("Slice")
def slice_(node: Node) -> Rule:
    """One of several equal or alternating parts moves no data. Any other window takes a halo."""
    source, result = node.input().dims, node.output().dims
    try:
        taken = windows(node)
    except UnsupportedError:
        axes = node.parameter("axes") or range(len(source))
        words = dims(len(source), dict.fromkeys((axis % len(source) for axis in axes), "_"))
        return loops(node, f"{words}, -, -, -, - -> {words}", moves=True)

    narrowed = [axis for axis, window in taken.items() if window.step != 1 or source[axis] != result[axis]]
    parts: dict[int, Size] = {}  # the axes of which one of several equal parts is taken, and which one
    alternating: dict[int, Size] = {}  # the same for parts that take turns
    sliding: dict[str, Window] = {}
    for axis in narrowed:
        if is_static([*taken[axis], source[axis], result[axis]]) and taken[axis].step > 0 and result[axis] != 0:
            start, _, step = clamped(taken[axis], source[axis])
            if step == 1 and _chunk([start, result[axis], source[axis]]) == result[axis]:
                parts[axis] = divide(start, result[axis])
            elif step * result[axis] == source[axis] and evaluate(start) < evaluate(step):
                alternating[axis] = start
            elif result[axis] != 1:
                sliding[f"d{axis}"] = Window(1, step, -evaluate(start))

    def words_of(shape: Sequence[Size]) -> str:
        chunked = {axis: _in_chunks(shape[axis], evaluate(result[axis]) * (axis in parts), axis) for axis in narrowed}
        chunked |= {axis: f"d{axis}*{divide(shape[axis], result[axis])}" for axis in alternating}
        return dims(len(shape), {axis: word for axis, word in chunked.items() if f"d{axis}" not in sliding})

    def localise(local: Local) -> Sequence[str]:
        starts, ends = ({axis: window[end] for axis, window in taken.items()} for end in (0, 1))
        for axis in (axis for axis in narrowed if local.is_split(f"d{axis}")):
            # A halo starts where the window does.
            starts[axis] = alternating.get(axis, parts.get(axis, 0) * local.size(f"d{axis}"))
            ends[axis] = starts[axis] + local.size(f"d{axis}") * taken[axis].step
        # All four lists must have one type, and the source's may be int32.
        rest = {"axes": list(taken), "steps": [window.step for window in taken.values()] if node.opset >= 10 else None}
        return local.again(starts=list(starts.values()), ends=list(ends.values()), **rest)

    equation = f"{words_of(source)}, -, -, -, - -> {words_of(result)}"
    return loops(node, equation, windows=sliding, matrix=leading(len(source)), moves=not sliding, localise=localise)
