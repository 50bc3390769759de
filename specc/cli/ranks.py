"""What the commands that run a bundle share: their flags, and being one process for each rank."""

import argparse
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from specc.cli.options import add_dtype, add_lengths, add_model_plan, add_target, bundle_options, positive
from specc.errors import InternalError, OutsideError, ReportedError, SpeccError, SpeccWarning, UsageError
from specc.signals import ENDING, handling, heeded, interrupt, status_after


def add_backend(parser: argparse.ArgumentParser, default: str | None = "local", takes_model: bool = False) -> None:
    """A command that `takes_model` must call `compile_first`."""
    if takes_model:
        parser.add_argument("bundle", metavar="MODEL|DIR", help="a bundle, an Ascend package, or a model to compile")
        parser.add_argument("--compiled", help=argparse.SUPPRESS)  # by the process that has started this one
        add_dtype(parser)
        plan = add_model_plan(parser, "For a model, which is compiled into a cache. With none, it runs on one device.")
        add_lengths(plan, "bind a symbolic dimension")
        add_target(plan)
    else:
        parser.add_argument("bundle", metavar="DIR", help="a bundle or an Ascend package")
    parser.add_argument(
        "--backend",
        choices=("local", "mpi", "ascend"),
        default=default,
        help="local runs all ranks in this process, the others one process a rank",
    )


def compile_first(args: argparse.Namespace) -> None:
    """Replaces a model by its bundle in the cache, also for the processes that this one starts."""
    if args.compiled is None:
        from specc.api.bundling import is_compiled
        from specc.api.cache import compiled

        plan = bundle_options(args)
        if args.backend == "ascend" and not is_compiled(args.bundle, plan):
            raise UsageError("the ascend backend runs a package", "`specc export` makes one of this model")
        args.compiled = str(compiled(args.bundle, plan))
        args.command_line = with_flag(args.command_line, "--compiled", args.compiled)
    args.bundle = args.compiled


def with_flag(command_line: Sequence[str], flag: str, value: object) -> list[str]:
    return [command_line[0], f"{flag}={value}", *command_line[1:]]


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


def add_decoder_tuning(parser: argparse.ArgumentParser) -> None:
    add_provider(parser)
    add_threads(parser)
    parser.add_argument(
        "--no-optimize", action="store_true", help="turn off fusion and onnxruntime's graph optimisation"
    )
    add_emulation(parser)


def add_tuning(parser: argparse.ArgumentParser) -> None:
    add_provider(parser)
    add_threads(parser)
    add_microbatches(parser)


def add_microbatches(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--microbatches", type=positive, default=1, metavar="M", help="run the batch in M parts")


def on_ranks(args: argparse.Namespace, work: Callable[[bool], None], count: Callable[[], int] | None = None) -> None:
    """Calls `work` in each rank's process, starting them if mpiexec has not. It is told whether it is to report.

    `count` gives the number of ranks where there is no bundle to ask.
    """
    from specc.api.backends import open_programs
    from specc.runtime.backends.launch import is_launched, launch
    from specc.runtime.backends.mpi import ERRORS

    if args.backend == "local":
        return work(True)
    if is_launched():
        return _as_rank(work)
    with warnings.catch_warnings(action="ignore", category=SpeccWarning):  # the work gives them again
        ranks = count() if count else len(open_programs(args.bundle)[0].manifest.ranks)
    if ranks == 1:
        return work(True)
    if not (status := launch(ranks, args.command_line)):
        return None
    if status in ERRORS:
        raise ReportedError(status)
    cause = signal.strsignal(status - 128) if status - 128 in signal.valid_signals() else f"status {status}"
    raise OutsideError(f"a rank was killed or crashed: {cause}")


def _as_rank(work: Callable[[bool], None]) -> None:
    """Does this process's share of a job. However it ends, the other ranks end with the same status."""
    from specc.runtime.backends.mpi_world import world

    with handling(heeded(ENDING), signal.SIG_DFL):  # no Python handler would run while MPI waits for the other ranks
        process = world()
    numbers = _ending_signals(is_rank=True)

    def ignore_signals() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)

    def interrupt_once(number: int, _: object) -> None:
        ignore_signals()  # a launcher repeats them, which would cut the cleaning up short
        interrupt(number)

    for number in numbers:
        signal.signal(number, interrupt_once)
    try:
        try:
            work(process.everyone.rank == 0)
        finally:
            ignore_signals()
    except SpeccError as error:  # it is raised in all processes: any other ends the job by itself
        if process.everyone.rank != 0:
            raise ReportedError(error.exit_status) from None
        process.exit_status = error.exit_status
        raise
    except KeyboardInterrupt as error:
        process.interruption, process.exit_status = error, status_after(error)
        raise ReportedError(process.exit_status) from None
    except BrokenPipeError:
        process.exit_status = 0
        raise
    except Exception as error:
        kind = OutsideError if isinstance(error, OSError | MemoryError) else InternalError
        process.exit_status = kind.exit_status
        raise


def _ending_signals(is_rank: bool) -> list[int]:
    from specc.runtime.backends.launch import STOP, is_watched

    return heeded(ENDING) + [STOP] * (is_rank and is_watched())


@contextmanager
def interruption(args: argparse.Namespace) -> Iterator[Callable[[], bool]]:
    """Yields whether Ctrl-C has come. It acts at the block's end, so that ranks leave together and no text is cut.

    In a process by itself, a second one acts at once.
    """
    from specc.runtime.backends.launch import is_launched

    caught: list[int] = []
    is_rank = args.backend != "local" and is_launched()

    def catch(number: int, _: object) -> None:
        if caught and not is_rank:
            interrupt(number)
        caught.append(number)

    with handling(_ending_signals(is_rank), catch):
        yield lambda: bool(caught)
    if caught:
        signal.raise_signal(caught[0])
