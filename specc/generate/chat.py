"""Applying a chat template, in a process of its own that has limits of time and memory."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from specc.errors import OutsideError, SpeccError, UsageError

Messages = Sequence[Mapping[str, Any]]

_SECONDS, _MEBIBYTES, _CHARACTERS = 5, 512, 1_000_000
_REASONING = ("reasoning_content", "thinking", "reasoning")  # the names of one field


class ChatTemplate:
    """A model's template. Its process starts with the first chat, and lives until `close`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], place: str) -> None:
        self.source, self._special_tokens, self._place = source, special_tokens, place
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        """Returns the text that asks the model for the next message. Any thread may call it."""
        chat = {"messages": list(map(_normalised, messages)), "add_generation_prompt": True, **self._special_tokens}
        if taken := chat.keys() & (variables or {}):
            raise UsageError(f'the variable "{min(taken)}" of the chat template cannot be set')
        try:
            request = json.dumps([self.source, {"tools": None, "documents": None, **(variables or {}), **chat}])
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"chat messages may hold only what JSON can: {error}") from None
        with self._lock:
            try:
                reply = self._exchange(request)
            except BaseException:
                self.close()  # or the next chat would get this one's reply
                raise
        if "fault" in reply:
            fix = "--no-chat gives the prompt as it is"
            raise SpeccError(f"the chat template fails: {reply['fault']}", fix, place=self._place)
        return reply["text"]

    def close(self) -> None:
        if self._process:
            self._stop()
            self._process = None

    def _exchange(self, request: str) -> dict[str, str]:
        process = self._running()
        assert process.stdin and process.stdout and process.stderr
        with suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        said, status = process.stderr.read().decode(errors="replace"), process.wait()
        if status == -signal.SIGPROF:
            return {"fault": f"it computes for more than {_SECONDS} seconds"}
        raise OutsideError(f"the process of the chat template ended with status {status}", *said.splitlines()[-1:])

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.close()
            program, limits = Path(__file__).with_name("render.py"), map(str, (_SECONDS, _MEBIBYTES, _CHARACTERS))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", program, *limits],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
            self._stop = weakref.finalize(self, _stop, self._process)
        return self._process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _normalised(message: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that are `None`, and gives the reasoning the names that templates read, as transformers does."""
    fields = {key: value for key, value in message.items() if value is not None}
    if names := [name for name in _REASONING if name in fields]:
        return {"thinking": fields[names[0]], **fields, "reasoning_content": fields[names[0]]}
    return fields
