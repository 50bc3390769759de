"""The fields that completions and chats share, and the requests that they make for the engine."""

import json
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Unpack

from pydantic import Field

from specc.errors import SpeccError
from specc.generate.request import GenerateOptions, Request, make_requests
from specc.generate.rows import longest_encoded
from specc.serve.grammar import json_rule
from specc.serve.model import ServedModel
from specc.serve.service import Fields, Items, ModelFields
from specc.serve.settings import MOST_BIASES, MOST_CHOICES, most_characters
from specc.source.limits import LONGEST_TEXT

Count = Annotated[int, Field(ge=1)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_OF_DRAWING = {"temperature", "top_k", "top_p", "min_p"}
_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class _JsonSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced either way
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @property
    def rule(self) -> str:
        """The grammar's rule for the answer, or nothing for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise SpeccError('response_format must have a json_schema if its type is "json_schema", and else none')
        if self.type == "text":
            return ""
        return json_rule(self.json_schema.definition if self.json_schema else {"type": "object"})


class SamplingFields(ModelFields):
    """OpenAI's fields and some of vLLM's. A field with only one value is not supported, but harmless with that one."""

    n: Count = 1
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    stop: str | Items[str] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MOST_BIASES)
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    best_of: Literal[1] = 1
    skip_special_tokens: Literal[True] = True

    def requests(
        self,
        model: ServedModel,
        prompts: Sequence[Any],
        grammar: str,
        logprobs: int | None,
        **options: Unpack[GenerateOptions],
    ) -> list[Request]:
        """Returns `n` requests for each prompt in turn."""
        if not 0 < len(prompts) * self.n <= MOST_CHOICES:
            raise SpeccError(f"a request may ask for 1 to {MOST_CHOICES} choices, not {len(prompts) * self.n}")
        for prompt in prompts:
            is_chat = prompt and isinstance(prompt[0], dict)
            _check_length(model, json.dumps([prompt, options], ensure_ascii=False) if is_chat else prompt)
        settings = self._settings(model) | dict(options.get("settings") or {})
        if settings.get("do_sample") or grammar or logprobs is not None or self.n > 1:
            settings["num_beams"] = 1  # a beam search, which the model's settings may ask for, can do none of these
        options |= {"settings": settings, "ignore_eos": self.ignore_eos}
        requests = make_requests(model.interface, model.text, list(prompts), **options)
        if (total := self.n * sum(len(request.prompt) for request in requests)) > LONGEST_TEXT:
            raise SpeccError(f"the prompts of all choices may have {LONGEST_TEXT:,} tokens together, not {total:,}")
        if grammar:
            model.grammars.check(grammar, requests[0].end_tokens)
        return [it._replace(logprobs=logprobs, salt=self.cache_salt) for it in requests for _ in range(self.n)]

    def _settings(self, model: ServedModel) -> dict[str, Any]:
        """Returns the fields that are given, by the names of transformers' settings."""
        settings = self.model_dump(include=_OF_DRAWING | _PENALTIES, exclude_none=True)
        if settings.keys() & _OF_DRAWING:
            settings["do_sample"] = self.temperature != 0
        if self.top_k == -1:
            settings["top_k"] = 0
        if self.min_tokens:
            settings["min_new_tokens"] = self.min_tokens
        if self.stop:
            settings["stop_strings"] = self.stop
        if biases := [([int(token)], bias) for token, bias in self.logit_bias.items()]:
            if (highest := max(biases)[0][0]) >= model.interface.vocabulary:
                raise SpeccError(f"logit_bias has the id {highest}, outside the vocabulary")
            stored = model.text.settings.get("sequence_bias")
            settings["sequence_bias"] = [*(stored.value if stored else ()), *biases]
        return settings | {"seed": seed_for(model, self.seed)}


def seed_for(model: ServedModel, given: int | None) -> int:
    """Returns a request's own seed, which may be negative. With none it gets a new one, unless the model has one."""
    if given is not None:
        return given % 2**64
    return int(model.text.settings["seed"].value) if "seed" in model.text.settings else secrets.randbits(63)


def _check_length(model: ServedModel, prompt: str | Sequence[int]) -> None:
    """Refuses a prompt that is far too long, before any time is spent on its tokens."""
    longest = longest_encoded(model.interface, model.text) if model.interface.encoder else model.longest
    unit, most = ("characters", most_characters(longest)) if isinstance(prompt, str) else ("tokens", longest)
    if len(prompt) > most:
        raise SpeccError(f"a prompt of {len(prompt)} {unit} is longer than the {longest} tokens that the model takes")
