"""Write the model with its annotations inside or without them, or write them in another tool's format."""

import argparse

import specc
from specc.cli.options import add_emit_spec, add_model, add_plan, plan_options
from specc.cli.train import TRAINING_FLAGS, add_training, training_of
from specc.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the file to write")
    parser.add_argument(
        "--to",
        choices=("specc", "ir11", "mindspore", "plain"),
        help="specc's metadata (the default), ONNX's own sharding fields, a MindSpore strategy file "
        "(the default for an OUT that ends in .ckpt or .json), or the model with no annotations",
    )
    parser.add_argument("--train", action="store_true", help="write a training step for the model instead")
    add_training(parser)
    add_plan(parser)
    add_emit_spec(parser)


def run(args: argparse.Namespace) -> None:
    if args.train:
        from specc.api.training import convert_step

        convert_step(args.model, args.output, args.to, args.emit_spec, *training_of(args))
        return
    if given := [flag for flag in TRAINING_FLAGS if getattr(args, flag) is not None]:
        raise UsageError(f"--{given[0].replace('_', '-')} is for a training step, but --train is not given")
    specc.convert(args.model, args.output, to=args.to, emit_spec=args.emit_spec, **plan_options(args))
