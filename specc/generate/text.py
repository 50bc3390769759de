"""A model's text files: its tokenizer, its chat template and its settings."""

import importlib.util
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from specc.errors import OutsideError, SpeccError
from specc.generate.chat import ChatTemplate, Messages
from specc.generate.config import Stored, stored_settings
from specc.generate.marian import DEFAULT_TOKENS, MarianTokenizer
from specc.generate.tokenizer import Tokenizer, named_tokens, tokenizer_config
from specc.source.text_files import SOURCE_PIECES, TOKENIZER, TextFiles, has_tokenizer, json_value, read_json, read_text

_LENGTHS = ("context_length", "max_position_embeddings", "n_positions", "max_target_positions")


class Text:
    """A model's tokenizer, chat template and settings. Each file is read when it is first needed."""

    def __init__(self, files: TextFiles, place: str) -> None:
        self._files, self._place = files, place
        # A tokenizer.json beside Marian's own files only comes near their ids, so these go first.
        self._is_marian = SOURCE_PIECES in files
        self._library = "sentencepiece" if self._is_marian else "tokenizers"

    def fields(self, name: str) -> dict[str, Any]:
        """Returns the fields of one of the model's JSON files, and none if there is no such file."""
        return read_json(self._files, name)

    def listed(self, name: str) -> list[dict[str, Any]]:
        """Returns the objects of a JSON file that is a list of them."""
        value = json_value(self._files, name)
        return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    @cached_property
    def special_names(self) -> dict[int, str]:
        """The text of each special token by its id, which decoding leaves out."""
        return {self.tokenizer.id_of(word): word for word in self.tokenizer.special_tokens}

    @cached_property
    def can_decode(self) -> bool:
        return has_tokenizer(self._files) and importlib.util.find_spec(self._library) is not None

    @cached_property
    def settings(self) -> dict[str, Stored]:
        return stored_settings(self._files)

    @cached_property
    def longest(self) -> int | None:
        """The most tokens that the model was made for."""
        config = read_json(self._files, "config.json")
        sections = read_json(self._files, "genai_config.json").get("model"), config, config.get("text_config")
        found = (section.get(key) for section in sections if isinstance(section, dict) for key in _LENGTHS)
        return next((number for number in found if isinstance(number, int) and number > 0), None)

    @cached_property
    def positions(self) -> int | None:
        """The rows of an encoder's table of positions, if it has one."""
        number = self.fields("config.json").get("max_position_embeddings")
        return number if isinstance(number, int) and number > 0 else None

    @cached_property
    def end_tokens(self) -> list[int]:
        """The id of the tokenizer's `eos_token`, if it has one."""
        word = named_tokens(self._config).get("eos_token")
        return [self.tokenizer.id_of(word)] if word and self.can_decode else []

    @cached_property
    def tokenizer(self) -> Tokenizer | MarianTokenizer:
        if not has_tokenizer(self._files):
            fix = "give --tokenizer a tokenizer.json, its folder or hf://owner/repo; or give --token-ids"
            raise SpeccError(f"there is no tokenizer: no {TOKENIZER} lay beside the model", fix, place=self._place)
        _require(self._library)
        return (MarianTokenizer if self._is_marian else Tokenizer)(self._files, self._config)

    @cached_property
    def template(self) -> ChatTemplate | None:
        """The chat template. Of several that have names, it is the one named `default`."""
        if self._templates and "default" not in self._templates:
            fix = "--no-chat gives the prompt as it is"
            raise SpeccError('none of the chat templates is named "default"', fix, place=self._place)
        return self._templates.get("default")

    @property
    def tool_template(self) -> ChatTemplate | None:
        """The template for a chat that has tools."""
        return self._templates.get("tool_use") or self.template

    def encode(self, prompt: str | Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        """Returns the ids of plain text with the tokenizer's special tokens, or of a chat with the template's.

        The template is also given the `variables`, such as `tools`.
        """
        tokenizer, text = self.tokenizer, prompt if isinstance(prompt, str) else self._rendered(prompt, variables or {})
        if re.search("[\ud800-\udfff]", text):
            raise SpeccError("the prompt is not UTF-8")
        return tokenizer.encode(text, adds_special_tokens=isinstance(prompt, str))

    def close(self) -> None:
        """Ends the chat templates' processes, if they have started."""
        for template in vars(self).get("_templates", {}).values():
            template.close()

    @cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        source = self._config.get("chat_template")
        if "chat_template.jinja" in self._files:
            source = read_text(self._files, "chat_template.jinja")
        if isinstance(source, list):
            source = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
        sources, tokens = source if isinstance(source, dict) else {"default": source}, named_tokens(self._config)
        return {
            name: ChatTemplate(it, tokens, self._place) for name, it in sources.items() if it and isinstance(it, str)
        }

    @cached_property
    def _config(self) -> dict[str, Any]:
        return (DEFAULT_TOKENS if self._is_marian else {}) | tokenizer_config(self._files)

    def _rendered(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        if (template := self.tool_template if variables.get("tools") else self.template) is None:
            raise SpeccError("the tokenizer has no chat template", "give the prompt as plain text", place=self._place)
        _require("jinja2")
        text = template.render(messages, variables)
        if self._config.get("sanitize_control_tokens"):
            said = json.dumps(list(map(dict, messages)), ensure_ascii=False)
            for word in self._config.get("chat_control_tokens") or self.tokenizer.special_tokens:
                if word in said:
                    raise SpeccError(f"a message holds the control token {word}, which this model keeps out of chats")
        return text


def _require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        fix = "install what text needs: pip install tokenizers jinja2 sentencepiece"
        raise OutsideError(f"text needs {library}", fix)
