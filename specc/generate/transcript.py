"""The tokens of a request as they come, with their text and their times."""

import statistics
from dataclasses import asdict, dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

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
    """The new `tokens` and their `text`, for each prompt. `seconds_per_token` is the median of the later ones."""

    tokens: list[list[int]]
    text: list[str] | None
    first_token_seconds: float | None
    seconds_per_token: float | None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "text" or value is not None}


class Transcript:
    """Its clock starts when it is made. An end token is among the tokens, but has no text.

    Unless it `streams`, the tokenizer is not loaded before the end.
    """

    def __init__(self, request: Request, text: Text, streams: bool) -> None:
        self._request, self._text = request, text
        self._streams = [text.stream() for _ in request.prompts if streams and text.can_decode]
        self._tokens: list[list[int]] = [[] for _ in request.prompts]
        self._written = [0] * len(request.prompts)  # characters
        self._times: list[list[float]] = [[] for _ in request.prompts]
        self._start = perf_counter()

    def add(self, choice: Choice) -> Token:
        prompt, token, is_last = choice
        self._tokens[prompt].append(token)
        piece = None
        if self._streams:  # at the end, even a character that is incomplete comes out
            piece = self._decoded(prompt)[self._written[prompt] :] if is_last else self._streams[prompt](token)
            self._written[prompt] += len(piece)
        self._times[prompt].append(perf_counter())
        return Token(prompt, token, piece, is_last)

    def generation(self) -> Generation:
        later = [after - before for times in self._times for before, after in pairwise(times)]
        return Generation(
            self._tokens,
            [self._decoded(prompt) for prompt in range(len(self._tokens))] if self._text.can_decode else None,
            max((times[0] - self._start for times in self._times if times), default=None),
            statistics.median(later) if later else None,
        )

    def _decoded(self, prompt: int) -> str:
        return self._text.decode([token for token in self._tokens[prompt] if token not in self._request.end_tokens])
