"""Runs every benchmark, or those named: `python benchmarks [NAME ...]`. docs/performance.md says what each needs."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = [
    "traffic",
    "families",
    "real_size",
    "compile_time",
    "export_time",
    "scale",
    "run_time",
    "generation",
    "serving",
    "memory",
    "encoder_decoders",
    "training",
    "padding",
    "search",
    "prediction",
    "call_overhead",
]

failed = []
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=False).returncode:
        failed.append(name)
sys.exit(f"failed: {' '.join(failed)}" if failed else 0)
