"""Finding and copying the OM models that ATC has built for a package's segments."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from specc.ascend.chips.target import HOST_CPUS
from specc.ascend.package.read import LOGS, MODELS, atc_segments
from specc.files import inside
from specc.schemas.package_pb2 import Package

WEIGHTS = "weight"  # ATC writes shared weights to this folder beside the model, and ACL looks for them there

_MAGIC, _HEADER_BYTES = b"IMOD", 256
# ATC names the host where a model holds code for it.
_ENDINGS = {".om": "", **{f"_linux_{cpu}.om": cpu for cpu in HOST_CPUS}}


def log_file(segment: Package.Segment) -> str:
    return f"{LOGS}/{segment.name}.log"


def find_model(folder: Path, stem: str) -> Path | None:
    return next(filter(_is_model, (folder / f"{stem}{ending}" for ending in _ENDINGS)), None)


def model_path(folder: Path, segment: Package.Segment) -> Path | None:
    """`None` unless the segment is built, with every weight that ATC took out of it."""
    path = find_model(folder / MODELS, segment.name)
    return path if path and all(weight.is_file() for weight in shared_weights(folder, segment)) else None


def host_cpu_of(model: Path) -> str:
    """Empty where any will do."""
    return next((cpu for ending, cpu in _ENDINGS.items() if cpu and model.name.endswith(ending)), "")


def shared_weights(folder: Path, segment: Package.Segment) -> list[Path]:
    listing = _listing(folder, segment)
    names = listing.read_text(errors="replace").split() if listing.is_file() else []
    return [inside(folder, f"{MODELS}/{WEIGHTS}/{name}") for name in names]


def unbuilt(package: Package, folder: Path) -> list[Package.Segment]:
    return [segment for segment in atc_segments(package) if not model_path(folder, segment)]


def keep_built(model: Path, segment: Package.Segment, folder: Path) -> None:
    """Moves what ATC made into `folder`, as build.sh does. The model comes last, as it marks the segment built."""
    if weights := sorted(model.parent.glob(f"{WEIGHTS}/weight_*")):
        (folder / MODELS / WEIGHTS).mkdir(exist_ok=True)
        _listing(folder, segment).write_text("".join(f"{path.name}\n" for path in weights))
        for path in weights:
            path.replace(folder / MODELS / WEIGHTS / path.name)
    model.replace(folder / MODELS / model.name.replace(model.stem.partition("_")[0], segment.name, 1))


def copy_built(segments: Iterable[Package.Segment], source: Path, target: Path) -> None:
    """Gives `target` what `source` has for these segments, as hard links where it can."""
    for segment in segments:
        if model := model_path(source, segment):
            for path in (
                *shared_weights(source, segment),
                _listing(source, segment),
                source / log_file(segment),
                model,
            ):
                if path.is_file() and not (copy := target / path.relative_to(source)).exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    _link(path, copy)


def _listing(folder: Path, segment: Package.Segment) -> Path:
    return folder / MODELS / f"{segment.name}.weights"


def _is_model(path: Path) -> bool:
    """Whether the file starts as ATC's models do."""
    if not path.is_file() or path.stat().st_size <= _HEADER_BYTES:
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        Path(shutil.copyfile(source, target.with_suffix(".partial"))).replace(target)
