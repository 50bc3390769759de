"""Giving each row of the step its own positions.

A decoder without an input for them counts on from the length of its cache, which all rows of a call would share. What
it computes from that count, such as rotary angles, is computed again for the tokens of all rows as one long row. The
rules prove that no position there affects another.
"""

from contextlib import suppress

import numpy as np

from specc.decoder.inputs import CallSize, DecoderInputs
from specc.decoder.span import Column, column, indices, positions_of
from specc.errors import UnsupportedError
from specc.ir.graph import INDEX_TYPES, Graph, Node, Value, producers
from specc.ir.schema import BROADCASTING
from specc.layout.formula import parse_size
from specc.layout.size import Size, evaluate, product, symbols
from specc.passes.decompose.grouped import INDEX
from specc.passes.fold import infer_shapes
from specc.passes.rewrite import Editor, rewrite
from specc.rules import rule_of
from specc.rules.rows import by_rows, counts_rows, keeps_rows_apart
from specc.schemas.bundle_pb2 import Decoder
from specc.source.limits import LONGEST_TEXT

_BROADCASTING = BROADCASTING | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
_SHAPED = ("ConstantOfShape", "Expand", "Reshape", "Tile")  # they take the number of rows only to repeat one


def compute_positions(graph: Graph, old: Decoder, span: str) -> None:
    """Computes from the span the positions that were an input. In a text, all their axes are equal."""
    if (positions := graph.values.get(old.positions)) and positions.uses():
        emit = Editor(graph)
        emit.start(graph.nodes[0])
        offsets = indices(emit, graph.values[old.tokens].dims[1])
        computed = emit.cast(positions_of(emit, span, offsets), INDEX, positions.dtype)
        if positions.rank == 3:
            computed = emit.op("Expand", computed, shape=[positions.dims[0], 1, 1])
        positions.replace_all_uses_with(emit.value(computed))
        infer_shapes(graph)


def measure_new_tokens(graph: Graph, old: Decoder) -> None:
    """Gives its length to each Slice that takes the new tokens' part of something as long as the mask.

    No graph shows that a mask is at least as long as the new tokens, so the Slice's length would stay unknown.
    """
    inputs = DecoderInputs(graph, old)
    if not (mask := inputs.mask) or not (tokens := inputs.tokens):
        return

    def rule(emit: Editor, node: Node) -> str | None:
        if node.op != "Slice" or node.input() in inputs.activations:
            return None
        if (axis := _axis_of_last(node, tokens.dims[1], mask.dims[1])) is None:
            return None
        if node.input() is mask:  # a row of the step has no padding before its tokens
            return emit.filled(1, mask.dtype, tokens.dims)
        shape = [tokens.dims[1] if at == axis else length for at, length in enumerate(node.input().dims)]
        return emit.op("Reshape", emit.again(node)[0], shape=shape)

    if rewrite(graph, rule):
        infer_shapes(graph)


def _axis_of_last(node: Node, count: Size, total: Size) -> int | None:
    """Returns the axis, if the Slice takes the last `count` of `total` elements along one."""
    with suppress(UnsupportedError, ValueError):
        (start,), (end,), (axis,) = (node.parameter(name, [0]) for name in ("starts", "ends", "axes"))
        is_to_the_end = end == total or (isinstance(end, int) and end >= LONGEST_TEXT)
        is_from_the_end = start in (total - count, -count) and node.parameter("steps", [1]) == [1]
        if node.input().dims[axis] == total and is_to_the_end and is_from_the_end:
            return int(axis % node.input().rank)
    return None


def count_positions_by_row(graph: Graph, old: Decoder, span: str) -> None:
    """Leaves what it cannot rewrite, such as the masks. If any of that is still read later, there is no step."""
    inputs, emit = DecoderInputs(graph, old), Editor(graph)
    counted = {node.output(): _first_position(node, inputs) for node in graph if node.op == "Range"}
    offsets = {value: first for value, first in counted.items() if first is not None}
    batch = graph.values[span].dims[0]
    is_hidden = isinstance(batch, int) and batch > 1  # a fixed batch cannot be told from other numbers in a shape
    rows = _Rows(emit, graph.values[span], {} if is_hidden else offsets)
    for node in (node for node in graph.nodes if not inputs.activations.isdisjoint(node.operands)):
        emit.start(node)
        for index, value in enumerate(node.inputs):
            if value is None or value in inputs.activations:
                continue
            if own := rows.of(value, node) or _cached_count(emit, inputs, span, value, node):
                node.replace_input_with(index, emit.value(own))
    infer_shapes(graph)


def _offset(size: Size, inputs: DecoderInputs) -> int | None:
    """Returns the number that the size adds to the count of cached tokens, if it is no more than that sum."""
    calls = [CallSize(1, 1, 0), CallSize(2, 3, 5), CallSize(3, 2, 1 << 20)]
    offsets = {evaluate(size, inputs.lengths(call)) - call.past for call in calls}
    is_sum = not isinstance(size, int) and len(list(symbols(size))) == 1 and len(offsets) == 1
    return offsets.pop() if is_sum else None


def _first_position(node: Node, inputs: DecoderInputs) -> int | None:
    """For a Range over the new tokens that starts at the cached ones, returns the number that it adds to those."""
    start, step = node.input(0).known, node.input(2).known
    if start is None or step is None or step != 1 or inputs.rates(node.output().dims[0]) != (0, 1):
        return None
    return _offset(start.item(), inputs)


def _cached_count(emit: Editor, inputs: DecoderInputs, span: str, value: Value, reader: Node) -> str | None:
    """Returns each row's own count where a node adds that of the cache to a number for each token."""
    if reader.op != "Add" or value.known is None or value.known.size != 1 or value.dtype not in INDEX_TYPES:
        return None
    if not (inputs.takes_one_token and inputs.tokens) or reader.output().dims != inputs.tokens.dims:
        return None
    if (offset := _offset(value.known.item(), inputs)) is None:
        return None
    count = emit.op("Add", column(emit, span, Column.CACHED), emit.constant(offset, INDEX))
    return emit.cast(count, INDEX, value.dtype)


class _Rows:
    """Writes values again with a row for each text. `offsets` has the Ranges that count the new tokens' positions."""

    def __init__(self, emit: Editor, span: Value, offsets: dict[Value, int]) -> None:
        self._emit, self._span, self._rows, self._offsets = emit, span, span.dims[0], offsets
        self._width = next((value.dims[0] for value in offsets), 1)
        self._layouts = {value: by_rows(value, 0, self._width) for value in offsets}
        self._made: dict[tuple[Value, int], str] = {}
        self._flat: dict[Value, str] = {}

    def of(self, value: Value, reader: Node) -> str | None:
        """Returns what the reader takes in place of the value, or `None` if that needs or has no rows of its own."""
        nodes = self._nodes_behind(value)
        is_counted = value in self._offsets or any(not self._offsets.keys().isdisjoint(it.operands) for it in nodes)
        if not is_counted or value.dims.count(self._width) != 1 or not all(map(self._is_by_position, nodes)):
            return None
        axis, result = value.dims.index(self._width), reader.results[0]
        before, rank = value.dims[:axis], result.rank if reader.op in _BROADCASTING else value.rank
        has_rows = before[:1] == (self._rows,) or (reader.op in _BROADCASTING and result.dims[0] == self._rows)
        if not has_rows or product(before) not in (1, self._rows) or (ones := rank - value.rank + axis - 1) < 0:
            return None
        if (value, rank) not in self._made:
            shape = [self._rows, *[1] * ones, *value.dims[axis:]]
            self._made[value, rank] = self._emit.reshape(self._flattened(value), shape)
        return self._made[value, rank]

    def _nodes_behind(self, value: Value) -> list[Node]:
        found, pending = set[Node](), [value]
        while pending:
            if (value := pending.pop()) not in self._offsets and (node := value.producer()) and node not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=self._emit.graph.position.__getitem__)

    def _is_by_position(self, node: Node) -> bool:
        """Tells whether the node treats each position by itself, and knows no row and no length but the width."""
        allowed = {*symbols(self._rows), *symbols(self._width)}
        if any(it.is_graph_input() or not allowed.issuperset(it.symbols) for it in (*node.operands, *node.results)):
            return False
        numbers_rows = node.op not in _SHAPED and any(counts_rows(it, self._rows) for it in node.operands)
        is_plain = not (numbers_rows or node.domain or node.subgraphs or node.is_random)
        return is_plain and keeps_rows_apart(node, rule_of(node), self._width, self._layouts)

    def _flattened(self, value: Value) -> str:
        """Writes the value for a batch of one row, which has the tokens of all."""
        emit = self._emit
        if value in self._flat:
            return self._flat[value]
        if value in self._offsets:
            positions = positions_of(emit, self._span.name, indices(emit, self._width))
            positions = emit.op("Add", positions, emit.constant(self._offsets[value], INDEX))
            self._flat[value] = emit.reshape(emit.cast(positions, INDEX, value.dtype), [self._rows * self._width])
        elif value.constant:
            self._flat[value] = value.name
        elif value.known is not None:
            flat = {str(self._rows): 1, str(self._width): self._rows * self._width}
            sizes = np.array([_in_terms_of(size, flat) for size in value.known.flat], object)
            self._flat[value] = emit.folded(sizes.reshape(value.known.shape), value.dtype)
        else:
            (node,) = producers([value])
            results = emit.again(node, *(self._flattened(it) if it else "" for it in node.inputs))
            self._flat.update((old, new) for old, new in zip(node.writes, results, strict=True) if old)
        return self._flat[value]


def _in_terms_of(size: Size, lengths: dict[str, Size]) -> Size:
    if (found := parse_size(str(size), lengths)) is None:
        raise UnsupportedError(f"it computes its positions with the length {size}")
    return found
