"""The text of one answer as its tokens come: where a stop text ends it, and why it has ended."""

from collections.abc import Sequence
from typing import Literal

from specc.generate.detokenizer import Detokenizer
from specc.generate.request import Request
from specc.generate.text import Text

FinishReason = Literal["stop", "length"]


class Completion:
    """Follows the answer to a request. It has text only if it `decodes`, as stop texts need.

    An end token is among the `tokens`, but has no text. Neither a stop text nor what follows it is part of the text.
    """

    def __init__(self, request: Request, text: Text, decodes: bool) -> None:
        self._ends, self._stops = request.end_tokens, request.config.stop_strings
        # A chat's answer is a text of its own, and any other continues its prompt.
        context = [] if request.is_chat else request.given_tokens
        self._detokenizer = Detokenizer(text.tokenizer, context) if decodes else None
        self._held = ""  # what may be the start of a stop text
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None

    def add(self, token: int, is_last: bool) -> str | None:
        """Returns the text that is settled by this token."""
        self.tokens.append(token)
        if is_last:
            self.finish_reason = "stop" if token in self._ends else "length"
        if self._detokenizer is None:
            return None
        text = self._held + ("" if token in self._ends else self._detokenizer.add(token))
        text += self._detokenizer.finish() if is_last else ""
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            return text[: min(found)[1]]
        settled = len(text) if is_last else open_start(text, self._stops)
        self._held = text[settled:]
        return text[:settled]


def open_start(text: str, words: Sequence[str]) -> int:
    """Returns the first place from which the rest of the text is the start of one of the words, or else its length."""
    return next((start for start in range(len(text)) if any(it.startswith(text[start:]) for it in words)), len(text))
