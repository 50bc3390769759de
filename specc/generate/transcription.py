"""Transcribing speech as a series of requests: one that detects the language, and then one for each window."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from specc.generate.config import GenerationConfig
from specc.generate.request import Request
from specc.source.constant import Array


class Transcription:
    """The progress of a request that has `speech`, whose only input is the features of the whole recording."""

    def __init__(self, request: Request) -> None:
        assert request.speech is not None
        self._request, (self._whisper, self._frames, self._has_timestamps) = request, request.speech
        ((self._name, self._features),) = request.inputs.items()
        self._start, self._inputs = 0, self._window(0)
        self._prompt = [] if self._whisper.candidates else self._whisper.prompt(self._has_timestamps)

    @property
    def is_in_last_part(self) -> bool:
        """Whether the tokens of the running request are the answer's, as they come."""
        return bool(self._prompt) and not self._has_timestamps

    def first(self) -> Request:
        if self._prompt:
            return self._transcribing()
        among = partial(_only, self._whisper.candidates)
        return Request([self._whisper.start_token], False, GenerationConfig(), 1, (), self._inputs, rules=among)

    def after(self, tokens: Sequence[int]) -> tuple[list[int], Request | None]:
        """Takes the tokens of the request that has ended. Returns those that the answer keeps, and the next request."""
        if not self._prompt:
            self._prompt = self._whisper.prompt(self._has_timestamps, tokens[0])
            return [], self._transcribing()
        length, ends = self._features.shape[1], list(tokens[-1:]) if tokens[-1] in self._request.end_tokens else []
        frames = min(self._frames, length - self._start)
        kept, advance = self._whisper.finish_window(tokens[: len(tokens) - len(ends)], frames)
        self._start += advance
        if self._start >= length:
            return kept + ends, None
        self._inputs = self._window(self._start)
        return kept, self._transcribing()

    def _transcribing(self) -> Request:
        rules = self._whisper.apply_timestamp_rules if self._has_timestamps else None
        return self._request._replace(prompt=self._prompt, inputs=self._inputs, speech=None, rules=rules)

    def _window(self, start: int) -> dict[str, Array]:
        window = self._features[:, start : start + self._frames]
        return {self._name: np.pad(window, [(0, 0), (0, self._frames - window.shape[1])])}


def _only(tokens: Sequence[int], logits: Array, _: Sequence[int]) -> Array:
    kept = np.full_like(logits, -np.inf)
    kept[tokens] = logits[tokens]
    return kept
