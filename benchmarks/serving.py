"""SmolLM2 behind `specc serve` at `--tp 2` on two MPI ranks, in turns with llama.cpp's server on two threads.

    SPECC_MODELS=FOLDER LLAMA_SERVER=PATH python benchmarks/serving.py

The folder needs smollm2_fp32.gguf and smollm2_int4.gguf, which is in Q4_0. specc's models are those of `generation`.
Build llama.cpp for the processor: a generic build is several times slower.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
from generation import bandwidth, built, bytes_read

import specc

REQUESTS, ROUNDS = {1: 6, 8: 24}, 5  # the requests for each number of clients
PROMPT_TOKENS, NEW_TOKENS = (32, 256), (16, 96)


@contextmanager
def started(command: list[object]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        _, port = spare.getsockname()
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            process.terminate()


def first_token_seconds(url: str, prompt: list[int], count: int) -> float:
    """Reads one whole answer, and returns how long its first token took."""
    fields = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
    data, start = json.dumps(fields | {"stream_options": {"include_usage": True}}).encode(), perf_counter()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        reply.readline()
        waited, *_, last = perf_counter() - start, *(line for line in reply if b'"usage"' in line)
    assert json.loads(last.removeprefix(b"data:"))["usage"]["completion_tokens"] == count
    return waited


def measure(url: str, clients: int) -> tuple[float, float]:
    """Returns the new tokens a second, and the median wait for a first token. No two prompts start alike."""
    random = np.random.default_rng(clients)
    lengths, counts = (np.linspace(*ends, REQUESTS[clients], dtype=int) for ends in (PROMPT_TOKENS, NEW_TOKENS))
    prompts = [random.integers(1000, 40000, length).tolist() for length in random.permutation(lengths)]
    start = perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        waits = list(pool.map(partial(first_token_seconds, url), prompts, random.permutation(counts).tolist()))
    return counts.sum() / (perf_counter() - start), float(np.median(waits))


def main(folder: Path, scratch: Path) -> None:
    speed, cached = bandwidth(), int(np.mean(PROMPT_TOKENS) + np.mean(NEW_TOKENS) / 2)
    print(f"| Model | Clients | At the floor, {speed / 1e9:.0f} GB/s | Peer | specc | Ratio |", end="")
    print(f" Peer's first token | specc's | Ratio |\n{'|---' * 9}|")
    for name in ("fp32", "int4"):
        bundle, figures = specc.compile(built(folder, name), scratch / "bundle", tp=2).path, defaultdict(list)
        peer = [os.environ["LLAMA_SERVER"], "-m", folder / f"smollm2_{name}.gguf", "-t", 2, "-np", 8, "-c", 4096]
        for command in [peer, [sys.executable, "-m", "specc", "serve", bundle, "--backend", "mpi"]] * ROUNDS:
            with started(command) as url:
                for clients in REQUESTS:
                    figures[clients].append(measure(url, clients))
        for clients, found in figures.items():
            theirs, own = np.median(np.reshape(found, (ROUNDS, 2, 2)), axis=0)
            most = clients * speed / bytes_read(built(folder, name), clients * cached)
            rates = f"{most:.0f} | {theirs[0]:.1f} | {own[0]:.1f} | {own[0] / theirs[0]:.2f}"
            waits = f"{theirs[1]:.2f} s | {own[1]:.2f} s | {own[1] / theirs[1]:.2f}"
            print(f"| {name} | {clients} | {rates} | {waits} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        main(Path(os.environ["SPECC_MODELS"]), Path(place))
