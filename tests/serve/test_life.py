"""The server among many callers: batching, leaving, limits, the key, and how it starts and ends."""

import json
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from specc.runtime.backends.launch import mpiexec
from tests.ascend.helpers import compiled
from tests.decoders import VOCABULARY, assert_greedy, grouped, plain
from tests.serve.servers import NAME, save_scripted, served

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ENDLESS = {"prompt": "a", "max_tokens": 99_000, "stream": True}


def assert_right_answers(server, source, longest=100):
    rng = np.random.default_rng(0)
    start = rng.integers(0, VOCABULARY, 40).tolist()
    prompts = [
        start[: rng.integers(40)] + rng.integers(0, VOCABULARY, rng.integers(1, longest)).tolist() for _ in range(20)
    ]
    counts = rng.integers(1, 20, len(prompts)).tolist()
    with ThreadPoolExecutor(7) as pool:
        answers = list(pool.map(server.tokens, prompts, counts))
    assert list(map(len, answers)) == counts
    assert_greedy(source, prompts, answers)


def context_switches(pids):
    return [Path(f"/proc/{pid}/status").read_text().partition("voluntary_ctxt_switches")[2] for pid in pids]


def test_ranks_batch_reuse_sleep_and_end_the_server_when_one_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "cache"))
    onnx.save(source := grouped(), tmp_path / "model.onnx")
    with served(tmp_path / "model.onnx", "--tp", 2, "--backend", "mpi", "--max-batch", 4, status=3) as server:
        assert_right_answers(server, source, longest=150)
        text = [7] * 50 + server.tokens([7] * 50, 5)
        reused = server.metric("reused_tokens_total")
        assert_greedy(source, [[*text, 1, 2]], [server.tokens([*text, 1, 2], 5)])
        assert server.metric("reused_tokens_total") == reused + 54
        server.tokens([*text, 1, 2], 1, cache_salt="other")
        assert server.metric("reused_tokens_total") == reused + 54
        assert server.metric("time_to_first_token_seconds_count") == 23

        ranks, earlier = server.ranks(), None
        for _ in range(100):  # a rank that polled would never stay asleep so long
            later = context_switches(ranks)
            if earlier == later:
                break
            earlier = later
            time.sleep(0.2)
        else:
            pytest.fail("the idle ranks keep waking")

        os.kill(ranks[1], signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(server.ask, "/v1/completions", {"prompt": [1]})
            server.until(requests_waiting=1)
            os.kill(ranks[1], signal.SIGKILL)
            assert answer.result()[0] == 500 and "ranks have ended" in answer.result()[1]
        server.process.wait(60)
    assert len(ranks) == 2 and not any(Path(f"/proc/{pid}/exe").exists() for pid in ranks)


def test_a_pipeline_serves_under_the_user_s_mpiexec(tmp_path):
    bundle = specc.compile(source := plain(), tmp_path / "bundle", pp=2).path
    with served(bundle, "--backend", "mpi", launcher=[mpiexec(), "-n", 2]) as server:
        assert_right_answers(server, source)


def test_a_package_serves_with_several_batch_sizes(tmp_path):
    package = compiled(tmp_path, source := grouped(), max_length=160, dim={"batch": "1~4"}).path
    with served(package) as server:
        assert_right_answers(server, source)


def test_callers_that_leave_stall_or_crowd_harm_no_other(tmp_path):
    bundle = specc.compile(save_scripted(tmp_path), tmp_path / "bundle", devices=1).path
    with served(bundle, "--max-batch", 2, "--max-queue", 1, "--max-body", "1kB", key="secret") as server:
        for path in ("/v1/models", "/metrics", f"/v2/models/{NAME}", "/v2/health/../models", "/other"):
            assert [server.ask(path, Authorization=it)[0] for it in ("", "secret", "Bearer secre", "Bearer é")] == [
                401
            ] * 4
        assert server.ask("/health", Authorization="")[0] == server.ask("/v1/models", Host="other.example")[0] == 200
        assert server.ask("/v1/completions", {"prompt": "a" * 1000})[0] == 413

        with server.open("/v1/completions", ENDLESS):  # it reads nothing
            assert server.tokens("a", 3) == [97] * 3
            with server.open("/v1/completions", ENDLESS | {"stream": False}), server.open("/v1/completions", ENDLESS):
                server.until(requests_running=2, requests_waiting=1)
                assert server.ask("/v1/completions", {"prompt": "a"})[0] == 429
            server.until(requests_running=1, requests_waiting=0)
        server.until(requests_running=0)

        chunks = server.client.completions.create(model=NAME, prompt="a", max_tokens=300, stream=True)
        next(chunks)
        server.process.terminate()
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 298 + ["length"]
        server.process.wait(60)


def test_connections_past_the_limit_on_open_files_wait(tmp_path):
    bundle = specc.compile(save_scripted(tmp_path), tmp_path / "bundle", devices=1).path
    with served(bundle) as server:
        assert server.tokens("a", 3) == [97] * 3
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (32, 32))
        for connection in [server.open("/v1/completions", {"prompt": "a", "max_tokens": 1}) for _ in range(40)]:
            with connection:
                assert connection.recv(12) == b"HTTP/1.1 200"


def test_an_address_that_others_reach_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("SPECC_API_KEY", raising=False)
    assert main(["serve", "bundle", "--host", "0.0.0.0"]) == main(["serve", "bundle", "--host", ""]) == 2
    assert main(["serve", "bundle", "--api-key", " "]) == main(["serve", "bundle", "--api-key=k", "--no-auth"]) == 2
    assert capsys.readouterr().err.count("needs a key") == 2
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "bundle", "--port", str(taken.getsockname()[1])]) == 3
    assert "cannot listen" in capsys.readouterr().err


def test_ranks_that_cannot_load_end_the_server_with_their_error(tmp_path, capfd):
    bundle = specc.compile(grouped(), tmp_path / "bundle", devices=1).path
    weights = bundle / json.loads((bundle / "manifest.json").read_text())["weights"][0]["path"]
    weights.write_bytes(weights.read_bytes()[::-1])
    assert main(["serve", str(bundle), "--port", "0"]) == 1
    assert capfd.readouterr().err.count("error: ") == 1
