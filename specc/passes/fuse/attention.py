"""Attention over a cache that grows as GroupQueryAttention, whose cache is shared between past and present.

That changes how the decoder is called: a row's tokens start at slot 0, and its mask only says how many there are.
"""

from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from specc.ir.constant import Array
from specc.ir.graph import Graph, Node, Value
from specc.ir.schema import CONTRIB, SPECC
from specc.layout.size import UndecidableError, symbols
from specc.passes.fold import infer_shapes, remove_dead_nodes
from specc.passes.fuse.patterns import by_head, by_token, made_by, scalar_of
from specc.passes.fuse.trial import Trial, Trials
from specc.passes.rewrite import Editor, rewrite
from specc.schemas.bundle_pb2 import Decoder

_MOVES = ("Cast", "Expand", "Reshape", "Tile", "Transpose", "Unsqueeze")
_SCALINGS = ("Div", "Mul")
_TRIALS = (Trial(2, 3, 0), Trial(2, 1, 5), Trial(1, 4, 3))


@dataclass
class _Attention:
    """What lies on the way from a product with the values back to the query and the caches."""

    scale: float = 1.0
    softcap: float = 0.0
    masks: list[Value] = field(default_factory=list)


def fuse_attention(graph: Graph, decoder: Decoder, trials: Trials, longest: int) -> bool:
    """Tells whether every cache is shared now, for texts of up to `longest` tokens. If not, the graph is spoilt."""
    caches = {graph.values[it.present]: graph.values[it.past] for it in decoder.caches if it.present in graph.values}
    if not caches:
        return True
    fuser = _Fuser(graph, caches, trials, longest)
    rewrite(graph, fuser.rule)
    emit = Editor(graph)
    for present, past in caches.items():
        if 0 in past.dims:  # this rank has no head
            fuser.shared[present] = emit.value(emit.op("Identity", past.name))
    if caches.keys() - fuser.shared.keys():
        return False
    for present, new in fuser.shared.items():
        graph.replace_output(present, new)
    graph.refresh()
    infer_shapes(graph)
    remove_dead_nodes(graph)
    return not fuser.depends_on_slots()


class _Fuser:
    def __init__(self, graph: Graph, caches: dict[Value, Value], trials: Trials, longest: int) -> None:
        self._graph, self._caches, self._trials, self._longest = graph, caches, trials, longest
        self.shared: dict[Value, Value] = {}  # each present, and what takes its place
        self._lengths: list[str] = []
        self._own: set[Node] = set()
        self._activations = set(graph.inputs) - {trials.mask, trials.positions}
        for node in graph.nodes:
            if node.domain == SPECC or not self._activations.isdisjoint(node.operands):
                self._activations.update(node.results)

    def rule(self, emit: Editor, node: Node) -> str | None:
        if node.op != "MatMul" or (mask := self._trials.mask) is None:
            return None
        try:
            return self._fused(emit, node, mask)
        except UndecidableError:
            return None

    def depends_on_slots(self) -> bool:
        """Whether anything else reads the mask, a cache or their lengths, as positions that are not an input do."""
        given = {*self._caches.values(), *filter(None, [self._trials.mask])}
        lengths = {atom for past in self._caches.values() for atom in symbols(past.dims[2])}
        lengths.update(symbols(self._trials.mask.dims[1]) if self._trials.mask else ())
        own = self._own | {value.owner for value in self.shared.values()}
        operands = (value for node in self._graph.nodes if node not in own for value in node.operands)
        return any(value in given or not lengths.isdisjoint(value.symbols) for value in operands)

    def _fused(self, emit: Editor, node: Node, mask: Value) -> str | None:
        found = _Attention()
        if (values := self._before(node.input(1), found, _MOVES)) not in self._caches:
            return None
        weights = self._before(node.input(), found, (*_MOVES, *_SCALINGS, "Add", "Softmax", "Tanh", "Where"))
        if (scores := made_by(weights, "MatMul")) is None:
            return None
        keys, query = self._before(scores.input(1), found, _MOVES + _SCALINGS), self._query(scores.input(), found)
        (past_key, key), (past_value, value) = self._parts(keys), self._parts(values)
        if not query.rank == key.rank == value.rank == 4 or not isinstance(query.dims[1] * key.dims[1], int):
            return None
        window, lengths = self._window(found.masks), self._lengths or _lengths(emit, mask)
        counting = set(emit.added)
        merged, *presents = emit.ops(
            3,
            "GroupQueryAttention",
            *(by_token(emit, x) for x in (query, key, value)),
            past_key.name,
            past_value.name,
            *lengths,
            domain=CONTRIB,
            num_heads=query.dims[1],
            kv_num_heads=key.dims[1],
            scale=found.scale,
            softcap=found.softcap,
            local_window_size=window,
        )
        fused = emit.reshape(by_head(emit, merged, query), node.output().dims, query.dims)
        shared = dict(zip((keys, values), map(emit.value, presents), strict=True))
        trials = [*_TRIALS, *[Trial(1, 2, window)] * (window > 0)]
        operands = [query, key, value, past_key, past_value]
        if not self._trials.agree({node.output(): emit.value(fused), **shared}, operands, trials):
            return None
        self.shared |= shared
        self._lengths, self._own = lengths, self._own | counting
        return fused

    def _before(self, value: Value, found: _Attention, ops: tuple[str, ...]) -> Value:
        """Goes back through these operators, and notes what they do to the scores."""
        while node := made_by(value, *ops):
            value = self._through(node, found)
        return value

    def _through(self, node: Node, found: _Attention) -> Value:
        if not (varying := [value for value in node.operands if value in self._activations]):
            raise UndecidableError
        others = [value for value in node.operands if value not in varying]
        if node.op in _SCALINGS:
            if not others or not (factor := scalar_of(others[0])):
                raise UndecidableError
            found.scale *= factor if node.op == "Mul" else 1 / factor
        elif node.op == "Tanh":
            found.softcap = found.scale
        elif node.op in ("Add", "Where"):
            found.masks += [value for value in others if scalar_of(value) is None]
        return varying[-1]

    def _query(self, value: Value, found: _Attention) -> Value:
        while node := made_by(value, *_SCALINGS, *(() if value.rank == 4 else _MOVES)):
            if node.op in _SCALINGS and all(scalar_of(each) is None for each in node.operands):
                break
            value = self._through(node, found)
        return value

    def _parts(self, present: Value) -> tuple[Value, Value]:
        """The cache, and what is added to it."""
        node = made_by(present, "Concat")
        if node is None or len(node.inputs) != 2 or self._caches.get(present) is not node.input():
            raise UndecidableError
        return node.input(0), node.input(1)

    def _window(self, masks: list[Value]) -> int:
        """How many tokens each one sees, or -1 for all. A short trial would miss a long window."""
        totals = sorted({self._longest, *(self._longest * share // 7 + 1 for share in (3, 5))})
        counts = [int(seen.sum()) if (seen := self._seen(masks, total))[-seen.sum() :].all() else 0 for total in totals]
        if counts != [min(counts[-1], total) for total in totals] or not counts[-1]:
            raise UndecidableError
        return -1 if counts[-1] == self._longest else counts[-1]

    def _seen(self, masks: list[Value], total: int) -> Array:
        """The slots that the last of `total` tokens treats as it does its own."""
        seen = np.ones(total, bool)
        for mask in (mask for mask in masks if mask.dims[-1:] != (1,)):  # the others treat all slots alike
            rows = self._trials.value_of(mask, Trial(1, 1, total - 1))
            if rows.shape[-1:] != (total,):
                raise UndecidableError
            seen &= (rows == rows[..., -1:]).reshape(-1, total).all(0)
        return seen


def _lengths(emit: Editor, mask: Value) -> list[str]:
    """Each row's last position, and the most tokens that a row can have."""
    counts = emit.op("ReduceSum", emit.cast(mask.name, mask.dtype, TensorProto.INT64), axes=[1], keepdims=0)
    numbers = emit.op("Sub", counts, emit.scalar(1)), emit.scalar(mask.dims[1])
    return [emit.cast(number, TensorProto.INT64, TensorProto.INT32) for number in numbers]
