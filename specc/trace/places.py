"""Pointing at the user's code: the line that is being traced, and a function's name."""

import sys
from pathlib import Path
from types import FrameType

from specc.errors import SpeccError

_LIBRARIES = ("specc", "numpy", "scipy", "contextlib")


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def place() -> str:
    """Models store this, so a file outside the working directory goes by its name alone."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    path, folder = Path(frame.f_code.co_filename), Path.cwd()
    return f"{path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name}:{frame.f_lineno}"


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def error_here(message: str, *details: str) -> SpeccError:
    return SpeccError(message, *details, place=place())
