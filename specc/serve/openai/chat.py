"""`/v1/chat/completions`."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from specc.errors import SpeccError
from specc.generate.request import Request
from specc.serve.model import ServedModel
from specc.serve.openai.answers import Answers, Json, event_stream, with_usage
from specc.serve.openai.logprobs import chat_logprobs
from specc.serve.openai.sampling import Count, SamplingFields
from specc.serve.openai.tools import CLOSE, OPEN, CallReader, NamedChoice, Tool, calls_grammar, writes_calls
from specc.serve.service import Fields, Items, Service
from specc.serve.settings import MOST_LOGPROBS
from specc.source.limits import LONGEST_TEXT

_NOT_VARIABLES = ("chat_template", "tools", "tokenize", "continue_final_message")  # elsewhere, they choose the template


class _TextPart(Fields):
    type: Literal["text"]
    text: str


class _CalledFunction(Fields):
    model_config = ConfigDict(extra="ignore")  # a client adds to a message that it sends back

    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Fields):
    model_config = ConfigDict(extra="ignore")

    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_TextPart] = ""
    name: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: Any = Field(None, exclude=True)  # these two come with an answer that a client sends back
    parsed: Any = Field(None, exclude=True)

    def for_template(self) -> Json:
        """Returns the message as templates read it: with one text, and with the arguments of calls as objects."""
        fields: Json = self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})
        if not isinstance(self.content, str):
            fields["content"] = "\n".join(part.text for part in self.content)
        for function in (call["function"] for call in fields.get("tool_calls", ())):
            try:
                if isinstance(function["arguments"], str):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
            except (ValueError, RecursionError):
                raise SpeccError("the arguments of a call in the messages are not JSON") from None
        return {name: value for name, value in fields.items() if value != []}


class _Body(SamplingFields):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: Literal[True] = True
    modalities: Items[Literal["text"]] | None = None
    # These are for OpenAI's accounts and caches, and change no answer.
    store: Literal[False] = False
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, NamedChoice):
            return [tool for tool in self.tools if tool.function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools


async def complete(service: Service, http: HttpRequest) -> Response:
    body, ticket = await service.read(http, _Body)
    requests, grammar = await run_in_threadpool(_requests, service.model, body)
    answers = Answers(service, ticket, requests, http.state.arrived, body.n, grammar)
    envelope, parts = partial(answers.envelope, "chatcmpl"), _parts(service.model, body, answers)
    if body.stream:
        chunks = (envelope("chat.completion.chunk", [part]) async for part in parts)
        return await event_stream(with_usage(chunks, answers.usage, body.stream_options))
    by_choice: list[list[Json]] = [[] for _ in requests]
    async for part in parts:
        by_choice[part["index"]].append(part)
    return JSONResponse(envelope("chat.completion", list(map(_whole, by_choice))) | {"usage": answers.usage()})


def _requests(model: ServedModel, body: _Body) -> tuple[list[Request], str]:
    """Returns the requests and their grammar."""
    if body.top_logprobs and not body.logprobs:
        raise SpeccError("top_logprobs needs logprobs to be true")
    if taken := body.chat_template_kwargs.keys() & _NOT_VARIABLES:
        raise SpeccError(f'chat_template_kwargs cannot set "{min(taken)}"')
    messages = [message.for_template() for message in body.messages]
    variables = body.chat_template_kwargs | {"tools": [it.model_dump(exclude_none=True) for it in body.tools] or None}
    count, grammar = body.max_completion_tokens or body.max_tokens, _grammar(model, body)
    has_own_limit = model.interface.encoder or "max_new_tokens" in model.text.settings or model.longest == LONGEST_TEXT
    settings = {} if count or has_own_limit else {"max_length": model.longest}
    logprobs = body.top_logprobs if body.logprobs else None
    requests = body.requests(
        model, [messages], grammar, logprobs, max_new_tokens=count, settings=settings, template_variables=variables
    )
    return requests, grammar


def _grammar(model: ServedModel, body: _Body) -> str:
    """A model that chooses whether to call is left free, unless the request asks for what only a grammar ensures."""
    tools, answer, is_required = (
        body.callable_tools,
        body.response_format.rule,
        body.tool_choice not in ("auto", "none"),
    )
    if not tools:
        if is_required:
            raise SpeccError("tool_choice asks for a call, but tools has no such function")
        return f"start: {answer}" if answer else ""
    knows_calls = model.text.tool_template is not None and writes_calls(model.text.tool_template)
    if not (is_required or knows_calls):
        fix = 'give tool_choice "required", "none" or a function'
        raise SpeccError(f'tool_choice "auto" needs a model whose template writes calls as {OPEN} and JSON', fix)
    # A model that has not learnt the form would not know when to stop calling.
    is_single = isinstance(body.tool_choice, NamedChoice) or not (body.parallel_tool_calls and knows_calls)
    if is_required or is_single or answer or any(tool.function.strict for tool in tools):
        return calls_grammar(model.text, tools, is_required, is_single, answer)
    return ""


async def _parts(model: ServedModel, body: _Body, answers: Answers) -> AsyncIterator[Json]:
    """Yields what each token adds to its choice."""
    names, readers = [tool.function.name for tool in body.callable_tools], dict[int, CallReader]()
    async for index, token, text, logprobs, finish_reason in answers:
        delta: Json = {} if index in readers else {"role": "assistant"}
        reader, calls = readers.get(index) or readers.setdefault(index, CallReader(names)), list[Json]()
        if names:
            tag = model.text.special_names.get(token)  # a special token has no text
            text, calls = reader.add(text + (tag if tag in (OPEN, CLOSE) else ""), is_last=bool(finish_reason))
        yield {
            "index": index,
            "delta": delta | {"content": text} | ({"tool_calls": calls} if calls else {}),
            "logprobs": logprobs and {"content": [chat_logprobs(model, token, logprobs)]},
            "finish_reason": "tool_calls" if finish_reason == "stop" and reader.count else finish_reason,
        } | ({"token_ids": [token]} if body.return_token_ids else {})


def _whole(parts: list[Json]) -> Json:
    """Joins the parts of one choice."""
    *_, last = parts
    message: Json = {"role": "assistant", "content": "".join(part["delta"]["content"] for part in parts)}
    if calls := [call for part in parts for call in part["delta"].get("tool_calls", ())]:
        plain = [{name: value for name, value in call.items() if name != "index"} for call in calls]
        message |= {"content": message["content"] or None, "tool_calls": plain}
    logprobs = last["logprobs"] and {"content": [part["logprobs"]["content"][0] for part in parts]}
    choice = {"index": last["index"], "message": message, "logprobs": logprobs, "finish_reason": last["finish_reason"]}
    return choice | ({"token_ids": [part["token_ids"][0] for part in parts]} if "token_ids" in last else {})
