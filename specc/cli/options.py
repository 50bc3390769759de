"""Flags that several commands share."""

import argparse
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from specc.errors import UsageError, printable

_PLAN_FLAGS = ("dtype", "spec", "tp", "dp", "pp", "devices", "soc", "hardware", "reduce_in")
_TP_FLAGS = ("sequence_parallel", "expert_parallel")
_SEARCH_FLAGS = ("auto", "memory", "objective", "time_limit")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def length(text: str) -> int:
    if "~" in text:
        raise argparse.ArgumentTypeError(f"only `specc export` takes a range such as {text!r}, and not in a list")
    return 0 if text == "0" else positive(text)


def assignment(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


def by_name(assignments: Iterable[tuple[str, Any]] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in assignments or ():
        if values.setdefault(name, value) != value:
            raise UsageError(f'"{name}" is given twice, as {values[name]} and as {value}', "give each name once")
    return values


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=".onnx, ONNX text, JSON, textproto, a folder, or hf://owner/repo[/path]"
    )
    add_dtype(parser)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        metavar="NAME",
        help="which of a folder's or repository's files, such as fp16, q8 or q4 (default: fp32)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def print_result(args: argparse.Namespace, data: Callable[[], Any], text: Callable[[], str]) -> None:
    print(json.dumps(data(), indent=2) if args.json else "\n".join(map(printable, text().split("\n"))))


def add_lengths(flags: argparse._ActionsContainer, purpose: str) -> None:
    flags.add_argument("--dim", type=_bound_dim, action="append", metavar="NAME=SIZE", help=purpose)
    add_input_shape(flags)


def add_input_shape(flags: argparse._ActionsContainer, takes_ranges: bool = False) -> None:
    flags.add_argument(
        "--input-shape",
        type=partial(_shapes, takes_ranges),
        action="extend",
        metavar="NAME:1,3,48,32~640" if takes_ranges else "NAME:1,3,48,320",
        help="the same for a whole input; -1 leaves a dimension open",
    )


def length_options(args: argparse.Namespace) -> dict[str, Any]:
    """`--dim` and `--input-shape`, as the Python API's keywords."""
    return {"dim": by_name(args.dim), "input_shape": by_name(args.input_shape)}


def add_bindings(flags: argparse._ActionsContainer) -> None:
    add_lengths(flags, "bind a symbolic dimension")
    _add_fix(flags)


def _add_fix(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--fix", type=assignment, action="append", metavar="NAME=VALUE", help="make an input constant")


def add_plan(parser: argparse.ArgumentParser) -> None:
    plan = add_model_plan(parser, "Flags override the spec file, which overrides the model's annotations.")
    add_lengths(plan, "bind a symbolic dimension")
    add_target(plan)
    add_dump_passes(plan)


def add_target(plan: argparse._ActionsContainer) -> None:
    plan.add_argument("--soc", metavar="NAME", help="use only this Ascend chip's collectives")
    plan.add_argument("--memory", metavar="SIZE", help="with --auto, what each device has, such as 32GiB")


def add_model_plan(parser: argparse.ArgumentParser, description: str) -> argparse._ArgumentGroup:
    """Adds the plan's flags but those that `export` has in a form of its own."""
    plan = parser.add_argument_group("plan", description)
    plan.add_argument("--spec", metavar="FILE", help="annotations: YAML, JSON or a MindSpore strategy file")
    plan.add_argument("--tp", type=positive, metavar="N", help="split layers over N ranks")
    plan.add_argument("--dp", type=positive, metavar="N", help="split the batch over N ranks")
    plan.add_argument("--pp", type=positive, metavar="N", help="make N pipeline stages")
    plan.add_argument("--sequence-parallel", action="store_true", help="with --tp, split norms and residuals too")
    plan.add_argument("--expert-parallel", action="store_true", help="with --tp, give each rank whole experts")
    plan.add_argument("--devices", type=positive, metavar="N", help="the number of devices")
    _add_fix(plan)
    plan.add_argument(
        "--reduce-in",
        choices=("float32", "float16"),
        help="the type of 16-bit products' partial sums",
    )
    add_hardware(plan)
    plan.add_argument("--auto", action="store_true", help="search for the best mesh, stages and layouts")
    plan.add_argument("--objective", choices=("latency", "throughput"), help="for --auto (default: latency)")
    plan.add_argument("--time-limit", type=float, metavar="SECONDS", help="for --auto (default: 60)")
    return plan


def add_dump_passes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--dump-passes", metavar="DIR", help="write the graph after each pass, as text")


def add_hardware(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--hardware", metavar="NAME|FILE", help="predict costs for this chip, or a profile from `specc calibrate`"
    )


def add_tokenizer(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--tokenizer", metavar="PATH", help=f"a tokenizer.json, its folder or hf://owner/repo (default: {default})"
    )


def add_emit_spec(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--emit-spec", metavar="FILE", help="write the annotations, with those chosen for you, as a spec"
    )


def plan_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_plan`, as the Python API's keywords."""
    return bundle_options(args) | {"dump_passes": args.dump_passes}


def bundle_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of them that a bundle depends on."""
    plain = {flag: getattr(args, flag) for flag in _PLAN_FLAGS + _TP_FLAGS + _SEARCH_FLAGS}
    return plain | length_options(args) | {"fix": by_name(args.fix)}


def _bound_dim(text: str) -> tuple[str, int]:
    name, size = assignment(text)
    return name, length(size)


def _shapes(takes_ranges: bool, text: str) -> list[tuple[str, list[int | str]]]:
    """As ATC spells them: `x:1,3,48,320;mask:1,-1`. A name may have colons of its own."""

    def read(number: str) -> int | str:
        return -1 if number == "-1" else number if takes_ranges and "~" in number else length(number)

    shapes = []
    for name, colon, lengths in (part.strip().rpartition(":") for part in text.split(";") if part.strip()):
        if not name or not colon:
            raise argparse.ArgumentTypeError(f"expected NAME:1,3,48,320, not {text!r}")
        numbers = [number.strip() for number in lengths.split(",")] if lengths else []
        shapes.append((name, list(map(read, numbers))))
    return shapes
