"""From a plan to a MindSpore strategy file, which holds only parameters and the operators that use them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from specc.converters.lost_details import LostDetails
from specc.converters.mindspore_file import StoredOperator, StoredParameter, StrategyFile
from specc.converters.mindspore_names import Reader, is_bias, primitive_of, readers_of, scales_a_layer_norm
from specc.errors import SpeccError
from specc.ir.graph import Value
from specc.layout.cut import block_axes
from specc.layout.layout import Layout
from specc.layout.size import evaluate, product
from specc.plan.constraints.strategy import assignment_of, data_operands, subjects
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Compute
from specc.spec.globs import grouped


class _Use(NamedTuple):
    compute: Compute
    reader: Reader
    layout: Layout


def from_plan(plan: Plan, losses: LostDetails) -> StrategyFile:
    if plan.stage_axis.span != plan.mesh.devices:
        raise SpeccError("MindSpore has each pipeline stage on neighbouring ranks", 'put "pp" first in the mesh')
    uses = list(_parameter_uses(plan, losses))
    file = StrategyFile(
        _operators(uses, plan.stage_axis.stride, losses), _parameters(uses, plan.stage_axis.stride, losses)
    )
    pinned = (value.name for value in plan.shardings.pins if not value.constant)
    losses.add("the file has no place for the layouts of inputs and results", *pinned)
    if not file.operators and not file.parameters:
        raise SpeccError("a MindSpore strategy file would hold nothing of this plan", *losses.messages())
    return file


def _parameter_uses(plan: Plan, losses: LostDetails) -> Iterator[_Use]:
    """A stored single number is a constant, not a parameter."""
    proto = plan.graph.source.proto.graph
    names = [
        *(tensor.name for tensor in proto.initializer),
        *(it.output[0] for it in proto.node if it.op_type == "Constant"),
    ]
    stored = filter(None, map(plan.graph.values.get, names))
    readers = {(one.node, one.value): one for value in stored if product(value.dims) != 1 for one in readers_of(value)}
    passing = {one.value.producer() for one in readers.values()}
    for compute in (action for action in plan.actions if isinstance(action, Compute)):
        node, rule = compute.node, compute.rule
        uses = [
            _Use(compute, readers[node, value], rule.layout(tensor, compute.assignment))
            for value, tensor in data_operands(node, rule)
            if (node, value) in readers
        ]
        if not uses and not compute.assignment.is_replicated and node not in passing:
            losses.add("the file has no place for split operators that use no parameter", node.name)
        yield from uses


def _parameters(uses: Iterable[_Use], devices: int, losses: LostDetails) -> dict[str, StoredParameter]:
    parameters: dict[str, StoredParameter] = {}
    for _, reader, layout in uses:
        name = reader.parameter.name
        if (parameter := _parameter(reader.parameter, Layout(tuple(reader.undone(layout.dims))), devices)) is None:
            losses.add("left out, since a tensor map has one axis and equal blocks for each dimension", name)
        elif parameters.setdefault(name, parameter) != parameter:
            losses.add("these are used in several layouts, and only the first is written", name)
    return parameters


def _operators(uses: Iterable[_Use], devices: int, losses: LostDetails) -> dict[str, StoredOperator]:
    """An operator is keyed by its first parameter, and a key speaks for every operator that has it."""
    found: dict[str, list[StoredOperator | None]] = {}
    for own in grouped(uses, lambda use: use.compute.node):
        compute, reader, _ = own[0]
        operator = _operator(compute, reader, devices)
        found.setdefault(f"{primitive_of(compute.node)}_{reader.parameter.name}", []).append(operator)
        for key, cuts in _layer_operators(own) if operator else ():
            found.setdefault(key, []).append(StoredOperator(cuts, compute.stage))
    operators = {}
    for key, (operator, *others) in found.items():
        if operator is None:
            losses.add("left out, since no strategy gives these operators' pieces in their order of ranks", key)
        elif any(other != operator for other in others):
            losses.add("left out, since each of these keys stands for operators that differ in split or stage", key)
        else:
            operators[key] = operator
    return operators


def _layer_operators(uses: Iterable[_Use]) -> Iterator[tuple[str, list[list[int]]]]:
    """The operators that MindSpore's layers have, where the model has them inside another or written out."""
    for compute, reader, layout in uses:
        if (tensor := compute.rule.results[0]) is None:
            continue
        result, own = list(compute.rule.layout(tensor, compute.assignment).pieces), list(layout.pieces)
        if is_bias(reader):
            rows = result if compute.node.op == "Conv" else [math.prod(result[:-1]), result[-1]]
            yield f"BiasAdd_{reader.parameter.name}", [rows, own]
        elif scales_a_layer_norm(reader) and set(own) == {1}:
            yield f"LayerNorm_{reader.parameter.name}", [result, own, own]


def _operator(compute: Compute, reader: Reader, devices: int) -> StoredOperator | None:
    """The node's strategy, if reading it gives every rank the pieces that the plan does."""
    node, rule = compute.node, compute.rule
    pieces = [(value, rule.layout(tensor, compute.assignment).pieces) for value, tensor in subjects(node, rule)]
    with suppress(SpeccError):
        if assignment_of([own for _, own in pieces], node, rule, devices) == compute.assignment:
            cuts = [reader.undone(own) if value is reader.value else list(own) for value, own in pieces]
            # MindSpore adds the bias in an operator of its own.
            return StoredOperator(cuts[:2] if node.op in ("Gemm", "Conv") else cuts, compute.stage)
    return None


def _parameter(value: Value, layout: Layout, devices: int) -> StoredParameter | None:
    """The device matrix is the rank number, parted at both ends of each axis in use."""
    per_dim = [block_axes(cuts, length) for cuts, length in zip(layout.dims, value.dims, strict=True)]
    if any(axes is None or len(axes) > 1 for axes in per_dim) or not all(cut.is_even for _, cut in layout.placed()):
        return None
    strides = sorted({1, devices, *(end for axis in layout.axes for end in (axis.stride, axis.span))})
    matrix = [upper // lower for lower, upper in itertools.pairwise(strides)][::-1] or [1]
    tensor_map = [[strides.index(axis.stride) for axis in axes or ()] for axes in per_dim]
    return StoredParameter(matrix, tensor_map, [evaluate(length) for length in value.dims])
