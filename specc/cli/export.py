"""Build the Ascend package of a model or a bundle."""

import argparse
import dataclasses
import shlex
from typing import TYPE_CHECKING

from specc.cli.options import (
    add_dtype,
    add_dump_passes,
    add_input_shape,
    add_json,
    add_model_plan,
    add_tokenizer,
    assignment,
    length,
    plan_options,
    positive,
    print_result,
)

if TYPE_CHECKING:
    from specc.api.export import Exported

_OPTIONS = (
    *("max_variants", "max_length", "precision", "keep_dtype", "keep_dtype_from", "weights", "fuse", "aipp"),
    *("opset", "host_cpu", "atc_flags", "jobs", "timeout", "tokenizer"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="MODEL|DIR", help="a model, as `compile` takes one, or a bundle")
    add_dtype(parser)
    parser.add_argument("--soc", required=True, metavar="NAME", help="the chip, such as Ascend910B3")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the package's folder")
    parser.add_argument(
        "--dim",
        type=_sizes,
        action="append",
        metavar="NAME=SIZE[,SIZE...]|LOW~HIGH",
        help="bind a symbolic dimension, or take every size in a range; lists pair up, and give a variant each",
    )
    add_input_shape(parser, takes_ranges=True)
    parser.add_argument(
        "--max-variants", type=positive, metavar="N", help="for ranges; more take longer to build and waste less (16)"
    )
    parser.add_argument(
        "--max-length", type=positive, metavar="N", help="for a decoder, the most tokens of a prompt and its answer"
    )
    parser.add_argument(
        "--precision",
        metavar="MODE",
        help="ATC's precision_mode_v2 (origin from the 910B1 on; fp16 before, or with --aipp)",
    )
    parser.add_argument(
        "--keep-dtype", action="append", default=[], metavar="GLOB", help="keep these nodes out of float16"
    )
    parser.add_argument("--keep-dtype-from", metavar="X.npz", help="and those that near its limit on these inputs")
    parser.add_argument("--weights", choices=["inputs", "constants"], help="how the models get their weights")
    parser.add_argument("--fuse", action="store_true", help="use those of Huawei's fused operators that ATC accepts")
    parser.add_argument("--aipp", metavar="FILE", help="AIPP's settings, for taking 8-bit images")
    parser.add_argument("--memory", metavar="SIZE", help="what each NPU has, such as 32GiB")
    parser.add_argument("--opset", type=positive, metavar="N", help="the segments' opset, 11 to 18 (17)")
    parser.add_argument("--host-cpu", metavar="CPU", help="build for NPUs in an aarch64 or an x86_64 host")
    parser.add_argument(
        "--atc-flag",
        dest="atc_flags",
        action="append",
        default=[],
        type=_flag,
        metavar="NAME=VALUE",
        help="a further flag for ATC",
    )
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help="ATC processes at once (1)")
    parser.add_argument("--timeout", type=float, default=3600, metavar="SECONDS", help="the limit for each (3600)")
    parser.add_argument("--no-build", action="store_true", help="write the segments and build.sh, and do not run ATC")
    add_dump_passes(parser)
    add_tokenizer(parser, "the one beside the model")
    add_model_plan(parser, "For a model. With none of these and no annotations, it runs on one device.")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from specc.api.export import export

    options = {name: getattr(args, name) for name in _OPTIONS}
    exported = export(args.bundle, args.output, build=not args.no_build, **plan_options(args), **options)
    print_result(args, lambda: dataclasses.asdict(exported) | {"path": str(exported.path)}, lambda: _summary(exported))


def _flag(text: str) -> str:
    return f"--{text.removeprefix('--')}"


def _sizes(text: str) -> tuple[str, list[int] | str]:
    name, sizes = assignment(text)
    if "~" in sizes and "," not in sizes:
        return name, sizes
    if not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"expected a size, a list such as 1,8 or a range such as 1~512, not {sizes!r}")
    return name, [length(size.strip()) for size in sizes.split(",")]


def _summary(exported: "Exported") -> str:
    from specc.report.package import sizes_text
    from specc.report.text import bytes_text

    lines = [f"{exported.path}: {exported.ranks} x {exported.soc}, precision {exported.precision}"]
    sizes = (sizes_text(*pair) for pair in zip(exported.variants, exported.buckets, strict=True))
    lines += [f"variant {text}" for text in sizes if text]
    if any(exported.buckets):
        lines.append(f"worst waste: {exported.waste:.0%} of a call's inputs are padding; --max-variants changes that")
    on_host = f"; segments on the host: {exported.on_host}" if exported.on_host else ""
    lines += [
        f"builds: {exported.segments}; .om models: {exported.models}, {exported.built} of them built now{on_host}",
        f"launches a call: {exported.launches}; collectives a call: {exported.collectives}",
        f"memory of the fullest NPU: {bytes_text(exported.memory)}, of which weights {bytes_text(exported.weights)}",
    ]
    if exported.models < exported.segments:
        lines.append(f"to build them, on a machine with CANN: sh {shlex.quote(str(exported.path / 'build.sh'))}")
    return "\n".join(lines)
