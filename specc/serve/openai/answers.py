"""Following the answers to one request, and sending them as a stream of events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from specc.errors import SpeccError
from specc.generate.answers import Logprobs
from specc.generate.completion import Completion, FinishReason
from specc.generate.loop import Choice
from specc.generate.request import Request
from specc.serve.client import Ticket
from specc.serve.errors import as_http_error, error_fields
from specc.serve.openai.sampling import StreamOptions
from specc.serve.service import Service

Json = dict[str, Any]


class Piece(NamedTuple):
    """What a token adds to the choice with the number `choice`."""

    choice: int
    token: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class Answers:
    """Starts the requests, of which each `n` have the same prompt, and yields their tokens as they come.

    `scored` has the log-probabilities of each prompt that asks for them, by the time of its first token.
    """

    def __init__(
        self,
        service: Service,
        ticket: Ticket,
        requests: Sequence[Request],
        arrived: float,
        n: int = 1,
        grammar: str = "",
    ) -> None:
        self.requests, self._ticket, self._metrics, text = requests, ticket, service.metrics, service.model.text
        self._name, self._created, self._id = service.settings.name, int(time.time()), secrets.token_hex(12)
        self._completions = [Completion(request, text, text.can_decode) for request in requests]
        self._times, encoded = [arrived] * len(requests), service.model.interface.decoder.encoder.tokens
        self._prompt_tokens = sum(len(request.inputs.get(encoded, request.prompt)) for request in requests[::n])
        self.scored: list[list[Logprobs | None]] = [[None] for _ in requests]
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        ticket.generate(requests, grammar)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        unfinished = len(self.requests)
        while unfinished:
            choice: Choice = await self._ticket.receive()
            index, request, completion = choice.prompt, self.requests[choice.prompt], self._completions[choice.prompt]
            if request.scores_prompt and len(self.scored[index]) < len(request.prompt):
                self.scored[index].append(choice.logprobs)
            elif not completion.finish_reason:  # after a stop text, the engine may have made a few more tokens
                self._observe(index, is_first=not completion.tokens)
                text = completion.add(choice.token, choice.is_last) or ""
                if completion.finish_reason:
                    self._ticket.cancel(index)
                    unfinished -= 1
                yield Piece(index, choice.token, text, choice.logprobs, completion.finish_reason)

    def usage(self, counts_answers: bool = True) -> Json:
        made = sum(len(completion.tokens) for completion in self._completions) if counts_answers else 0
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self._prompt_tokens + made,
        }

    def envelope(self, prefix: str, kind: str, choices: Sequence[Json]) -> Json:
        fields = {"id": f"{prefix}-{self._id}", "object": kind, "created": self._created, "model": self._name}
        return fields | {"choices": choices}

    def _observe(self, index: int, is_first: bool) -> None:
        metrics, now = self._metrics, perf_counter()
        (metrics.first_token if is_first else metrics.later_token).observe(now - self._times[index])
        metrics.new_tokens.inc()
        self._times[index] = now


async def with_usage(
    chunks: AsyncIterator[Json], usage: Callable[[], Json], options: StreamOptions
) -> AsyncIterator[Json]:
    """Adds the usage in a last chunk that has no choices, if that is asked for."""
    async for chunk in chunks:
        own = usage() if options.continuous_usage_stats else None
        yield chunk | {"usage": own} if options.include_usage else chunk
    if options.include_usage:
        yield chunk | {"choices": [], "usage": usage()}


async def event_stream(chunks: AsyncIterator[Json]) -> Response:
    """Sends nothing before the first chunk, so that a client's wait for it is the wait for a token."""
    first = await anext(chunks)

    async def events() -> AsyncIterator[str]:
        yield _event(first)
        try:
            async for chunk in chunks:
                yield _event(chunk)
        except (HTTPException, SpeccError) as error:
            yield _event(error_fields(as_http_error(error)))
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")


def _event(fields: Json) -> str:
    return f"data: {json.dumps(fields)}\n\n"  # in ASCII, since some clients would break a line at U+2028
