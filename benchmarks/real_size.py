"""Plans generated graphs of real size, whose weights are a sparse file.

The time is CPU time, from opening the model to the plan, without Python's imports.
"""

import tempfile
import time
from pathlib import Path

import stacks

from specc.api.planning import make_plan
from specc.cost.work import WorkCounter
from specc.decoder.caches import decoder_of

CASES = [
    ("Llama-70B, packed int4 QKV", stacks.llama_70b_int4, {"tp": 8}),
    ("94 layers of 128 stacked experts", stacks.stacked_experts, {"tp": 16}),
    ("94 layers of 128 stacked experts", stacks.stacked_experts, {"tp": 16, "expert_parallel": True}),
]
CACHES = WorkCounter({"batch": 16, "past": 4096})


def main() -> None:
    print(
        "| Model | Flags | Seconds | Collectives | Weights over an even share | Cache on a rank |\n" + "|---" * 6 + "|"
    )
    for name, make, options in CASES:
        with tempfile.TemporaryDirectory() as folder:
            path, start = make(Path(folder, "model.onnx")), time.process_time()
            plan = make_plan(path, **options)
            seconds = time.process_time() - start
        share = plan.weight_bytes().max() * plan.mesh.devices / sum(value.nbytes for value in plan.graph.weights())
        cache = sum(CACHES.bytes(value, plan.inputs[value]) for value in decoder_of(plan.graph).caches)
        flags = f"--tp {options['tp']}" + " --expert-parallel" * ("expert_parallel" in options)
        figures = f"{seconds:.1f} | {len(plan.communications)} | {share:.3f} | {cache / 2**30:.1f} GiB"
        print(f"| {name} | `{flags}` | {figures} |")
    print("\nThe cache is of 16 sequences of 4,096 tokens, in float32.")


if __name__ == "__main__":
    main()
