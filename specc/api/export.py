"""`specc.export`, which turns a bundle into an Ascend package."""

import math
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

import onnx

from specc.api.bundling import ModelPlan, Sizes, bundle_for
from specc.ascend.atc.build import AtcBuild
from specc.ascend.atc.cann import find_atc
from specc.ascend.atc.trial import AtcTrials
from specc.ascend.chips.socs import FEWER_BUILDS
from specc.ascend.chips.target import DEFAULT_OPSET, FUSING_OPSET, Target, common_flags, target_for
from specc.ascend.decoder.encoder import encoded_room, encoder_variant
from specc.ascend.decoder.ranks import decoder_ranks, fixed_ranks
from specc.ascend.legalise.chosen import chosen_nodes
from specc.ascend.legalise.ranks import newest_opset
from specc.ascend.legalise.stack import UnequalLayersError
from specc.ascend.package.aipp import read_aipp
from specc.ascend.package.built import copy_built, unbuilt
from specc.ascend.package.footprint import Footprint, footprint_of
from specc.ascend.package.read import (
    CONSTANTS,
    HOST,
    LOGS,
    MODELS,
    SEGMENTS,
    RankHome,
    atc_segments,
    is_package,
    read_package,
)
from specc.ascend.package.script import SCRIPT, WORK
from specc.ascend.package.tensors import TENSORS
from specc.ascend.package.variants import Dims, Shapes, bounds_of_sizes
from specc.ascend.package.write import write_manifest, write_segments, write_tensors
from specc.ascend.pad.variants import Choice, Variant, choose_sizes, plan_variants
from specc.bundle.read import MANIFEST, RECORD, damaged_files
from specc.errors import Faults, OutsideError, SpeccError, UsageError, warn, warning_once
from specc.files import PathLike, real_path, whole_folder
from specc.generate.interface import Interface
from specc.ir.collectives import POINT_TO_POINT
from specc.ir.graph import Graph
from specc.ir.schema import SPECC
from specc.passes.pipeline import dumping
from specc.report.package import bucket_ranges
from specc.report.text import bytes_text
from specc.runtime.feeds import named_lengths
from specc.runtime.inputs import Inputs, given_inputs
from specc.runtime.schedule import Program
from specc.runtime.segments import open_bundle, rewritten
from specc.runtime.transfers import rehearse
from specc.schemas.package_pb2 import Package
from specc.source.model import ModelLike
from specc.spec.text.units import parse_bytes

_CONTENTS = frozenset([MANIFEST, SCRIPT, MODELS, LOGS, WORK, SEGMENTS, CONSTANTS, HOST, RECORD, TENSORS])
_MANY_BUILDS = 100


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Of the `segments` that ATC must compile, `models` have their OM model, and this call built `built` of those.

    `launches` and `collectives` are the most in one call on one rank. `memory` is that of the fullest NPU, in bytes,
    of which `weights` are weights. The host runs `on_host` further segments. `buckets` has each variant's part of the
    ranges, and `waste` the largest share of a call's inputs that is padding.
    """

    path: Path
    soc: str
    precision: str
    ranks: int
    variants: list[dict[str, int]]
    segments: int
    models: int
    built: int
    launches: int = 0
    collectives: int = 0
    memory: int = 0
    weights: int = 0
    on_host: int = 0
    buckets: list[dict[str, list[int]]] = field(default_factory=list)
    waste: float = 0


@warning_once()
def export(
    bundle: ModelLike,
    output: PathLike,
    *,
    soc: str,
    dim: Dims | None = None,
    input_shape: Shapes | None = None,
    max_variants: int | None = None,
    max_length: int | None = None,
    precision: str | None = None,
    keep_dtype: str | Sequence[str] = (),
    keep_dtype_from: Inputs | None = None,
    weights: str | None = None,
    fuse: bool = False,
    aipp: PathLike | None = None,
    memory: str | int | None = None,
    opset: int | None = None,
    host_cpu: str | None = None,
    atc_flags: str | Sequence[str] = (),
    jobs: int = 1,
    timeout: float = 3600,
    build: bool = True,
    dump_passes: PathLike | None = None,
    **plan: Unpack[ModelPlan],
) -> Exported:
    """Writes the Ascend package of a bundle or a model, and compiles its segments with ATC.

    Args:
        bundle: The folder that `compile` wrote, or a model. That is compiled first, by default for one device.
        output: The package's folder. An earlier package there is replaced, and its models are reused.
        soc: The chip, as ATC's `--soc_version`.
        dim: The size of each symbolic dimension. A text such as `"1~512"` stands for every size in that range.
            Lists of sizes pair up by position, and give a variant each.
        input_shape: Whole shapes of inputs, as another way to give sizes and ranges.
        max_variants: The most variants that ranges may take. More waste less on padding. By default 16.
        max_length: For a decoder, the most tokens of a prompt and its answer. It chooses every size but the batch,
            and also bounds the text that an encoder takes.
        precision: As ATC's `--precision_mode_v2`. By default `origin` from the 910B1 on, and `fp16` before or
            with `aipp`.
        keep_dtype: Globs of further nodes that must not compute in float16.
        keep_dtype_from: Inputs of the bundle, as arrays or an `.npz` file. Nodes that near float16's limit are kept.
        weights: `inputs` or `constants`. By default inputs for a decoder or a plan with collectives, where the
            chip reads them as fast.
        fuse: Whether to use those of Huawei's fused operators that ATC accepts.
        aipp: A file of AIPP's settings. The package then takes 8-bit images.
        memory: What each NPU has, such as `32GiB`. By default the most that such a chip has.
        opset: The segments' opset, from 11 to 18. By default 17, or 16 for Huawei's operators.
        host_cpu: `aarch64` or `x86_64`, for NPUs in another kind of host than the one that builds.
        atc_flags: Further flags for ATC, each as `--NAME=VALUE`.
        jobs: How many ATC processes run at once.
        timeout: The seconds that each may take.
        build: Whether to run ATC. If it is missing, the package is written and `OutsideError` raised.
        dump_passes: A folder for the text of each rank's graph after each pass, for the last variant.
        plan: For a model, the options of `compile`.
    """
    if jobs < 1 or not timeout > 0 or (max_variants is not None and max_variants < 1):
        raise UsageError("the numbers of jobs and of variants, and the timeout, must be above 0")
    if weights not in (None, "inputs", "constants"):
        raise UsageError(f'weights are "inputs" or "constants", not {weights!r}')
    # A wrong chip, precision or opset is told before a model is compiled.
    target_for(soc, 1, precision, DEFAULT_OPSET if opset is None else opset, has_aipp=aipp is not None)
    path, sizes = Path(output), Sizes(dim or {}, input_shape or {})
    with dumping(dump_passes), bundle_for(bundle, path, sizes, plan, soc, memory) as (folder, sizes):
        program, has_collectives = _open_intact(folder)
        manifest = program.manifest
        choices = choose_sizes(program, bounds_of_sizes(*sizes, partial(named_lengths, manifest)), max_variants)
        opset = opset or min(newest_opset(program.folder, manifest), FUSING_OPSET if fuse else DEFAULT_OPSET)
        target = target_for(soc, len(manifest.ranks), precision, opset, has_aipp=aipp is not None)
        room = parse_bytes(memory) if memory is not None else (target.family.gibibytes or math.inf) * 2**30
        sample = None if keep_dtype_from is None else given_inputs([program], keep_dtype_from)[1]
        repeats = bool(manifest.decoder.caches) or has_collectives  # only then is a rank cut into layers
        target = replace(
            target,
            flags=common_flags(target, host_cpu, _listed(atc_flags)),
            keeps=chosen_nodes(program, _listed(keep_dtype), sample),
            aipp=None if aipp is None else read_aipp(aipp, manifest),
            takes_weights=weights == "inputs" if weights else target.family.takes_weights and repeats,
        )
        target = replace(target, accepts=_trials(target, timeout) if fuse else None)
        # Layers differ by their names for --keep-dtype, and by their magnitudes where float32 is narrowed.
        are_alike = target.takes_weights and not (target.narrows or keep_dtype or sample is not None)
        target = replace(target, shortens=are_alike and dump_passes is None)
        exported = _export(program, choices, max_length, target, path, room, _Building(build, jobs, timeout))
    if build and exported.models < exported.segments:
        raise OutsideError(
            f"atc was not found, so no .om model was made; the segments and the manifest are in {path}",
            "source CANN's set_env.sh and export again,",
            f"or take the folder to a machine with CANN and run: sh {shlex.quote(str(path / SCRIPT))}",
        )
    return exported


class _Building(NamedTuple):
    is_wanted: bool
    jobs: int
    timeout: float


def _export(
    program: Program,
    choices: Sequence[Choice],
    max_length: int | None,
    target: Target,
    path: Path,
    room: float,
    building: _Building,
) -> Exported:
    """Starts again with whole graphs if a few layers turn out not to stand for the rest."""
    batches = [choice.dims for choice in choices]
    planned = plan_variants(program, fixed_ranks(program, batches), choices, target) if max_length is None else []

    def attempt(target: Target) -> Exported:
        variants = planned if max_length is None else _decoder_variants(program, batches, max_length, target)
        return _write(program, variants, target, path, room, building)

    with suppress(UnequalLayersError):
        return attempt(target)
    return attempt(replace(target, shortens=False))


def _decoder_variants(
    program: Program, batches: Sequence[dict[str, int]], max_length: int, target: Target
) -> list[Variant]:
    interface = Interface([program])
    ranks, bindings = decoder_ranks(program, batches, max_length, interface.takes_left_padding, target.shortens)
    if interface.encoder is None:
        return [Variant(dims, ranks) for dims in bindings]
    encoder = encoder_variant(program, batches[0], max_length, target)
    return [*(Variant(dims | encoded_room(program, encoder), ranks) for dims in bindings), encoder]


def _write(
    program: Program, variants: Sequence[Variant], target: Target, path: Path, room: float, building: _Building
) -> Exported:
    has_constants = not (target.takes_weights and program.manifest.decoder.caches)  # some weights always are
    target = replace(target, shares_constants=len(variants) > 1 and has_constants)
    atc, caches = find_atc() if building.is_wanted else None, Path(f"{real_path(path)}.atc-cache")
    with whole_folder(path, "an Ascend package", _is_only_package) as folder:
        writer = write_segments(variants, target, folder)
        package = writer.package
        footprints = [footprint_of(RankHome(folder, package, rank)) for rank in range(target.devices)]
        _check_fit(footprints, target, room)
        if (segments := len(atc_segments(package))) >= _MANY_BUILDS:
            warn(f"this package takes {segments} builds, each a run of ATC; {FEWER_BUILDS}")
        limits = building.jobs, building.timeout
        builds = AtcBuild(atc, package, writer.sources, folder, caches / atc.identity, *limits) if atc else None
        built = _fill(package, path, builds, folder)
        for name in program.manifest.text_files:
            shutil.copyfile(program.folder / name, folder / name)
        if program.manifest.plan and not package.variants[0].bundle.decoder.span:
            write_tensors(writer, program, folder)
        write_manifest(package, folder)
    if atc is not None:
        shutil.rmtree(caches, ignore_errors=True)
    fullest, models = max(footprints, key=lambda it: it.memory), segments - len(unbuilt(package, path))
    return Exported(
        *(path, target.soc, target.precision, target.devices, [it.dims for it in variants], segments, models, built),
        launches=max(it.launches for it in footprints),
        collectives=max(it.collectives for it in footprints),
        memory=fullest.memory,
        weights=fullest.weight_bytes,
        on_host=sum(segment.is_on_host and not segment.is_aipp for segment in package.segments),
        buckets=[bucket_ranges(variant) for variant in package.variants],
        waste=max(variant.bucket.waste for variant in package.variants),
    )


def _listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _trials(target: Target, timeout: float) -> Callable[[onnx.ModelProto], bool] | None:
    if atc := find_atc():
        return AtcTrials(atc, target, timeout).accepts
    warn("none of Huawei's fused operators is used, since there is no atc here to try them with")
    return None


def _check_fit(footprints: Sequence[Footprint], target: Target, room: float) -> None:
    target.family.check_streams(max(it.models for it in footprints))
    if (fullest := max(footprints, key=lambda it: it.memory)).memory > room:
        raise SpeccError(
            f"rank {footprints.index(fullest)} needs {bytes_text(fullest.memory)}, and its NPU has {bytes_text(room)}",
            f"{bytes_text(fullest.weight_bytes)} are weights, {bytes_text(fullest.buffer_bytes)} inputs and caches, "
            f"and {bytes_text(fullest.workspace_bytes)} the workspace",
            "compile for more devices, or export shorter lengths; --memory says what your NPUs have",
        )


def _fill(package: Package, earlier: Path, atc: AtcBuild | None, folder: Path) -> int:
    """Gives `folder` the models of the `earlier` package that still serve, and new ones. Returns how many are new."""
    segments, builder = atc_segments(package), _builder_of(earlier)
    if atc is None:
        copy_built(segments, earlier, folder)
        package.atc = builder
        return 0
    package.atc = atc.atc.identity
    copy_built(segments if builder == package.atc else (), earlier, atc.cache)
    built = atc.build()
    copy_built(segments, atc.cache, folder)
    return built


def _open_intact(bundle: PathLike) -> tuple[Program, bool]:
    """Opens a bundle whose files are whole, and tells whether it has any collective."""
    if is_package(bundle):
        raise SpeccError("this is an Ascend package already", "export takes the bundle", place=str(bundle))
    program, faults = open_bundle(bundle), Faults()
    for error in damaged_files(program.folder, program.manifest):
        faults.add(error)
    faults.raise_any()
    outline = rewritten(program, _keep_transfers)
    rehearse(transfers := [outline.checked_schedule(rank).transfers for rank in range(len(program.manifest.ranks))])
    return program, any(transfer.op not in POINT_TO_POINT for own in transfers for transfer in own)


def _keep_transfers(graph: Graph) -> None:
    """Drops the plain nodes of a rank's graph, since a rehearsal runs no segments."""
    graph.remove([node for node in graph if node.domain != SPECC])


def _is_only_package(folder: Path) -> bool:
    if not is_package(folder):
        return False
    others = {entry.name for entry in folder.iterdir()} - _CONTENTS
    return not others or others <= set(read_package(folder).variants[0].bundle.text_files)


def _builder_of(folder: Path) -> str:
    """The ATC that built the package there, if that is known."""
    try:
        return read_package(folder).atc
    except SpeccError:
        return ""
