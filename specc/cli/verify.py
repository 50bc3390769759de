"""Run a bundle and its source model, and compare them."""

import argparse
import json
from dataclasses import asdict

from specc.cli.options import add_json, length_options, print_result
from specc.cli.ranks import add_backend, add_emulation, add_inputs, add_microbatches, on_ranks
from specc.errors import UnprovedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend(parser)
    parser.add_argument("--model", required=True, metavar="MODEL", help="the model that the bundle was compiled from")
    add_inputs(parser)
    parser.add_argument(
        "--tolerance", type=float, metavar="T", help="a share of the largest reference value (default: 1e-4 or 1e-2)"
    )
    add_emulation(parser)
    add_microbatches(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from specc.api.verify import verify
    from specc.verification.compare import DifferenceError

    def work(reports: bool) -> None:
        try:
            options = {flag: getattr(args, flag) for flag in ("backend", "emulate_float16", "microbatches")}
            result = verify(args.bundle, args.model, args.inputs, args.tolerance, **options, **length_options(args))
        except DifferenceError as error:
            if args.json and reports:
                first = error.first and asdict(error.first)
                print(json.dumps({"equal": False, "errors": list(map(str, error.faults)), "first": first}, indent=2))
            raise
        except UnprovedError as error:
            if args.json and reports:
                print(json.dumps(error.verification.as_dict(), indent=2))
            raise
        if reports:
            print_result(args, result.as_dict, result.__str__)

    on_ranks(args, work)
