"""Finding an installation of CANN."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import xxhash

_HOME_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
_USUAL_HOMES = [f"{root}/Ascend/{home}" for root in ("~", "/usr/local") for home in ("cann", "ascend-toolkit/latest")]
_VERSION_FILES = ("version.info", "version.cfg", "compiler/version.info", "opp/version.info")
_DEEPEST_ATC = 3  # as in <home>/compiler/bin/atc


@dataclass(frozen=True)
class Atc:
    """An installed ATC, Huawei's compiler from ONNX to OM models."""

    path: Path
    set_env: Path | None  # the script to source first, where the user has not
    version: str  # for people; empty if no file tells it
    identity: str  # changes with the compiler or its kernels

    def command(self, flags: list[str]) -> list[str]:
        if self.set_env is None:
            return [str(self.path), *flags]
        return ["bash", "-c", 'source "$0" ""; exec "$@"', str(self.set_env), str(self.path), *flags]


def cann_homes() -> list[Path]:
    named = [Path(home) for variable in _HOME_VARIABLES if (home := os.environ.get(variable))]
    return [home.absolute() for home in named or map(Path.expanduser, map(Path, _USUAL_HOMES)) if home.is_dir()]


def find_atc() -> Atc | None:
    if on_path := shutil.which("atc"):
        return _describe(Path(on_path).absolute(), None)
    for home in cann_homes():
        if found := shutil.which("atc", path=os.pathsep.join([str(home / "bin"), str(home / "compiler/bin")])):
            scripts = (folder / "set_env.sh" for folder in (home, home.parent))
            return _describe(Path(found), next((script for script in scripts if script.is_file()), None))
    return None


def atc_environment(jobs: int) -> dict[str, str]:
    """ATC runs the first `python3` on the PATH, and needs packages that ours lacks, such as NumPy 1."""
    environment = dict(os.environ)
    if sys.prefix != sys.base_prefix:
        folders = environment.get("PATH", os.defpath).split(os.pathsep)
        environment["PATH"] = os.pathsep.join(f for f in folders if Path(f) != Path(sys.prefix, "bin"))
        environment.pop("VIRTUAL_ENV", None)
    if jobs > 1:  # each ATC would otherwise start eight compilers of its own
        environment.setdefault("TE_PARALLEL_COMPILER", "1")
    return environment


def _describe(path: Path, set_env: Path | None) -> Atc:
    """ATC has no flag that gives its version."""
    folders = dict.fromkeys([*path.parents[:_DEEPEST_ATC], *path.resolve().parents[:_DEEPEST_ATC]])
    texts = [file.read_bytes() for folder in folders for name in _VERSION_FILES if (file := folder / name).is_file()]
    version = re.search(rb"(?im)^version=([\w.-]+)", b"\n".join(texts))
    identity = xxhash.xxh3_64_hexdigest(b"\0".join([path.read_bytes(), *texts]))
    return Atc(path, set_env, version[1].decode() if version else "", identity)
