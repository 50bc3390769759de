"""The loop that generates: the scheduler decides a step, the runner carries it out, and samplers choose the tokens."""

import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from specc.generate.candidates import PendingSample
from specc.generate.load import LoadedDecoder
from specc.generate.request import Request
from specc.generate.runner import runner_for
from specc.generate.sampler import TokenSampler
from specc.generate.scheduler import Scheduler, Step, TokenSequence


class Choice(NamedTuple):
    """A new token for the request with the number `prompt`."""

    prompt: int
    token: int
    is_last: bool


class _Answer(NamedTuple):
    number: int
    request: Request
    sampler: TokenSampler


class DecodeLoop:
    """Answers up to `slots` requests at once, which may join and leave between steps.

    All processes of a job make the same calls, and so all know every token.
    """

    def __init__(self, decoder: LoadedDecoder, slots: int) -> None:
        self._job, self._vocabulary = decoder.backend.job, decoder.interface.vocabulary
        self._runner = runner_for(decoder, slots)
        self._scheduler = Scheduler(self._runner.limits, self._runner.slots)
        self._seed = self._job.broadcast(secrets.randbits(63), 0)  # for requests that have none
        self._answers: dict[TokenSequence, _Answer] = {}
        self._pending: deque[tuple[Step, PendingSample]] = deque()
        self.is_stopped = False

    @property
    def has_work(self) -> bool:
        return bool(self._answers)

    def add(self, number: int, request: Request) -> None:
        sequence = TokenSequence(list(request.prompt), len(request.prompt) + request.new_tokens)
        sampler = TokenSampler(request.config, request.prompt, self._vocabulary, self._seed, number)
        self._answers[sequence] = _Answer(number, request, sampler)
        self._scheduler.add(sequence)

    def cancel(self, number: int) -> None:
        for sequence in [sequence for sequence, answer in self._answers.items() if answer.number == number]:
            self._remove(sequence)

    def advance(self, wants_stop: bool = False) -> list[Choice]:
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
        chosen = ((step.due[row], token) for row, token in sample.choose().items())
        return [self._append(sequence, token) for sequence, token in chosen if sequence in self._answers]

    def settle(self) -> None:
        """Completes the exchanges under way, so that the job can go on to something else."""
        while self._pending:
            self._pending.popleft()[1].wait()

    def _start(self, step: Step, wants_stop: bool) -> None:
        logits = self._runner.run(step)
        if samplers := {row: self._answers[sequence].sampler for row, sequence in step.due.items()}:
            self._pending.append((step, PendingSample(self._job, logits, samplers, self._vocabulary, wants_stop)))

    def _append(self, sequence: TokenSequence, token: int) -> Choice:
        number, request, _ = self._answers[sequence]
        sequence.tokens.append(token)
        if is_last := token in request.end_tokens or len(sequence.tokens) == sequence.longest:
            self._remove(sequence)
        return Choice(number, token, is_last)

    def _remove(self, sequence: TokenSequence) -> None:
        self._scheduler.remove(sequence)
        del self._answers[sequence]


def generate(
    decoder: LoadedDecoder, requests: Sequence[Request], is_stopped: Callable[[], bool] = bool
) -> Iterator[Choice]:
    """Answers requests that are all known at the start. If `is_stopped` holds in any process, it ends in all."""
    decoder.backend.job.agree("their prompts or options", repr(requests))
    loop = DecodeLoop(decoder, len(requests))
    for number, request in enumerate(requests):
        loop.add(number, request)
    try:
        while loop.has_work and not loop.is_stopped:
            yield from loop.advance(is_stopped())
    finally:
        if not isinstance(sys.exception(), KeyboardInterrupt):  # which may have come in this process alone
            loop.settle()
