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
_BLOCK_BYTES = 64 << 10  # The blocks of all tensors of an update then fit in a core's own cache.


class _Instruction(NamedTuple):
    ufunc: np.ufunc
    operands: list[str]
    target: str


class FusedUpdate(NamedTuple):
    """Instructions that overwrite the first `state_count` operands, which are a parameter and its moments."""

    operands: list[str]
    state_count: int
    constants: dict[str, Array]
    temporaries: list[str]
    instructions: list[_Instruction]

    @np.errstate(all="ignore")
    def apply(self, operands: Sequence[Array], scratch: list[Array]) -> None:
        """Runs the update. Each operand is a scalar, or has the parameter's shape. All updates share `scratch`."""
        state, values = operands[0], self.constants | dict(zip(self.operands, operands, strict=True))
        tensors = {name: array.reshape(-1) for name, array in values.items() if array.shape == state.shape}
        scratch += [np.empty(_BLOCK_BYTES, np.uint8) for _ in self.temporaries[len(scratch) :]]
        temporaries = {name: it.view(state.dtype) for name, it in zip(self.temporaries, scratch, strict=False)}
        length = _BLOCK_BYTES // state.itemsize
        for start in range(0, state.size, length):
            values |= {name: tensor[start : start + length] for name, tensor in tensors.items()}
            values |= {name: temporary[: state.size - start] for name, temporary in temporaries.items()}
            for ufunc, names, target in self.instructions:
                ufunc(*[values[name] for name in names], out=values[target])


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
    whole = (
        nodes for nodes in updates.values() if all(it.input(1).producer() in nodes for it in nodes if it in guards)
    )
    return [_fused(nodes, guards) for nodes in whole]


def _guards(graph: Graph, step: TrainingStep) -> dict[Node, Value]:
    """Returns each `Where(is_finite, new, old)` that gives the next value of the input `old`, with that output."""
    inputs, guards = {output: name for name, output in carried(step).items()}, {}
    for output in graph.outputs:
        guard = made_by(_original(output), "Where")
        if guard and guard.input(2).name == inputs.get(output.name):
            guards[guard] = output
    return guards


def _fused(nodes: list[Node], outputs: Mapping[Node, Value]) -> FoundUpdate:
    """Writes the nodes as instructions. It leaves out the guards, since a step that is not finite is not committed."""
    guards, work = [node for node in nodes if node in outputs], [node for node in nodes if node not in outputs]
    homes, instructions = _homes(work, guards), []
    for node in work:
        names = [(homes.get(value) or _original(value)).name for value in node.operands]
        instructions.append(_Instruction(_UFUNCS[node.op], names, homes[node.output()].name))
    state = [guard.input(2) for guard in guards]
    read = dict.fromkeys(
        [*state, *(_original(value) for node in work for value in node.operands if value not in homes)]
    )
    fed = [value for value in read if not value.constant]
    constants = {value.name: value.constant.array() for value in read if value.constant}
    temporaries = [value.name for value, home in homes.items() if home is value]
    update = FusedUpdate([value.name for value in fed], len(state), constants, temporaries, instructions)
    return FoundUpdate(update, nodes, fed, [outputs[guard] for guard in guards])


def _homes(work: Sequence[Node], guards: Sequence[Node]) -> dict[Value, Value]:
    """Returns the value whose memory each result takes, which for a temporary is the result itself.

    A new value takes the place of its old one, which an optimiser has read for the last time by then. A first operand
    that is made for one node alone is made where that node's result will be, if nothing there is still to be read.
    """
    homes = {value: guard.input(2) for guard in guards for value in (guard.input(1), guard.output())}
    still_read: set[Value] = set()
    for node in reversed(work):
        home, first = homes.setdefault(node.output(), node.output()), node.input()
        still_read.update(node.operands)
        is_free = home.producer() in work or home not in still_read
        if first.producer() in work and len(first.uses()) == 1 and is_free:
            homes[first] = home
    return homes


def _original(value: Value) -> Value:
    """Looks through Identity, whose result onnxruntime would copy to give it out."""
    while node := made_by(value, "Identity"):
        value = node.input()
    return value
