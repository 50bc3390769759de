"""Opening a whole model. Several graphs become one that takes the encoder's inputs, the decoder's tokens and its cache.

Exporters tell by their names which tensors pass from graph to graph. The joined model's metadata keeps what its graph
cannot show, as the `Decoder` message of `schemas/bundle.proto`.
"""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format
from onnx import TensorProto, numpy_helper

from specc.errors import SpeccError
from specc.ir.builder import Builder
from specc.ir.graph import INDEX_TYPES
from specc.ir.names import fresh
from specc.passes.join.compose import Composer, as_part, opset_of, pruned
from specc.passes.join.merged import branch_of, cross_attention_part, switching_node, with_cache_on
from specc.schemas.bundle_pb2 import Decoder
from specc.source.constant import numpy_type
from specc.source.folder import DECODER, EMBEDDING, ENCODER, FIRST_DECODER
from specc.source.model import DECODER_KEY, ModelLike, Source, open_graphs

_ENCODED, _ENCODED_MASK = "encoder_hidden_states", "encoder_attention_mask"
_OF_THE_ENCODER = re.compile(r"^past.*(encoder|cross)")


def open_model(model: ModelLike | Source, dtype: str | None = None) -> Source:
    """Opens a model as `open_graphs` does, and joins its graphs. A file that is named stays as it is."""
    graphs = open_graphs(model, dtype)
    main = graphs[DECODER]
    if isinstance(model, Source) or (len(graphs) == 1 and not (main.dtype and _is_merged_alone(main.proto))):
        return main
    try:
        return _joined(graphs)
    except SpeccError as error:
        error.place = error.place or str(main.folder)
        raise


def _is_merged_alone(model: onnx.ModelProto) -> bool:
    return switching_node(model) is not None and all(info.name != _ENCODED for info in model.graph.input)


def _joined(graphs: Mapping[str, Source]) -> Source:
    main, opset = graphs[DECODER], max(opset_of(source.proto) for source in graphs.values())
    folder = Path(os.path.commonpath([Path(source.place).absolute().parent for source in graphs.values()]))
    folder = main.folder if main.folder and main.folder.absolute() == folder else folder
    whole = replace(main, path=folder / Path(main.place).name, parts=tuple(graphs.values()))
    parts = {role: as_part(source, folder, opset) for role, source in graphs.items()}
    if switching_node(merged := parts[DECODER]):
        parts |= {FIRST_DECODER: branch_of(merged, "else_branch"), DECODER: branch_of(merged, "then_branch")}
    first = parts.pop(FIRST_DECODER, None)
    joiner = _Joiner(whole, parts, first)
    # A merged decoder by itself keeps its switch, so that `--fix` can still choose the other branch.
    model = joiner.model if len(graphs) > 1 else with_cache_on(merged)
    joiner.decoder.takes_one_token = ENCODER in parts or bool(first and _adds_one_token(merged))
    notes = _metadata(graphs.values())
    onnx.helper.set_model_props(model, notes | {DECODER_KEY: json_format.MessageToJson(joiner.decoder, indent=None)})
    uncached = replace(whole, proto=_Joiner(whole, parts | {DECODER: first}, None).model if first else model)
    return replace(whole, proto=model, uncached=uncached if first or ENCODER in parts else None)


def _metadata(graphs: Iterable[Source]) -> dict[str, str]:
    merged: dict[str, str] = {}
    for entry in (entry for source in graphs for entry in source.proto.metadata_props):
        if merged.setdefault(entry.key, entry.value) != entry.value and entry.key.startswith("specc."):
            fix = "`specc convert FILE --to plain` removes them; then give one spec for all with --spec"
            raise SpeccError("its graphs have different annotations inside", fix)
    return merged


def _adds_one_token(model: onnx.ModelProto) -> bool:
    """Tells whether the exporter declares that a cache grows by one. Such a graph may lack a causal mask."""
    lengths = (dim.dim_param for info in model.graph.output for dim in info.type.tensor_type.shape.dim)
    return any(length.endswith("+ 1") for length in lengths)


class _Joiner:
    """Makes `model` of the `parts`. The `first` decoder gives the keys and values that the encoder does not."""

    def __init__(self, whole: Source, parts: Mapping[str, onnx.ModelProto], first: onnx.ModelProto | None) -> None:
        assert whole.folder is not None
        self._whole, self.decoder, step = whole, Decoder(), parts[DECODER]
        step = pruned(step, (it.name for it in step.graph.output if _is_wanted(it.name)))
        self._open = {info.name: info for info in _required(step)}  # the decoder's inputs that nothing feeds yet
        self._feeds: dict[str, str] = {}
        self._composer = Composer(step, [*parts.values(), *filter(None, [first])], whole.folder)
        self.model = self._composer.model
        if ENCODER in parts:
            self._add_encoder(parts[ENCODER], first)
        if EMBEDDING in parts:
            self._add_embedding(parts[EMBEDDING])
        self._feeds |= {name: self._declare(info) for name, info in self._open.items()}
        self._composer.add(step, self._feeds, None)
        self.model.graph.output.extend(step.graph.output)

    def _declare(self, info: onnx.ValueInfoProto) -> str:
        """Adds an input. As in transformers, the decoder's gives way to the encoder's of the same name."""
        is_taken = any(other.name == info.name for other in self.model.graph.input)
        name = fresh(self._composer.taken, f"decoder_{info.name}") if is_taken else info.name
        self._composer.taken.setdefault(name, 0)
        self.model.graph.input.add(name=name, type=info.type)
        return name

    def _feed(self, offered: Mapping[str, str]) -> None:
        for name in [name for name in self._open if name in offered]:
            self._feeds[name] = offered[name]
            del self._open[name]

    def _add_encoder(self, encoder: onnx.ModelProto, first: onnx.ModelProto | None) -> None:
        inputs = {info.name: self._declare(self._with_own_lengths(info)) for info in _required(encoder)}
        self.decoder.encoder.inputs.extend(inputs.values())
        outputs = [info.name for info in encoder.graph.output]
        sources = {_ENCODED: _ENCODED if _ENCODED in outputs else outputs[0]}
        pasts = {name: re.sub("^past(_key_values)?", "present", name) for name in self._open}
        pasts = {name: present for name, present in pasts.items() if _OF_THE_ENCODER.match(name)}
        sources |= {name: present for name, present in pasts.items() if present in outputs}
        made = self._composer.add(pruned(encoder, sources.values()), inputs, "encoder")
        offered = {f"encoder_{name}": it for name, it in inputs.items()} | {k: made[v] for k, v in sources.items()}
        untied = len(self._open)
        if _ENCODED_MASK in self._open.keys() - offered.keys():
            offered[_ENCODED_MASK] = self._ones_like(offered[_ENCODED], self._open[_ENCODED_MASK])
        self._feed(offered)
        given = {info.name for info in first.graph.output} if first else set()
        if first and (wanted := {name: it for name, it in pasts.items() if name in self._open and it in given}):
            part = cross_attention_part(replace(self._whole, proto=first), wanted.values(), offered)
            made = self._composer.add(part, offered, "cross")
            self._feed({name: made[present] for name, present in wanted.items()})
        if len(self._open) == untied:
            fix = f'name one of its files; an encoder is joined to a decoder that takes "{_ENCODED}"'
            raise SpeccError("this holds an encoder, and a decoder that takes none of its results", fix)

    def _ones_like(self, encoded: str, mask: onnx.ValueInfoProto) -> str:
        """Returns the mask for an encoder that takes none, and so hides nothing."""
        emit = self._builder("unmasked")
        shape = emit.op("Gather", emit.op("Shape", encoded), emit.sizes([0, 1]))
        return emit.op("Expand", emit.constant(1, mask.type.tensor_type.elem_type), shape)

    def _builder(self, scope: str) -> Builder:
        emit = Builder(self._composer.opsets, self._composer.taken)
        emit.proto, emit.scope, emit.prefix = self.model.graph, f"specc.{scope}", f"specc.{scope}/"
        return emit

    def _with_own_lengths(self, info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        """Gives an encoder's input the decoder's batch, and for each other length a name that the decoder lacks."""
        info, own = copy.deepcopy(info), [it for it in self._open.values() if "encoder" not in it.name]
        shapes = [it.type.tensor_type.shape.dim for it in own if not _OF_THE_ENCODER.match(it.name)]
        taken = {dim.dim_param for shape in shapes for dim in shape} - {""}
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not axis and not dim.dim_value and shapes and shapes[0]:
                dim.CopyFrom(shapes[0][0])
            elif dim.dim_param in taken:
                dim.dim_param = f"encoder_{dim.dim_param}"
        return info

    def _add_embedding(self, embedding: onnx.ModelProto) -> None:
        """Feeds the decoder the tokens' embeddings. A token below 0 stands for the embedding that the caller gives."""
        wired = [self._open[info.name] for info in embedding.graph.output if info.name in self._open]
        if not wired:
            return
        embedding = pruned(embedding, (info.name for info in wired))
        if not (ids_inputs := [it for it in _required(embedding) if it.type.tensor_type.elem_type in INDEX_TYPES]):
            raise SpeccError("its embedding graph takes no token ids")
        tokens, others = ids_inputs[0], [info for info in _required(embedding) if info.name != ids_inputs[0].name]
        embedding.graph.initializer.extend(map(_no_features, others))
        shape = wired[0].type.tensor_type.shape.dim
        for own, theirs in zip(tokens.type.tensor_type.shape.dim, shape, strict=False):
            own.CopyFrom(theirs)
        ids = self._declare(self._open.pop(tokens.name, tokens))
        self._feeds[tokens.name] = ids
        if len(wired) > 1:  # given embeddings would not tell what the decoder's other inputs are
            self._feed(self._composer.add(embedding, {tokens.name: ids}, "embedding"))
            return
        emit = self._builder("embedding")
        zero = emit.constant(0, tokens.type.tensor_type.elem_type)
        is_given = emit.op("Less", ids, zero)
        made = self._composer.add(embedding, {tokens.name: emit.op("Where", is_given, zero, ids)}, "embedding")
        self.decoder.embeddings, name = self._declare(wired[0]), wired[0].name
        looked_up = emit.cast(made[name], *(it.type.tensor_type.elem_type for it in (*embedding.graph.output, *wired)))
        chosen = emit.op("Where", emit.op("Unsqueeze", is_given, axes=[2]), self.decoder.embeddings, looked_up)
        self._feed({name: chosen})


def _required(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in stored]


def _is_wanted(output: str) -> bool:
    """The encoder's keys and values stay inside the joined model, and attention's weights are not computed for it."""
    return not re.match(r"present.*(encoder|cross)|(cross|decoder)_attentions", output)


def _no_features(info: onnx.ValueInfoProto) -> TensorProto:
    """Returns the features of no image or sound, for an embedding graph that can also take those."""
    kind = info.type.tensor_type
    empty = np.zeros([dim.dim_value for dim in kind.shape.dim], numpy_type(kind.elem_type))
    return numpy_helper.from_array(empty, info.name)
