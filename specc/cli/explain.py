"""Show what was decided for a bundle, why, and what it costs."""

import argparse

import specc
from specc.cli.options import add_hardware, add_json, add_lengths, length_options, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a bundle's folder, or an Ascend package's")
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--node", metavar="NAME", help="one node, with the other ways to split it and their costs")
    subject.add_argument("--tensor", metavar="NAME", help="trace where a tensor's layout came from")
    subject.add_argument("--diff", metavar="OTHER", help="compare with another bundle")
    parser.add_argument("--html", metavar="FILE", help="also write the whole plan as one offline page")
    parser.add_argument("--model", metavar="MODEL", help="the source model, to price other plans and offer the better")
    add_lengths(parser, "the length to cost a symbolic dimension at")
    add_hardware(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    options = {flag: getattr(args, flag) for flag in ("node", "tensor", "diff", "html", "model", "hardware")}
    explanation = specc.explain(args.bundle, **length_options(args), **options)
    print_result(args, explanation.as_dict, explanation.__str__)
