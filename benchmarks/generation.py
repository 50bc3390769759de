"""SmolLM2 at `--tp 2` on two MPI ranks, in turns with onnxruntime-genai on two threads.

    [SPECC_MODELS=FOLDER] python benchmarks/generation.py

The peer runs under `PEER_PYTHON` if this interpreter lacks its packages, and builds its models in `SPECC_MODELS`.
If that folder has llama_dynamo.onnx, it is held against the peer's float32 model.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np

MODEL, PROMPTS, NEW_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", (128, 1024), 48, 5
CACHE_BYTES_A_TOKEN = 30 * 2 * 3 * 64 * 4
PEER = os.environ.get("PEER_PYTHON", sys.executable)


def peer(folder: str, length: str) -> None:
    import onnxruntime_genai as genai

    config, total = genai.Config(folder), int(length) + NEW_TOKENS
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 2}}}}))
    options = genai.GeneratorParams(model := genai.Model(config))
    options.set_search_options(min_length=total, max_length=total)
    generator, ends = genai.Generator(model, options), []
    start = perf_counter()
    generator.append_tokens(np.arange(int(length), dtype=np.int32) + 100)
    while not generator.is_done():
        generator.generate_next_token()
        ends.append(perf_counter())
    print(json.dumps({"first_token_seconds": ends[0] - start, "seconds_per_token": statistics.median(np.diff(ends))}))


def seconds(*command: object) -> tuple[float, float]:
    times = json.loads(subprocess.check_output(list(map(str, command))))
    return times["first_token_seconds"], times["seconds_per_token"]


def bandwidth() -> float:
    """Bytes a second that two threads read from memory."""
    halves, times = np.ones((2, 1 << 26), np.int64), []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(ROUNDS):
            start = perf_counter()
            list(pool.map(np.max, halves))
            times.append(perf_counter() - start)
    return halves.nbytes / min(times)


def bytes_read(model: Path, cached: int) -> int:
    """What a step must read: the weights, and the cache of that many tokens."""
    return model.with_suffix(".onnx.data").stat().st_size + cached * CACHE_BYTES_A_TOKEN


def built(folder: Path, precision: str) -> Path:
    if not (path := folder / f"smollm2_{precision}" / "model.onnx").exists():
        flags = ["-m", MODEL, "-p", precision, "-e", "cpu", "-o", path.parent, "-c", folder / "builder"]
        command = [PEER, "-m", "onnxruntime_genai.models.builder", *flags, "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return path


def main(scratch: Path) -> None:
    import specc

    folder, speed = Path(os.environ.get("SPECC_MODELS", scratch)), bandwidth()
    fp32, int4, export = built(folder, "fp32"), built(folder, "int4"), folder / "llama_dynamo.onnx"
    cases = {"fp32": (fp32, fp32), "int4": (int4, int4)} | ({"PyTorch's": (export, fp32)} if export.exists() else {})
    print(f"| Model | Prompt | Floor at {speed / 1e9:.0f} GB/s | Peer | specc | Ratio |", end="")
    print(f" Peer's first token | specc's | Ratio |\n{'|---' * 9}|")
    for name, (source, theirs) in cases.items():
        bundle = specc.compile(source, scratch / "bundle", tp=2).path
        for length in PROMPTS:
            ids = ",".join(str(100 + number) for number in range(length))
            flags = ["--token-ids", ids, "--max-new-tokens", NEW_TOKENS, "--ignore-eos", "--backend", "mpi", "--json"]
            commands = (
                [PEER, __file__, theirs.parent, length],
                [sys.executable, "-m", "specc", "generate", bundle, *flags],
            )
            other, own = np.median([[seconds(*command) for command in commands] for _ in range(ROUNDS)], axis=0)
            floor = bytes_read(theirs, length) / speed
            times = " | ".join(f"{each * 1000:.1f} ms" for each in (floor, other[1], own[1]))
            firsts = f"{other[0]:.2f} s | {own[0]:.2f} s | {own[0] / other[0]:.2f}"
            print(f"| {name} | {length:,} | {times} | {own[1] / other[1]:.2f} | {firsts} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        peer(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as place:
            main(Path(place))
