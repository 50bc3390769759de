"""The time that the cost model predicts after `specc calibrate`, beside what `specc bench` measures on two MPI ranks.

    SPECC_MODELS=FOLDER python benchmarks/prediction.py [NAME ...]

It takes about two minutes, and needs two idle cores.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import specc

CASES = {"minilm": {"batch_size": 8, "sequence_length": 128}, "vit_script": {"batch": 2}}
RUNS = 10


def command(*arguments):
    words = [sys.executable, "-m", "specc", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def main(names=()):
    models = Path(os.environ["SPECC_MODELS"])
    with tempfile.TemporaryDirectory() as folder:
        profile, bundle = Path(folder, "profile.json"), Path(folder, "bundle")
        command("calibrate", "--devices", 2, "-o", profile)
        print("| Model | Input | Plan | Predicted | Measured, least | Error | Measured, median | Error |")
        print("|---|---|---|---|---|---|---|---|")
        for name in names or CASES:
            for flag in ("dp", "tp", "pp"):
                plan = specc.compile(
                    models / f"{name}.onnx", bundle, dim=CASES[name], hardware=profile, **{flag: 2}
                ).plan
                timing = command("bench", bundle, "--backend", "mpi", "--runs", RUNS)["sharded"]
                predicted, size = plan.predicted.latency_seconds, " x ".join(map(str, CASES[name].values()))
                measured = (timing["least_seconds"], timing["median_seconds"])
                cells = " | ".join(f"{each * 1e3:.1f} ms | {predicted / each - 1:+.0%}" for each in measured)
                print(f"| {name} | {size} | `--{flag} 2` | {predicted * 1e3:.1f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
