"""Starting `specc serve` as a user does, and tiny models for it."""

import itertools
import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.generate.lookup import save_lookup

NAME = "owner/tiny"

# How byte-level BPE spells each byte.
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_LETTERS = {byte: chr(byte) for byte in _PRINTED}
_LETTERS |= {byte: chr(256 + n) for n, byte in enumerate(byte for byte in range(256) if byte not in _PRINTED)}

CALL = ['\n{"name": "weather", ', '"arguments": {"city": "', "</tool_", "call>", '"}}\n']
# What the scripted model answers to a prompt that ends with each of these letters. After any other, it repeats it.
SCRIPTS = {
    "H": ["Hello", " wor", "ld, ", b"\xe4\xb8", b"\x96", " bye", "</s>"],
    "T": ["Sure. ", "<tool_call>", *CALL, "</tool_call>", "</s>"],
}
ADDED = ["</s>", "<tool_call>", "</tool_call>"]
WORDS = [*(bytes([byte]) for byte in range(256)), *ADDED]
WORDS += [word for word in itertools.chain(*SCRIPTS.values()) if word not in WORDS]
TEMPLATE = (
    "{{ greeting }}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}[{{ message.role }}]"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ message.content }}{% endfor %}"
)


def scripted_table():
    table = np.random.default_rng(0).normal(0, 0.3, (len(WORDS), len(WORDS))) + 9 * np.eye(len(WORDS))
    for letter, words in SCRIPTS.items():
        for before, after in itertools.pairwise(map(WORDS.index, [letter.encode(), *words])):
            table[before, after] = 20
    return np.float32(table)


def save_scripted(folder):
    """Saves a decoder that follows `SCRIPTS`, with a tokenizer of bytes. Of its two tags, one is a special token."""

    def spelt(word):
        return word if word in ADDED else "".join(map(_LETTERS.get, word if isinstance(word, bytes) else word.encode()))

    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": WORDS.index(it), "content": it, "special": it != "</tool_call>", **flags} for it in ADDED]
    tokenizer = {"version": "1.0", "added_tokens": added, "pre_tokenizer": by_bytes, "decoder": by_bytes}
    tokenizer["model"] = {"type": "BPE", "vocab": {spelt(it): n for n, it in enumerate(WORDS)}, "merges": []}
    config = {"chat_template": TEMPLATE, "eos_token": "</s>"}
    settings = {"max_position_embeddings": 100_000}
    return save_lookup(folder, scripted_table(), tokenizer=tokenizer, tokenizer_config=config, config=settings)


class Server:
    def __init__(self, process, address, key):
        self.process, self.address = process, address
        self.client = openai.OpenAI(base_url=f"{address}/v1", api_key=key or "none", max_retries=0, timeout=120)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def ask(self, path, body=None, **headers):
        """Returns the status and the text of the answer to a GET, or to a POST of bytes or JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, self._headers | headers)
        try:
            reply = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, reply.read().decode()

    def post(self, path, **body):
        status, text = self.ask(path, body)
        assert status == 200, text
        return json.loads(text)

    def tokens(self, prompt, count, **fields):
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "return_token_ids": True} | fields
        return self.post("/v1/completions", **body)["choices"][0]["token_ids"]

    def open(self, path, body):
        """Sends a request on a connection of its own, and returns that unread."""
        connection = socket.create_connection(self.address.removeprefix("http://").split(":"), timeout=120)
        data, headers = json.dumps(body).encode(), self._headers | {"Host": "localhost"}
        lines = [f"POST {path} HTTP/1.1", f"Content-Length: {len(data)}", *map(": ".join, headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode() + data)
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return next(it.value for family in families for it in family.samples if it.name == f"specc_{name}")

    def until(self, **metrics):
        deadline = time.monotonic() + 60
        while (found := {name: self.metric(name) for name in metrics}) != metrics:
            assert time.monotonic() < deadline, found
            time.sleep(0.01)

    def descendants(self):
        """Returns the command line of each process under the server's, by its id."""
        lines = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True).splitlines()
        processes, found = [line.split(None, 2) for line in lines], {self.process.pid: ""}
        while new := {int(pid): it for pid, parent, it in processes if int(parent) in found and int(pid) not in found}:
            found |= new
        return found

    def ranks(self):
        """Returns the ids of the ranks' processes under MPI."""
        pythons = (pid for pid, command in self.descendants().items() if command.startswith(sys.executable))
        return [pid for pid in pythons if re.search(b"PMIX?_RANK=", Path(f"/proc/{pid}/environ").read_bytes())]


@contextmanager
def served(folder, *flags, key=None, launcher=(), status=0):
    """Yields a server, which must then end with that status, by SIGTERM if it is still running.

    Nothing that a client does may reach the log. A server whose log is a full pipe would answer no one.
    """
    command = [*launcher, sys.executable, "-m", "specc", "serve", folder, "--name", NAME, "--port", 0, *flags]
    command += ["--api-key", key] if key else []
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"serving .* on (\S+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            server = Server(process, found[1], key)
            with server.client:
                yield server
        finally:
            process.terminate()
            said += (later := process.communicate(timeout=60)[1])
    assert process.returncode == status and "Traceback" not in said and "internal error" not in said, said
    assert status or not later, later
