"""The two jobs of a step that a CPU does in place: adding up the parts of a batch, and updating the parameters.

A segment never writes over its operands, and each of its nodes makes a pass over memory. So the nodes of these jobs
leave each rank's graph as it is loaded, and host calls do their work with NumPy. The bundle stays as it is.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from specc.ir.graph import Graph, Node, Value, made_by, producers
from specc.ir.phases import MARKER, Phase
from specc.ir.schema import SPECC
from specc.passes.fold import remove_dead_nodes
from specc.passes.rewrite import Editor, is_zeros
from specc.runtime.schedule import Program
from specc.runtime.segments import rewritten
from specc.schemas.training_pb2 import TrainingStep
from specc.source.constant import Array, numpy_type
from specc.train.fused_update import FusedUpdate, find_updates

_HostFunction = Callable[..., Sequence[Array]]


class InPlace:
    """Gives a step's program its host calls, and holds what they keep during a step.

    A run of the program changes no parameter. It leaves the updates pending until `commit`.
    """

    def __init__(self, step: TrainingStep) -> None:
        self._step = step
        self.functions: dict[str, _HostFunction] = {}
        self._totals: list[Array] = []
        self._scratch: list[Array] = []
        self._pending: list[Callable[[], None]] = []

    def rewritten(self, program: Program) -> Program:
        return rewritten(program, self._take_sums, self._take_updates, remove_dead_nodes)

    def start(self) -> None:
        """Starts a step, and forgets whatever an earlier one has left."""
        self._pending.clear()
        for total in self._totals:
            total.fill(0)

    def commit(self) -> None:
        """Writes the pending updates into the state."""
        while self._pending:
            self._pending.pop()()

    def _take_sums(self, graph: Graph) -> None:
        """Lets each part add its gradients to totals that stay. A lookup's gradient adds only the rows that it read."""
        markers = {node.attrs["phase"]: node for node in graph if (node.domain, node.op) == (SPECC, MARKER)}
        if not markers:
            return
        for addition in producers(markers[Phase.UPDATE].operands):
            addend, total = addition.input(1), _zeros_like(addition.output())
            self._totals.append(total)
            scatter = made_by(addend, "ScatterND")
            if scatter and scatter.attrs.get("reduction") == "add" and is_zeros(scatter.input()):
                _call(graph, self._named(partial(_add_rows, total)), scatter.operands[1:], addition.results, addition)
            else:
                _call(graph, self._named(partial(_add, total)), [addend], addition.results, addition)
            graph.remove([addition])
        for phase in (Phase.ADD, Phase.UPDATE):
            emit = Editor(graph)
            emit.start(markers[phase])
            emit.node(MARKER, [], [], SPECC, {"phase": int(phase)})
            graph.remove([markers[phase]])

    def _take_updates(self, graph: Graph) -> None:
        """Ends the graph with a call for each update, whose results are the arrays that `commit` will write."""
        for found in find_updates(graph, self._step):
            replaced = {*found.nodes, *producers(found.outputs)}
            _call(graph, self._named(partial(self._defer, found.update)), found.operands, found.outputs, None)
            graph.remove(replaced)

    def _defer(self, update: FusedUpdate, *operands: Array) -> Sequence[Array]:
        self._pending.append(partial(update.apply, operands, self._scratch))
        return operands[: update.state_count]

    def _named(self, function: _HostFunction) -> str:
        name = str(len(self.functions))
        self.functions[name] = function
        return name


def _call(
    graph: Graph, function: str, operands: Sequence[Value], results: Sequence[Value], before: Node | None
) -> None:
    """Adds a host call that gives `results`, in place of the nodes that gave them."""
    emit = Editor(graph)
    if before:
        emit.start(before)
    emit.ops(len(results), "HostCall", *(value.name for value in operands), domain=SPECC, function=function)
    for index, value in enumerate(results):
        emit.added[-1].write(index, value)


def _zeros_like(value: Value) -> Array:
    assert value.declared is not None
    kind = value.declared.tensor_type
    return np.zeros([dim.dim_value for dim in kind.shape.dim], numpy_type(kind.elem_type))


@np.errstate(all="ignore")  # The step itself reports a gradient that is not finite.
def _add(total: Array, addend: Array) -> Sequence[Array]:
    total += addend
    return [total]


@np.errstate(all="ignore")
def _add_rows(total: Array, indices: Array, rows: Array) -> Sequence[Array]:
    np.add.at(total, tuple(np.moveaxis(indices, -1, 0)), rows)
    return [total]
