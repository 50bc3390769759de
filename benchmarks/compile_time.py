"""CPU time to compile, beside XLA's, and how it grows with layers and ranks.

Imports and the copying of weights are left out on both sides, and so is JAX's tracing. XLA's time includes generating
machine code, which specc leaves to onnxruntime or ATC. Each of specc's figures is the least of five new processes.
`PEER_PYTHON` names an interpreter that has JAX, if this one does not.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import stacks

TURNS = 5


def compile_once(path: Path, options: dict) -> tuple[float, int]:
    from specc.api.planning import make_plan
    from specc.bundle.write import write_graphs

    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        plan = make_plan(path, **options)
        write_graphs(plan, lambda name, data: Path(folder, name).write_bytes(data))
        return time.process_time() - start, len(plan.communications)


def measure(path: Path, **options) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return min(pool.map(compile_once, [path] * TURNS, [options] * TURNS))


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "specc", "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    peer = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("xla.py"), "48", "4"]
    xla = json.loads(subprocess.run(peer, check=True, stdout=subprocess.PIPE).stdout)
    with tempfile.TemporaryDirectory() as folder:
        base, collectives = measure(stacks.gpt2(Path(folder, "48.onnx"), 48), tp=4)
        deep, _ = measure(stacks.gpt2(Path(folder, "480.onnx"), 480), tp=4)
        wide = stacks.gpt2(Path(folder, "wide.onnx"), 48, width=4096, heads=256)
        few, many = (measure(wide, tp=tp)[0] for tp in (8, 256))
    rows = [
        (f"48 layers at tp=4, against XLA (JAX {xla['version']})", base, xla["seconds"]),
        ("480 layers, against 48", deep, base),
        ("256 ranks, against 8", many, few),
    ]
    print("| Compile time | Seconds | Against | Ratio |\n|---|---|---|---|")
    for label, seconds, against in rows:
        print(f"| {label} | {seconds:.2f} | {against:.2f} | {seconds / against:.2f} |")
    print(f"\nCollectives in 48 layers: {collectives}; XLA {xla['collectives']}")
    print(f"specc --help: {min(help_seconds() for _ in range(TURNS)):.2f} s")


if __name__ == "__main__":
    main()
