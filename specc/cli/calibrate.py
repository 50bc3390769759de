"""Measure this machine or MPI job, and write a profile for --hardware."""

import argparse
from typing import TYPE_CHECKING

from specc.cli.options import add_json, positive, print_result
from specc.cli.ranks import add_provider, add_threads, on_ranks

if TYPE_CHECKING:
    from specc.cost.hardware import Hardware


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the profile")
    parser.add_argument(
        "--devices", type=positive, default=2, metavar="N", help="ranks to start, unless mpiexec has (default: 2)"
    )
    add_provider(parser)
    add_threads(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from specc.api.backends import open_backend
    from specc.cost.profiles import profile_data, profile_text
    from specc.files import whole_file
    from specc.measure.calibrate import calibrate
    from specc.runtime.backends.launch import is_launched
    from specc.spec.validate import check_ranks

    check_ranks([args.devices], "--devices")
    args.backend = "mpi" if args.devices > 1 or is_launched() else "local"

    def work(reports: bool) -> None:
        with open_backend(args.backend, args.provider, args.threads) as backend:
            hardware = calibrate(backend)
            with backend.job.raise_on_all():
                if reports:
                    with whole_file(args.output) as file:
                        file.write_text(profile_text(hardware), encoding="utf-8")
        if reports:
            print_result(args, lambda: profile_data(hardware), lambda: _text(hardware, args.output))

    on_ranks(args, work, lambda: args.devices)


def _text(hardware: "Hardware", path: str) -> str:
    from specc.report.text import bytes_text, seconds_text

    links = (("inside host", hardware.inside_host), ("between", hardware.between_hosts))
    rows = [
        ("source", hardware.source),
        ("matrices", f"{hardware.matrix_flops / 1e9:.1f} GFLOP/s, {hardware.matrix_flops_16bit / 1e9:.1f} in 16 bits"),
        ("memory", f"{bytes_text(hardware.memory)} a rank, at {bytes_text(hardware.memory_bandwidth)}/s"),
        (
            "start",
            f"{seconds_text(hardware.kernel_seconds)} a kernel, {seconds_text(hardware.segment_seconds)} a segment",
        ),
        *((name, f"{bytes_text(link.bandwidth)}/s after {seconds_text(link.latency)}") for name, link in links),
        ("profile", path),
    ]
    return "\n".join(f"{label:<12} {text}" for label, text in rows)
