"""`--version` and `--completion`. argparse's and shtab's own actions would slow every command with their imports."""

import argparse
from collections.abc import Iterator
from typing import Any

_PATHS = {"MODEL", "MODEL|DIR", "FILE", "NAME|FILE", "DIR", "OTHER", "OUT", "OUT.onnx", "X.npz", "Y.npz"}


def add_about(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_Version, nargs=0, help="print specc's version")
    parser.add_argument(
        "--completion", action=_Completion, choices=("bash", "zsh", "fish"), help="print a shell's completion script"
    )


def commands_of(parser: argparse.ArgumentParser) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from action.choices.items()


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("specc", version("specc"))
        parser.exit()


class _Completion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option_string: Any = None) -> None:
        import shtab

        for _, command in commands_of(parser):
            for action in command._actions:
                if action.metavar in _PATHS:
                    action.complete = shtab.FILE  # type: ignore[attr-defined]
        print(shtab.complete(parser, values))
        parser.exit()
