"""Stacking experts that the exporter wrote one after another, each adding its part to a total.

How an expert finds its tokens does not matter. They are the same nodes but for their constants, which get stacked.
"""

import heapq

import numpy as np

from specc.ir.builder import Builder
from specc.ir.derived import ConstantStack
from specc.ir.graph import Graph, Node, Value, producers
from specc.ir.write_node import write_attributes
from specc.layout.size import Symbol, as_size
from specc.passes.canonicalise.experts.block import finished, is_unannotated, rewrite_blocks, write_experts
from specc.passes.rewrite import Editor


def stack_looped(graph: Graph) -> bool:
    runs: dict[Node | None, list[_Expert]] = {}  # by their last step
    for step in filter(_is_step, graph.nodes):
        if (expert := _Expert.ending_at(step)) is not None:
            total = step.input()
            earlier = runs.get(total.producer()) if len(total.uses()) == 1 and not total.is_graph_output() else None
            runs[step] = (
                [*runs.pop(total.producer()), expert] if earlier and earlier[0].form == expert.form else [expert]
            )
    return rewrite_blocks(graph, lambda emit, node: _stacked(emit, run) if len(run := runs.get(node, [])) > 1 else None)


def _is_step(node: Node) -> bool:
    adds = node.op == "Add" or (node.op.startswith("Scatter") and node.attrs.get("reduction") == "add")
    return adds and node.output().sizes is not None and node.input().sizes == node.output().sizes


def _private_nodes(step: Node) -> set[Node]:
    """The step, and the nodes whose results go only into what it adds."""
    found, position = {step}, step.graph.position
    pending = [-position[node] for node in producers(step.operands[1:])]
    heapq.heapify(pending)
    while pending:
        node = step.graph.nodes[-heapq.heappop(pending)]
        uses = [use for value in node.results for use in value.uses()]
        is_private = all(use.node in found and use != (step, 0) for use in uses)
        if node not in found and is_private and not any(value.is_graph_output() for value in node.results):
            found.add(node)
            for producer in producers(node.operands):
                heapq.heappush(pending, -position[producer])
    return found


class _Expert:
    """One step of the sum as a body, under names that depend only on its structure."""

    def __init__(self, step: Node, nodes: set[Node]) -> None:
        self.step, self.nodes, self.emit = step, nodes, Builder(step.graph.opsets, ["total"], self._length)
        self.shared: dict[Value | Symbol, str] = {}
        self.constants: dict[str, Value] = {}
        self._names: dict[Value, str] = {}
        self.result = self._write(step)
        kinds = [(value.dtype, value.dims) for value in self.constants.values()]
        self.form = self.emit.proto.SerializeToString(), list(self.shared), kinds

    @staticmethod
    def ending_at(step: Node) -> "_Expert | None":
        nodes = _private_nodes(step)
        has_weights = any(value.constant and value.rank > 1 for node in nodes for value in node.operands)
        is_plain = not any(node.subgraphs or node.is_random for node in nodes)
        return _Expert(step, nodes) if has_weights and is_plain and is_unannotated(step.graph, nodes) else None

    def _write(self, node: Node) -> str:
        is_step = node is self.step
        inputs = ["total"] * is_step + [self._read(value) if value else "" for value in node.inputs[is_step:]]
        outputs = [self.emit.fresh("value") if value else "" for value in node.writes]
        self._names |= {value: name for value, name in zip(node.writes, outputs, strict=True) if value}
        self.emit.node(node.op, inputs, outputs, node.domain, write_attributes(node))
        return outputs[0]

    def _read(self, value: Value) -> str:
        if (node := value.producer()) and node in self.nodes:
            if value not in self._names:
                self._write(node)
            return self._names[value]
        if value.constant and value not in self.step.graph.defaults:
            self.constants[name := self.emit.fresh("weight")] = value
            return name
        return self._share(value) if value.known is None else self.emit.folded(value.known, value.dtype)

    def _length(self, atom: Symbol) -> str:
        value, dim = self.step.graph.origins[atom]
        return self.emit.length_of(self._read(value), dim) if value.producer() in self.nodes else self._share(atom)

    def _share(self, outer: Value | Symbol) -> str:
        return self.shared.setdefault(outer, f"shared{len(self.shared)}")


def _stacked(emit: Editor, run: list[_Expert]) -> str:
    first, total = run[0], run[0].step.input()
    shared = {
        name: it.name if isinstance(it, Value) else emit.sizes([as_size(it)]) for it, name in first.shared.items()
    }
    stacks = {}
    for name, value in first.constants.items():
        rows = [expert.constants[name] for expert in run]
        if all(row is value or (row.known is not None and np.array_equal(row.known, value.known)) for row in rows):  # type: ignore[arg-type]
            shared[name] = value.name
        else:
            stacks[name] = emit.weight(
                f"{value.name}/stacked", ConstantStack([it.constant for it in rows if it.constant])
            )
    stacks = stacks or {"number": emit.constant(np.arange(len(run)))}
    body = finished(first.emit, ["total", *shared, *stacks], first.result)
    work = write_experts(emit, run[-1].step.output(), body, [], list(shared.values()), list(stacks.values()))
    return emit.op("Add", total.name, work)
