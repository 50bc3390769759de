"""What is to be generated, checked before any rank starts."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from specc.errors import SpeccError, UsageError, nearest
from specc.generate.interface import Interface
from specc.generate.sampling import Sampling, sampling_for
from specc.generate.text import Messages, Text

Prompt = str | Sequence[int] | Messages

LONGEST = 1 << 20  # where the model names no limit
_NEW_TOKENS = 256


class GenerateOptions(TypedDict, total=False):
    """The flags of `specc generate`."""

    max_new_tokens: int | None
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    chat: bool | None
    system: str | None


class Request(NamedTuple):
    prompts: list[list[int]]
    new_tokens: int
    end_tokens: tuple[int, ...] = ()
    sampling: Sampling = Sampling()


def longest_of(interface: Interface, text: Text, prompts: int = 1) -> int:
    return min(filter(None, (interface.longest(prompts), text.longest, LONGEST)))


def make_request(
    interface: Interface, text: Text, prompts: Prompt | Sequence[Prompt], **options: Unpack[GenerateOptions]
) -> Request:
    if unknown := options.keys() - GenerateOptions.__annotations__.keys():
        raise UsageError(f'there is no option "{min(unknown)}"', nearest(min(unknown), GenerateOptions.__annotations__))
    sampling = sampling_for(*(options.get(key) for key in ("temperature", "top_k", "top_p", "seed")))
    batch = _as_batch(prompts)
    names = [f"prompt {index + 1}" if len(batch) > 1 else "the prompt" for index in range(len(batch))]
    tokens = [_tokens(name, prompt, text, options) for name, prompt in zip(names, batch, strict=True)]
    for name, own in zip(names, tokens, strict=True):
        if outside := [token for token in own if not 0 <= token < interface.vocabulary]:
            raise SpeccError(
                f"{name} has the id {outside[0]}, outside the vocabulary of 0 to {interface.vocabulary - 1}"
            )
    longest, length = longest_of(interface, text, len(batch)), max(map(len, tokens))
    if (count := options.get("max_new_tokens")) is None:
        count = max(1, min(_NEW_TOKENS, longest - length))
    if not isinstance(count, Integral) or count < 1:
        raise UsageError(f"the number of new tokens must be a whole number from 1 up, not {count!r}")
    if length + count > longest:
        is_package = longest == interface.variants_for(len(batch))[-1].total
        raise SpeccError(
            f"a prompt of {length} tokens and {count} new ones are more than the {longest} that the "
            + ("package was exported for" if is_package else "model takes"),
            f"give --max-new-tokens {longest - length} or less" if length < longest else "shorten the prompt",
        )
    return Request(tokens, int(count), () if options.get("ignore_eos") else tuple(sorted(text.end_tokens)), sampling)


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str):
        return [prompts]
    try:
        batch = list(prompts)
    except TypeError:
        raise UsageError(f"a prompt is text, token ids or chat messages, not {prompts!r:.60}") from None
    return [batch] if all(isinstance(each, Integral | Mapping) for each in batch) else batch


def _tokens(name: str, prompt: Any, text: Text, options: GenerateOptions) -> list[int]:
    if not isinstance(prompt, str | Sequence | np.ndarray):
        raise UsageError(f"{name} must be text, token ids or chat messages, not {prompt!r:.60}")
    if not len(prompt):
        raise SpeccError(f"{name} is empty")
    chat, system = options.get("chat"), options.get("system")
    if isinstance(prompt, str) and (chat or (chat is None and (system is not None or text.template))):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, str) and all(isinstance(each, Mapping) for each in prompt):
        prompt = text.encode([*[{"role": "system", "content": system}] * (system is not None), *prompt])
    elif system is not None:
        raise UsageError(f"a system message needs the chat template, which is not applied to {name}")
    tokens = text.encode(prompt) if isinstance(prompt, str) else list(prompt)
    if not all(isinstance(token, Integral) for token in tokens):
        raise UsageError(f"{name} must be text, whole token ids or chat messages")
    if not tokens:
        raise SpeccError(f"{name} is empty: the tokenizer makes no token of it")
    return [int(token) for token in tokens]
