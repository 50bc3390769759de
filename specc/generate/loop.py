"""The loop that generates: the scheduler decides a step, the runner carries it out, and samplers choose the tokens."""

import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from specc.generate.answers import Answer
from specc.generate.candidates import PendingSample
from specc.generate.load import LoadedDecoder
from specc.generate.request import Request
from specc.generate.runners import runner_for
from specc.generate.scheduler import Scheduler, Step, TokenSequence
from specc.source.constant import Array


class Choice(NamedTuple):
    """A new token for the request with the number `prompt`."""

    prompt: int
    token: int
    is_last: bool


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

    def add(self, number: int, request: Request) -> None:
        answer = Answer(request, self._vocabulary, self._runner.slots, self._seed, number)
        for sequence in answer.sequences:
            self._answers[sequence] = number, answer
            self._scheduler.add(sequence)

    def cancel(self, number: int) -> None:
        self._remove([sequence for sequence, (own, _) in self._answers.items() if own == number])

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

    def _accept(self, sequence: TokenSequence, result: int | Array) -> list[Choice]:
        number, answer = self._answers[sequence]
        tokens = answer.accept(sequence, result)
        if answer.is_done:
            self._remove(answer.sequences)
        return [Choice(number, token, answer.is_done and index == len(tokens)) for index, token in enumerate(tokens, 1)]

    def _remove(self, sequences: Sequence[TokenSequence]) -> None:
        for sequence in sequences:
            self._scheduler.remove(sequence)
            del self._answers[sequence]


def generate(
    decoder: LoadedDecoder, requests: Sequence[Request], is_stopped: Callable[[], bool] = bool
) -> Iterator[Choice]:
    """Answers requests that are all known at the start. If `is_stopped` holds in any process, it ends in all."""
    decoder.backend.job.agree("their prompts or options", [request.outline for request in requests])
    loop = DecodeLoop(decoder, sum(request.config.num_beams for request in requests))
    for number, request in enumerate(requests):
        loop.add(number, request)
    try:
        while loop.has_work and not loop.is_stopped:
            yield from loop.advance(is_stopped())
    finally:
        if not isinstance(sys.exception(), KeyboardInterrupt):  # which may have come in this process alone
            loop.settle()
