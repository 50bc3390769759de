"""`specc.export`, which turns a bundle into an Ascend package."""

import math
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from specc.ascend.atc.build import AtcBuild
from specc.ascend.atc.cann import find_atc
from specc.ascend.atc.trial import AtcTrials
from specc.ascend.chips.target import DEFAULT_OPSET, FUSING_OPSET, Target, common_flags, target_for
from specc.ascend.decoder.ranks import decoder_ranks, fixed_ranks
from specc.ascend.legalise.chosen import chosen_nodes
from specc.ascend.legalise.ranks import Ranks, newest_opset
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
from specc.ascend.package.variants import Dims, pair_up
from specc.ascend.package.write import write_manifest, write_segments
from specc.bundle.read import MANIFEST, damaged_files
from specc.errors import Faults, OutsideError, SpeccError, UsageError, warn, warning_once
from specc.files import PathLike, real_path, whole_folder
from specc.generate.interface import Interface
from specc.passes.pipeline import dumping
from specc.report.text import bytes_text
from specc.runtime.feeds import named_lengths
from specc.runtime.inputs import Inputs, given_inputs
from specc.runtime.schedule import Program
from specc.runtime.segments import open_bundle
from specc.runtime.transfers import rehearse
from specc.schemas.package_pb2 import Package
from specc.spec.text.units import parse_bytes

_CONTENTS = frozenset([MANIFEST, SCRIPT, MODELS, LOGS, WORK, SEGMENTS, CONSTANTS, HOST])


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Of the `segments` that ATC must compile, `models` have their OM model, and this call built `built` of those.

    `launches` and `collectives` are the most in one call on one rank. `memory` is that of the fullest NPU, in bytes,
    of which `weights` are weights. The host runs `on_host` further segments.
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


@warning_once()
def export(
    bundle: PathLike,
    output: PathLike,
    *,
    soc: str,
    dim: Dims | None = None,
    input_shape: Mapping[str, Sequence[int]] | None = None,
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
) -> Exported:
    """Writes a bundle's Ascend package, and compiles its segments with ATC.

    Args:
        bundle: The folder that `compile` wrote.
        output: The package's folder. An earlier package there is replaced, and its models are reused.
        soc: The chip, as ATC's `--soc_version`.
        dim: The size of each symbolic dimension. Lists of sizes pair up by position, and give a variant each.
        input_shape: Whole shapes of inputs, as another way to give sizes.
        max_length: For a decoder, the most tokens of a prompt and its answer. It chooses every size but the batch.
        precision: As ATC's `--precision_mode_v2`. By default `origin` from the 910B1 on, and `fp16` before or
            with `aipp`.
        keep_dtype: Globs of further nodes that must not compute in float16.
        keep_dtype_from: Inputs of the bundle, as arrays or an `.npz` file. Nodes that near float16's limit are kept.
        weights: `inputs` or `constants`. By default inputs for a decoder, where the chip reads them as fast.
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
    """
    if jobs < 1 or not timeout > 0:
        raise UsageError("the number of jobs and the timeout must be above 0")
    if weights not in (None, "inputs", "constants"):
        raise UsageError(f'weights are "inputs" or "constants", not {weights!r}')
    bindings, program, path = pair_up(dim or {}), _open_intact(bundle), Path(output)
    manifest = program.manifest
    bindings = [named_lengths(manifest, dims, input_shape) for dims in bindings]
    opset = (
        min(newest_opset(program.folder, manifest), FUSING_OPSET if fuse else DEFAULT_OPSET) if opset is None else opset
    )
    target = target_for(soc, len(manifest.ranks), precision, opset, has_aipp=aipp is not None)
    room = parse_bytes(memory) if memory is not None else (target.family.gibibytes or math.inf) * 2**30
    sample = None if keep_dtype_from is None else given_inputs([program], keep_dtype_from)[1]
    target = replace(
        target,
        flags=common_flags(target, host_cpu, _listed(atc_flags)),
        keeps=chosen_nodes(program, _listed(keep_dtype), sample),
    )
    takes_weights = weights == "inputs" if weights else target.family.takes_weights and bool(manifest.decoder.caches)
    target = replace(
        target,
        accepts=_trials(target, timeout) if fuse else None,
        aipp=None if aipp is None else read_aipp(aipp, manifest),
        takes_weights=takes_weights,
    )
    atc, caches = find_atc() if build else None, Path(f"{real_path(path)}.atc-cache")
    with whole_folder(path, "an Ascend package", _is_only_package) as folder:
        with dumping(dump_passes):
            ranks, bindings = _ranks_and_variants(program, bindings, max_length)
            target = replace(target, shares_constants=len(bindings) > 1 and not takes_weights)
            writer = write_segments(ranks, bindings, target, folder)
        package = writer.package
        footprints = [footprint_of(RankHome(folder, package, rank)) for rank in range(target.devices)]
        _check_fit(footprints, target, room)
        builds = AtcBuild(atc, package, writer.sources, folder, caches / atc.identity, jobs, timeout) if atc else None
        built = _fill(package, path, builds, folder)
        for name in manifest.text_files:
            shutil.copyfile(program.folder / name, folder / name)
        write_manifest(package, folder)
    if atc is not None:
        shutil.rmtree(caches, ignore_errors=True)
    segments, fullest = len(atc_segments(package)), max(footprints, key=lambda it: it.memory)
    models = segments - len(unbuilt(package, path))
    if build and models < segments:
        raise OutsideError(
            f"atc was not found, so no .om model was made; the segments and the manifest are in {path}",
            "source CANN's set_env.sh and export again,",
            f"or take the folder to a machine with CANN and run: sh {shlex.quote(str(path / SCRIPT))}",
        )
    return Exported(
        *(path, soc, target.precision, target.devices, bindings, segments, models, built),
        launches=max(it.launches for it in footprints),
        collectives=max(it.collectives for it in footprints),
        memory=fullest.memory,
        weights=fullest.weight_bytes,
        on_host=sum(segment.is_on_host and not segment.is_aipp for segment in package.segments),
    )


def _ranks_and_variants(
    program: Program, bindings: list[dict[str, int]], max_length: int | None
) -> tuple[Ranks, list[dict[str, int]]]:
    if max_length is None:
        return fixed_ranks(program, bindings), bindings
    return decoder_ranks(program, bindings, max_length, Interface([program]).takes_left_padding)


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


def _open_intact(bundle: PathLike) -> Program:
    if is_package(bundle):
        raise SpeccError("this is an Ascend package already", "export takes the bundle", place=str(bundle))
    program, faults = open_bundle(bundle), Faults()
    files = [program.folder / file.path for file in (*program.manifest.graphs, *program.manifest.weights)]
    for error in damaged_files(program.folder, program.manifest, files):
        faults.add(error)
    faults.raise_any()
    rehearse([program.checked_schedule(rank).transfers for rank in range(len(program.manifest.ranks))])
    return program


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
