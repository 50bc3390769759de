"""`/v1/completions`."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from specc.errors import SpeccError
from specc.generate.request import Request
from specc.serve.model import ServedModel
from specc.serve.openai.answers import Answers, Json, event_stream, with_usage
from specc.serve.openai.logprobs import CompletionLogprobs
from specc.serve.openai.sampling import SamplingFields
from specc.serve.service import Items, Service
from specc.serve.settings import MOST_LOGPROBS

Texts = str | Items[int] | Items[str] | Items[Items[int]]


def as_list(texts: Texts) -> Sequence[str | list[int]]:
    """Returns one text or several, each as text or as token ids."""
    return [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else texts  # type: ignore


class _Body(SamplingFields):
    prompt: Texts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    @property
    def new_tokens(self) -> int:
        return self.max_completion_tokens or self.max_tokens

    @property
    def grammar(self) -> str:
        return f"start: {rule}" if (rule := self.response_format.rule) else ""


async def complete(service: Service, http: HttpRequest) -> Response:
    body, ticket = await service.read(http, _Body)
    requests = await run_in_threadpool(_requests, service.model, body)
    answers = Answers(service, ticket, requests, http.state.arrived, body.n, body.grammar)
    envelope, usage = partial(answers.envelope, "cmpl", "text_completion"), partial(answers.usage, body.new_tokens > 0)
    parts = _parts(service.model, body, answers)
    if body.stream:
        return await event_stream(with_usage((envelope([part]) async for part in parts), usage, body.stream_options))
    choices: dict[int, Json] = {}
    async for part in parts:
        if (whole := choices.setdefault(part["index"], part)) is not part:
            _extend(whole, part)
    return JSONResponse(envelope([choices[index] for index in sorted(choices)]) | {"usage": usage()})


def _requests(model: ServedModel, body: _Body) -> list[Request]:
    """A request for no token gets one that is not shown, since the loop ends an answer only at a token."""
    if not body.new_tokens and not body.echo:
        raise SpeccError("max_tokens must be 1 or more, unless echo is true")
    if body.echo and model.interface.encoder:
        raise SpeccError("echo is for a decoder that continues its prompt, and this model's encoder takes the prompt")
    requests = body.requests(
        model, as_list(body.prompt), body.grammar, body.logprobs, chat=False, max_new_tokens=body.new_tokens or 1
    )
    return [request._replace(scores_prompt=body.echo and body.logprobs is not None) for request in requests]


async def _parts(model: ServedModel, body: _Body, answers: Answers) -> AsyncIterator[Json]:
    """Yields what each token adds to its choice. With `echo`, the first also brings the prompt."""
    lists: dict[int, CompletionLogprobs] = {}
    async for index, token, text, logprobs, finish_reason in answers:
        shown: list[Any] = [(token, logprobs)] if body.new_tokens else []
        ids, text = [token for token, _ in shown], text if shown else ""
        part: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason if shown else "length"}
        if index not in lists:
            lists[index], prompt = CompletionLogprobs(model), answers.requests[index].prompt
            if body.echo:
                text = _prompt_text(model, as_list(body.prompt)[index // body.n]) + text
                shown = [*zip(prompt, answers.scored[index], strict=False), *shown]
        if body.logprobs is not None:
            part["logprobs"] = lists[index].part(shown)
        yield part | {"text": text} | ({"token_ids": ids} if body.return_token_ids else {})


def _prompt_text(model: ServedModel, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return model.text.tokenizer.decode(prompt) if model.text.can_decode else ""


def _extend(whole: Json, part: Json) -> None:
    whole["text"] += part["text"]
    whole["finish_reason"] = part["finish_reason"]
    whole.get("token_ids", []).extend(part.get("token_ids", ()))
    for name, entries in (part["logprobs"] or {}).items():
        whole["logprobs"][name] += entries
