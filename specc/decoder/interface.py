"""Telling which of a decoder's inputs and outputs are its tokens, mask, positions, caches and logits."""

from collections.abc import Sequence, Set

from specc.decoder.caches import cache_writer, decoder_of, slot_axis
from specc.errors import SpeccError, some
from specc.ir.graph import FLOATS, INDEX_TYPES, Graph, Value
from specc.ir.roles import role_of
from specc.layout.size import Size, evaluate, symbols
from specc.schemas.bundle_pb2 import Decoder

_COSINES = 7  # among GroupQueryAttention's operands


def interface_of(graph: Graph) -> Decoder | None:
    """Returns `None` for a model without caches. For one that cannot generate, the result has only an `obstacle`."""
    if not (caches := decoder_of(graph).caches):
        return None
    try:
        return _interface(graph, caches)
    except SpeccError as error:
        return Decoder(obstacle=error.message)


def _interface(graph: Graph, caches: dict[Value, Value]) -> Decoder:
    others = [value for value in graph.inputs if value not in caches]
    scores = [it for it in graph.outputs if it.dtype in FLOATS and it.rank in (2, 3) and it not in caches.values()]
    tokens = _tokens(others, {value.dims[-1] for value in scores})
    others.remove(tokens)
    masks = [value for value in others if value.rank == 2 and role_of(value).kind != "index"]
    mask = _take(others, [value for value in masks if value.dims[1] != tokens.dims[1]] or _masks(masks))
    positions = _take(others, [value for value in others if value.dtype in INDEX_TYPES and _is_like(value, tokens)])
    if others:
        raise SpeccError(f"its input {some([value.name for value in others])} is no token, mask, position or cache")
    vocabulary = _table_rows(tokens)
    # A table may have rows for tokens that are never generated, such as an image's.
    named = [value for value in scores if "logits" in value.name and evaluate(value.dims[-1]) <= vocabulary]
    logits = next(iter(named or [value for value in scores if value.dims[-1] == vocabulary]), None)
    if logits is None:
        raise SpeccError(f"no output of it has a score for each of its {vocabulary} tokens")
    writers = [cache_writer(present) for present in caches.values()]
    cosines = [node.input(_COSINES) for node in writers if node.has_input(_COSINES) and node.attrs.get("do_rotary")]
    limits = [*(role_of(positions).tables if positions else ()), *(table.dims[0] for table in cosines if table.rank)]
    read = {atom for node in graph.nodes for it in node.operands if it.known is not None for atom in it.symbols}
    slots = (atom for past, present in caches.items() for atom in symbols(past.dims[slot_axis(present)]))
    may_share = mask is not None and read.isdisjoint(slots)
    return Decoder(
        tokens=tokens.name,
        mask=mask.name if mask else "",
        positions=positions.name if positions else "",
        logits=logits.name,
        caches=[_cache(past, present, may_share) for past, present in caches.items()],
        longest=min((limit for limit in limits if isinstance(limit, int)), default=0),
        counts_tokens=any(node.op == "GroupQueryAttention" for node in writers),
    )


def _tokens(inputs: Sequence[Value], score_counts: Set[Size]) -> Value:
    """Returns the input that has the token ids.

    Learned positions index a table just as tokens do. The usual names tell them apart, and else the table that has a
    row for each score does.
    """
    found = [value for value in inputs if value.dtype in INDEX_TYPES and value.rank == 2 and _table_rows(value)]
    if not found:
        raise SpeccError("no input of it is token ids that index a table")
    found = [value for value in found if "position" not in value.name.lower()] or found
    found = [value for value in found if _table_rows(value) in score_counts] or found
    if len(found) > 1:
        names = " and ".join(f'"{value.name}"' for value in found)
        raise SpeccError(f'{names} index tables alike; name the one that has the positions "position_ids"')
    return found[0]


def _table_rows(indices: Value) -> int:
    return max(map(evaluate, role_of(indices).tables), default=0)


def _masks(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if role_of(value).kind == "mask"]


def _is_like(value: Value, tokens: Value) -> bool:
    """Some exporters give each input's lengths names of their own."""
    lengths = zip(value.dims[::-1], tokens.dims[::-1], strict=False)
    return value.rank in (1, 2) and all(a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in lengths)


def _take(others: list[Value], candidates: Sequence[Value]) -> Value | None:
    """The only candidate, which leaves `others`."""
    if len(candidates) > 1:
        candidates = _masks(candidates)
    if len(candidates) != 1:
        return None
    others.remove(candidates[0])
    return candidates[0]


def _cache(past: Value, present: Value, may_share: bool) -> Decoder.Cache:
    node = cache_writer(present)
    if node.op == "TensorScatter":
        raise SpeccError(f"{node} writes its cache at places that the caller must choose")
    return Decoder.Cache(
        past=past.name,
        present=present.name,
        axis=slot_axis(present),
        is_shared=may_share and node.op == "GroupQueryAttention",
        window=node.attrs["local_window_size"] if node.attrs.get("sliding_window_cache") else 0,
    )
