"""A step of AdamW on MiniLM, on two MPI ranks, in turns with PyTorch on two threads.

    [PEER_PYTHON=...] [BATCH=32x128] python benchmarks/training.py

The peer needs torch, transformers and onnxscript. It exports the model that both train.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

MODEL, STEPS, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 8, 3
ROWS, LENGTH = map(int, os.environ.get("BATCH", "16x64").split("x"))
PEER = os.environ.get("PEER_PYTHON", sys.executable)
CASES = {"--dp 2": {"dp": 2}, "--tp 2": {"tp": 2}, "--pp 2 --accumulate 8": {"pp": 2, "accumulate": 8}}
BATCH = {"input_ids": np.random.default_rng(0).integers(1000, 9000, (ROWS, LENGTH)), "labels": np.arange(ROWS) % 2}


def report(step: Callable[[], float]) -> None:
    losses, times = [], []
    for _ in range(STEPS):
        start = perf_counter()
        losses.append(step())
        times.append(perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    os.write(1, (json.dumps([statistics.median(times[2:]), peak, losses[-1]]) + "\n").encode())


def network() -> Any:
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    torch.set_num_threads(2)
    return AutoModelForSequenceClassification.from_pretrained(MODEL, return_dict=False).eval()


def export(path: str) -> None:
    import torch

    example = (torch.tensor(BATCH["input_ids"]),)
    torch.onnx.export(network(), example, path, dynamic_shapes=({0: "batch"},), verbose=False)


def peer() -> None:
    import torch

    optimizer = torch.optim.AdamW((net := network()).parameters(), 1e-5)

    def step() -> float:
        optimizer.zero_grad()
        (loss := net(**{name: torch.tensor(it) for name, it in BATCH.items()})[0]).backward()
        optimizer.step()
        return float(loss.item())

    report(step)


def own(path: str, case: str) -> None:
    import specc

    options: Any = CASES[case]
    with specc.Trainer(path, "cross_entropy", specc.AdamW(1e-5), backend="mpi", **options) as trainer:
        report(lambda: trainer.step(BATCH))


def measured(*command: object) -> Any:
    """Seconds, bytes and the last loss, of the slowest and the fullest process."""
    return np.max(list(map(json.loads, subprocess.check_output(list(map(str, command))).splitlines())), axis=0)


def main(path: Path) -> None:
    subprocess.run([PEER, __file__, "export", path], check=True, stdout=sys.stderr)
    ranks = [Path(sys.executable).with_name("mpiexec"), "-n", 2, sys.executable, __file__, "own", path]
    commands = [[PEER, __file__, "peer"], *([*ranks, case] for case in CASES)]
    rows = np.median([[measured(*command) for command in commands] for _ in range(ROUNDS)], axis=0)
    print(f"| Run | Step | Ratio | Peak memory | Ratio | Last loss |\n{'|---' * 6}|")
    for name, (seconds, peak, loss) in zip(["PyTorch", *CASES], rows, strict=True):
        time, memory = (
            f"{seconds:.2f} s | {seconds / rows[0, 0]:.2f}",
            f"{peak / 2**20:,.0f} MiB | {peak / rows[0, 1]:.2f}",
        )
        print(f"| {name} | {time} | {memory} | {loss:.5f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        jobs: dict[str, Callable[..., None]] = {"export": export, "peer": peer, "own": own}
        jobs[sys.argv[1]](*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as place:
            main(Path(place, "minilm.onnx"))
