"""Train a model's weights on an .npz file of samples."""

import argparse
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specc.cli.options import (
    add_json,
    add_model,
    add_plan,
    assignment,
    by_name,
    length,
    plan_options,
    positive,
    print_result,
)
from specc.cli.ranks import add_threads, on_ranks
from specc.errors import UsageError, printable

if TYPE_CHECKING:
    from specc.api.training import TrainingOptions
    from specc.train.losses import Loss
    from specc.train.optimizers import Optimizer

_SETTINGS = ("learning_rate", "momentum", "weight_decay")
_OPTIONS = (
    *("loss_of", "freeze", "train_only", "tie", "untie", "clip_norm", "accumulate", "recompute", "mixed_precision"),
    *("shard_optimizer", "shard_parameters"),
)
TRAINING_FLAGS = ("loss", "optimizer", *_SETTINGS, *_OPTIONS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--data", required=True, metavar="X.npz", help="the model's inputs and `labels`, a row a sample"
    )
    parser.add_argument("-o", "--output", required=True, metavar="OUT.onnx", help="the model with the trained weights")
    parser.add_argument("--steps", required=True, type=positive, metavar="N", help="in all, with a checkpoint's")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="rows for each step (default: all)")
    parser.add_argument("--checkpoint", metavar="FILE", help="resume from this file if it exists, and save to it")
    parser.add_argument("--save-every", type=positive, default=100, metavar="N", help="steps (default: 100)")
    parser.add_argument(
        "--warmup", type=length, default=0, metavar="N", help="steps over which the learning rate rises"
    )
    parser.add_argument("--decay", choices=("cosine", "linear"), help="how it then falls towards 0 at --steps")
    parser.add_argument(
        "--backend", choices=("local", "mpi", "ascend"), default="local", help="the last two run one process a rank"
    )
    add_threads(parser)
    add_training(parser)
    add_plan(parser)
    add_json(parser)


def add_training(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("training")
    flags.add_argument(
        "--loss",
        choices=("cross_entropy", "squared_error", "output"),
        help="the first by default; `output` where the model works out its own",
    )
    flags.add_argument("--loss-of", metavar="OUTPUT", help="the output that the loss is taken of (default: the first)")
    flags.add_argument("--optimizer", choices=("adamw", "momentum", "sgd"), help="the first by default")
    flags.add_argument("--learning-rate", type=float, metavar="X", help="(default: 0.001)")
    flags.add_argument("--momentum", type=float, metavar="X", help="for momentum (default: 0.9)")
    flags.add_argument("--weight-decay", type=float, metavar="X", help="for adamw (default: 0.01)")
    flags.add_argument("--freeze", action="append", metavar="PATTERN", help="weights that are not to be trained")
    flags.add_argument("--train-only", action="append", metavar="PATTERN", help="the only weights that are")
    flags.add_argument("--tie", action="append", type=assignment, metavar="WEIGHT=OTHER", help="make it that other")
    flags.add_argument("--untie", action="append", metavar="PATTERN", help="give each reader of these its own")
    flags.add_argument("--clip-norm", type=float, metavar="X", help="the most that the gradients' global norm may be")
    flags.add_argument(
        "--accumulate", type=positive, metavar="N", help="run each batch in N parts, for the same update"
    )
    flags.add_argument("--recompute", action="store_true", default=None, help="make activations again, to save memory")
    flags.add_argument("--mixed-precision", choices=("float16", "bfloat16"), help="the type of products")
    flags.add_argument("--shard-optimizer", action="store_true", default=None, help="split its state as the batch is")
    flags.add_argument(
        "--shard-parameters", action="store_true", default=None, help="the weights too, gathered for use"
    )


def training_of(args: argparse.Namespace) -> tuple["Loss", "Optimizer", "TrainingOptions"]:
    """The flags of `add_training` and `add_plan`, as the arguments of `training_step`."""
    from specc.train.optimizers import SGD, AdamW, Momentum

    name = args.optimizer or "adamw"
    kind: Any = {"adamw": AdamW, "momentum": Momentum, "sgd": SGD}[name]
    settings = {flag: value for flag in _SETTINGS if (value := getattr(args, flag)) is not None}
    if unknown := settings.keys() - vars(kind()).keys():
        raise UsageError(f"the optimizer {name} takes no --{min(unknown).replace('_', '-')}")
    options: Any = {flag: value for flag in _OPTIONS if (value := getattr(args, flag)) is not None}
    options["tie"] = by_name(args.tie)
    return args.loss or "cross_entropy", kind(**settings), plan_options(args) | options


def run(args: argparse.Namespace) -> None:
    from specc.api.trainer import Trainer
    from specc.api.training import count_ranks
    from specc.bundle.arrays import read_arrays
    from specc.train.optimizers import warm_up

    loss, optimizer, options = training_of(args)
    if args.warmup or args.decay:
        peak: Any = optimizer.learning_rate
        optimizer = dataclasses.replace(optimizer, learning_rate=warm_up(peak, args.warmup, args.steps, args.decay))
    _check_output(args)
    data = read_arrays(args.data, ())

    def work(is_reporting: bool) -> None:
        with Trainer(args.model, loss, optimizer, backend=args.backend, threads=args.threads, **options) as trainer:
            trainer._run().check_target(args.output, may_replace_model=True)
            shapes = trainer.shapes
            if is_reporting and not args.json:
                print("\n".join(_trained(shapes)), flush=True)
            losses = trainer.fit(
                data, args.steps, batch_size=args.batch_size, checkpoint=args.checkpoint, save_every=args.save_every
            )
            trainer.save_model(args.output)
        if is_reporting:
            result = {"model": args.output, "steps": trainer.steps, "losses": losses, "parameters": shapes}
            print_result(args, lambda: result, lambda: _text(losses, trainer.steps, args.output))

    on_ranks(args, work, lambda: count_ranks(args.model, loss, optimizer, options))


def _check_output(args: argparse.Namespace) -> None:
    """Refuses an output that would replace a file which training reads."""
    output = Path(args.output).resolve()
    if output.is_dir() or output in [Path(path).resolve() for path in (args.data, args.checkpoint, args.spec) if path]:
        raise UsageError("this is a folder, or a file that training reads", "choose another output", place=args.output)


def _trained(shapes: Mapping[str, Sequence[int]]) -> Iterator[str]:
    from specc.ir.names import fold_repeats
    from specc.report.text import counted

    yield f"{'training':<12} {counted(len(shapes), 'parameter')} of {sum(map(math.prod, shapes.values())):,} elements"
    for pattern, names in fold_repeats(shapes).items():
        yield printable(
            f"{'':<12} {pattern}" + (f" ({len(names)})" if len(names) > 1 else f" {list(shapes[names[0]])}")
        )


def _text(losses: Sequence[float], steps: int, output: str) -> str:
    """About ten of the losses, with the first and the last."""
    shown = sorted({*range(0, len(losses), max(len(losses) // 10, 1)), len(losses) - 1}) if losses else []
    rows = [(f"step {steps - len(losses) + index + 1}", f"loss {losses[index]:.6g}") for index in shown]
    rows = rows or [("steps", f"the checkpoint has {steps} already")]
    return "\n".join(f"{label:<12} {text}" for label, text in [*rows, ("model", output)])
