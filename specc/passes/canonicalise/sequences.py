"""Removing sequences of known length, which no layout can describe, so that their readers take the tensors."""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value
from specc.layout.size import is_static
from specc.passes.rewrite import Editor, rewrite

_LONGEST = 10_000

_Element = Callable[[], str]  # writes the tensor, if it is wanted


def resolve_sequences(graph: Graph) -> bool:
    return rewrite(graph, _without_sequence, ops={"ConcatFromSequence", "SequenceAt", "SequenceLength"})


def _without_sequence(emit: Editor, node: Node) -> str | None:
    if node.domain:
        return None
    try:
        elements = _elements(emit, node.input())
        if node.op == "SequenceLength":
            return emit.scalar(len(elements))
        if node.op == "SequenceAt":
            return elements[operator.index(_number(node.parameter("position")))]()
    except (UnsupportedError, IndexError, TypeError):
        return None
    axis, tensors = node.attrs["axis"], [write() for write in elements]
    tensors = [emit.op("Unsqueeze", it, axes=[axis]) for it in tensors] if node.attrs.get("new_axis") else tensors
    return emit.op("Concat", *tensors, axis=axis) if tensors else None


def _number(known: Any) -> Any:
    return np.asarray(known).item() if np.size(known) == 1 else None


def _elements(emit: Editor, sequence: Value) -> list[_Element]:
    appended: list[Value] = []
    node = sequence.producer()
    while node and (node.op == "Identity" or (node.op == "SequenceInsert" and not node.has_input(2))):
        appended[:0] = node.operands[1:]
        node = node.input().producer()
    if node is None or node.op not in ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        raise UnsupportedError
    if node.op == "SplitToSequence":
        return [*_pieces(emit, node), *(partial(str, value.name) for value in appended)]
    return [partial(str, value.name) for value in (*node.operands, *appended)]


def _pieces(emit: Editor, node: Node) -> list[_Element]:
    whole, axis, split = node.input(), node.axis(), node.parameter("split")
    length, given = whole.dims[axis], 1 if split is None else split
    if not isinstance(length, int) or not is_static(np.ravel(np.array(given, object))) or np.min(given) < 1:
        raise UnsupportedError
    if length > _LONGEST * np.max(given):
        raise UnsupportedError
    ends = [0, *itertools.accumulate(given)] if isinstance(given, list) else [*range(0, length, given), length]
    if ends[-1] != length:
        raise UnsupportedError
    if split is None and not node.attrs.get("keepdims", 1):
        return [lambda index=index: emit.op("Gather", whole.name, emit.scalar(index), axis=axis) for index in ends[:-1]]  # type: ignore[misc]
    slices = itertools.pairwise(ends)
    return [partial(emit.op, "Slice", whole.name, starts=[start], ends=[stop], axes=[axis]) for start, stop in slices]
