"""A package's folder, and reading it as programs that any backend can run. None of its files is trusted."""

import math
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from specc.ascend.package.tensors import exposed
from specc.bundle.read import DTYPES, MANIFEST, check_manifest, parse_json, read_graph, read_json, weight_files
from specc.errors import SpeccError
from specc.files import PathLike, inside
from specc.ir.collectives import COLLECTIVES
from specc.runtime.schedule import Exposed, Marker, Program, Schedule, ScheduleStep, Segment, StoredWeight, Transfer
from specc.runtime.transfers import check_transfer, rehearse
from specc.schemas.bundle_pb2 import Bundle, Tensor
from specc.schemas.package_pb2 import Bucket, Package
from specc.source.seeds import is_random

FORMAT = 3
SEGMENTS = "segments"
CONSTANTS = "constants"  # tensors that a collective or the caller takes as they are stored
HOST = "host"  # what ATC cannot take
MODELS = "models"
LOGS = "logs"


@dataclass(frozen=True, eq=False)
class RankHome:
    """A package's folder, as one of its ranks uses it."""

    folder: Path
    package: Package
    rank: int

    @cached_property
    def segments(self) -> list[Package.Segment]:
        """Those that ATC builds and this rank runs, in any variant."""
        names = {step.segment for variant in self.package.variants for step in variant.schedules[self.rank].steps}
        return [segment for segment in atc_segments(self.package) if segment.name in names]


@dataclass(frozen=True, eq=False)
class PackagedSegment(Segment):
    """A segment of a package, with its entry in the manifest."""

    entry: Package.Segment
    home: RankHome


class PackagedTransfer(Transfer):
    """A transfer of a package, whose result has a static type."""

    result: Tensor  # no dataclass field: ranks exchange those, to compare their schedules


@dataclass(frozen=True, eq=False)
class PackagedSchedule(Schedule):
    """One rank's steps in one variant of a package."""

    package: Package = field(default_factory=Package)


@dataclass(frozen=True, eq=False)
class PackagedProgram(Program):
    """One variant of a package."""

    package: Package
    number: int  # among the variants

    def exposed(self) -> Exposed:
        return exposed(self, self.number, self.package.variants[self.number].dims)


def segment_file(segment: Package.Segment, ending: str = "onnx") -> str:
    return f"{HOST if segment.is_on_host else SEGMENTS if segment.inputs else CONSTANTS}/{segment.name}.{ending}"


def atc_segments(package: Package) -> list[Package.Segment]:
    return [segment for segment in package.segments if segment.inputs and not segment.is_on_host]


def model_inputs(segment: Package.Segment) -> list[Tensor]:
    """What its OM model takes."""
    return [segment.image, *segment.inputs[1:]] if segment.HasField("image") else list(segment.inputs)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(length.size for length in tensor.shape)


def is_package(folder: PathLike) -> bool:
    try:
        return "variants" in read_json(Path(folder))
    except SpeccError:
        return False


def read_package(folder: Path) -> Package:
    package = parse_json(read_json(folder), Package(), folder, FORMAT)
    for variant in package.variants:
        check_manifest(variant.bundle, folder)
    for file in package.files:
        inside(folder, file.path)
    if problem := next(_inconsistencies(package), None):
        raise SpeccError(problem, "export the bundle again", place=str(folder / MANIFEST))
    return package


def open_package(path: PathLike) -> list[Program]:
    """One program for each variant."""
    folder = Path(path)
    package = read_package(folder)
    programs: list[Program] = []
    for number, variant in enumerate(package.variants):
        rehearse([_transfers(variant, rank) for rank in range(len(variant.schedules))])
        variant.bundle.weights.extend(package.files)
        schedule = partial(_schedule, folder, package, variant)
        bucket = variant.bucket if variant.HasField("bucket") else None
        programs.append(PackagedProgram(folder, variant.bundle, schedule, package, number, bucket=bucket))
    return programs


def _schedule(folder: Path, package: Package, variant: Package.Variant, rank: int, _: Set[int]) -> Schedule:
    entries, stored = {segment.name: segment for segment in package.segments}, variant.schedules[rank]
    home, steps, files = RankHome(folder, package, rank), list[ScheduleStep](), set[Path]()
    draws: dict[str, bool] = {}
    for name in {step.segment for step in stored.steps} - {""}:
        path = inside(folder, file := segment_file(entries[name]))
        model = read_graph(folder, file)
        files |= {path, *weight_files(model, path.parent)}
        draws[name] = is_random(model)
    for step in stored.steps:
        if step.HasField("transfer"):
            steps.append(_transfer(step, rank, len(variant.schedules)))
            continue
        if step.HasField("phase"):
            steps.append(Marker(step.phase, tuple(step.inputs), tuple(step.outputs)))
            continue
        entry = entries[step.segment]
        path, inputs, outputs = folder / (file := segment_file(entry)), tuple(step.inputs), tuple(step.outputs)
        weights = tuple(
            StoredWeight(folder / package.files[index].path, tensor.dtype, shape_of(tensor))
            for index, tensor in zip(step.weights, entry.inputs[len(inputs) :], strict=True)
        )
        files.update(weight.path for weight in weights)
        steps.append(
            PackagedSegment(
                file, inputs, outputs, path, path.parent, entry, home, weights=weights, is_random=draws[entry.name]
            )
        )
    decoder, given = variant.bundle.decoder, {name for step in stored.steps for name in step.outputs}
    best = (name for name in (decoder.best_scores, decoder.best_places) if name in given)
    outputs = (*(port.name for port in variant.bundle.ranks[rank].outputs), *best)
    return PackagedSchedule(tuple(stored.inputs), outputs, tuple(steps), frozenset(files), package=package)


def _transfers(variant: Package.Variant, rank: int) -> list[Transfer]:
    steps = variant.schedules[rank].steps
    return [_transfer(step, rank, len(variant.schedules)) for step in steps if step.HasField("transfer")]


def _transfer(step: Package.Step, rank: int, ranks: int) -> PackagedTransfer:
    stored = step.transfer
    transfer = PackagedTransfer(
        stored.op,
        stored.name,
        tuple(step.inputs),
        tuple(step.outputs),
        tuple(stored.group),
        stored.reduction,
        send_counts=tuple(stored.send_counts),
        recv_counts=tuple(stored.recv_counts),
    )
    transfer.result = stored.result
    check_transfer(transfer, rank, ranks)
    return transfer


def _inconsistencies(package: Package) -> Iterator[str]:
    if not package.variants:
        yield "it lists no variants"
    for segment in package.segments:
        if not re.fullmatch(r"[0-9a-f]+", segment.name):
            yield f"{segment.name!r} is not a segment's name"
        if not segment.is_on_host and any(
            it.dtype not in DTYPES for it in (*model_inputs(segment), *segment.inputs, *segment.outputs)
        ):
            yield f"segment {segment.name} has a tensor of unknown type"
    entries = {segment.name: segment for segment in package.segments}
    for variant in package.variants:
        if not len(variant.schedules) == len(variant.bundle.ranks) == len(package.variants[0].schedules):
            yield "it does not list one schedule for each rank"
        if variant.HasField("bucket") and not _is_bucket_of(variant.bucket, variant.bundle):
            yield "it has a bucket that does not suit its variant"
        for rank, (schedule, ports) in enumerate(zip(variant.schedules, variant.bundle.ranks, strict=False)):
            given = set(schedule.inputs)
            for step in schedule.steps:
                if not _is_well_formed(step, entries, len(package.files)) or not given.issuperset(step.inputs):
                    yield f"rank {rank} has a step that is unknown, or reads what nothing gives"
                given.update(step.outputs)
            yield from (f'rank {rank} does not give "{port.name}"' for port in ports.outputs if port.name not in given)


def _is_well_formed(step: Package.Step, entries: dict[str, Package.Segment], files: int) -> bool:
    if step.HasField("phase"):
        return True
    if step.HasField("transfer"):
        return step.transfer.op in COLLECTIVES and (not step.outputs or step.transfer.result.dtype in DTYPES)
    if (entry := entries.get(step.segment)) is None or any(index >= files for index in step.weights):
        return False
    return (len(entry.inputs), len(entry.outputs)) == (len(step.inputs) + len(step.weights), len(step.outputs))


def _is_bucket_of(bucket: Bucket, static: Bundle) -> bool:
    """Tells whether the bucket names the variant's own tensors, and pads them to their shapes."""
    signature, lengths = bucket.signature, {each.input for each in bucket.ranges if each.input}
    given, built = ({it.name: it for it in (*side.inputs, *side.outputs)} for side in (signature, static))
    if given.keys() | lengths != built.keys() or any(it.dtype != built[name].dtype for name, it in given.items()):
        return False
    symbols = {length.symbol for tensor in signature.inputs for length in tensor.shape}
    for padding in bucket.paddings:
        shape = shape_of(built[padding.tensor]) if padding.tensor in given else ()
        if any(it.axis >= len(shape) or math.prod(it.rooms) != shape[it.axis] for it in padding.axes):
            return False
    has_ranks = all(len(it.shape) == len(built[it.name].shape) for it in signature.inputs)
    return has_ranks and symbols >= {*(each.dim for each in bucket.ranges), *filter(None, [signature.batch])}
