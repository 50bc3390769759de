"""What a package asks of its NPUs, counted from its manifest."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from specc.ascend.device.memory import byte_size, padded
from specc.ascend.package.read import RankHome, model_inputs, segment_file, shape_of
from specc.ascend.package.workspace import Workspace, best_shared_bytes, port_bytes, total_bytes
from specc.bundle.ports import part_of, piece_shape
from specc.schemas.bundle_pb2 import Bundle, Port, Tensor
from specc.schemas.package_pb2 import Package


class Footprint(NamedTuple):
    """What one rank needs of its NPU. Launches and collectives are those of its longest call."""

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
    files = [*_input_weights(calls, built), *(set(constants) if package.shares_constants else constants)]
    needs = [Workspace(it.work_bytes, it.work_bytes + port_bytes(it)) for it in built.values()]
    pool, segments = Counter[int](), {segment.name: segment for segment in package.segments}
    has_encoder = bool(package.variants[0].bundle.decoder.encoder.inputs)
    for variant in package.variants:  # an encoder comes last, and runs while the decoder's state is held
        buffers = _buffers(variant, home.rank, segments)
        pool = pool + buffers if has_encoder and not variant.bundle.decoder.caches else pool | buffers
    return Footprint(
        len(built),
        max(sum(step.segment in built for step in steps) for steps in calls),
        max(sum(step.HasField("transfer") for step in steps) for steps in calls),
        sum(padded(package.files[index].bytes) for index in files)
        + sum(sizes[segment_file(it)] for it in built.values()),
        sum(size * count for size, count in pool.items()),
        total_bytes(needs, best_shared_bytes(needs)),
    )


def _input_weights(calls: Iterable[Iterable[Package.Step]], built: Mapping[str, Package.Segment]) -> list[int]:
    """Lists the files that are uploaded, each once for every type and shape that it is read in."""
    uses = {
        (index, tensor.dtype, shape_of(tensor))
        for steps in calls
        for step in steps
        if step.weights
        for index, tensor in zip(step.weights, built[step.segment].inputs[len(step.inputs) :], strict=True)
    }
    return [index for index, *_ in uses]


def _buffers(variant: Package.Variant, rank: int, segments: dict[str, Package.Segment]) -> Counter[int]:
    """How many of each size are in use at once. A buffer serves only values of its own size."""
    ports, steps = variant.bundle.ranks[rank], variant.schedules[rank].steps
    live = _buffer_sizes(ports.inputs, variant.bundle.inputs)
    last = {name: index for index, step in enumerate(steps) for name in step.inputs}
    last |= dict.fromkeys([*live, *(port.name for port in ports.outputs)], len(steps))
    counts = Counter(live.values())
    counts.update(_waiting_caches(variant.bundle, rank))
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


def _waiting_caches(bundle: Bundle, rank: int) -> list[int]:
    """Lists the sizes of the caches that `generate` holds beside those of the running call.

    A pipeline has a batch under way for each stage. A decoder that gives its whole cache also holds the last call's.
    """
    decoder, ports, stages = bundle.decoder, bundle.ranks[rank], 1 + max(it.stage for it in bundle.ranks)
    if decoder.span:
        pasts = {cache.past for cache in decoder.caches}
        return [*_buffer_sizes((it for it in ports.inputs if it.name in pasts), bundle.inputs).values()] * (stages - 1)
    presents = {cache.present for cache in decoder.caches}
    return [*_buffer_sizes((it for it in ports.outputs if it.name in presents), bundle.outputs).values()] * stages


def _buffer_sizes(ports: Iterable[Port], tensors: Iterable[Tensor]) -> dict[str, int]:
    wholes, sizes = {tensor.name: tensor for tensor in tensors}, {}
    for port in (port for port in ports if wholes[port.name].dtype):
        whole = wholes[port.name]
        sizes[port.name] = padded(byte_size(whole.dtype, piece_shape(port.name, shape_of(whole), part_of(port))))
    return sizes
