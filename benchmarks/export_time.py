"""CPU time of the whole command `specc export --no-build`, and how it grows with the number of equal layers.

The layers are narrow and their weights all differ. The depths take turns, and each figure is the least of three new
processes, imports included.
"""

import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import stacks
from compile_time import SPECC, children_seconds

TURNS = 3
DEPTHS = (16, 160)
WIDTH = 64


def plain(path: Path, layers: int) -> Path:
    return stacks.gpt2(path, layers, width=WIDTH, heads=4, batch="batch", seq="seq", random=True)


def decoder(path: Path, layers: int) -> Path:
    return stacks.gated_decoder(path, layers, width=WIDTH, heads=4, vocabulary=512)


def cpu_seconds(*arguments: object, output: Path) -> float:
    shutil.rmtree(output, ignore_errors=True)
    before = children_seconds()
    command = [*SPECC, *map(str, arguments), "--soc", "Ascend910B3", "-o", output]
    subprocess.run(command, check=True, capture_output=True)
    return children_seconds() - before


def measure(folder: Path, write: Callable, sizes: list[str], tp: int) -> Iterator[tuple[str, float, float]]:
    """Yields the seconds at both depths, from a bundle and then from a model."""
    models = [[write(folder / f"{depth}.onnx", depth), "--tp", tp] for depth in DEPTHS]
    bundles = [[folder / f"bundle{depth}"] for depth in DEPTHS]
    for model, (bundle,) in zip(models, bundles, strict=True):
        cpu_seconds("compile", *model, output=bundle)
    for start, sources in (("a bundle", bundles), ("a model", models)):
        turns = [
            [cpu_seconds("export", *source, *sizes, "--no-build", output=folder / "package") for source in sources]
            for _ in range(TURNS)
        ]
        few, many = map(min, zip(*turns, strict=True))
        yield start, few, many


def main() -> None:
    cases = [("Plain stack", plain, ["--dim=batch=1", "--dim=seq=64"]), ("Decoder", decoder, ["--max-length=256"])]
    print(f"| Export | From | {DEPTHS[0]} layers | {DEPTHS[1]} layers | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for (label, write, sizes), tp in itertools.product(cases, (2, 4)):
            for start, few, many in measure(Path(folder), write, sizes, tp):
                print(f"| {label}, tp={tp} | {start} | {few:.2f} s | {many:.2f} s | {many / few:.1f} |", flush=True)


if __name__ == "__main__":
    main()
