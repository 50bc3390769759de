"""The tokenizer of Marian's translation models: SentencePiece cuts the text, and `vocab.json` numbers the pieces."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from specc.errors import SpeccError
from specc.generate.tokenizer import added_tokens, named_tokens
from specc.source.text_files import SOURCE_PIECES, TARGET_PIECES, TARGET_VOCABULARY, VOCABULARY, TextFiles, read_json

DEFAULT_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_LANGUAGE_CODE = re.compile(">>.*?<<", re.DOTALL)


class MarianTokenizer:
    """Turns the source language's text into ids, and the target language's ids into text, as transformers does."""

    def __init__(self, files: TextFiles, config: Mapping[str, Any]) -> None:
        is_separate = bool(config.get("separate_vocabs"))
        for name in (VOCABULARY, *((TARGET_PIECES, TARGET_VOCABULARY) if is_separate else ())):
            if name not in files:
                fix = "copy it from the model's repository"
                raise SpeccError(f"this tokenizer also needs {name}", fix, place=str(files[SOURCE_PIECES]))
        named = named_tokens(config)
        self._ids = _read_vocabulary(files, VOCABULARY)
        if named.get("unk_token") not in self._ids or named.get("eos_token") not in self._ids:
            raise SpeccError("this vocabulary lacks the unknown token or the end token", place=str(files[VOCABULARY]))
        self._unknown, self._end = self._ids[named["unk_token"]], self._ids[named["eos_token"]]
        try:
            added = added_tokens(config)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise SpeccError("the added tokens are not well formed", place=str(files[VOCABULARY].parent)) from None
        for word in added:
            self._ids.setdefault(word, len(self._ids))
        self._target_ids = _read_vocabulary(files, TARGET_VOCABULARY) if is_separate else self._ids
        self._source = _read_pieces(files, SOURCE_PIECES)
        self._target = _read_pieces(files, TARGET_PIECES) if is_separate else self._source
        self.special_tokens = [word for word, token in added.items() if token.get("special")]
        self.cleans_spaces = bool(config.get("clean_up_tokenization_spaces"))
        self._words = {number: word for word, number in self._target_ids.items() if word not in self.special_tokens}
        whole = [] if config.get("split_special_tokens") else sorted(added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, whole)) or '(?!)'})")

    def encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        pieces: list[str] = []
        for index, part in enumerate(self._added.split(text)):
            pieces += [part] if index % 2 else self._pieces(part)
        return [self._ids.get(piece, self._unknown) for piece in pieces] + [self._end] * adds_special_tokens

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text without special tokens. Its spaces are not cleaned."""
        pieces = [self._words[number] for number in ids if number in self._words]
        return str(self._target.decode_pieces(pieces)).replace("▁", " ").strip() if pieces else ""

    def id_of(self, word: str) -> int:
        """Returns the id of a special token in an answer."""
        return self._target_ids.get(word, self._ids[word])

    def _pieces(self, text: str) -> list[str]:
        """Cuts text into pieces. A code of the target language at its start, such as `>>fr<<`, stays whole."""
        code = _LANGUAGE_CODE.match(text)
        pieces: list[str] = self._source.encode(text[code.end() if code else 0 :], out_type=str)
        return [code[0], *pieces] if code else pieces


def _read_vocabulary(files: TextFiles, name: str) -> dict[str, int]:
    ids = read_json(files, name)
    if not ids or not all(isinstance(number, int) for number in ids.values()):
        raise SpeccError("this is no vocabulary: it must give each piece an id", place=str(files[name]))
    return ids


def _read_pieces(files: TextFiles, name: str) -> Any:
    import sentencepiece

    try:
        pieces = sentencepiece.SentencePieceProcessor()
        pieces.LoadFromSerializedProto(files[name].read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise SpeccError("this is no SentencePiece model", str(error)[:200], place=str(files[name])) from None
    return pieces
