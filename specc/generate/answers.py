"""Following one request from its prompt to its last token: by sampling or beam search, and for speech by windows."""

from collections.abc import Sequence

import numpy as np

from specc.generate.beams import Beams
from specc.generate.request import Request
from specc.generate.sampler import TokenSampler
from specc.generate.scheduler import TokenSequence, shared_start
from specc.generate.transcription import Transcription
from specc.source.constant import Array


class Answer:
    """The tokens for one request. It keeps its `sequences`, and so their slots, until it is done.

    `slots` is the most sequences that can run at once. Samplers get `seed` and `stream`.
    """

    def __init__(self, request: Request, vocabulary: int, slots: int, seed: int, stream: int) -> None:
        self._drawing, self._request, self.is_done = (vocabulary, seed, stream), request, False
        self.sequences = [TokenSequence([], 0) for _ in range(min(request.config.num_beams, slots))]
        self._transcription = Transcription(request) if request.speech else None
        self._start(self._transcription.first() if self._transcription else request)

    @property
    def sampler(self) -> TokenSampler | None:
        """What chooses the next token where the logits lie, or `None` if `accept` needs them all."""
        return self._decoding.sampler

    def accept(self, sequence: TokenSequence, result: int | Array) -> list[int]:
        """Takes the token or the logits that follow a sequence, and returns the answer's tokens that this settles."""
        tokens, transcription = self._decoding.accept(sequence, result), self._transcription
        if transcription and not transcription.is_in_last_part:
            if not self._decoding.is_done:
                return []
            tokens, following = transcription.after(self._decoding.tokens)
            if following:
                self._start(following)
        self.is_done = self._decoding.is_done
        return tokens

    def _start(self, request: Request) -> None:
        for sequence in self.sequences:
            sequence.longest = len(request.prompt) + request.new_tokens
        sampler = TokenSampler(request.config, request.given_tokens, *self._drawing)
        kind = _BeamSearch if request.config.num_beams > 1 else _Sampling
        self._decoding: _Sampling | _BeamSearch = kind(request, self.sequences, sampler)


class _Sampling:
    """Chooses one token after another."""

    def __init__(self, request: Request, sequences: Sequence[TokenSequence], sampler: TokenSampler) -> None:
        self._request, self._sampler, self.sampler = request, sampler, None if request.rules else sampler
        self.tokens, self.is_done = list[int](), False
        sequences[0].rewrite(request.prompt, request.inputs)

    def accept(self, sequence: TokenSequence, result: int | Array) -> list[int]:
        if not isinstance(result, int):
            result = self._sampler.pick(_adjusted(self._request, self._sampler, self.tokens, result))
            self._sampler.append(result)
        self.tokens.append(result)
        self.is_done = result in self._request.end_tokens or len(self.tokens) == self._request.new_tokens
        if not self.is_done:
            sequence.tokens.append(result)
        return [result]


class _BeamSearch:
    """Gets the logits of every beam in each round. A beam goes to a slot that has read as much of it as any."""

    sampler = None

    def __init__(self, request: Request, sequences: Sequence[TokenSequence], sampler: TokenSampler) -> None:
        self._request, self._sequences, self._sampler, config = request, sequences, sampler, request.config
        ends = request.end_tokens, config.length_penalty, config.early_stopping
        self._beams = Beams(request.prompt, config.num_beams, request.new_tokens, *ends)
        self._start_round()

    @property
    def is_done(self) -> bool:
        return self._beams.is_done

    @property
    def tokens(self) -> list[int]:
        return self._beams.best

    def accept(self, sequence: TokenSequence, result: int | Array) -> list[int]:
        shifted = result - np.max(result)
        answer = sequence.tokens[len(self._request.prompt) :]
        scores = _adjusted(self._request, self._sampler, answer, shifted - np.log(np.exp(shifted).sum()))
        self._scores[self._reading.pop(sequence)] = scores
        if self._waiting:
            self._deal([sequence])
        elif not self._reading:
            self._beams.advance(np.stack([self._scores[beam] for beam in sorted(self._scores)]))
            self._start_round()
        return self.tokens if self.is_done else []

    def _start_round(self) -> None:
        self._waiting = dict(enumerate(self._beams.running))
        self._reading: dict[TokenSequence, int] = {}
        self._scores: dict[int, Array] = {}
        self._deal(self._sequences)

    def _deal(self, free: Sequence[TokenSequence]) -> None:
        pairs = [(sequence, beam) for sequence in free for beam in self._waiting]
        pairs.sort(key=lambda pair: -shared_start(pair[0].tokens, self._waiting[pair[1]]))
        for sequence, beam in pairs:
            if sequence not in self._reading and beam in self._waiting:
                self._reading[sequence] = beam
                sequence.rewrite(self._waiting.pop(beam), self._request.inputs)


def _adjusted(request: Request, sampler: TokenSampler, answer: Sequence[int], logits: Array) -> Array:
    logits = sampler.adjust_after([*request.given_tokens, *answer], logits)
    return request.rules(logits, answer) if request.rules else logits
