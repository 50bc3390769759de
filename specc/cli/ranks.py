"""What the commands that run a bundle share: their flags, and being one process for each rank."""

import argparse
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from specc.cli.options import add_lengths, positive
from specc.errors import INTERRUPTED, InternalError, OutsideError, SpeccError


class _ReportedError(SpeccError):
    """Another process has printed the error."""

    def __init__(self, exit_status: int) -> None:
        super().__init__("")
        self.exit_status = exit_status

    @property
    def faults(self) -> tuple[SpeccError, ...]:
        return ()


class _StoppedError(KeyboardInterrupt):
    """All ranks have left their work at the same point."""


def add_backend(parser: argparse.ArgumentParser, default: str | None = "local") -> None:
    parser.add_argument("bundle", metavar="DIR", help="a bundle or an Ascend package")
    parser.add_argument(
        "--backend",
        choices=("local", "mpi", "ascend"),
        default=default,
        help="local runs all ranks in this process, the others one process a rank",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", metavar="X.npz", help="one array for each input (default: made from the model)")
    add_lengths(parser, "a length for the inputs that are made")


def add_emulation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--emulate-float16", action="store_true", help="round and overflow a package's tensors as a chip does"
    )


def add_provider(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--provider", metavar="NAME", help="onnxruntime's execution provider, such as cuda")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="for each rank (default: the cores, shared out)")


def add_tuning(parser: argparse.ArgumentParser) -> None:
    add_provider(parser)
    add_threads(parser)
    add_microbatches(parser)


def add_microbatches(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--microbatches", type=positive, default=1, metavar="M", help="run the batch in M parts")


def on_ranks(
    args: argparse.Namespace,
    work: Callable[[bool], None],
    count: Callable[[], int] | None = None,
    can_stop: bool = False,
) -> None:
    """Calls `work` in each rank's process, starting them if mpiexec has not. It is told whether it is to report.

    `count` gives the number of ranks where there is no bundle to ask. Work that `can_stop` uses `interruption`.
    """
    from specc.api.backends import open_programs
    from specc.runtime.backends.launch import is_launched, launch
    from specc.runtime.backends.mpi import MpiJob

    count = count or (lambda: len(open_programs(args.bundle)[0].manifest.ranks))
    ranks = 1 if args.backend == "local" or is_launched() else count()
    if args.backend == "local" or (ranks == 1 and not is_launched()):
        work(True)
    elif is_launched():
        job = MpiJob()
        try:
            work(job.rank == 0)
        except SpeccError as error:  # raised in all processes: any other ends the job by itself
            raise error if job.rank == 0 else _ReportedError(error.exit_status) from None
        except _StoppedError:
            raise _ReportedError(INTERRUPTED) from None
    elif (status := launch(ranks, args.command_line, can_stop)) in (1, 2, 3, InternalError.exit_status):
        raise _ReportedError(status)
    elif status:
        raise OutsideError(f"a rank was killed or crashed: mpiexec ended with status {status}")


@contextmanager
def interruption(args: argparse.Namespace) -> Iterator[Callable[[], bool]]:
    """Yields whether Ctrl-C has come. It acts at the block's end, so that ranks leave together and no text is cut.

    In a process by itself, a second one acts at once.
    """
    from specc.runtime.backends.launch import STOP, is_launched

    caught: list[int] = []
    is_alone = args.backend == "local" or not is_launched()

    def catch(number: int, _: object) -> None:
        if caught and is_alone:
            raise KeyboardInterrupt
        caught.append(number)

    handlers = {number: signal.signal(number, catch) for number in [signal.SIGINT, *[STOP] * (not is_alone)]}
    try:
        yield lambda: bool(caught)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if caught and not is_alone else handler)
    if caught:
        raise _StoppedError
