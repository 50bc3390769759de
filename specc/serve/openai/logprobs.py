"""Log-probabilities as OpenAI's two routes spell them."""

from collections.abc import Iterable
from typing import Any

from specc.generate.answers import Logprobs
from specc.serve.model import ServedModel

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(model: ServedModel, token: int, logprobs: Logprobs) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = _spelling(model, token)
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    return entry(token, logprobs.own) | {"top_logprobs": [entry(*each) for each in logprobs.top]}


class CompletionLogprobs:
    """The lists of one choice, a part at a time."""

    def __init__(self, model: ServedModel) -> None:
        self._model, self._offset = model, 0

    def part(self, tokens: Iterable[tuple[int, Logprobs | None]]) -> dict[str, list[Any]]:
        """Returns the lists for the next tokens. A prompt's first token has no probability."""
        lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in tokens:
            text, data = _spelling(self._model, token)
            top: dict[str, float] = {}
            for other, logprob in [*logprobs.top, (token, logprobs.own)] if logprobs else ():
                top.setdefault(_spelling(self._model, other)[0], max(logprob, _IMPOSSIBLE))
            entries = text, logprobs and max(logprobs.own, _IMPOSSIBLE), top or None, self._offset
            for own, entry in zip(lists.values(), entries, strict=True):
                own.append(entry)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that start in it
        return lists


def _spelling(model: ServedModel, token: int) -> tuple[str, bytes]:
    """Returns a token's text and its bytes. A part of a character is spelt as OpenAI does, such as `bytes:\\xe2`."""
    if not model.text.can_decode:
        return f"token_id:{token}", b""
    if name := model.text.special_names.get(token):
        return name, name.encode()
    once, twice = (model.text.tokenizer.decode([token] * count) for count in (1, 2))
    if "\N{REPLACEMENT CHARACTER}" not in once:
        text = twice.removeprefix(once)  # a token loses its space at the start of a text
        return text, text.encode()
    data = model.grammars.bytes_of(token)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
