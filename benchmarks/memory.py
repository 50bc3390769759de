"""The memory that a rank of SmolLM2 takes at `--tp 2`, over its share of the weights.

    [SPECC_MODELS=FOLDER] python benchmarks/memory.py

A figure is the fullest rank's, less that of a rank whose model has almost no weights. No tokenizer is loaded.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import stacks
from generation import built

import specc
from specc.runtime.backends.launch import is_launched, mpiexec


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def rank(bundle: str) -> None:
    """RssAnon leaves out mapped files, whose pages the kernel can drop and other processes share."""
    with specc.Generator(bundle, backend="mpi") as generator:
        loaded = status("RssAnon")
        tokens = generator.stream(list(range(128)), max_new_tokens=48, ignore_eos=True)
        working = max(status("RssAnon") for _ in tokens)
    os.write(1, (json.dumps([loaded, working, status("VmHWM")]) + "\n").encode())


def measured(model: Path, scratch: Path) -> np.ndarray:
    """Returns a rank's weights, and its three kinds of memory."""
    bundle = specc.compile(model, scratch / "bundle", tp=2).path
    share = sum(path.stat().st_size for path in bundle.glob("weights*-0.bin"))
    lines = subprocess.check_output([mpiexec(), "-n", "2", sys.executable, __file__, bundle]).splitlines()
    return np.array([share, *np.max(list(map(json.loads, lines)), axis=0)])


def main(scratch: Path) -> None:
    _, *base = measured(stacks.tiny_int4(scratch / "tiny.onnx"), scratch)
    print(f"| Model | Share | Loaded | Generating | Peak, with mapped files |\n{'|---' * 5}|")
    for name in ("fp32", "int4"):
        source = onnx.load(built(Path(os.environ.get("SPECC_MODELS", scratch)), name))
        onnx.save(source, alone := scratch / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
        share, *taken = measured(alone, scratch)
        ratios = " | ".join(f"{(own - other) / share:.2f}" for own, other in zip(taken, base, strict=True))
        print(f"| {name} | {share / 2**20:.1f} MiB | {ratios} |", flush=True)


if __name__ == "__main__":
    if is_launched():
        rank(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as place:
            main(Path(place))
