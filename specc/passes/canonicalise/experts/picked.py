"""Rewriting experts whose weights are gathered for each token, so that each expert gathers its tokens instead."""

import numpy as np

from specc.errors import UnsupportedError
from specc.ir.builder import Builder
from specc.ir.graph import Graph, Node, Value, made_by, producers
from specc.ir.schema import BROADCASTING, UNARY
from specc.ir.weights import is_row_lookup, picks_experts
from specc.ir.write_node import write_attributes
from specc.layout.size import evaluate, is_static
from specc.passes.canonicalise.experts.block import finished, is_unannotated, rewrite_blocks, write_experts
from specc.passes.rewrite import Editor

_OLDEST_OPSET = 11  # for GatherND and ScatterND
_ALONG_AXES = frozenset(["Slice", "Split", "Squeeze", "Unsqueeze"])
_ALIGNING = BROADCASTING | {"MatMul"}  # at the right, which would move the tokens of an operand of lower rank


def group_picked(graph: Graph) -> bool:
    picks: dict[Value, list[Node]] = {}
    for node in graph.nodes if graph.opsets[""] >= _OLDEST_OPSET else ():
        if is_row_lookup(node) and node.input().is_weight and node.input().rank > 1 and not node.input(1).is_fixed:
            picks.setdefault(_numbers(node), []).append(node)
    found = (_Block(numbers, own) for numbers, own in picks.items() if any(map(picks_experts, own)))
    blocks = {block.nodes[-1]: block for block in found if block.is_closed}
    return rewrite_blocks(graph, lambda emit, node: blocks[node].write(emit) if node in blocks else None)


def _numbers(pick: Node) -> Value:
    """The experts' numbers, without the dimension that GatherND needs after them."""
    indices = pick.input(1)
    wrapper = made_by(indices, "Reshape", "Unsqueeze") if pick.op == "GatherND" else None
    inner = wrapper.input() if wrapper else indices
    return inner if inner.dims == indices.dims[:-1] else indices


class _Block:
    """The nodes from the picks to the last use of an expert's weights. All their values start with `tokens`."""

    def __init__(self, numbers: Value, picks: list[Node]) -> None:
        self.graph, self.numbers, self.picks = picks[0].graph, numbers, picks
        self.tokens = picks[0].output().dims[: picks[0].output().rank - picks[0].input().rank + 1]
        self.weights = {pick.output() for pick in picks}
        reached = self._reached()
        users = (node for node in reached if not self.weights.isdisjoint(node.operands))
        nodes = sorted(users, key=self.graph.position.__getitem__)[-1:]
        for node in nodes:
            nodes += [it for it in producers(node.operands) if it in reached and it not in nodes]
        self.nodes = sorted(nodes, key=self.graph.position.__getitem__)

    def _reached(self) -> set[Node]:
        reached: set[Node] = set()
        values = [pick.output() for pick in self.picks]
        for value in values:
            for node in (node for node, _ in value.uses() if node not in reached and self._keeps_tokens(node)):
                reached.add(node)
                self.weights.update(it for it in node.results if it.is_weight)
                values += node.results
        return reached

    def _keeps_tokens(self, node: Node) -> bool:
        count = len(self.tokens)
        if any(it.sizes is None for it in node.operands) or not all(map(self._has_tokens, node.results)):
            return False
        if node.op == "MatMul":
            return min(value.rank for value in node.operands) > 1 and node.output().rank >= count + 2
        if node.op == "Transpose":
            return list(node.attrs.get("perm", ())[:count]) == list(range(count))
        if node.op in _ALONG_AXES:
            return self._has_tokens(node.input()) and self._spares_tokens(node)
        if node.op == "Reshape":
            return self._has_tokens(node.input()) and is_static(node.output().dims[count:])
        return node.op in UNARY | BROADCASTING | {"Identity"}

    def _spares_tokens(self, node: Node) -> bool:
        rank = max(node.input().rank, node.output().rank)
        try:
            axes = [node.axis()] if node.op == "Split" else node.parameter("axes") or [0]
        except UnsupportedError:
            return False
        is_settled = all(value.constant for value in node.operands[1:])
        return is_settled and all(axis % rank >= len(self.tokens) for axis in axes)

    def _has_tokens(self, value: Value) -> bool:
        return value.sizes is not None and value.dims[: len(self.tokens)] == self.tokens

    @property
    def is_closed(self) -> bool:
        """Whether nothing else needs what the block makes, but for its last result."""
        inner = [value for node in (*self.picks, *self.nodes[:-1]) for value in node.results]
        return (
            bool(self.tokens and self.nodes)
            and len(self.nodes[-1].results) == 1
            and not self.nodes[-1].output().is_weight
            and len({pick.input().dims[0] for pick in self.picks}) == 1
            and all(use.node in self.nodes and not it.is_graph_output() for it in inner for use in it.uses())
            and all(it.rank == node.output().rank for it in inner for node, _ in it.uses() if node.op in _ALIGNING)
            and is_unannotated(self.graph, [*self.picks, *self.nodes])
        )

    def write(self, emit: Editor) -> str:
        body, count = Builder(self.graph.opsets, ["total", "numbers", "number"]), len(self.tokens)
        every = emit.constant(np.arange(evaluate(self.picks[0].input().dims[0])))
        # The lookup wraps a negative number, and fails on one that is too large, as the source does.
        rows = {"numbers": emit.op("Gather", every, emit.reshape(self.numbers.name, self.tokens, self.numbers.dims))}
        shared: dict[str, str] = {}
        stacks = {"number": every} | {body.fresh("weight"): pick.input().name for pick in self.picks}
        places, spare = body.op("Transpose", body.op("NonZero", body.op("Equal", "numbers", "number"))), range(1, count)
        # One expert's weights broadcast over its tokens.
        names = {
            pick.output(): body.op("Unsqueeze", name, axes=range(count))
            for pick, name in zip(self.picks, list(stacks)[1:], strict=True)
        }

        def outside(value: Value, rank: int | None) -> str:
            """An operand that broadcasts to a result of that rank, or with `None` a setting."""
            name, own = body.fresh("operand"), value.dims[: max(value.rank - rank + count, 0)] if rank else ()
            if all(length == 1 for length in own):
                shared[name] = value.name
                return name
            is_full = value.rank == rank and self._has_tokens(value)
            shape = [*self.tokens, *value.dims[len(own) :]]
            rows[name] = value.name if is_full else emit.op("Expand", value.name, shape=shape)
            picked = body.op("GatherND", name, places)
            return body.op("Unsqueeze", picked, axes=spare) if spare else picked

        for node in self.nodes:
            result, is_unary = node.output(), node.op in UNARY | _ALONG_AXES
            if node.op == "Reshape":
                names[result] = body.op("Reshape", names[node.input()], shape=[0] * count + [*result.dims[count:]])
                continue
            rank = None if is_unary else result.rank
            reads = [(names.get(value) or outside(value, rank)) if value else "" for value in node.inputs]
            names |= {value: body.fresh("value") for value in node.results}
            body.node(
                node.op, reads, [names[it] if it else "" for it in node.writes], node.domain, write_attributes(node)
            )
        work = body.op("Squeeze", names[result], axes=spare) if spare else names[result]
        # Where all tokens share their operands, so far they share one result too.
        shape = body.op("Concat", body.length_of(places, 0), body.sizes([1] * (result.rank - count)), axis=0)
        work = body.op("Expand", work, shape)
        proto = finished(body, ["total", *rows, *shared, *stacks], body.op("ScatterND", "total", places, work))
        return write_experts(emit, result, proto, *(list(group.values()) for group in (rows, shared, stacks)))
