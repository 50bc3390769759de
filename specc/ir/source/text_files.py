"""The files that turn text into a decoder's tokens, as Hugging Face and onnxruntime-genai keep them."""

import os
from pathlib import Path

from specc.errors import SpeccError
from specc.files import PathLike
from specc.ir.source.hub import HUB, download_present

TOKENIZER = "tokenizer.json"
_OF_THE_MODEL = ("generation_config.json", "genai_config.json", "config.json")
TEXT_FILES = (TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", *_OF_THE_MODEL)

TextFiles = dict[str, Path]


def files_in(folder: Path) -> TextFiles:
    return {name: folder / name for name in TEXT_FILES if (folder / name).is_file()}


def files_beside(model: Path) -> TextFiles:
    """A repository keeps its models in `onnx/`, and the rest above that."""
    folder = model.absolute().parent
    return (files_in(folder.parent) if folder.name == "onnx" else {}) | files_in(folder)


def with_tokenizer(files: TextFiles, place: PathLike | None) -> TextFiles:
    """`place` is a tokenizer's file, its folder or its repository. Only the model's settings stay from `files`."""
    if place is None:
        return files
    is_remote = isinstance(place, str) and place.startswith(HUB)
    path = download_present(os.fspath(place), TEXT_FILES) if is_remote else Path(place)
    given = files_in(path.parent) | {TOKENIZER: path} if path.is_file() else files_in(path)
    if TOKENIZER not in given:
        cause = f"this holds no {TOKENIZER}" if path.is_dir() else "there is no such file or folder"
        raise SpeccError(f"there is no tokenizer here: {cause}", place=os.fspath(place))
    return given | {name: files[name] for name in _OF_THE_MODEL if name in files}
