"""Turning a caller's prompts and options into requests, which are checked before any rank starts."""

from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from specc.errors import SpeccError, UsageError, nearest
from specc.files import PathLike
from specc.generate.chat import Messages
from specc.generate.config import GenerationConfig, make_config
from specc.generate.interface import Interface
from specc.generate.text import Text
from specc.runtime.schedule import Program
from specc.source.limits import LONGEST_TEXT
from specc.source.text_files import files_in, with_tokenizer

Prompt = str | Sequence[int] | Messages | Mapping[str, Any]

_NEW_TOKENS = 256


class GenerateOptions(TypedDict, total=False):
    """The flags of `specc generate`. `settings` has the names and values of `--setting`."""

    max_new_tokens: int | None
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    settings: Mapping[str, Any] | None
    chat: bool | None
    system: str | None


class Request(NamedTuple):
    """One prompt, and how to answer it. The answer has at most `new_tokens`, and stops at one of the `end_tokens`."""

    prompt: list[int]
    is_chat: bool
    config: GenerationConfig
    new_tokens: int
    end_tokens: Sequence[int]


def longest_of(interface: Interface, text: Text) -> int:
    return min(filter(None, (interface.longest(), text.longest, LONGEST_TEXT)))


def make_requests(
    interface: Interface, text: Text, prompts: Prompt | Sequence[Prompt], **options: Unpack[GenerateOptions]
) -> list[Request]:
    """Returns a request for each prompt of a batch."""
    given = _given_settings(options)
    config, batch = make_config(text.settings, given, interface.vocabulary), _as_batch(prompts)
    names = [f"prompt {index + 1}" if len(batch) > 1 else "the prompt" for index in range(len(batch))]
    batch = [_with_chat(name, prompt, text, options) for name, prompt in zip(names, batch, strict=True)]
    tokens = [_tokens(name, prompt, text, interface.vocabulary) for name, prompt in zip(names, batch, strict=True)]
    room = _room(interface, text, tokens, given.get("max_new_tokens") or 1)
    requests = []
    for prompt, ids in zip(batch, tokens, strict=True):
        ends, is_chat = list(config.eos_token_id), isinstance(prompt[0], Mapping)
        # A chat model often ends its turn with the tokenizer's end token, though its settings name only its base's.
        if "eos_token_id" not in given and (is_chat or not ends):
            ends += [token for token in text.end_tokens if token < interface.vocabulary and token not in ends]
        count = min(_new_tokens(config, given, len(ids)), room)
        own = config._replace(max_new_tokens=count, eos_token_id=ends)
        requests.append(Request(ids, is_chat, own, count, [] if options.get("ignore_eos") else ends))
    return requests


def _given_settings(options: GenerateOptions) -> dict[str, Any]:
    """Returns the settings that the caller gives, of which a flag of its own overrides `settings`."""
    if unknown := options.keys() - GenerateOptions.__annotations__.keys():
        raise UsageError(f'there is no option "{min(unknown)}"', nearest(min(unknown), GenerateOptions.__annotations__))
    if not isinstance(settings := options.get("settings") or {}, Mapping):
        raise UsageError(f"the settings must map names to values, not be {settings!r:.60}")
    flags = {name: value for name, value in options.items() if name in GenerationConfig._fields and value is not None}
    return {**settings, **flags}


def _room(interface: Interface, text: Text, prompts: Sequence[Sequence[int]], count: int) -> int:
    """Returns how many tokens fit after the longest prompt, which must be `count` or more."""
    longest, length = longest_of(interface, text), max(map(len, prompts))
    if length + count > longest:
        is_of_package = interface.is_package and longest == interface.longest()
        raise SpeccError(
            f"a prompt of {length} tokens and {count} new ones are more than the {longest} that the "
            + ("package was exported for" if is_of_package else "model takes"),
            f"give --max-new-tokens {longest - length} or less" if length < longest else "shorten the prompt",
        )
    return longest - length


def _new_tokens(config: GenerationConfig, given: Mapping[str, Any], length: int) -> int:
    """Returns how many tokens the settings allow after a prompt of this length."""
    if config.max_new_tokens and (given.get("max_new_tokens") or not given.get("max_length")):
        return int(config.max_new_tokens)
    if config.max_length is None:
        return _NEW_TOKENS
    if length >= config.max_length:
        raise SpeccError(
            f"a prompt of {length} tokens leaves no room within the max_length of {config.max_length}",
            f"give --max-new-tokens {_NEW_TOKENS}, which takes its place",
        )
    return int(config.max_length) - length


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping | Set) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(np.atleast_1d(prompts) if isinstance(prompts, np.ndarray) else prompts)
    return [batch] if all(isinstance(each, Integral | Mapping) for each in batch) else batch


def _with_chat(name: str, prompt: Any, text: Text, options: GenerateOptions) -> Any:
    """Returns the prompt as messages if the chat template applies to it, and else as it is."""
    if isinstance(prompt, Mapping):
        prompt = [prompt]
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence | np.ndarray):
        raise UsageError(f"{name} must be text, token ids or chat messages, not {prompt!r:.60}")
    if not len(prompt):
        raise SpeccError(f"{name} is empty")
    chat, system = options.get("chat"), options.get("system")
    if isinstance(prompt, str) and (chat or (chat is None and (system is not None or text.template))):
        prompt = [{"role": "user", "content": prompt}]
    if all(isinstance(message, Mapping) for message in prompt):
        if not all("role" in message for message in prompt):
            raise UsageError(f'each message of {name} must have a "role"')
        return [*[{"role": "system", "content": system}] * (system is not None), *prompt]
    if system is not None:
        raise UsageError(f"a system message needs the chat template, which is not applied to {name}")
    if not isinstance(prompt, str) and not all(isinstance(token, Integral) for token in prompt):
        raise UsageError(f"{name} must be text, whole token ids or chat messages")
    return prompt


def _tokens(name: str, prompt: Any, text: Text, vocabulary: int) -> list[int]:
    tokens = [int(token) for token in prompt] if isinstance(prompt[0], Integral) else text.encode(prompt)
    if not tokens:
        raise SpeccError(f"{name} is empty: the tokenizer makes no token of it")
    if outside := [token for token in tokens if not 0 <= token < vocabulary]:
        raise SpeccError(f"{name} has the id {outside[0]}, outside the vocabulary of 0 to {vocabulary - 1}")
    return tokens


def open_decoder(programs: Sequence[Program], tokenizer: PathLike | None = None) -> tuple[Interface, Text]:
    """Reads the decoder's interface and text files, and loads no rank."""
    folder = programs[0].folder
    return Interface(programs), Text(with_tokenizer(files_in(folder), tokenizer), str(folder))
