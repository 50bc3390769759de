"""The `specc` command: arguments in, calls to the public API out.

Each command is a module with `add_arguments(parser)` and `run(args)`; its docstring is its help. They import the
compiler inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from specc.cli.about import add_about
from specc.errors import OutsideError, SpeccError, SpeccWarning, internal_error, warning_once
from specc.signals import ENDING, handling, heeded, interrupt, status_after

_COMMANDS: list[str] = [
    "inspect",
    "convert",
    "check",
    "compile",
    "verify",
    "run",
    "generate",
    "serve",
    "explain",
    "export",
    "bench",
    "calibrate",
    "train",
    "doctor",
]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="specc", description="A sharding compiler for ONNX.", allow_abbrev=False)
    add_about(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"specc.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    is_ascii = sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1"
    if arguments is None and is_ascii:  # names in models and paths are UTF-8
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(arguments)
    args.command_line = list(sys.argv[1:] if arguments is None else arguments)  # to start ranks with
    args.owns_process = arguments is None
    try:
        with warnings.catch_warnings(), warning_once(), handling(heeded(ENDING), interrupt):
            warnings.simplefilter("always", SpeccWarning)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except SpeccError as error:
        return _report(error)
    except (OSError, MemoryError) as error:
        return _report(OutsideError(str(error) or "out of memory"))
    except KeyboardInterrupt as error:
        print("interrupted", file=sys.stderr)
        return status_after(error)
    except Exception as error:
        return _report(internal_error(error))
    return 0


def _report(error: SpeccError) -> int:
    for fault in error.faults:
        print(f"error: {fault}", file=sys.stderr)
    return error.exit_status
