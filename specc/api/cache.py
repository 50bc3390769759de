"""The cache of bundles, for the commands that run a model without being told where to compile it."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from specc.api.bundling import is_compiled, with_devices
from specc.api.compile import compile
from specc.bundle.read import damaged_files, read_manifest
from specc.errors import OutsideError, SpeccError, UsageError
from specc.passes.join.model import open_model
from specc.source.fingerprint import fingerprint
from specc.source.hub import HUB
from specc.source.model import Source
from specc.source.text_files import files_of

_FILE_OPTIONS = ("spec", "hardware")


def compiled(model: str, plan: Mapping[str, Any]) -> Path:
    """Returns a bundle or a package as it is, and for a model its bundle under that plan, by default for one device."""
    if is_compiled(model, plan):
        return Path(model)
    if not (model.startswith(HUB) or os.path.lexists(model)):
        raise SpeccError("there is no such bundle, package or model", place=model)
    source = open_model(model, plan.get("dtype"))
    key = xxhash.xxh3_128()
    for part in _ingredients(source, plan):
        key.update(xxhash.xxh3_128_digest(part))
    bundle = _cache_folder() / key.hexdigest()
    try:
        bundle.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = bundle.with_suffix(".lock").open("w")
    except OSError as error:
        fix = "set SPECC_CACHE to a folder that can be written, or give a bundle"
        raise OutsideError(f"cannot write the cache: {error.strerror}", fix, place=str(bundle.parent)) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a process that wants the same bundle waits for it
        if not _is_intact(bundle):
            shutil.rmtree(bundle, ignore_errors=True)
            compile(source, bundle, **with_devices(source, plan))
    return bundle


def _cache_folder() -> Path:
    if own := os.environ.get("SPECC_CACHE"):
        return Path(own).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "specc").absolute()


def _ingredients(source: Source, plan: Mapping[str, Any]) -> Iterator[bytes]:
    """Yields all that a bundle depends on: specc's own code, the model with its weights and files, and the plan."""
    yield from (file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    yield repr([fingerprint(source), source.name, sorted(plan.items())]).encode()
    yield from (part.proto.SerializeToString() for part in source.parts or [source])  # with annotations and names
    with suppress(SpeccError):  # `compile` tells of it, if it needs the files
        for name, file in sorted(files_of(source.path, source.snapshot).items()) if source.path else ():
            yield name.encode() + b"\0" + file.read_bytes()
    for option in _FILE_OPTIONS:
        if (file := Path(plan.get(option) or "")).is_file():
            yield file.read_bytes()
        elif file.exists() and not file.is_dir():
            raise UsageError(f"--{option} must be a regular file here, since it is read twice", place=str(file))


def _is_intact(bundle: Path) -> bool:
    try:
        manifest = read_manifest(bundle)
        has_text = all((bundle / name).is_file() for name in manifest.text_files)
        return has_text and not damaged_files(bundle, manifest)
    except SpeccError:
        return False
