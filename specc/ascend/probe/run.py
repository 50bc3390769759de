"""Running the cases, each in processes of its own, so that one which crashes or hangs ends only itself."""

import json
import platform
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from specc.ascend.atc.cann import find_atc
from specc.ascend.chips.socs import family_of
from specc.ascend.chips.target import common_flags, target_for
from specc.ascend.device.doctor import Component, examine
from specc.ascend.device.libraries import soc_name
from specc.ascend.device.memory import device_count
from specc.ascend.probe.cases import CASES, Case, normal
from specc.ascend.probe.timing import write_timing_package
from specc.cost.hardware import Hardware
from specc.cost.profiles import hardware_named, profile_data
from specc.errors import OutsideError, SpeccError, UsageError, nearest
from specc.measure.calibrate import link_of
from specc.progress import progress
from specc.runtime.backends.launch import mpiexec

# Compiles a model for some ranks of a chip, exports it with these options, and returns the package.
Build = Callable[[Path, int, str, Mapping[str, Any]], Path]

HOLDS, FAILS, SKIPPED = "holds", "fails", "skipped"

_SECONDS = 900  # for one build, or one run
_SHARED_WIDTH, _SHARED_VARIANTS = 2048, 4
_MEASURED = {
    "overflow": "float16 saturates before the A2, and has infinities and NaN from it on",
    "memory": "variants hold their constants only once",
    "workspace": "a model's own workspace has no room for its inputs",
    "timing": "launches and AllReduces can be timed",
}


class CaseResult(NamedTuple):
    case: str
    claim: str
    verdict: str
    detail: str = ""


class Report(NamedTuple):
    """What the probe found: the installed parts, each case's verdict, and the measured hardware."""

    parts: list[Component]
    outcomes: list[CaseResult]
    seconds: dict[str, float]  # of a launch, and of a small and a large AllReduce between two NPUs
    hardware: Hardware

    def as_dict(self) -> dict[str, Any]:
        """A hardware profile, with the rest under `probe`."""
        found = {"parts": [it._asdict() for it in self.parts], "cases": [it._asdict() for it in self.outcomes]}
        return profile_data(self.hardware) | {
            "probe": {"host_cpu": platform.machine(), "seconds": self.seconds, **found}
        }


class _SkippedError(Exception):
    pass


def run_probe(build: Build, only: Sequence[str]) -> Report:
    """Runs the cases that `only` names, or all if it is empty."""
    claims = {name: case.claim for name, case in CASES.items()} | _MEASURED
    if unknown := [name for name in only if name not in claims]:
        raise UsageError(f'there is no case "{unknown[0]}"', nearest(unknown[0], claims))
    parts = examine()
    if missing := [f"{it.name}: {it.detail}" for it in parts if not it.found and it.name not in ("HCCL", "MPI")]:
        raise OutsideError("the probe needs atc, ACL and an NPU", *missing)
    can_pair = all(it.found for it in parts) and device_count() > 1 and bool(family_of(soc_name()).reduced)
    prober, outcomes = _Prober(build, soc_name(), 1 + can_pair), []
    trials: dict[str, Callable[[Path], object]] = {name: partial(prober.prove, case) for name, case in CASES.items()}
    trials |= {
        "overflow": prober.overflow,
        "memory": partial(prober.count_memory, "constants"),
        "workspace": partial(prober.count_memory, "inputs"),
        "timing": prober.time,
    }
    chosen = {name: trial for name, trial in trials.items() if name in only or not only}
    with progress("Probing", len(chosen)) as advance:
        for name, trial in chosen.items():
            outcomes.append(CaseResult(name, claims[name], *_verdict(trial)))
            advance(1)
    seconds: dict[str, float] = {
        name: prober.figures[name] for name in ("launch", "small", "large") if name in prober.figures
    }
    return Report(parts, outcomes, seconds, _hardware(prober.soc, prober.figures))


def _verdict(trial: Callable[[Path], object]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        try:
            trial(Path(folder))
        except _SkippedError as cause:
            return SKIPPED, "; ".join([*cause.args, *(str(note.message) for note in notes[:1])])
        except SpeccError as error:
            return FAILS, "; ".join(line.strip() for line in str(error).replace(folder, ".").splitlines())
    return HOLDS, ""


class _Prober:
    def __init__(self, build: Build, soc: str, devices: int) -> None:
        self._build, self.soc, self._devices = build, soc, devices
        self.figures: dict[str, float] = {}

    def prove(self, case: Case, folder: Path) -> None:
        package, flags = self._export(case, folder), ["--tolerance", str(case.tolerance)]
        used = {node.op_type for path in package.glob("segments/*.onnx") for node in onnx.load(path).graph.node}
        if case.fused and case.fused not in used:
            raise _SkippedError("--fuse does not use it here")
        if case.inputs:
            np.savez(folder / "inputs.npz", allow_pickle=False, **case.inputs)
            flags += ["--inputs", str(folder / "inputs.npz")]
        _run(1, "specc", "verify", str(package), "--model", str(folder / "model.onnx"), "--backend", "ascend", *flags)

    def overflow(self, folder: Path) -> None:
        text = "(float16[16] x, float16[16] d) => (float16[16] y) { y = Div(x, d) }"
        package, inputs, outputs = self._export(Case("", text), folder), folder / "x.npz", folder / "y.npz"
        x, divisors = np.array([[6e4, -6e4, 0, 1] * 4, [0.5, 0.5, 0, 0.5] * 4], np.float16)
        np.savez(inputs, x=x, d=divisors)
        _run(1, "specc", "run", str(package), "--backend", "ascend", "--inputs", str(inputs), "-o", str(outputs))
        expected = np.array([np.inf, -np.inf, np.nan, 2], np.float16)
        expected = np.nan_to_num(expected) if family_of(self.soc).saturates else expected
        with np.load(outputs) as results:
            if not np.array_equal(found := results["y"][:4], expected, equal_nan=True):
                raise SpeccError(f"the quotients are {found.tolist()}, not {expected.tolist()}")

    def count_memory(self, weights: str, folder: Path) -> None:
        weight, rows = normal(_SHARED_WIDTH, _SHARED_WIDTH), [16 * n for n in range(1, _SHARED_VARIANTS + 1)]
        text = f"(float[n,{_SHARED_WIDTH}] x) => (float[n,{_SHARED_WIDTH}] y) {{ y = MatMul(x, w) }}"
        package = self._export(Case("", text, {"w": weight}, {"dim": {"n": rows}, "weights": weights}), folder)
        if (loaded := _measured(1, package)["loaded"]) >= 2 * weight.nbytes:
            raise SpeccError(f"{len(rows)} variants of a weight of {weight.nbytes} bytes took {loaded}")

    def time(self, folder: Path) -> None:
        target, atc = target_for(self.soc, self._devices), find_atc()
        assert atc is not None
        write_timing_package(folder, replace(target, flags=common_flags(target, None, ())), atc, _SECONDS)
        self.figures = _measured(self._devices, folder, "--time")

    def _export(self, case: Case, folder: Path) -> Path:
        if case.ranks > self._devices:
            raise _SkippedError("it needs two NPUs, HCCL and MPI")
        if case.options.get("precision") == "origin" and family_of(self.soc).precision != "origin":
            raise _SkippedError("this chip computes it only in float16")
        onnx.save(case.model(), folder / "model.onnx")
        (folder / "aipp.cfg").write_text(case.aipp)
        options = {"fuse": bool(case.fused), "aipp": folder / "aipp.cfg" if case.aipp else None, **case.options}
        return self._build(folder / "model.onnx", case.ranks, self.soc, {"timeout": _SECONDS, **options})


def _measured(ranks: int, package: Path, *flags: str) -> dict[str, float]:
    """The libraries may write lines of their own."""
    lines = _run(ranks, "specc.ascend.probe.timing", str(package), *flags).splitlines()
    return dict(json.loads(next(line for line in reversed(lines) if line.startswith('{"memory"'))))


def _run(ranks: int, module: str, *arguments: str) -> str:
    command = [*([mpiexec(), "-n", str(ranks)] if ranks > 1 else []), sys.executable, "-P", "-m", module, *arguments]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OutsideError(f"it did not end in {_SECONDS} s") from None
    if done.returncode:
        raise OutsideError(done.stderr.strip()[-600:] or f"it ended with status {done.returncode}")
    return done.stdout


def _hardware(soc: str, figures: dict[str, float]) -> Hardware:
    known = hardware_named(None, soc)
    measured: dict[str, Any] = {}
    if figures:
        measured |= {"memory": figures["memory"], "segment_seconds": figures["launch"]}
    if "large" in figures:
        measured["inside_host"] = link_of(figures["small"], figures["large"], 2)
    source = (
        f"specc doctor --probe measured {', '.join(measured) or 'nothing'}; the rest is {known.name}'s built-in profile"
    )
    return replace(known, name=soc, source=source, **measured)
