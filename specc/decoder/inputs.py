"""A decoder's inputs in one graph, and the lengths that its symbols have in a call."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from specc.ir.collectives import Collective
from specc.ir.graph import FLOATS, Graph, Node, Value
from specc.layout.size import Size, evaluate, symbols
from specc.rules.registry import rule_of
from specc.rules.rows import pools_over
from specc.schemas.bundle_pb2 import Decoder
from specc.source.limits import LONGEST_TEXT


class CallSize(NamedTuple):
    """The size of one call of a decoder: `new` tokens after `past` others, in each of `rows` rows."""

    rows: int
    new: Any  # a number, or an array of them
    past: Any


class DecoderInputs:
    """A decoder's tokens, mask, positions and caches in one graph. A pipeline's stage may lack any of them.

    `activations` has the values that depend on the tokens. The others follow from weights, mask, positions and lengths.
    """

    def __init__(self, graph: Graph, decoder: Decoder) -> None:
        self.graph, inputs = graph, {value.name: value for value in graph.inputs}
        self.tokens, self.mask, self.positions = map(inputs.get, (decoder.tokens, decoder.mask, decoder.positions))
        appended = [cache for cache in decoder.caches if cache.past in inputs and not cache.is_replaced]
        self.caches = {inputs[it.past]: graph.values.get(it.present) for it in appended}
        self._slots = {inputs[it.past].dims[it.axis] for it in appended}
        self._embeddings, self.takes_one_token = inputs.get(decoder.embeddings), decoder.takes_one_token
        self.activations = set(graph.inputs) - {self.mask, self.positions}
        for node in graph:
            if node.op == Collective.RECV or not self.activations.isdisjoint(node.operands):
                self.activations.update(value for value in node.results if not value.is_fixed)
        self._counts = self.lengths(CallSize(0, 1, 1))

    def lengths(self, call: CallSize) -> dict[str, Any]:
        """Returns the length of each symbol in such a call."""
        lengths = dict.fromkeys(self._slots, call.past)
        lengths.update(zip(self._embeddings.dims if self._embeddings else (), (call.rows, call.new), strict=False))
        for value, last in ((self.mask, call.past + call.new), (self.positions, call.new), (self.tokens, call.new)):
            lengths.update(zip(value.dims[::-1] if value else (), (last, call.rows), strict=False))
        return {str(size): length for size, length in lengths.items() if not isinstance(size, int)}

    def counts_tokens(self, sizes: Iterable[Size]) -> bool:
        """Tells whether any of the sizes depends on the number of new or cached tokens."""
        return any(self._counts.get(atom.name) for size in sizes for atom in symbols(size))

    def may_have_tokens(self, value: Value) -> bool:
        """Tells whether a dimension of the value counts tokens, or is known only at run time."""
        is_opaque = value.sizes is None or any(atom.kind == "opaque" for size in value.dims for atom in symbols(size))
        return is_opaque or self.counts_tokens(value.dims)

    def is_length(self, value: Value) -> bool:
        """Tells whether folding has found the value's elements to be such sizes."""
        return value.known is not None and not value.constant and self.counts_tokens(value.known.flat)

    def rates(self, size: Size) -> tuple[int, int]:
        """Returns how much the size grows with each cached token, and with each new one."""
        calls = (CallSize(1, LONGEST_TEXT + new, LONGEST_TEXT + past) for new, past in ((0, 0), (0, 1), (1, 0)))
        base, cached, new = (evaluate(size, self.lengths(call)) for call in calls)
        return cached - base, new - base

    def side_nodes(self) -> Iterator[Node]:
        """Yields the nodes that read no activation, such as those that make masks and rotary angles."""
        return (node for node in self.graph if self.activations.isdisjoint([*node.operands, *node.results]))

    def pools_tokens(self) -> bool:
        """Tells whether a node takes statistics over a call's new tokens, as dynamic quantisation does."""

        cached = self.lengths(CallSize(0, 0, 1))

        def is_new(size: Size) -> bool:
            return self.counts_tokens([size]) and not any(cached.get(atom.name) for atom in symbols(size))

        nodes = {node.signature: node for node in self.graph if node.operands and node.operands[0] in self.activations}
        return any(node.operands[0].dtype in FLOATS and pools_over(rule_of(node), is_new) for node in nodes.values())
