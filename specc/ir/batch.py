"""Which dimension of the inputs is the batch, and which lengths the operators tie together."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from specc.errors import UnsupportedError
from specc.ir.graph import Graph, Node, Value
from specc.ir.infer.shapes import joined_shapes
from specc.ir.inputs import declared_inputs
from specc.ir.schema import BROADCASTING, CONTRIB
from specc.layout.size import Shape, Size, broadcast_parts, quotient, symbol, symbols

# For each operand, the dimension that has the batch.
_BATCH_DIMS: dict[str, dict[int, int]] = {
    **dict.fromkeys(["DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"], {0: 1, 4: 0, 5: 1, 6: 1}),  # noqa: RUF024
    "CausalConvWithState": {0: 0, 3: 0},
    "EmbedLayerNormalization": {0: 0, 1: 0, 7: 0},
    "GridSample": {0: 0, 1: 0},
    "GroupQueryAttention": {0: 0, 1: 0, 2: 0, 3: 0, 4: 0, 5: 0},
    "LinearAttention": {0: 0, 1: 0, 2: 0, 3: 0, 4: 0, 5: 0},
    "MRotaryEmbedding": {0: 0, 1: 1},
    "MultiHeadAttention": {0: 0, 1: 0, 2: 0, 6: 0, 7: 0},
}
# The operands that have a place for each cached and new key, and the first of the two caches.
_KEYED = {("", "Attention"): ((3,), 4), (CONTRIB, "MultiHeadAttention"): ((4, 5), 6)}

_KERNELS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # the operand that is the kernel


class Tie(NamedTuple):
    """Two lengths that a node needs to be equal."""

    left: Size
    right: Size
    broadcasts: bool = False  # then either may be 1 instead


def batch_dimensions(graph: Graph) -> list[tuple[Value, int]]:
    """Where the inputs have the batch: the symbol that most of them start with, even if `--dim` has bound it.

    With no such symbol it is the first input's first dimension, and propagation finds the inputs that share it.
    """
    declared = {value.name: value.dims for value in declared_inputs(graph.source.proto.graph, graph.batch_aliases)}
    inputs = [value for value in graph.inputs if value.rank and declared[value.name]]
    firsts = Counter(declared[v.name][0] for v in inputs if not isinstance(declared[v.name][0], int))
    if not firsts:
        return [(value, 0) for value in graph.inputs if value.rank][:1]
    ((batch, _),) = firsts.most_common(1)
    return [(value, declared[value.name].index(batch)) for value in inputs if batch in declared[value.name]]


def batch_of(graph: Graph) -> Size:
    """Its length, or 1 where no input has one."""
    return next((value.dims[dim] for value, dim in batch_dimensions(graph)), 1)


def batch_names(graph: Graph, may_broadcast: bool) -> set[Size]:
    """The symbols of the inputs that are tied to the batch, with its own. Exporters often name it anew in each."""
    found, plain = {batch_of(graph)}, set(map(symbol, graph.symbolic_dims))
    nodes = {node.signature: node for node in graph.nodes}.values() if len(plain) > 1 and found <= plain else ()
    tied = (
        tie for node in nodes for tie in ties(node) if tie.left != tie.right and (may_broadcast or not tie.broadcasts)
    )
    groups = [
        {*broadcast_parts(tie.left), *broadcast_parts(tie.right)} if may_broadcast else {*tie[:2]} for tie in tied
    ]
    while more := [group for group in groups if group <= plain and group & found and group - found]:
        found.update(*more)
    is_ambiguous = any(sum(length in found for length in value.dims) > 1 for value in graph.inputs)
    return {batch_of(graph)} if is_ambiguous else found


def depends_on(size: Size, batch: Size) -> bool:
    return not set(symbols(size)).isdisjoint(symbols(batch))


def ties(node: Node) -> Iterator[Tie]:
    if any(value.sizes is None for value in node.operands):
        return
    try:
        yield from _ties(node, [value.dims for value in node.operands])
    except (UnsupportedError, IndexError):  # the operands are not those of the operator that is meant
        return


def _ties(node: Node, shapes: list[Shape]) -> Iterator[Tie]:
    if node.op in BROADCASTING:
        yield from _broadcast_ties(shapes)
    elif node.op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        yield from _broadcast_ties(shapes[:2])
    elif node.op in ("Concat", "QLinearConcat"):
        first, *others = joined_shapes(node)
        kept = [dim for dim in range(len(first)) if dim != node.attrs["axis"] % len(first)]
        yield from (Tie(first[dim], other[dim]) for other in others for dim in kept)
    elif node.op == "MatMul":
        yield Tie(shapes[0][-1], shapes[1][-2:][0])
        yield from _broadcast_ties([shape[:-2] for shape in shapes])
    elif node.op in _KERNELS:
        yield Tie(shapes[0][1], shapes[_KERNELS[node.op]][1] * node.attrs.get("group", 1))
    elif (places := _BATCH_DIMS.get(node.op)) and not node.attrs.get("state_window"):
        dims = {at: 0 if node.attrs.get("layout") else dim for at, dim in places.items() if node.has_input(at)}
        yield from itertools.starmap(Tie, itertools.pairwise(node.input(at).dims[dim] for at, dim in dims.items()))
    if node.op == "GroupQueryAttention" and node.has_input(3):
        yield from _cache_ties(node)
    elif (node.domain, node.op) in _KEYED:
        yield from _key_ties(node, *_KEYED[node.domain, node.op])


def _broadcast_ties(shapes: list[Shape]) -> Iterator[Tie]:
    for first, second in itertools.combinations(shapes, 2):
        yield from (Tie(*pair, True) for pair in zip(first[::-1], second[::-1], strict=False) if 1 not in pair)


def _cache_ties(node: Node) -> Iterator[Tie]:
    """A cache has the size of a head. It holds a window of tokens, or else all before the new ones."""
    heads = node.attrs["num_heads"] + (0 if node.has_input(1) else 2 * node.attrs["kv_num_heads"])
    (_, new, width), (_, _, past, stored), total = node.input().dims[:3], node.input(3).dims[:4], node.input(6).known
    if (size := quotient(width, heads * (2 if node.attrs.get("kv_cache_bit_width") == 4 else 1))) is not None:
        yield from (Tie(length, size) for length in (stored, node.input(4).dims[3]))
    if node.attrs.get("sliding_window_cache"):
        yield Tie(past, node.attrs["local_window_size"])
    elif total is not None and total.size == 1:
        yield Tie(past + new, total.item())


def _key_ties(node: Node, masks: tuple[int, ...], past: int) -> Iterator[Tie]:
    """Keys and values are equally many, in the caches too, and a mask covers the cached keys and the new ones."""
    keys = node.input(1).dims[-2]
    if node.input(1).rank > 4:  # they are packed
        return
    yield Tie(keys, node.input(2).dims[-2])
    if node.has_input(past):
        cached, heads = node.input(past).dims[2], node.attrs.get("kv_num_heads") or node.attrs.get("num_heads")
        keys = keys + cached
        yield Tie(cached, node.input(past + 1).dims[2])
        for new, cache in ((node.input(1), node.input(past)), (node.input(2), node.input(past + 1))):
            yield Tie(new.dims[0], cache.dims[0])
            if (size := quotient(new.dims[-1], heads if new.rank == 3 and heads else 1)) is not None:
                yield Tie(cache.dims[3], size)
    for mask in (node.input(index) for index in masks if node.has_input(index)):
        if mask.rank > 1 and mask.dims[-1] != 1:
            yield Tie(keys, mask.dims[-1], broadcasts=True)
