"""Between text and tokens, by a model's own tokenizer, chat template and settings."""

import importlib.util
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from specc.errors import OutsideError, SpeccError
from specc.ir.source.text_files import TOKENIZER, TextFiles

Messages = Sequence[Mapping[str, Any]]

_INSTALL = "install them: pip install tokenizers jinja2"
_TRAINING_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # they only mark the answers, for training


class Text:
    """Reads each file when it is first needed."""

    def __init__(self, files: TextFiles, place: str) -> None:
        self._files, self._place = files, place

    @cached_property
    def can_decode(self) -> bool:
        return TOKENIZER in self._files and importlib.util.find_spec("tokenizers") is not None

    @cached_property
    def longest(self) -> int | None:
        """The most tokens that the model was made for."""
        found = (
            it.get(key) for it in self._settings for key in ("context_length", "max_position_embeddings", "n_positions")
        )
        return next((number for number in found if isinstance(number, int) and number > 0), None)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        given = [settings.get("eos_token_id") for settings in self._settings]
        ids = [each for it in given for each in (it if isinstance(it, list) else [it])]
        if not any(ids) and self.can_decode and (word := self._special_tokens.get("eos_token")):
            ids.append(self.tokenizer.token_to_id(word))
        return frozenset(number for number in ids if isinstance(number, int))

    @cached_property
    def tokenizer(self) -> Any:
        if TOKENIZER not in self._files:
            fix = "give --tokenizer a tokenizer.json, its folder or hf://owner/repo; or give --token-ids"
            raise SpeccError(f"there is no tokenizer: no {TOKENIZER} lay beside the model", fix, place=self._place)
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise OutsideError("text needs tokenizers and jinja2", _INSTALL) from None
        text = self._read(TOKENIZER)
        try:
            tokenizer: Any = Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):  # from version 1 on
                tokenizer.truncation = tokenizer.padding = None
                return tokenizer.compile()
            tokenizer.no_truncation()  # an older one, which transformers needs in order to convert a model
            tokenizer.no_padding()
        except Exception as error:  # the library raises nothing narrower
            raise SpeccError("this is no tokenizer", str(error)[:200], place=str(self._files[TOKENIZER])) from None
        return tokenizer

    @cached_property
    def template(self) -> str | None:
        if "chat_template.jinja" in self._files:
            return self._read("chat_template.jinja")
        stored = self._json("tokenizer_config.json").get("chat_template")
        if isinstance(stored, list):
            stored = next(
                (it.get("template") for it in stored if isinstance(it, dict) and it.get("name") == "default"), None
            )
        return stored if isinstance(stored, str) else None

    def encode(self, prompt: str | Messages) -> list[int]:
        """A template writes the special tokens itself."""
        tokenizer, text = self.tokenizer, prompt if isinstance(prompt, str) else self._rendered(prompt)
        if re.search("[\ud800-\udfff]", text):
            raise SpeccError("the prompt is not UTF-8")
        return list(tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens)))

    def stream(self) -> Callable[[int], str]:
        """Gives the text that each token adds, which is none until a character is complete."""
        shown: list[int] = []  # the tokens of the last piece, which can change how the next begins
        waiting: list[int] = []
        self.decode([])  # which loads the tokenizer

        def add(token: int) -> str:
            waiting.append(token)
            piece = self.decode(shown + waiting)[len(self.decode(shown)) :]
            if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
                return ""
            shown[:], waiting[:] = waiting, []
            return piece

        return add

    def _rendered(self, messages: Messages) -> str:
        if self.template is None:
            raise SpeccError("the tokenizer has no chat template", "give the prompt as plain text", place=self._place)
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise OutsideError("text needs tokenizers and jinja2", _INSTALL) from None
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # jinja2's own escapes for HTML
        source = _TRAINING_TAGS.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", self.template)
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            template = sandbox.from_string(source, helpers)
            return template.render(self._special_tokens, messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template can cause any
            fix = "--no-chat gives the prompt as it is"
            raise SpeccError(f"the chat template fails: {str(error)[:200]}", fix, place=self._place) from None

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        given = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        words = {key: it.get("content") if isinstance(it, dict) else it for key, it in given.items()}
        return {key: word for key, word in words.items() if key.endswith("_token") and isinstance(word, str)}

    @cached_property
    def _settings(self) -> list[dict[str, Any]]:
        config = self._json("config.json")
        found = self._json("generation_config.json"), self._json("genai_config.json").get("model"), config
        return [it for it in (*found, config.get("text_config")) if isinstance(it, dict)]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            fields = json.loads(self._read(name)) if name in self._files else {}
        except (ValueError, RecursionError) as error:
            raise SpeccError("this is not JSON, or it is cut short", str(error), place=str(self._files[name])) from None
        return fields if isinstance(fields, dict) else {}

    def _read(self, name: str) -> str:
        try:
            return self._files[name].read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SpeccError(f"cannot read this: {error}", place=str(self._files[name])) from None


def _refuse(message: str) -> None:
    raise ValueError(message)
