"""The loop that generates: the scheduler decides a step, the runner carries it out, and samplers choose the tokens."""

import secrets
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from specc.errors import SpeccError
from specc.generate.answers import Answer, Logprobs
from specc.generate.candidates import PendingSample
from specc.generate.load import LoadedDecoder
from specc.generate.request import Request
from specc.generate.runners import runner_for
from specc.generate.scheduler import Scheduler, Step
from specc.generate.slots import TokenSequence
from specc.source.constant import Array


class Choice(NamedTuple):
    """A new token for the request with the number `prompt`."""

    prompt: int
    token: int
    is_last: bool
    logprobs: Logprobs | None = None


class Failure(NamedTuple):
    """The end of a request that cannot go on. The others are not harmed."""

    prompt: int
    error: SpeccError


class DecodeLoop:
    """Answers requests, which may join and leave between steps. Up to `slots` texts run at once, and each beam is one.

    All processes of a job make the same calls, and so all know every token.
    """

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        self._job, self._vocabulary = decoder.backend.job, decoder.interface.vocabulary
        self._runner = runner_for(decoder, slots)
        self._scheduler = Scheduler(self._runner.limits, self._runner.slots)
        self._seed = self._job.broadcast(secrets.randbits(63), 0)  # for requests that have none
        self._answers: dict[TokenSequence, tuple[int, Answer]] = {}  # each with the number of its request
        self._pending: deque[tuple[Step, PendingSample]] = deque()
        self.is_stopped = False

    @property
    def has_work(self) -> bool:
        return bool(self._answers)

    @property
    def running(self) -> int:
        """How many requests have a slot."""
        return len({self._answers[sequence][0] for sequence in self._scheduler.running})

    @property
    def reused(self) -> int:
        """How many tokens of all prompts so far did not have to be read."""
        return self._scheduler.reused

    def add(self, number: int, request: Request, stream: int) -> None:
        """Adds a request. Those with one seed draw other numbers for each `stream`."""
        answer = Answer(request, self._vocabulary, self._runner.slots, self._seed, stream, self._runner.limits.reuses)
        for sequence in answer.sequences:
            self._answers[sequence] = number, answer
            self._scheduler.add(sequence)

    def cancel(self, number: int) -> None:
        self._remove([sequence for sequence, (own, _) in self._answers.items() if own == number])

    def advance(self, wants_stop: bool = False) -> Sequence[Choice | Failure]:
        """Starts a step in each bank that is free, and returns the tokens of the earliest step that has any.

        If any process `wants_stop`, `is_stopped` holds in all of them once that step's tokens are chosen.
        """
        with self._job.abort_on_error():
            busy = {step.bank for step, _ in self._pending}
            for bank in (bank for bank in range(self._runner.limits.banks) if bank not in busy):
                if step := self._scheduler.schedule(bank):
                    self._start(step, wants_stop)
            if not self._pending:
                return []
            step, sample = self._pending.popleft()
            self.is_stopped |= sample.wait()
        chosen = ((step.due[row], result) for row, result in sample.choose().items())
        return [it for sequence, result in chosen if sequence in self._answers for it in self._accept(sequence, result)]

    def settle(self) -> None:
        """Completes the exchanges under way, so that the job can go on to something else."""
        while self._pending:
            self._pending.popleft()[1].wait()

    def _start(self, step: Step, wants_stop: bool) -> None:
        logits = self._runner.run(step)
        if samplers := {row: self._answers[sequence][1].sampler for row, sequence in step.due.items()}:
            self._pending.append((step, PendingSample(self._job, logits, samplers, self._vocabulary, wants_stop)))

    def _accept(self, sequence: TokenSequence, result: int | Array | SpeccError) -> Sequence[Choice | Failure]:
        number, answer = self._answers[sequence]
        try:
            if isinstance(result, SpeccError):
                raise result
            tokens = answer.accept(sequence, result)
        except SpeccError as error:
            self._remove(answer.sequences, is_spoiled=True)
            return [Failure(number, error)]
        if answer.is_done:
            self._remove(answer.sequences)
        last = len(tokens) - 1 if answer.is_done else None
        return [Choice(number, token, index == last, logprobs) for index, (token, logprobs) in enumerate(tokens)]

    def _remove(self, sequences: Sequence[TokenSequence], is_spoiled: bool = False) -> None:
        for sequence in sequences:
            self._scheduler.remove(sequence, is_spoiled)
            del self._answers[sequence]
