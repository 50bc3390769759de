"""The bytes that the busiest rank receives in random changes of layout: the floor, specc's, and XLA's."""

import math
import os
import random
import re
import statistics
from typing import Any

import numpy as np
import onnx

import specc

CASES, SHAPE = 200, (48, 48, 48)
MESHES = [{"a": 2, "b": 3}, {"a": 2, "b": 4}, {"a": 2, "b": 2, "c": 2}, {"a": 3, "b": 4}, {"a": 2, "b": 3, "c": 4}]
Layout = list[list[str]]

_INSTRUCTION = re.compile(r"(%\S+) = (.+?) ([a-z-]+)\(([^)]*)\)")


def drawn(draw: random.Random, mesh: dict[str, int]) -> Layout:
    dims = {axis: draw.randrange(len(SHAPE) + 1) for axis in draw.sample(list(mesh), len(mesh))}
    return [[axis for axis in dims if dims[axis] == dim] for dim in range(len(SHAPE))]


def by_specc(mesh: dict[str, int], source: Layout, target: Layout) -> int:
    kind = f"float{list(SHAPE)}"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({kind} x) => ({kind} y) {{ y = Neg(x) }}'
    )
    layouts = {name: [axes or None for axes in layout] for name, layout in (("x", source), ("y", target))}
    return specc.check(model, spec={"mesh": mesh, "tensors": layouts}).traffic()


def received(program: str) -> float:
    """An AllReduce counts as between two ranks, which is the least that it can move."""
    sizes, total = dict[str, int](), 0.0
    for name, result, op, operands in _INSTRUCTION.findall(program):
        parts = [4 * math.prod(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\[([\d,]*)\]", result)]
        sizes[name] = sum(parts)
        if op == "all-gather":
            total += sum(parts) - sum(sizes[operand] for operand in re.findall(r"%[^\s,]+", operands))
        elif op == "all-to-all":
            assert parts[1:], "the result should have a part from each rank"
            total += sum(parts[1:])
        elif op in ("all-reduce", "collective-permute"):
            total += sum(parts)
    return total


def by_xla(mesh: dict[str, int], source: Layout, target: Layout) -> tuple[float, int]:
    """With the floor, from the blocks that JAX says each device has."""
    import jax

    devices = np.reshape(jax.devices()[: math.prod(mesh.values())], list(mesh.values()))
    specs = (jax.sharding.PartitionSpec(*(tuple(axes) or None for axes in layout)) for layout in (source, target))
    before, after = (jax.sharding.NamedSharding(jax.sharding.Mesh(devices, list(mesh)), spec) for spec in specs)

    def lacking(device: Any) -> int:
        mask = np.zeros(SHAPE, bool)
        mask[after.devices_indices_map(SHAPE)[device]] = True
        mask[before.devices_indices_map(SHAPE)[device]] = False
        return int(mask.sum())

    traced = jax.jit(jax.numpy.negative, out_shardings=after).lower(jax.ShapeDtypeStruct(SHAPE, "f4", sharding=before))
    return received(traced.compile().as_text()), 4 * max(map(lacking, devices.flat))


if __name__ == "__main__":
    os.environ |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=24", "TF_CPP_MIN_LOG_LEVEL": "3"}
    draw, ratios = random.Random(0), list[tuple[float, float]]()
    while len(ratios) < CASES:
        change = (mesh := draw.choice(MESHES), drawn(draw, mesh), drawn(draw, mesh))
        theirs, floor = by_xla(*change)
        ratios += [(by_specc(*change) / floor, theirs / floor)] if floor else []
    print("| Compiler | Times the floor, geometric mean | Least | Most |\n|---|---|---|---|")
    for name, own in zip(("specc", "XLA"), zip(*ratios, strict=True), strict=True):
        print(f"| {name} | {statistics.geometric_mean(own):.2f} | {min(own):.2f} | {max(own):.1f} |")
