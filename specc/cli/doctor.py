"""Report what is installed of CANN, NPUs and MPI, and test on the NPUs what specc infers of them."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from specc.cli.options import add_json, print_result
from specc.errors import SpeccError, UsageError, printable

if TYPE_CHECKING:
    from specc.ascend.device.doctor import Component
    from specc.ascend.probe.run import Report

_REPORT = "specc-probe.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--probe", nargs="*", metavar="CASE", help="build and run these small cases, or all")
    parser.add_argument("-o", "--output", metavar="FILE", help=f"the probe's report (default: {_REPORT})")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from specc.ascend.device.doctor import examine

    if args.probe is not None:
        _probe(args)
    elif args.output:
        raise UsageError("-o is for the report of --probe")
    else:
        parts = examine()
        print_result(args, lambda: [part._asdict() for part in parts], lambda: "\n".join(_part_lines(parts)))


def _probe(args: argparse.Namespace) -> None:
    from specc.api.probe import probe
    from specc.ascend.probe.run import FAILS
    from specc.files import whole_file

    with whole_file(path := args.output or _REPORT) as file:  # first, so that a bad path costs no probe
        report = probe(args.probe)
        file.write_text(json.dumps(report.as_dict(), indent=2) + "\n", encoding="utf-8")
    print_result(args, report.as_dict, lambda: "\n".join(_report_lines(report, path)))
    if failed := [outcome.case for outcome in report.outcomes if outcome.verdict == FAILS]:
        raise SpeccError(f"these cases fail here: {', '.join(failed)}", f"please send {path} to specc's maintainers")


def _part_lines(parts: Sequence["Component"]) -> Iterator[str]:
    for part in parts:
        yield f"{part.name:<5} {'found' if part.found else f'missing, for {part.needed_for}'}: {part.detail}"


def _report_lines(report: "Report", path: str) -> Iterator[str]:
    from specc.measure.calibrate import MATRIX_BYTES
    from specc.report.text import bytes_text, seconds_text

    yield from _part_lines(report.parts)
    for case, claim, verdict, detail in report.outcomes:
        yield f"{verdict:<7} {case:<11} {claim}" + (f"\n{'':<20}{printable(detail)}" if detail else "")
    labels = {"launch": "a launch", "small": "an AllReduce of 4 B", "large": f"one of {bytes_text(MATRIX_BYTES)}"}
    if report.seconds:
        yield "; ".join(f"{labels[name]} takes {seconds_text(seconds)}" for name, seconds in report.seconds.items())
    yield f"the report is {path}, which --hardware also takes"
