"""Signals that ask a command to end. Each unwinds it as Ctrl-C does, so that it cleans up."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from specc.errors import INTERRUPTED

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupt(KeyboardInterrupt):
    """The command is to end at once, with this status."""

    def __init__(self, exit_status: int) -> None:
        super().__init__()
        self.exit_status = exit_status


def interrupt(number: int, _: object = None) -> None:
    """Handles a signal by raising `Interrupt` with the status that a shell gives to a process killed by it."""
    raise Interrupt(128 + number)


def status_after(error: KeyboardInterrupt) -> int:
    return error.exit_status if isinstance(error, Interrupt) else INTERRUPTED


def heeded(numbers: Iterable[int]) -> list[int]:
    """Leaves out the signals that this process was told to ignore, as by `nohup`."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    """Gives the signals to `handler` during the block."""
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, restored in earlier.items():
            signal.signal(number, restored)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back the ending signals that Python handles until the block is over. Only the main thread gets any."""
    is_main = threading.current_thread() is threading.main_thread()
    handled = [number for number in ENDING if is_main and callable(signal.getsignal(number))]
    held: list[int] = []
    try:
        with handling(handled, lambda number, _: held.append(number)):
            yield
    finally:
        for number in held:
            signal.raise_signal(number)
