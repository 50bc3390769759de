"""A model's tokenizer, chat template and settings, as Hugging Face and onnxruntime-genai keep them."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from specc.errors import SpeccError
from specc.files import PathLike, real_path
from specc.source.hub import HUB, Revision, download_present

TOKEN_IDS = "input_ids"  # the input by which a model without a cache is known to read text
TOKENIZER = "tokenizer.json"
SOURCE_PIECES, TARGET_PIECES = "source.spm", "target.spm"
VOCABULARY, TARGET_VOCABULARY = "vocab.json", "target_vocab.json"
_WITH_PIECES = (TARGET_PIECES, VOCABULARY, TARGET_VOCABULARY)  # only Marian's tokenizer needs these
_OF_THE_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_OF_THE_MODEL = ("generation_config.json", "genai_config.json", "config.json", "preprocessor_config.json")
MODULES, SENTENCE_CONFIG, POOLING = "modules.json", "sentence_bert_config.json", "pooling_config.json"
_OF_SENTENCES = (MODULES, SENTENCE_CONFIG, POOLING)  # those of sentence-transformers
_PUBLISHED = {POOLING: "1_Pooling/config.json"}  # where a repository has what a bundle keeps under another name
_ALWAYS_NEEDED = (TOKENIZER, SOURCE_PIECES, *_OF_THE_TOKENIZER, *_OF_THE_MODEL, *_OF_SENTENCES)
TEXT_FILES = (*_ALWAYS_NEEDED, *_WITH_PIECES)

_KEYS_OF_A_MODEL = ("model_type", "architectures", "vocab_size", "eos_token_id", "max_position_embeddings")

TextFiles = dict[str, Path]


def has_tokenizer(files: TextFiles) -> bool:
    return TOKENIZER in files or SOURCE_PIECES in files


def files_of(model: Path, snapshot: Revision | None) -> TextFiles:
    """Returns the text files of a model's file, which lies in that snapshot if it was downloaded."""
    return download_beside(snapshot, model) if snapshot else files_beside(model)


def files_in(folder: Path) -> TextFiles:
    paths = [*((name, folder / name) for name in TEXT_FILES), *((name, folder / it) for name, it in _PUBLISHED.items())]
    return _needed({name: path for name, path in paths if path.is_file()})


def download_beside(snapshot: Revision, model: Path) -> TextFiles:
    """Downloads the text files that a downloaded model needs, each from the nearest folder that has it."""
    names = _needed_names(snapshot.download_nearest(model, [SOURCE_PIECES]))
    found = snapshot.download_nearest(model, _published(names))
    return {name: found[path] for name, path in zip(names, _published(names), strict=True) if path in found}


def files_beside(model: Path) -> TextFiles:
    """Returns the text files in the model's folder, and the others at the root of its repository.

    A repository is a snapshot in the hub's cache, or the folder above an `onnx/` that has no tokenizer itself.
    """
    folder = real_path(model.parent)
    own, places = files_in(folder), [folder]
    if snapshot := next(filter(_is_snapshot, (folder, *folder.parents)), None):
        own, places = files_in(snapshot) | own, [snapshot, snapshot.parent.parent / "blobs"]
    elif folder.name == "onnx" and not has_tokenizer(own) and "genai_config.json" not in own:
        above = _files_of_a_model(folder.parent)
        if has_tokenizer(above) or "config.json" in above:
            own, places = above | own, [folder.parent]
    for file in own.values():
        if not any(real_path(file).is_relative_to(real_path(place)) for place in places):
            raise SpeccError("this link leads outside the model's folder", "put a copy in its place", place=str(file))
    return own


def with_tokenizer(files: TextFiles, place: PathLike | None) -> TextFiles:
    """Replaces the tokenizer among a model's `files` by the one at `place`: a file, a folder or a repository.

    The settings at `place` count only if the model has none of its own, and so does its pooling.
    """
    if place is None:
        return _needed(files)
    is_remote = isinstance(place, str) and place.startswith(HUB)
    path = _download(os.fspath(place)) if is_remote else Path(place)
    given = _files_at(path)
    if not has_tokenizer(given):
        cause = (
            f"this holds no {TOKENIZER} and no {SOURCE_PIECES}" if path.is_dir() else "there is no such file or folder"
        )
        raise SpeccError(f"there is no tokenizer here: {cause}", place=os.fspath(place))
    for names in (_OF_THE_MODEL, _OF_SENTENCES):
        if own := {name: files[name] for name in names if name in files}:
            given = {name: file for name, file in given.items() if name not in names} | own
    return given


def read_text(files: TextFiles, name: str) -> str:
    try:
        return files[name].read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SpeccError(f"cannot read this: {error}", place=str(files[name])) from None


def json_value(files: TextFiles, name: str) -> Any:
    """Returns what a JSON file holds, and `None` if there is no such file."""
    try:
        return json.loads(read_text(files, name)) if name in files else None
    except (ValueError, RecursionError) as error:
        raise SpeccError("this is not JSON, or it is cut short", str(error), place=str(files[name])) from None


def read_json(files: TextFiles, name: str) -> dict[str, Any]:
    """Returns the fields of a JSON file, and none if there is no such file."""
    return fields if isinstance(fields := json_value(files, name), dict) else {}


def _needed_names(present: Collection[str]) -> tuple[str, ...]:
    return TEXT_FILES if SOURCE_PIECES in present else _ALWAYS_NEEDED


def _published(names: Iterable[str]) -> list[str]:
    return [_PUBLISHED.get(name, name) for name in names]


def _needed(files: TextFiles) -> TextFiles:
    return {name: file for name, file in files.items() if name in _needed_names(files)}


def _download(address: str) -> Path:
    path = download_present(address, _published(_ALWAYS_NEEDED))
    return download_present(address, _WITH_PIECES) if SOURCE_PIECES in _files_at(path) else path


def _files_at(path: Path) -> TextFiles:
    """Returns a folder's text files, or those beside a file. Unless it is one of Marian's, that is the tokenizer."""
    if not path.is_file():
        return _files_of_a_model(path)
    files = _files_of_a_model(path.parent)
    if SOURCE_PIECES in files and path.name in (SOURCE_PIECES, *_WITH_PIECES):
        return files
    files.pop(SOURCE_PIECES, None)
    return _needed(files) | {TOKENIZER: path}


def _is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def _files_of_a_model(folder: Path) -> TextFiles:
    """Returns the text files of a folder that may hold anything."""
    return without_foreign_config(files_in(folder))


def without_foreign_config(files: TextFiles) -> TextFiles:
    """Leaves out a `config.json` that is no model's. Many programs give their file that name."""
    try:
        config = read_json(files, "config.json")
    except SpeccError:
        config = {}
    is_foreign = config.keys().isdisjoint(_KEYS_OF_A_MODEL)
    return {name: file for name, file in files.items() if not (is_foreign and name == "config.json")}
