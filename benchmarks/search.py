"""The CPU time of `--auto` on transformer stacks.

    python benchmarks/search.py

The time runs from opening the model to the priced plan, in a fresh process, without Python's imports.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import stacks

STACKS = {
    "GPT-2 blocks x 48": lambda path: stacks.gpt2(path, 48, batch=8),
    "Llama-70B layers x 80": lambda path: stacks.llama(path, 80, width=8192, heads=64, hidden=28672),
}
# The stack, devices, memory and objective.
CASES = [
    ("GPT-2 blocks x 48", 8, "32GiB", "latency"),
    ("GPT-2 blocks x 48", 8, "512MiB", "latency"),
    ("GPT-2 blocks x 48", 8, "512MiB", "throughput"),
    ("Llama-70B layers x 80", 64, "64GiB", "latency"),
    ("Llama-70B layers x 80", 64, "16GiB", "latency"),
    ("Llama-70B layers x 80", 64, "16GiB", "throughput"),
]


def measure(path, devices, memory, objective):
    import highspy  # noqa: F401

    from specc.api.planning import make_plan
    from specc.report.plan import PlanReport

    start = time.process_time()
    plan = PlanReport(make_plan(path, auto=True, devices=devices, memory=memory, objective=objective, time_limit=600))
    predicted = plan.predicted
    seconds = time.process_time() - start
    mesh = ", ".join(f"{name}={size}" for name, size in plan.as_dict()["mesh"].items())
    return seconds, mesh, predicted.latency_seconds if objective == "latency" else predicted.period_seconds, plan.gap


def main():
    print("| Model | Devices | Memory | Objective | Mesh | Predicted | Gap | CPU time |")
    print("|---|---|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        paths = {name: build(Path(folder, f"{index}.onnx")) for index, (name, build) in enumerate(STACKS.items())}
        for name, devices, memory, objective in CASES:
            seconds, mesh, cost, gap = pool.apply(measure, (paths[name], devices, memory, objective))
            cells = (
                name,
                devices,
                memory,
                objective,
                mesh,
                f"{cost * 1e3:.1f} ms",
                f"{gap:.1%}",
                f"{seconds:.1f} s",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
