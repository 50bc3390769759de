"""A Loop or a Scan of a few rounds becomes straight code, in which nodes can communicate."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from specc.ir.graph import Graph, Node
from specc.ir.read import GraphReader
from specc.ir.write_node import write_attributes
from specc.passes.rewrite import Editor, input_names, rewrite
from specc.source.constant import Constant

_MOST_ROUNDS = 64
_MOST_NODES = 10_000
_LARGEST_GRAPH = 100_000  # that more is unrolled into


def unroll_short_loops(graph: Graph) -> bool:
    return rewrite(graph, _unrolled, again=True, ops={"Loop", "Scan"})


def _unrolled(emit: Editor, node: Node) -> list[str] | None:
    if node.domain or node.is_random:
        return None
    rounds, body = _loop_rounds(node) if node.op == "Loop" else _scan_rounds(node), node.attrs["body"]
    is_typed = all(value.dtype or value.container for value in body.outputs)
    is_valid = is_typed and len(body.inputs) == max(len(node.inputs), 2 * (node.op == "Loop"))
    is_short = 0 < rounds <= _MOST_ROUNDS and rounds * _most_nodes(body) <= _MOST_NODES
    if not is_valid or not is_short or len(emit.graph) > _LARGEST_GRAPH:
        return None
    copy, skipped = _Copier(emit, node), int(node.op == "Loop")
    states = input_names(node)[2 * skipped : len(node.inputs) - node.attrs.get("num_scan_inputs", 0)]
    rows = []
    for index in range(rounds):
        if node.op == "Loop":
            counters = (np.full([1] * it.rank, given) for it, given in zip(body.inputs, (index, True), strict=False))
            results = copy([*map(emit.constant, counters), *states])
        else:
            results = copy([*states, *_scanned(emit, node, index, rounds)])
        states = results[skipped : skipped + len(states)]
        rows.append(results[skipped + len(states) :])
    axes, directions = (node.attrs.get(f"scan_output_{name}", [0] * len(rows[0])) for name in ("axes", "directions"))
    for own, axis, is_reversed in zip(zip(*rows, strict=True), axes, directions, strict=True):
        slices = [emit.op("Unsqueeze", row, axes=[axis]) for row in own]
        states.append(emit.op("Concat", *(slices[::-1] if is_reversed else slices), axis=axis))
    return states


def _most_nodes(body: Graph) -> int:
    """With the loops inside it unrolled too."""
    inner = ((node, sum(map(_most_nodes, node.subgraphs))) for node in body)
    return sum(1 + count * (1 if node.op == "If" else _MOST_ROUNDS) for node, count in inner)


def _loop_rounds(node: Node) -> int:
    """0 unless the count alone decides."""
    body = node.attrs["body"]
    count, goes_on = node.input().known if node.has_input(0) and node.input().constant else None, body.outputs[0]
    while goes_on.producer() and goes_on.producer().op == "Identity":
        goes_on = goes_on.producer().input()
    conditions = [it for it in (*node.inputs[1:2], goes_on) if it and it not in body.inputs[1:2]]
    is_counted = all(value.known is not None and value.known.all() for value in conditions)
    return int(count.item()) if count is not None and count.size == 1 and is_counted else 0


def _scan_rounds(node: Node) -> int:
    scanned = node.operands[len(node.inputs) - node.attrs["num_scan_inputs"] : len(node.inputs)]
    axes = node.attrs.get("scan_input_axes", [0] * len(scanned))
    lengths = {
        value.dims[axis] if -value.rank <= axis < value.rank else 0 for value, axis in zip(scanned, axes, strict=False)
    }
    return length if node.opset >= 11 and len(lengths) == 1 and isinstance(length := lengths.pop(), int) else 0


def _scanned(emit: Editor, node: Node, index: int, rounds: int) -> Iterator[str]:
    names = input_names(node)[-node.attrs["num_scan_inputs"] :]
    axes, directions = (node.attrs.get(f"scan_input_{name}", [0] * len(names)) for name in ("axes", "directions"))
    for name, axis, is_reversed in zip(names, axes, directions, strict=True):
        yield emit.op("Gather", name, emit.scalar(rounds - 1 - index if is_reversed else index), axis=axis)


class _Copier:
    """Writes the body once more for each call, with its constants shared."""

    def __init__(self, emit: Editor, node: Node) -> None:
        self._emit, self._node, self._body, self._round = (
            emit,
            node,
            write_attributes(node)["body"].g,
            itertools.count(),
        )
        self._shared = {value.name: value.name for value in node.captured}
        for tensor in self._body.initializer:
            self._shared[tensor.name] = emit.weight(f"{node.name}/{tensor.name}", Constant(tensor))

    def __call__(self, operands: Sequence[str]) -> list[str]:
        names = self._shared | {info.name: name for info, name in zip(self._body.input, operands, strict=True)}
        scope = f"{self._node.name}/{next(self._round)}"

        def rename(name: str) -> str:
            return names.get(name) or names.setdefault(name, self._emit.fresh(f"{scope}/{name}"))

        nodes = GraphReader(self._emit.graph, rename).nodes(self._body.node)
        for node in nodes:
            node.name = f"{scope}/{node.source and node.source.name}"
            node.origin, node.path, node.source = self._node.origin, self._node.path, None
        self._emit.insert(nodes)
        return [rename(info.name) for info in self._body.output]
