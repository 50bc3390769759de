"""What a package asks of its NPUs, counted from its manifest."""

from collections import Counter
from typing import NamedTuple

from specc.ascend.device.memory import byte_size, padded
from specc.ascend.package.read import RankHome, model_inputs, segment_file, shape_of
from specc.bundle.ports import part_of, piece_shape
from specc.schemas.bundle_pb2 import Tensor
from specc.schemas.package_pb2 import Package


class Footprint(NamedTuple):
    """Of one rank. Launches and collectives are those of its longest call."""

    models: int
    launches: int
    collectives: int
    weight_bytes: int
    buffer_bytes: int  # inputs, with any cache, and what passes between steps
    workspace_bytes: int

    @property
    def memory(self) -> int:
        return self.weight_bytes + self.buffer_bytes + self.workspace_bytes


def footprint_of(home: RankHome) -> Footprint:
    package, built = home.package, {segment.name: segment for segment in home.segments}
    calls = [variant.schedules[home.rank].steps for variant in package.variants]
    sizes = {file.path: file.bytes for file in package.files}
    constants = [index for segment in built.values() for index in segment.constants]
    files = [*{index for steps in calls for step in steps for index in step.weights}]
    files += set(constants) if package.shares_constants else constants
    pool, segments = Counter[int](), {segment.name: segment for segment in package.segments}
    for variant in package.variants:
        pool |= _buffers(variant, home.rank, segments)
    return Footprint(
        len(built),
        max(sum(step.segment in built for step in steps) for steps in calls),
        max(sum(step.HasField("transfer") for step in steps) for steps in calls),
        sum(padded(package.files[index].bytes) for index in files)
        + sum(sizes[segment_file(it)] for it in built.values()),
        sum(size * count for size, count in pool.items()),
        max((segment.work_bytes for segment in built.values()), default=0),
    )


def _buffers(variant: Package.Variant, rank: int, segments: dict[str, Package.Segment]) -> Counter[int]:
    """How many of each size are in use at once. A buffer serves only values of its own size."""
    ports, steps = variant.bundle.ranks[rank], variant.schedules[rank].steps
    wholes, live = {tensor.name: tensor for tensor in variant.bundle.inputs}, dict[str, int]()
    for port in (port for port in ports.inputs if wholes[port.name].dtype):
        whole = wholes[port.name]
        live[port.name] = padded(byte_size(whole.dtype, piece_shape(port.name, shape_of(whole), part_of(port))))
    last = {name: index for index, step in enumerate(steps) for name in step.inputs}
    last |= dict.fromkeys([*live, *(port.name for port in ports.outputs)], len(steps))
    counts = Counter(live.values())
    most = counts.copy()
    for index, step in enumerate(steps):
        entry = segments.get(step.segment)
        tensors: list[tuple[str, Tensor]] = [
            *zip(step.inputs, model_inputs(entry) if entry else (), strict=False),
            *zip(step.outputs, entry.outputs if entry else [step.transfer.result], strict=False),
        ]
        for name, tensor in tensors:
            if tensor.dtype and name not in live:
                live[name] = padded(byte_size(tensor.dtype, shape_of(tensor)))
                counts[live[name]] += 1
        most |= counts
        counts.subtract(live.pop(name) for name in set(step.inputs) if last[name] == index and name in live)
    return most
