"""What `--tp 4` makes of each family and exporter. Every bundle is verified against its source.

The models come from exports.py, under `PEER_PYTHON` if this interpreter lacks its packages. `SPECC_FAMILIES` names a
folder to keep them in.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import specc
from specc.api.planning import make_plan

RANKS, LAYERS = 4, 2


def measure(model: Path, scratch: Path, **options) -> tuple[str, str]:
    """The collectives of a layer, leaving out an embedding's, and the fullest rank's weights over an even share."""
    specc.verify(specc.compile(model, scratch / "bundle", tp=RANKS, **options), model)
    plan = make_plan(model, tp=RANKS, **options)
    separate = [each for each in plan.communications if not each.joins]
    inner = Counter(each.step.op for each in separate if not _is_lookup(plan, each.value.producer()))
    text = ", ".join(f"{count / LAYERS:g} {op}" for op, count in inner.items())
    share = plan.weight_bytes().max() * RANKS / sum(value.nbytes for value in plan.graph.weights())
    return text or f"{len(separate)} in all", f"{share:.2f}"


def _is_lookup(plan, node) -> bool:
    while node in plan.shardings.carried:
        node = node.input(plan.shardings.carried[node][0]).producer()
    return plan.shardings.rules[node].lookup is not None


def main() -> None:
    warnings.simplefilter("ignore", specc.SpeccWarning)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("SPECC_FAMILIES", Path(scratch, "models")))
        command = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("exports.py"), folder]
        subprocess.run(command, check=True, stdout=sys.stderr)
        rows: dict[tuple[str, ...], list[str]] = {}
        for model in sorted(folder.glob("*/model.onnx")):
            family, exporter = model.parent.name.split("-")
            mixtures = make_plan(model, tp=RANKS, expert_parallel=True).shardings.rules.values()
            dealt = (
                measure(model, Path(scratch), expert_parallel=True)
                if any(it.experts is not None for it in mixtures)
                else ()
            )
            rows.setdefault((family, *measure(model, Path(scratch)), ", ".join(dealt)), []).append(exporter)
    print("| Family | Exporters | Collectives a layer | Weight share | With `--expert-parallel` |\n" + "|---" * 5 + "|")
    for (family, *figures), exporters in rows.items():
        print(f"| {family} | {', '.join(exporters)} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
