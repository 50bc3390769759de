"""Show a model's inputs, outputs and weights, and the names that a spec can match."""

import argparse

import specc
from specc.cli.options import add_bindings, add_json, add_model, by_name, length_options, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_bindings(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from specc.report.inspect import inspection_text

    data = specc.inspect(args.model, dtype=args.dtype, fix=by_name(args.fix), **length_options(args))
    print_result(args, lambda: data, lambda: inspection_text(data))
