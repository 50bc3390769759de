"""Run time of tp=2 on two MPI ranks of one thread, as a ratio to unsharded onnxruntime on two threads.

    SPECC_MODELS=FOLDER python benchmarks/run_time.py [NAME ...]

The peer is a plain `InferenceSession` with full optimisation. The sides take turns, and each figure is the least time.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from generation import bandwidth

import specc
from specc.runtime.backends.launch import is_launched, mpiexec

TURNS, CALLS_A_TURN = 8, 3


def sentences(random):
    shape = (8, 128)
    return {
        "input_ids": random.integers(1000, 30000, shape),
        "attention_mask": np.ones(shape, np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


def images(random):
    return {"pixel_values": random.standard_normal((4, 3, 224, 224), np.float32)}


CASES = {"minilm": ("8 x 128", sentences), "vit_script": ("4", images), "vit_dynamo": ("4", images)}


def peer(model, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def seconds(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def measure(name, model, bundle):
    """Runs in each rank. Rank 0 also runs the peer, while the other sleeps."""
    from specc.runtime.backends.mpi import MpiJob

    job, feeds = MpiJob(), CASES[name][1](np.random.default_rng(0))
    sessions = {"sharded": specc.Session(bundle, backend="mpi", threads=1)}
    if job.rank == 0:
        sessions |= {"one thread": peer(model, 1), "two threads": peer(model, 2)}
    least = dict.fromkeys(sessions, math.inf)
    for _ in range(TURNS):
        for side, session in sessions.items():
            call = partial(session.run, None, feeds)
            call()  # not timed: the other side's threads are still spinning
            least[side] = min(least[side], *(seconds(call) for _ in range(CALLS_A_TURN)))
        job.gather(None)
    got = sessions["sharded"].run(None, feeds)[0]
    if job.rank == 0:
        want = sessions["two threads"].run(None, feeds)[0]
        print(json.dumps(least | {"error": float(np.abs(got - want).max() / np.abs(want).max())}))


def main(names=()):
    if "SPECC_MODELS" not in os.environ:
        sys.exit(f"set SPECC_MODELS to a folder with {', '.join(f'{name}.onnx' for name in CASES)}")
    print(f"| Model | Batch | Floor | 1 thread | 2 threads | tp=2 | Ratio | Error |\n{'|---' * 8}|")
    for name in names or CASES:
        model = str(Path(os.environ["SPECC_MODELS"]) / f"{name}.onnx")
        with tempfile.TemporaryDirectory() as folder:
            specc.compile(model, f"{folder}/bundle", tp=2)
            floor = sum(path.stat().st_size for path in Path(folder).glob("bundle/weights*")) / bandwidth()
            command = [mpiexec(), "-n", "2", sys.executable, __file__, name, model, f"{folder}/bundle"]
            least = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        times = " | ".join(f"{least[side] * 1000:.1f} ms" for side in ("one thread", "two threads", "sharded"))
        ratio = least["sharded"] / least["two threads"]
        print(
            f"| {name} | {CASES[name][0]} | {floor * 1000:.1f} ms | {times} | {ratio:.2f} | {least['error']:.1g} |",
            flush=True,
        )


if __name__ == "__main__":
    measure(*sys.argv[1:]) if is_launched() else main(sys.argv[1:])
