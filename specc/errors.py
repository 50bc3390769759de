"""What specc raises. Each class stands for one exit status of the command."""

import difflib
import shlex
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

INTERRUPTED = 130  # the exit status after Ctrl-C


class SpeccError(Exception):
    """The model, spec, bundle or inputs are invalid.

    The first line gives the place and the fault; each of `details` adds a cause or a fix.
    """

    exit_status = 1

    def __init__(self, message: str, *details: str, place: str = "") -> None:
        super().__init__(message, *details)
        self.message, self.details, self.place = message, details, place

    def __str__(self) -> str:
        lines = [f"{self.place}: {self.message}" if self.place else self.message, *self.details]
        return "\n  ".join(map(printable, lines))

    @property
    def faults(self) -> tuple["SpeccError", ...]:
        """The independent errors that this one reports."""
        return (self,)


class UsageError(SpeccError):
    """The flags or arguments contradict each other."""

    exit_status = 2


class OutsideError(SpeccError):
    """Something outside specc is missing or failed."""

    exit_status = 3


class UnprovedError(SpeccError):
    """Verification found no fault, but could not prove some output. `verification` has what it measured."""

    exit_status = 4
    verification: Any


class InternalError(SpeccError):
    """specc itself is at fault."""

    exit_status = 70  # EX_SOFTWARE


class SeveralError(SpeccError):
    """Independent errors, reported together. The first decides the exit status."""

    def __init__(self, faults: Iterable[SpeccError]) -> None:
        self._faults = tuple(faults)
        self.exit_status = self._faults[0].exit_status
        super().__init__(str(self))

    def __str__(self) -> str:
        return "\n".join(map(str, self._faults))

    @property
    def faults(self) -> tuple[SpeccError, ...]:
        return self._faults


class ReportedError(SpeccError):
    """Another process has printed the error."""

    def __init__(self, exit_status: int) -> None:
        super().__init__("")
        self.exit_status = exit_status

    @property
    def faults(self) -> tuple[SpeccError, ...]:
        return ()


class SpeccWarning(UserWarning):
    """The result is right, but may not be what the user hoped for."""


_warned: ContextVar[set[object] | None] = ContextVar("warned", default=None)


@contextmanager
def warning_once() -> Iterator[None]:
    """Marks one command or public call, in which `warn` gives each message once. The outermost mark counts."""
    token = _warned.set(set() if _warned.get() is None else _warned.get())
    try:
        yield
    finally:
        _warned.reset(token)


def warn(message: str) -> None:
    """Gives a `SpeccWarning`, unless this command or call has given the same one."""
    if (warned := _warned.get()) is not None:
        key = message, *warnings.filters  # under other filters, as in a search, it may have been ignored
        if key in warned:
            return
        warned.add(key)
    warnings.warn(printable(message), SpeccWarning, stacklevel=2)


class Faults:
    """Collects errors, so that one run reports all that do not depend on each other."""

    def __init__(self) -> None:
        self._found: dict[str, SpeccError] = {}

    def add(self, error: SpeccError) -> None:
        self._found.update((str(fault), fault) for fault in error.faults)

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except SpeccError as error:
            self.add(error)

    @property
    def count(self) -> int:
        return len(self._found)

    @property
    def error(self) -> SpeccError:
        """All that were found, as one. There must be some."""
        found = list(self._found.values())
        return found[0] if len(found) == 1 else SeveralError(found)

    def raise_any(self) -> None:
        if self._found:
            raise self.error


class working_on:  # noqa: N801 - read as `with working_on(node):`, which must be cheap
    """A context that adds to any internal error what specc was working on."""

    def __init__(self, subject: object) -> None:
        self.subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, SpeccError) and not hasattr(error, "__notes__"):
            error.add_note(f"it was working on {self.subject!r}")


def internal_error(error: Exception) -> InternalError:
    """For an exception that no check raised on purpose."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "specc" in Path(frame.filename).parts]
    where = [
        f"in {Path(frame.filename).parent.name}/{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-1:]
    ]
    return InternalError(
        f"internal error: {type(error).__name__}: {str(error)[:300]}",
        *getattr(error, "__notes__", ()),
        *where,
        "this is a fault in specc, and not in your files; any earlier output is as it was",
        "please report it to specc's maintainers, with these lines, your command, `specc --version` and the model",
    )


def printable(text: str) -> str:
    """With escapes for whatever is invisible or could steer a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def flag_text(flag: str, value: object) -> str:
    """Returns a flag with its value for a hint, quoted so that it can be pasted into a shell."""
    joint = "=" if str(value).startswith("-") else " "  # argparse would take such a value for the next flag
    return f"{flag}{joint}{shlex.quote(str(value))}"


def some(things: Sequence[object]) -> str:
    """The first, and how many more there are."""
    return repr(things[0]) + (f" and {len(things) - 1} more" if things[1:] else "")


def nearest(name: str, candidates: Iterable[str]) -> str:
    """A detail line that offers the names most like `name`."""
    names = difflib.get_close_matches(name, sorted(set(candidates)), n=3, cutoff=0)
    return "nearest: " + ", ".join(f'"{found}"' for found in names) if names else "there are none"


class UnsupportedError(Exception):
    """A rule or a pass does not apply to a node. The compiler catches it, and falls back or raises a `SpeccError`.

    `reason` is the rest of a sentence that starts with the node.
    """

    def __init__(self, reason: str = "has a form that specc does not handle", *advice: str) -> None:
        super().__init__(reason, *advice)
        self.reason = reason


class UndecidableError(UnsupportedError):
    """The answer depends on a length or a value that is known only when the model runs."""

    def __init__(self) -> None:
        super().__init__("depends on a shape or a parameter that is known only at run time")
