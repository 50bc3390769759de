"""Telling which of a decoder's inputs and outputs are its tokens, mask, positions, caches and logits."""

from collections.abc import Sequence, Set

from google.protobuf import json_format

from specc.decoder.caches import cache_writer, decoder_of, replaced_states, slot_axis
from specc.errors import SpeccError, some
from specc.ir.graph import FLOATS, INDEX_TYPES, Graph, Value
from specc.ir.roles import role_of
from specc.layout.size import Size, Symbol, as_size, evaluate, symbols
from specc.schemas.bundle_pb2 import Decoder
from specc.source.model import DECODER_KEY

_COSINES = 7  # among GroupQueryAttention's operands


def interface_of(graph: Graph) -> Decoder | None:
    """Returns `None` for a model without state. For one that cannot generate, the result has only an `obstacle`."""
    states = replaced_states(graph)
    caches = {past: present for past, present in decoder_of(graph).caches.items() if past not in states}
    if not caches and not states:
        return None
    try:
        return _interface(graph, caches, states, _noted(graph))
    except SpeccError as error:
        return Decoder(obstacle=error.message)


def _noted(graph: Graph) -> Decoder:
    """Returns what the joining of several graphs has noted in the model."""
    try:
        noted = json_format.Parse(graph.source.notes or "{}", Decoder(), ignore_unknown_fields=True)
    except json_format.ParseError:
        raise SpeccError(f'its metadata "{DECODER_KEY}" is damaged') from None
    inputs = [value.name for value in graph.inputs]  # `--fix` may have taken some
    return Decoder(
        embeddings=noted.embeddings if noted.embeddings in inputs else "",
        takes_one_token=noted.takes_one_token,
        encoder={"inputs": [it for it in inputs if it in noted.encoder.inputs]} if noted.encoder.inputs else None,
    )


def _interface(graph: Graph, caches: dict[Value, Value], states: dict[Value, Value], decoder: Decoder) -> Decoder:
    held, noted = caches | states, (decoder.embeddings, *decoder.encoder.inputs)
    others = [value for value in graph.inputs if value not in held and value.name not in noted]
    scores = [it for it in graph.outputs if it.dtype in FLOATS and it.rank in (2, 3) and it not in held.values()]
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
    slots = {atom for past, present in caches.items() for atom in symbols(past.dims[slot_axis(present)])}
    tables = (
        length for value in (positions, *_counted_positions(graph, slots)) if value for length in role_of(value).tables
    )
    limits = [*tables, *(table.dims[0] for table in cosines if table.rank)]
    read = {atom for node in graph.nodes for it in node.operands if it.known is not None for atom in it.symbols}
    may_share = mask is not None and read.isdisjoint(slots)
    found = Decoder(
        tokens=tokens.name,
        mask=mask.name if mask else "",
        positions=positions.name if positions else "",
        logits=logits.name,
        caches=[_cache(past, present, may_share) for past, present in caches.items()],
        longest=min((limit for limit in limits if isinstance(limit, int)), default=0),
        counts_tokens=any(node.op == "GroupQueryAttention" for node in writers),
    )
    found.caches.extend(Decoder.Cache(past=it.name, present=states[it].name, is_replaced=True) for it in states)
    if decoder.encoder.inputs:
        _describe_encoder(graph, decoder.encoder)
    found.MergeFrom(decoder)
    return found


def _describe_encoder(graph: Graph, encoder: Decoder.Encoder) -> None:
    """Adds which of its inputs take a text, and how long that may be."""
    matrices = [value for name in encoder.inputs if (value := graph.values[name]).rank == 2]
    encoder.mask = next((value.name for value in matrices if "mask" in value.name), "")
    tables = (it for it in matrices if it.name != encoder.mask and it.dtype in INDEX_TYPES and _table_rows(it))
    if tokens := next(tables, None):
        counting = (node.output() for node in graph if node.op == "Range" and node.output().dims == tokens.dims[1:])
        limits = (length for value in counting for length in role_of(value).tables if isinstance(length, int))
        encoder.tokens, encoder.vocabulary, encoder.longest = tokens.name, _table_rows(tokens), min(limits, default=0)


def _counted_positions(graph: Graph, slots: Set[Symbol]) -> list[Value]:
    """Returns the positions that a decoder counts for itself, from the length of its cache on."""
    starts = {as_size(atom) for atom in slots}
    ranges = (node for node in graph if node.op == "Range" and node.input().known is not None)
    return [node.output() for node in ranges if not starts.isdisjoint(node.input().known.flat)]  # type: ignore[union-attr]


def _tokens(inputs: Sequence[Value], score_counts: Set[Size]) -> Value:
    """Returns the input that has the token ids.

    Learned positions index a table just as tokens do. The usual names tell them apart, and else the table that has a
    row for each score does.
    """
    found = [value for value in inputs if value.dtype in INDEX_TYPES and value.rank == 2 and _table_rows(value)]
    if not found:
        is_embedded = any(value.dtype in FLOATS and value.rank == 3 for value in inputs)
        advice = "; if it takes embeddings, compile the folder that also has its embed_tokens.onnx" * is_embedded
        raise SpeccError(f"no input of it is token ids that index a table{advice}")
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
    """Some exporters give each input's lengths names of their own. Positions may have several axes."""
    lengths = zip(value.dims[::-1], tokens.dims[::-1], strict=False)
    has_rank = value.rank in (1, 2) or (value.rank == 3 and isinstance(value.dims[0], int))
    return has_rank and all(a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in lengths)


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
