"""Many mixed requests leave every answer right and the memory flat."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import specc
from tests.decoders import VOCABULARY, assert_greedy, grouped, save_with_tokenizer
from tests.serve.servers import served

REQUESTS, CLIENTS, ROUNDS = 10_000, 32, 5
INVALID = [
    b"{",
    {"prompt": [VOCABULARY]},
    {"prompt": [1] * 9000},
    {"prompt": [1], "repetition_penalty": 1e-44, "top_p": 2},
]
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def mebibytes(pids):
    return sum(int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{it}/status").read_text())[1]) for it in pids) / 1024


def make_cases(generator, source):
    """Returns the fields of requests, each with the tokens and the text that it gets alone. Some start alike."""
    rng, cases = np.random.default_rng(0), []
    starts = rng.integers(0, VOCABULARY, (4, 100)).tolist()
    for number in range(200):
        prompt = starts[number % 4][: rng.integers(100)] + rng.integers(0, VOCABULARY, rng.integers(1, 100)).tolist()
        own = [{}, {"temperature": 1.2, "seed": number}, {"frequency_penalty": 1}, {"stop": ["w1 ", "7 w"]}][
            number // 50
        ]
        count = int(rng.integers(1, 40))
        alone = generator.generate(prompt, max_new_tokens=count, **own)
        if not own:
            assert_greedy(source, [prompt], alone.tokens)
        cases.append((prompt, own | {"max_tokens": count, "return_token_ids": True}, alone.tokens[0], alone.text[0]))
    return cases


@pytest.mark.opt_in
def test_ten_thousand_requests(tmp_path):
    file = save_with_tokenizer(source := grouped(), tmp_path / "model", tokenizer_config={"chat_template": TEMPLATE})
    with specc.Generator(bundle := specc.compile(file, tmp_path / "bundle", tp=2).path) as generator:
        cases = make_cases(generator, source)

    def ask(number):
        rng = np.random.default_rng(number)
        prompt, fields, tokens, text = cases[rng.integers(len(cases))]
        if number % 20 == 0:
            assert server.ask("/v1/completions", INVALID[rng.integers(len(INVALID))])[0] == 400
        elif number % 20 == 1:
            with server.open("/v1/completions", {"prompt": prompt, "max_tokens": 300, "stream": True}) as connection:
                connection.recv(int(rng.integers(2)))  # it leaves at once, or at its first token
        elif number % 3 == 0:
            messages = [{"role": "user", "content": " ".join(f"w{token}" for token in prompt)}]
            assert server.post("/v1/chat/completions", messages=messages, **fields)["choices"][0]["token_ids"] == tokens
        else:
            fields = fields | {"prompt": prompt, "stream": True, "logprobs": 2 if number % 7 == 0 else None}
            events = re.findall(r"^data: (\{.*)", server.ask("/v1/completions", fields)[1], re.MULTILINE)
            choices = [json.loads(event)["choices"][0] for event in events]
            assert [it["token_ids"][0] for it in choices] == tokens and "".join(it["text"] for it in choices) == text

    with served(bundle, "--backend", "mpi") as server, ThreadPoolExecutor(CLIENTS) as pool:
        used = []
        for numbers in np.split(np.arange(REQUESTS), ROUNDS):
            list(pool.map(ask, numbers.tolist()))
            server.until(requests_running=0, requests_waiting=0)
            used.append(mebibytes(server.descendants()))
    print("MiB after each round:", [round(it, 1) for it in used])
    assert max(used) - used[0] < 8
