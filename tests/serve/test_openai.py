"""Completions and chats through OpenAI's client, from a model whose answers are known."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

import specc
from tests.serve.servers import NAME, WORDS, save_scripted, scripted_table, served

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

HELLO = "Hello world, 世 bye"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    return specc.compile(save_scripted(folder / "model"), folder / "bundle", devices=1).path


@pytest.fixture(scope="module")
def server(bundle):
    with served(bundle) as server:
        yield server


def user(content):
    return [{"role": "user", "content": content}]


def chat(server, content, **fields):
    return server.client.chat.completions.create(model=NAME, messages=user(content), **fields)


def complete(server, prompt, **fields):
    return server.client.completions.create(model=NAME, prompt=prompt, **fields)


def test_a_stream_has_the_whole_answer_and_then_its_usage(server):
    whole = chat(server, "secretH", stop=None)
    *chunks, last = chat(server, "secretH", stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == "".join(it.choices[0].delta.content for it in chunks) == HELLO
    assert (chunks[0].choices[0].delta.role, chunks[0].choices[0].delta.content) == ("assistant", "Hello")
    assert [it.choices[0].finish_reason for it in chunks] == [None] * 6 + ["stop"]
    assert not last.choices and last.usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len("[user]secretH"), 7)
    assert [it.id for it in server.client.models.list()] == [server.client.models.retrieve(NAME).id] == [NAME]


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({"stop": "orld"}, "Hello w", 3, "stop"),
        ({"stop": ["lo world, 世", "d, "]}, "Hello worl", 3, "stop"),
        ({"stop": ["bye!"]}, HELLO, 7, "stop"),
        ({"stop": ["world"], "max_tokens": 2}, "Hello wor", 2, "length"),
    ],
)
def test_the_server_and_the_generator_end_at_the_same_stop_text(server, bundle, options, text, count, reason):
    whole, chunks = complete(server, "H", **options), list(complete(server, "H", stream=True, **options))
    assert (whole.choices[0].text, whole.usage.completion_tokens, whole.choices[0].finish_reason) == (
        text,
        count,
        reason,
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    with specc.Generator(bundle) as generator:
        own = {"stop": options["stop"], "max_new_tokens": options.get("max_tokens")}
        generation, tokens = generator.generate("H", **own), list(generator.stream("H", **own))
    assert (generation.text, len(generation.tokens[0]), generation.finish_reasons) == ([text], count, [reason])
    assert ("".join(it.text for it in tokens), tokens[-1].is_last, tokens[-1].finish_reason) == (text, True, reason)


def test_choices_are_drawn_as_a_batch_of_generate_draws_them(server, bundle):
    options = {"temperature": 4, "top_p": 0.9, "seed": 3}
    answer = server.post("/v1/completions", prompt=["a", "b"], n=2, max_tokens=9, return_token_ids=True, **options)
    with specc.Generator(bundle) as generator:
        expected = generator.generate(["a", "a", "b", "b"], chat=False, max_new_tokens=9, **options).tokens
    assert [choice["token_ids"] for choice in answer["choices"]] == expected and expected[0] != expected[1]
    assert answer["usage"]["prompt_tokens"] == 2
    assert server.tokens("a", 9, logprobs=1, ignore_eos=False, **options) == expected[0]
    assert server.tokens("a", 30, temperature=4) != server.tokens("a", 30, temperature=4)


def test_penalties_count_the_answer_s_tokens_and_biases_add(server):
    table, (a, b) = scripted_table(), b"ab"
    logits, expected = table[a] + 7.5 * (np.arange(len(WORDS)) == b), []
    while (best := logits.argmax()) == a:
        logits[a] -= 0.25 + 0.5 * (not expected)
        expected.append(a)
    fields = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {str(b): 7.5}}
    assert len(expected) > 2 and server.tokens("aaaa", len(expected) + 1, **fields) == [*expected, best]


def test_log_probabilities_are_the_model_s_own_for_the_prompt_too(server):
    table = scripted_table().astype(np.float64)
    expected = table - np.log(np.exp(table).sum(1, keepdims=True))
    choice = complete(server, "abH", echo=True, logprobs=2, max_tokens=5, logit_bias={"0": 3}).choices[0]
    ids = [*b"abH", *map(WORDS.index, ["Hello", " wor", "ld, ", b"\xe4\xb8", b"\x96"])]
    assert choice.text == "abHHello world, 世" and choice.logprobs.text_offset == [0, 1, 2, 3, 8, 12, 16, 17]
    assert choice.logprobs.tokens[2:] == ["H", "Hello", " wor", "ld, ", "bytes:\\xe4\\xb8", "bytes:\\x96"]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected[ids[:-1], ids[1:]], atol=1e-5)
    np.testing.assert_allclose(
        list(choice.logprobs.top_logprobs[1].values())[:2], -np.sort(-expected[97])[:2], atol=1e-5
    )
    scored = complete(server, ids, echo=True, logprobs=0, max_tokens=0)
    assert (
        scored.choices[0].logprobs.token_logprobs == choice.logprobs.token_logprobs
        and not scored.usage.completion_tokens
    )
    entries = chat(server, "H", logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(it.bytes) for it in entries).decode() == HELLO + "</s>" and len(entries[0].top_logprobs) == 3


def test_messages_in_parts_and_variables_reach_the_template(server):
    messages = [{"role": "developer", "content": [{"type": "text", "text": it} for it in ("one", "two")]}]
    fields = {"messages": messages, "max_completion_tokens": 1, "chat_template_kwargs": {"greeting": "Hi"}}
    assert server.post("/v1/chat/completions", **fields)["usage"]["prompt_tokens"] == len("Hi[system]one\ntwo")


def test_an_answer_follows_a_schema(server):
    class Mood(pydantic.BaseModel):
        mood: Literal["good", "bad"]
        sure: bool

    parse = server.client.chat.completions.parse
    answer = parse(model=NAME, messages=user("H"), response_format=Mood, n=8, temperature=9, seed=0)
    assert len({choice.message.parsed.model_dump_json() for choice in answer.choices}) > 1
    anything = chat(server, "H", response_format={"type": "json_object"}, logit_bias={str(ord("}")): 50})
    assert (anything.choices[0].message.content, anything.choices[0].finish_reason) == ("{}", "stop")


def test_a_call_is_read_from_the_answer_and_can_be_sent_back(server):
    choice = chat(server, "T", tools=[CLOCK, WEATHER]).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason, call.function.name) == ("Sure.", "tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "</tool_call>"}
    deltas = [chunk.choices[0].delta for chunk in chat(server, "T", tools=[CLOCK, WEATHER], stream=True)]
    assert "".join(delta.content for delta in deltas) == "Sure."
    assert [(it.index, it.function.arguments) for delta in deltas for it in delta.tool_calls or ()] == [
        (0, call.function.arguments)
    ]
    messages = [*user("T"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "H"}]
    assert server.client.chat.completions.create(model=NAME, messages=messages).choices[0].message.content == HELLO
    unknown = chat(server, "T", tools=[CLOCK]).choices[0]
    assert not unknown.message.tool_calls and '"name": "weather"' in unknown.message.content


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required", "logit_bias": {str(ord("w")): 30}},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"parallel_tool_calls": False, "logit_bias": {str(ord("w")): 5}},
    ],
)
def test_a_grammar_holds_a_call_to_its_parameters(server, fields):
    choice = chat(server, "T", tools=[CLOCK, WEATHER], max_tokens=200, **fields).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": definition}}}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}])}, "content"),
        ({"messages": user("a" * 3_300_000)}, "characters"),
        ({"max_tokens": 100_000}, "more than the 100000"),
        ({"n": 129}, "128 choices"),
        ({"stop": ["a" * 257]}, "256 characters"),
        ({"temperature": True}, "temperature"),
        ({"presence_penalty": 3}, "from -2 to 2"),
        ({"logit_bias": {"999": 1}}, "outside the vocabulary"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"reasoning_effort": "low"}, "reasoning_effort is not supported"),
        ({"best_of": 2}, "best_of"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot be set"),
        ({"tool_choice": "required"}, "no such function"),
        (schema({"$ref": "other.json"}), "cannot be enforced"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"enum": ["a" * 70_000]}), "64 KiB"),
        (schema({}) | {"ignore_eos": True}, "end token"),
        ({"repetition_penalty": 1e-44}, "best logit is inf"),
    ],
)
def test_a_bad_request_is_told_why_and_harms_no_other(server, bundle, fields, said):
    status, text = server.ask("/v1/chat/completions", {"messages": user("a")} | fields)
    assert status == 400 and said in json.loads(text)["error"]["message"], text
    assert str(bundle) not in text and "--" not in text
    assert chat(server, "H").choices[0].message.content == HELLO


def test_a_body_is_read_as_people_save_it_or_refused(server):
    body = json.dumps({"prompt": "H", "suffix": None, "best_of": 1}).encode()
    assert HELLO in server.ask("/v1/completions", b"\xef\xbb\xbf" + body + b"\r\n")[1]
    for bad in (b"", b"[]", b"[" * 10**5, body.decode().encode("utf-16"), b'{"prompt": "\\ud800"}'):
        assert server.ask("/v1/completions", bad)[0] == 400
    assert "65,536 objects" in server.ask("/v1/completions", {"prompt": [[]] * 70_000})[1]
    assert server.post("/v1/completions", prompt='\\"{[:' * 30, user='\\"{[:' * 30_000, max_tokens=1)["choices"]
    assert server.ask("/v1/completions", b" " * (20 << 20))[0] == 413
    assert server.ask("/v1/audio/transcriptions", body, **{"Content-Type": "multipart/form-data; boundary=a"})[0] == 400
    assert [server.ask(path)[0] for path in ("/v1/completions", "/v1/other")] == [405, 404]
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="other", prompt="H")
    with pytest.raises(openai.BadRequestError, match="no encoder of text"):
        server.client.embeddings.create(model=NAME, input="H")
    with pytest.raises(openai.BadRequestError, match="takes no audio"):
        server.client.audio.transcriptions.create(model=NAME, file=("a.wav", b"RIFF"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]", "Origin": "http://127.0.0.1:3000"}, 200),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_page_is_refused(server, headers, status):
    assert server.ask("/v1/completions", {"prompt": "H"}, **headers)[0] == status
