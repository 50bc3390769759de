"""The CPU time of the command `specc compile`, beside XLA's, and how it grows with layers and ranks.

docs/performance.md has the method. `PEER_PYTHON` names an interpreter that has JAX, if this one does not.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import stacks

import specc

SPECC = [sys.executable, "-m", "specc"]
TURNS, LONG_TURNS = 7, 2  # for runs of about a second, and for longer ones


class Timing(NamedTuple):
    seconds: float  # beyond those of one layer
    one_layer: float
    weights: str


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def command_seconds(model: Path, tp: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*SPECC, "compile", model, "--tp", str(tp), "-o", Path(folder, "bundle")]
        before = children_seconds()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return children_seconds() - before


def measure(layers: int, tp: int, turns: int, width: int = 64, heads: int = 4) -> Timing:
    """Times the stack and its first layer in turn, so that a change in the machine's speed reaches both."""
    with tempfile.TemporaryDirectory() as folder:
        one, whole = (stacks.gpt2(Path(folder, f"{n}.onnx"), n, width=width, heads=heads) for n in (1, layers))
        runs = [(command_seconds(one, tp), command_seconds(whole, tp)) for _ in range(turns)]
        megabytes = whole.with_suffix(".onnx.data").stat().st_size / 1e6
    one_layer, all_layers = map(min, zip(*runs, strict=True))
    return Timing(all_layers - one_layer, one_layer, f"{megabytes:,.0f} MB")


def measure_xla(layers: int, tp: int) -> dict:
    peer = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("xla.py"), str(layers), str(tp)]
    runs = (json.loads(subprocess.run(peer, check=True, stdout=subprocess.PIPE).stdout) for _ in range(LONG_TURNS))
    return min(runs, key=lambda run: run["seconds"])


def count_collectives(layers: int, tp: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        return len(specc.check(stacks.gpt2(Path(folder, "stack.onnx"), layers), tp=tp).collectives)


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([*SPECC, "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    xla = measure_xla(48, 4)
    narrow = measure(48, 4, TURNS)
    full = measure(48, 4, LONG_TURNS, width=768, heads=12)
    deep = measure(480, 4, LONG_TURNS)
    few, many = (measure(48, tp, LONG_TURNS, width=256, heads=256) for tp in (8, 256))
    rows = [
        (f"48 layers of width 64 at tp=4, against XLA (JAX {xla['version']})", narrow, xla["seconds"]),
        ("48 layers of width 768 at tp=4, against XLA", full, xla["seconds"]),
        ("480 layers of width 64, against 48", deep, narrow.seconds),
        ("256 ranks at width 256, against 8", many, few.seconds),
    ]
    print("| Compile time | Weights copied | Seconds | Against | Ratio |\n|---|---|---|---|---|")
    for label, (seconds, _, weights), against in rows:
        print(f"| {label} | {weights} | {seconds:.2f} | {against:.2f} | {seconds / against:.3f} |")
    print(f"\nThe command on one layer of width 64, which is subtracted: {narrow.one_layer:.2f} s")
    print(f"Collectives in 48 layers: {count_collectives(48, 4)}; XLA {xla['collectives']}")
    print(f"specc --help: {min(help_seconds() for _ in range(TURNS)):.2f} s")


if __name__ == "__main__":
    main()
