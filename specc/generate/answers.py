"""Following one request from its prompt to its last token: by sampling or beam search, and for speech by windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specc.generate.beams import Beams
from specc.generate.candidates import fault_of
from specc.generate.request import Request
from specc.generate.sampler import TokenSampler
from specc.generate.slots import TokenSequence, shared_start
from specc.generate.transcription import Transcription
from specc.source.constant import Array


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens with theirs, as the model gives them before any setting."""

    own: float
    top: Sequence[tuple[int, float]]


Settled = list[tuple[int, Logprobs | None]]  # tokens of an answer


class Answer:
    """The tokens for one request. It keeps its `sequences`, and so their slots, until it is done.

    `slots` is the most sequences that can run at once. Samplers get `seed` and `stream`. Unless the runner `reuses`
    state, a prompt that was scored token by token is read again as a whole.
    """

    def __init__(self, request: Request, vocabulary: int, slots: int, seed: int, stream: int, reuses: bool) -> None:
        self._drawing, self._request, self.is_done = (vocabulary, seed, stream), request, False
        self.sequences = [TokenSequence([], 0, salt=request.salt) for _ in range(min(request.config.num_beams, slots))]
        self._reuses = reuses
        self._transcription = Transcription(request) if request.speech else None
        self._start(self._transcription.first() if self._transcription else request)
        if request.scores_prompt:
            self.sequences[0].rewrite(request.prompt[:1], request.inputs)

    @property
    def sampler(self) -> TokenSampler | None:
        """What chooses the next token where the logits lie, or `None` if `accept` needs them all."""
        return self._decoding.sampler if self._request.logprobs is None else None

    def accept(self, sequence: TokenSequence, result: int | Array) -> Settled:
        """Takes the token or the logits that follow a sequence, and returns the answer's tokens that this settles."""
        prompt, count = self._request.prompt, self._request.logprobs
        if self._request.scores_prompt and len(sequence.tokens) < len(prompt):
            sequence.tokens.append(prompt[len(sequence.tokens)])
            if len(sequence.tokens) == len(prompt) and not self._reuses:
                sequence.cached = 0
            tokens = sequence.tokens[-1:]
        else:
            tokens = self._new_tokens(sequence, result)
        return [(it, None if count is None else _logprobs(np.asarray(result), it, count)) for it in tokens]

    def _new_tokens(self, sequence: TokenSequence, result: int | Array) -> list[int]:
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
            logits = _adjusted(self._request, self._sampler, self.tokens, result)
            if fault := fault_of(logits.max()):
                raise fault
            result = self._sampler.pick(logits)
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
        answer = sequence.tokens[len(self._request.prompt) :]
        scores = _adjusted(self._request, self._sampler, answer, _log_softmax(np.asarray(result)))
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


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _logprobs(logits: Array, token: int, count: int) -> Logprobs:
    scores, count = _log_softmax(logits), min(count, len(logits))
    best = np.sort(np.argpartition(scores, -count)[len(scores) - count :])
    best = best[np.argsort(-scores[best], kind="stable")]
    return Logprobs(float(scores[token]), list(zip(best.tolist(), scores[best].tolist(), strict=True)))


def _adjusted(request: Request, sampler: TokenSampler, answer: Sequence[int], logits: Array) -> Array:
    logits = sampler.adjust_after([*request.given_tokens, *answer], logits)
    return request.rules(logits, answer) if request.rules else logits
