"""A parameter's update as one pass over memory: its elementwise nodes run on one block of the elements at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specc.ir.graph import Graph, Node, Value, made_by
from specc.schemas.training_pb2 import TrainingStep
from specc.source.constant import Array
from specc.spec.training import carried

_UFUNCS: Mapping[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Sqrt": np.sqrt,
}
_BLOCK_BYTES = 128 << 10  # The blocks of all tensors of an update then fit in a core's own cache.


class _Instruction(NamedTuple):
    ufunc: np.ufunc
    operands: list[str]
    result: str
    target: str | None  # the tensor that the result overwrites


class FusedUpdate(NamedTuple):
    """Instructions that overwrite the first `state_count` operands, which are a parameter and its moments."""

    operands: list[str]
    state_count: int
    constants: dict[str, Array]
    instructions: list[_Instruction]

    @np.errstate(all="ignore")
    def apply(self, operands: Sequence[Array]) -> None:
        """Runs the update. Each operand is a scalar, or has the parameter's shape."""
        state, values = operands[0], self.constants | dict(zip(self.operands, operands, strict=True))
        tensors = {name: array.reshape(-1) for name, array in values.items() if array.shape == state.shape}
        length = _BLOCK_BYTES // state.itemsize
        for start in range(0, state.size, length):
            block = values | {name: tensor[start : start + length] for name, tensor in tensors.items()}
            for ufunc, names, result, target in self.instructions:
                out = block[target] if target and block[target].ndim else None
                block[result] = ufunc(*(block[name] for name in names), out=out)


class FoundUpdate(NamedTuple):
    """An update in a rank's graph: its nodes, what they read, and the graph's outputs that they give."""

    update: FusedUpdate
    nodes: list[Node]
    operands: list[Value]
    outputs: list[Value]


def find_updates(graph: Graph, step: TrainingStep) -> list[FoundUpdate]:
    """Finds the update of each parameter that a rank stores just as it updates it.

    An update ends in the parameter's guard, and has each elementwise node or other guard that only it reads.
    """
    guards, parameters = _guards(graph, step), {each.input for each in step.parameters}
    owners = {guard: guard for guard in guards if guard.input(2).name in parameters}
    for node in reversed(graph.nodes):
        if node not in owners and (node in guards or (node.op in _UFUNCS and not node.output().is_graph_output())):
            readers = {owners.get(use.node) for use in node.output().uses()}
            if len(readers) == 1 and (owner := readers.pop()):
                owners[node] = owner
    updates: dict[Node, list[Node]] = {}
    for node in filter(owners.__contains__, graph.nodes):
        updates.setdefault(owners[node], []).append(node)
    return [_fused(nodes, guards) for nodes in updates.values()]


def _guards(graph: Graph, step: TrainingStep) -> dict[Node, Value]:
    """Returns each `Where(is_finite, new, old)` that gives the next value of the input `old`, with that output."""
    inputs, guards = {output: name for name, output in carried(step).items()}, {}
    for output in graph.outputs:
        guard = made_by(_original(output), "Where")
        if guard and guard.input(2).name == inputs.get(output.name):
            guards[guard] = output
    return guards


def _fused(nodes: list[Node], guards: Mapping[Node, Value]) -> FoundUpdate:
    """Leaves out the guards, since a step that is not finite is never committed.

    A new value overwrites its old one, which an optimiser has read for the last time by then. Any other result
    overwrites an operand that was made only for it.
    """
    own_guards = [node for node in nodes if node in guards]
    overwritten = {guard.input(1): guard.input(2) for guard in own_guards}
    unguarded = {guard.output(): guard.input(2) for guard in own_guards}
    outside = dict.fromkeys(overwritten.values())
    instructions = []
    for node in (node for node in nodes if node not in guards):
        operands = [unguarded.get(value) or _original(value) for value in node.operands]
        outside |= dict.fromkeys(value for value in operands if value.producer() not in nodes)
        spent = (value for value in operands if value not in outside and len(value.uses()) == 1)
        target = overwritten.get(node.output()) or next(spent, None)
        names = [value.name for value in operands]
        instructions.append(_Instruction(_UFUNCS[node.op], names, node.output().name, target.name if target else None))
    constants = {value.name: value.constant.array() for value in outside if value.constant}
    fed = [value for value in outside if not value.constant]
    update = FusedUpdate([value.name for value in fed], len(own_guards), constants, instructions)
    return FoundUpdate(update, nodes, fed, [guards[guard] for guard in own_guards])


def _original(value: Value) -> Value:
    """Looks through Identity, whose result onnxruntime would copy to give it out."""
    while node := made_by(value, "Identity"):
        value = node.input()
    return value
