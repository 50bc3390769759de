"""The protocol of the shared memory must not rely on the strong memory order of x86."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from specc.runtime.backends import shared

pytestmark = pytest.mark.skipif(not shutil.which("cc") and not os.environ.get("CI"), reason="needs a C compiler")


def sanitized_run(folder, header):
    (folder / "channel.h").write_text(header)
    source, program = Path(__file__).with_name("channel_threads.c"), folder / "threads"
    subprocess.run(["cc", "-std=c11", "-O1", "-fsanitize=thread", "-I", folder, source, "-o", program], check=True)
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    # The sanitizer cannot place its own memory under every kernel's random addresses.
    return subprocess.run(["setarch", "-R", program], capture_output=True, text=True, env=environment)


HEADER = Path(shared.__file__).with_name("channel.h").read_text()


def test_no_access_is_a_race(tmp_path):
    ended = sanitized_run(tmp_path, HEADER)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("order", ["memory_order_acquire", "memory_order_release"])
def test_a_weaker_order_would_be_noticed(tmp_path, order):
    assert "data race" in sanitized_run(tmp_path, HEADER.replace(order, "memory_order_relaxed")).stderr
