"""A model's `tokenizer.json`, with the tokens and options that transformers adds from the files beside it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specc.errors import SpeccError
from specc.source.text_files import TOKENIZER, TextFiles, read_json, read_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Those that the tokenizer lacks get their ids in this order.
_FIRST_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# transformers.js writes this normaliser without its table, and the library refuses it. The table is mostly NFKC.
_EMPTY_NORMALISER = re.compile(r'\{\s*"type":\s*"Precompiled",\s*"precompiled_charsmap":\s*null\s*\}')
_TIMESTAMP, _NO_TIMESTAMPS = re.compile(r"<\|\d+\.\d+\|>"), "<|notimestamps|>"


def tokenizer_config(files: TextFiles) -> dict[str, Any]:
    """Reads `tokenizer_config.json`. Where it does not list the added tokens, two older files complete it."""
    config = read_json(files, "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    return config | read_json(files, "special_tokens_map.json") | {"added_ids": read_json(files, "added_tokens.json")}


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text of the special tokens that have a name, such as `eos_token`."""
    return {name: token["content"] for name, token in _named(config).items()}


def added_tokens(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the tokens that the files add to a vocabulary, by their text, in the order of their ids."""
    listed = {token["content"]: token for token in _listed_tokens(config)}
    return listed | {token["content"]: token for token in _missing_tokens(config, listed)}


class Tokenizer:
    """Turns text into ids, and ids into text. `config` is what `tokenizer_config` reads from the files."""

    def __init__(self, files: TextFiles, config: Mapping[str, Any]) -> None:
        import tokenizers

        self._files, self._splits_special = files, bool(config.get("split_special_tokens"))
        text = self._source()
        try:
            editable = tokenizers.Tokenizer.from_str(text)
            self._build(editable, _listed_tokens(config))
            if missing := list(_missing_tokens(config, self._added)):
                self._build(editable, missing)
        except Exception as error:  # the library raises nothing narrower
            raise SpeccError("this is no tokenizer", str(error)[:200], place=str(files[TOKENIZER])) from None
        may_clean = config.get(_CLEANS_BPE) or not isinstance(editable.model, tokenizers.models.BPE)
        self.cleans_spaces = bool(config.get("clean_up_tokenization_spaces") and may_clean)
        self.special_tokens = [word for word, token in self._added.items() if token["special"]]
        timestamps = filter(_TIMESTAMP.fullmatch, self._added) if _NO_TIMESTAMPS in self._added else ()
        self._timestamps = {self.id_of(word) for word in timestamps}

    def encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=adds_special_tokens, **self._options).ids)

    def encode_with_types(self, texts: str | tuple[str, ...]) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair as an encoder takes them, and the number of the text that has each."""
        parts = [texts] if isinstance(texts, str) or self._is_compiled else texts
        encoding = self._tokenizer.encode(*parts, **self._options)
        return list(encoding.ids), list(encoding.type_ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text without special tokens and Whisper's timestamps. Its spaces are not cleaned."""
        return str(self._tokenizer.decode([token for token in ids if token not in self._timestamps]))

    def id_of(self, word: str) -> int:
        """Returns the id of a special token."""
        return int(self._tokenizer.token_to_id(word))

    def has(self, word: str) -> bool:
        """Tells whether the word is one of the added tokens."""
        return word in self._added

    def as_json(self) -> str:
        """Returns the `tokenizer.json` with all the added tokens, and with nothing that cuts or pads a text."""
        added = [{**token, "id": self.id_of(word)} for word, token in self._added.items()]
        return json.dumps(json.loads(self._source()) | {"added_tokens": added, "truncation": None, "padding": None})

    def _source(self) -> str:
        return _EMPTY_NORMALISER.sub('{"type": "NFKC"}', read_text(self._files, TOKENIZER))

    def _build(self, editable: Any, tokens: Sequence[Mapping[str, Any]]) -> None:
        """Adds the tokens, and makes the tokenizer ready to encode whole texts."""
        from tokenizers import AddedToken

        flags = ({flag: token[flag] for flag in _FLAGS if flag in token} for token in tokens)
        editable.add_tokens([AddedToken(token["content"], **own) for token, own in zip(tokens, flags, strict=True)])
        self._is_compiled = hasattr(editable, "compile")  # from version 1 on
        if self._is_compiled:
            editable.truncation = editable.padding = None
            self._tokenizer, self._options = editable.compile(), {"encode_special_tokens": self._splits_special}
            added = self._tokenizer.added_tokens
        else:  # an older one, which transformers needs in order to convert a model
            editable.no_truncation()
            editable.no_padding()
            editable.encode_special_tokens = self._splits_special
            self._tokenizer, self._options = editable, {}
            added = editable.get_added_tokens_decoder()
        self.size = int(self._tokenizer.get_vocab_size())
        self._added = {token.content: token.__getstate__() for token in added.values()}


def _listed_tokens(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    listed = config.get("added_tokens_decoder") or {}
    return [listed[number] for number in sorted(listed, key=int)]


def _missing_tokens(config: Mapping[str, Any], added: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the tokens that the files name, but that are not among the `added` ones or not special there."""
    named = {token["content"]: token for token in _named(config).values()}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = named | {token["content"]: token for token in map(_as_token, extra if isinstance(extra, list) else ())}
    ids = config.get("added_ids", {})
    for word in dict.fromkeys([*sorted(ids, key=ids.get), *special]):
        if word not in added or (word in named and not added[word]["special"]):
            yield {"content": word, **added.get(word, special.get(word, {})), "special": word in special}


def _named(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    extra = config.get("extra_special_tokens")
    given = {name: config.get(name) for name in (*_FIRST_NAMES, *config) if name.endswith("_token")}
    tokens = {name: _as_token(token) for name, token in (given | (extra if isinstance(extra, dict) else {})).items()}
    return {name: token for name, token in tokens.items() if token.get("content") and isinstance(token["content"], str)}


def _as_token(token: Any) -> dict[str, Any]:
    """A file gives a token as its text, or as an object that also has its flags."""
    return token if isinstance(token, dict) else {"content": token}
