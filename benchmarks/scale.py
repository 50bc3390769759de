"""Compiles an 8 GB Llama-shaped model at tp=8: peak memory, and time as a ratio to `cp`. It needs 17 GB of disk.

The sides take turns, each after a `sync`, and each figure is the least of three. `cp` runs twice in a row: a virtual
machine writes faster to memory that was freed a moment ago.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stacks

TURNS = 3


def timed(command: list, output: Path) -> tuple[float, int]:
    """Seconds, and the peak resident size in bytes."""
    os.sync()
    output.mkdir()
    start = time.perf_counter()
    process = subprocess.Popen([*command, output], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[0]} failed")
    shutil.rmtree(output)
    return seconds, usage.ru_maxrss * 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, output = stacks.llama(Path(folder, "llama.onnx"), 8, random=True), Path(folder, "output")
        data = Path(f"{model}.data")
        copy = ["cp", "--reflink=never", model, data]
        build = [sys.executable, "-m", "specc", "compile", model, "--tp", "8", "-o"]
        turns = [[timed(command, output) for command in (copy, copy, build)] for _ in range(TURNS)]
        copies, repeats, builds = zip(*turns, strict=True)
        size = data.stat().st_size
    seconds, copying, peak = min(builds)[0], min(copies)[0], max(peak for _, peak in builds)
    print(f"{size / 1e9:.1f} GB at tp=8: {seconds:.1f} s, cp {copying:.1f} s, ratio {seconds / copying:.2f}")
    print(f"cp straight after another cp: {min(repeats)[0]:.1f} s, ratio {seconds / min(repeats)[0]:.2f}")
    print(f"peak resident size: {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
