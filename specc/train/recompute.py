"""Letting the backward pass make again what the forward pass would have to keep."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from specc.errors import SpeccError
from specc.ir.graph import Graph, Node, Value, producers
from specc.passes.rewrite import Editor, input_names
from specc.plan.pipeline.balance import StageLoad, balance
from specc.plan.pipeline.stages import trunk
from specc.plan.plan import Plan


def blocks_of(forward: Plan) -> dict[str, Hashable]:
    """The block that makes each value. With as many blocks as each has products, kept and remade values balance."""
    graph, rules = forward.graph, forward.shardings.rules
    count = round(math.sqrt(sum(rules[node].features is not None for node in trunk(graph, rules, ()))))
    while True:
        try:
            runs = balance(graph, rules, max(count, 1), StageLoad(forward.hardware, weights_share=0))
        except SpeccError:
            count -= 1
        else:
            return {it.name: (forward.stages[node], run) for node, run in runs.items() for it in node.results}


def recompute(
    graph: Graph, block_of: Callable[[Node], Hashable], backward: Sequence[Node], twins: dict[str, str]
) -> dict[Node, Node]:
    """Makes the backward pass compute each block again. Returns the original of each new node."""
    late, emit = set(backward), Editor(graph)
    blocks = {node: block_of(node) for node in graph.nodes if node not in late}
    inner = {
        value
        for node, block in blocks.items()
        for value in node.results
        if block is not None and not node.is_random and not node.subgraphs and not value.is_graph_output()
        and all(blocks.get(reader, block) == block for reader, _ in value.uses())
    }  # fmt: skip
    again: dict[str, str] = {}
    originals: dict[Node, Node] = {}
    for reader in backward:
        missing = [value for value in reader.operands if value in inner and value.name not in again]
        for value in missing:
            operands = (it for node in producers([value]) for it in node.operands)
            missing += [it for it in operands if it in inner and it.name not in again and it not in missing]
        emit.start(reader)
        for node in sorted(set(producers(missing)), key=graph.position.__getitem__):
            results = emit.again(node, *(again.get(name, name) for name in input_names(node)), label="again")
            originals[emit.added[-1]] = node
            for made, name in zip(node.writes, results, strict=True):
                if made:
                    again[made.name], twins[name] = name, twins.get(made.name, made.name)
        _redirect(emit, reader, again)
    return originals


def gather_again(
    graph: Graph, weights: Collection[Value], backward: Sequence[Node], twins: dict[str, str]
) -> list[str]:
    """The backward pass reads copies of the weights, so that none stays whole from the forward pass on."""
    emit, copies = Editor(graph), dict[str, str]()
    for reader in backward:
        emit.start(reader)
        for weight in (value for value in reader.operands if value in weights and value.name not in copies):
            copies[weight.name] = emit.op("Identity", weight.name)
            twins[copies[weight.name]] = weight.name
        _redirect(emit, reader, copies)
    return list(copies.values())


def _redirect(emit: Editor, reader: Node, replaced: Mapping[str, str]) -> None:
    for index, name in enumerate(input_names(reader)):
        if name in replaced:
            reader.replace_input_with(index, emit.value(replaced[name]))
