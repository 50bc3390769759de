"""The tokens of a batch as they come, with their text and their times."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

from specc.generate.detokenizer import Detokenizer
from specc.generate.loop import Choice
from specc.generate.request import Request
from specc.generate.text import Text


class Token(NamedTuple):
    """A new token of prompt number `prompt`, and the `text` that it adds, if there is a tokenizer."""

    prompt: int
    id: int
    text: str | None
    is_last: bool


@dataclass(frozen=True)
class Generation:
    """The result of `generate`: the new `tokens` and their `text` for each prompt, and how long they took."""

    tokens: list[list[int]]
    text: list[str] | None
    first_token_seconds: float | None
    seconds_per_token: float | None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "text" or value is not None}


class Transcript:
    """Collects the tokens of a batch. Its clock starts when it is made. An end token is among them, but has no text.

    Unless it `streams`, the tokenizer is not loaded before the end.
    """

    def __init__(self, requests: Sequence[Request], text: Text, streams: bool) -> None:
        self._requests, self._text = requests, text
        self._streams = [self._detokenizer(request) for request in requests if streams and text.can_decode]
        self._tokens: list[list[int]] = [[] for _ in requests]
        self._times: list[list[float]] = [[] for _ in requests]
        self._start = perf_counter()

    def add(self, choice: Choice) -> Token:
        prompt, token, is_last = choice
        self._tokens[prompt].append(token)
        piece = None
        if self._streams:
            piece = "" if token in self._requests[prompt].end_tokens else self._streams[prompt].add(token)
            piece += self._streams[prompt].finish() if is_last else ""
        self._times[prompt].append(perf_counter())
        return Token(prompt, token, piece, is_last)

    def generation(self) -> Generation:
        later = [after - before for times in self._times for before, after in pairwise(times)]
        return Generation(
            self._tokens,
            list(map(self._decoded, self._requests, self._tokens)) if self._text.can_decode else None,
            max((times[0] - self._start for times in self._times if times), default=None),
            statistics.median(later) if later else None,
        )

    def _decoded(self, request: Request, tokens: Sequence[int]) -> str:
        stream = self._detokenizer(request)
        return "".join(stream.add(token) for token in tokens if token not in request.end_tokens) + stream.finish()

    def _detokenizer(self, request: Request) -> Detokenizer:
        """A chat's answer is a text of its own, and any other continues its prompt."""
        return Detokenizer(self._text.tokenizer, [] if request.is_chat else request.given_tokens)
