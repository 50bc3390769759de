"""Running ATC on a package's segments."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specc.ascend.atc.cann import Atc, atc_environment
from specc.ascend.atc.diagnose import diagnose
from specc.ascend.chips.target import KERNELS
from specc.ascend.package.built import find_model, keep_built, log_file, unbuilt
from specc.ascend.package.read import LOGS, MODELS, atc_segments
from specc.ascend.package.script import OUTPUT, WORK, atc_flags
from specc.errors import OutsideError
from specc.progress import progress
from specc.schemas.package_pb2 import Package

_POLL_SECONDS = 0.02
_MOST_FAILURES = 3  # more are likely to share a cause, and each can take minutes


@dataclass(frozen=True)
class _Job:
    segment: Package.Segment
    process: "subprocess.Popen[bytes]"
    work: Path
    log: Path
    deadline: float

    def is_over(self) -> bool:
        return self.process.poll() is not None or time.monotonic() > self.deadline


@dataclass(frozen=True)
class AtcBuild:
    """Compiles the segments in `folder` into `cache`, which outlives a failed or interrupted export."""

    atc: Atc
    package: Package
    sources: Mapping[str, Mapping[str, str]]
    folder: Path
    cache: Path
    jobs: int
    timeout: float

    def build(self) -> int:
        """Returns how many models ATC made now."""
        queue = unbuilt(self.package, self.cache)
        count, running, failures = len(queue), list[_Job](), list[OutsideError]()
        for name in (MODELS, LOGS):
            (self.cache / name).mkdir(parents=True, exist_ok=True)
        (self.folder / WORK / KERNELS).mkdir(parents=True)
        try:
            with progress("Running ATC", count) as advance:
                while running or (queue and len(failures) < _MOST_FAILURES):
                    while queue and len(running) < self.jobs and len(failures) < _MOST_FAILURES:
                        running.append(self._start(queue.pop(0)))
                    time.sleep(_POLL_SECONDS)
                    for job in list(filter(_Job.is_over, running)):
                        failures += self._finish(job)
                        running.remove(job)
                        advance(1)
        finally:
            for job in running:
                _end(job.process)
            shutil.rmtree(self.folder / WORK, ignore_errors=True)
        if failures:
            raise self._summary(failures)
        return count

    def _start(self, segment: Package.Segment) -> _Job:
        work, log = self.folder / WORK / segment.name, self.cache / log_file(segment)
        work.mkdir(parents=True)
        log.unlink(missing_ok=True)  # it may be a link to an earlier package's
        with log.open("wb") as file:
            try:
                process = subprocess.Popen(
                    self.atc.command(atc_flags(self.package, segment)),
                    cwd=work,
                    env=atc_environment(self.jobs),
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    process_group=0,
                )
            except OSError as error:
                raise OutsideError(f"cannot start atc: {error.strerror}", place=str(self.atc.path)) from None
        return _Job(segment, process, work, log, time.monotonic() + self.timeout)

    def _finish(self, job: _Job) -> list[OutsideError]:
        status = job.process.poll()
        _end(job.process)
        if status == 0 and (model := find_model(job.work, OUTPUT)):
            keep_built(model, job.segment, self.cache)
            shutil.rmtree(job.work)
            return []
        sources = self.sources[job.segment.name]
        if status is None:
            outcome, *details = f"was stopped after {self.timeout:g} s", "give it longer with --timeout"
        else:
            outcome, *details = diagnose(status, job.log.read_text(errors="replace"), sources)
        nodes = list(sources.values())
        span = " to ".join(dict.fromkeys(nodes[:1] + nodes[-1:]))
        return [OutsideError(f"atc {outcome}, in the segment from {span}", *details, f"the log is {job.log}")]

    def _summary(self, failures: list[OutsideError]) -> OutsideError:
        total = len(atc_segments(self.package))
        done = total - len(unbuilt(self.package, self.cache))
        return OutsideError(
            f"{done} of {total} models are built, so no package was written",
            *(line for failure in failures for line in str(failure).splitlines()),
            f"they are kept in {self.cache.parent}, and the same command resumes; --no-build writes the segments alone",
        )


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Ends ATC and the compilers that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
