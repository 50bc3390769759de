"""Finding a model's graphs among the files of a folder or a repository."""

import posixpath
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specc.errors import SpeccError, UsageError, flag_text, nearest
from specc.source.exporters import converting_commands

PLAIN = "fp32"
# What transformers.js calls each type, and how the names of its files end.
DTYPE_SUFFIXES = {PLAIN: "", "q8": "_quantized"} | {
    name: f"_{name}" for name in ("fp16", "int8", "uint8", "q4", "q4f16", "bnb4", "q2", "q2f16", "q1", "q1f16")
}

ENCODER, EMBEDDING, DECODER = "encoder", "embedding", "decoder"
FIRST_DECODER = "first decoder"  # the decoder for a text's first call, which takes no cache

# For each role, the names that Optimum, transformers.js, onnxruntime-genai and mobius give its file, best first.
_STEMS = {
    ENCODER: ("encoder_model", "encoder"),
    EMBEDDING: ("embed_tokens", "embedding"),
    DECODER: ("model", "decoder_model_merged", "decoder_with_past_model", "decoder_model", "decoder"),
}
_MOST_LISTED = 8

ReadSettings = Callable[[str], Mapping[str, Any]]  # gives the fields of a JSON file in the folder, if it is there
GraphFiles = dict[str, str]  # the file of each role. A model of one graph has only `DECODER`, whatever it does.


def choose_graphs(
    files: Sequence[str], dtype: str | None, settings: ReadSettings, place: str, origin: str
) -> GraphFiles:
    """Returns the files of the one model of that type, or without a type of the plain one.

    `origin` is what an exporter would call the place.
    """
    if dtype is not None and dtype not in DTYPE_SUFFIXES:
        raise UsageError(f'there is no dtype "{dtype}"', nearest(dtype, DTYPE_SUFFIXES))
    visible = sorted(file for file in files if not any(part.startswith(".") for part in file.split("/")))
    if not (models := [file for file in visible if file.endswith(".onnx")]):
        if any(file.endswith(".safetensors") for file in visible):
            message = "this holds safetensors, which are weights without a graph; convert them to ONNX first"
            commands = converting_commands(settings("config.json"), origin, origin == place)
            raise SpeccError(message, *commands, place=place)
        raise SpeccError("this holds no .onnx file", place=place)
    if dtype is None and len(models) == 1:
        return {DECODER: models[0]}
    if dtype is None and DECODER in (named := _named_graphs(settings)) and all(it in models for it in named.values()):
        return named
    offered = {name: found for name in DTYPE_SUFFIXES if (found := _models_of_type(models, name))}
    if len(found := offered.get(dtype or PLAIN, [])) == 1:
        return found[0]
    if offered and not found:
        flags = ", ".join(flag_text("--dtype", name) for name in offered)
        raise SpeccError(f"this holds no whole model in {dtype or 'plain files'}", f"it has {flags}", place=place)
    more = [f"and {len(models) - _MOST_LISTED} more"] * (len(models) > _MOST_LISTED)
    names = [shlex.quote(f"{place.rstrip('/')}/{file}") for file in models[:_MOST_LISTED]]
    raise SpeccError(f"this holds {len(models)} ONNX models; name one", *names, *more, place=place)


def _named_graphs(settings: ReadSettings) -> GraphFiles:
    """Returns the files that onnxruntime-genai's settings name."""
    model = settings("genai_config.json").get("model")
    parts = {role: model.get(role) for role in _STEMS} if isinstance(model, dict) else {}
    return {role: part["filename"] for role, part in parts.items() if isinstance(part, dict) and "filename" in part}


def _models_of_type(models: Sequence[str], dtype: str) -> list[GraphFiles]:
    """Returns the model in this type, if there is one. If several folders have such files, each has an entry."""
    folders, parents = dict[str, dict[str, str]](), set(map(posixpath.dirname, models))
    for file in models:
        path = file.removesuffix(".onnx")
        own = next((name for name, suffix in DTYPE_SUFFIXES.items() if suffix and path.endswith(suffix)), PLAIN)
        folder, stem = posixpath.split(path.removesuffix(DTYPE_SUFFIXES[own]))
        if folder and stem == "model" and posixpath.join(posixpath.dirname(folder), DECODER) in parents:
            folder, stem = posixpath.split(folder)  # each graph has a folder of its own
        folders.setdefault(folder, {}).setdefault(stem, "")
        if own == dtype:
            folders[folder][stem] = file
    found = [_with_roles(stems) for stems in folders.values() if any(stems.values())]
    return [graphs for graphs in found if graphs] if len(found) == 1 else found


def _with_roles(stems: Mapping[str, str]) -> GraphFiles:
    """Finds the model among a folder's graphs. Each has its file, or nothing if the folder has it in other types only.

    The result is empty where a part is missing, or where other graphs leave it open which model is meant.
    """
    chosen = {}
    for role, names in _STEMS.items():
        if present := [name for name in names if name in stems]:
            chosen[role] = next((name for name in present if stems[name]), present[0])
    if chosen.get(DECODER) == "decoder_with_past_model" and "decoder_model" in stems:
        chosen[FIRST_DECODER] = "decoder_model"
    main = chosen.setdefault(DECODER, min(stems, key=len))
    others = (stem for stem in stems if stem not in _STEMS[DECODER] and not stem.startswith(f"{main}_"))
    is_clear = main in _STEMS[DECODER] if chosen.keys() & {ENCODER, EMBEDDING} else not any(others)
    graphs = {role: stems[stem] for role, stem in chosen.items()}
    return graphs if is_clear and all(graphs.values()) else {}
