"""Answering a batch of requests that are known at the start: its tokens as they come, their text and their times."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

from specc.generate.completion import Completion, FinishReason
from specc.generate.load import LoadedDecoder
from specc.generate.loop import Choice, DecodeLoop, Failure
from specc.generate.request import Request
from specc.generate.text import Text


class Token(NamedTuple):
    """A new token of prompt number `prompt`, and the `text` that it adds, if there is a tokenizer."""

    prompt: int
    id: int
    text: str | None
    is_last: bool
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Generation:
    """The result of `generate`: the new `tokens` and their `text` for each prompt, and how long they took."""

    tokens: list[list[int]]
    text: list[str] | None
    first_token_seconds: float | None
    seconds_per_token: float | None
    finish_reasons: list[FinishReason | None]

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "text" or value is not None}


class Transcript:
    """Collects the tokens of a batch. Its clock starts when it is made.

    Unless it `streams` or has stop texts to look for, the tokenizer is not loaded before the end.
    """

    def __init__(self, requests: Sequence[Request], text: Text, streams: bool) -> None:
        self._requests, self._text = requests, text
        decodes = text.can_decode and (streams or any(request.config.stop_strings for request in requests))
        self._completions = [Completion(request, text, decodes) for request in requests]
        self._times: list[list[float]] = [[] for _ in requests]
        self._start = perf_counter()

    def generate(self, decoder: LoadedDecoder, is_stopped: Callable[[], bool] = bool) -> Iterator[Token]:
        """Answers the requests. If `is_stopped` holds in any process, it ends in all."""
        decoder.backend.job.agree("their prompts or options", [request.outline for request in self._requests])
        loop = DecodeLoop(decoder, sum(request.config.num_beams for request in self._requests))
        for number, request in enumerate(self._requests):
            loop.add(number, request, stream=number)
        try:
            while loop.has_work and not loop.is_stopped:
                for choice in loop.advance(is_stopped()):
                    if isinstance(choice, Failure):
                        raise choice.error
                    if not self._completions[choice.prompt].finish_reason:
                        yield self._add(choice, loop)
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):  # which may have come in this process alone
                loop.settle()

    def generation(self) -> Generation:
        later = [after - before for times in self._times for before, after in pairwise(times)]
        tokens = [completion.tokens for completion in self._completions]
        return Generation(
            tokens,
            list(map(self._decoded, self._requests, tokens)) if self._text.can_decode else None,
            max((times[0] - self._start for times in self._times if times), default=None),
            statistics.median(later) if later else None,
            [completion.finish_reason for completion in self._completions],
        )

    def _add(self, choice: Choice, loop: DecodeLoop) -> Token:
        completion = self._completions[choice.prompt]
        piece = completion.add(choice.token, choice.is_last)
        if completion.finish_reason and not choice.is_last:
            loop.cancel(choice.prompt)
        self._times[choice.prompt].append(perf_counter())
        return Token(choice.prompt, choice.token, piece, bool(completion.finish_reason), completion.finish_reason)

    def _decoded(self, request: Request, tokens: Sequence[int]) -> str:
        completion = Completion(request, self._text, decodes=True)
        return "".join(completion.add(token, count == len(tokens)) or "" for count, token in enumerate(tokens, 1))
