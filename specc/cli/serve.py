"""Answer HTTP requests, by OpenAI's API and KServe's."""

import argparse
import importlib.util
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from specc.cli.options import add_tokenizer, length, positive
from specc.cli.ranks import add_backend, add_decoder_tuning, compile_first, on_ranks, with_flag
from specc.errors import OutsideError, ReportedError, UsageError
from specc.serve.settings import ServeSettings
from specc.signals import ENDING, handling, heeded

_KEY_VARIABLE = "SPECC_API_KEY"
_LIBRARIES = ("llguidance", "prometheus_client", "pydantic", "python_multipart", "starlette", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend(parser, takes_model=True)
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="H", help="any other than the loopback needs a key (127.0.0.1)"
    )
    parser.add_argument("--port", type=_port, default=8000, metavar="N", help="0 takes a free one (8000)")
    parser.add_argument(
        "--name", metavar="NAME", help="what requests call the model (default: the repository, folder or file)"
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"the bearer token to ask for (default: ${_KEY_VARIABLE})")
    parser.add_argument("--no-auth", action="store_true", help="let in whoever can reach the host")
    parser.add_argument("--max-batch", type=positive, default=16, metavar="N", help="texts or rows at once (16)")
    parser.add_argument("--max-queue", type=length, default=256, metavar="N", help="further open requests (256)")
    parser.add_argument("--max-body", default="32MiB", metavar="SIZE", help="of tensors or a recording (32MiB)")
    parser.add_argument(
        "--pooling", choices=("mean", "cls", "last"), help="for embeddings (default: what the model's files say)"
    )
    add_tokenizer(parser, "the bundle's")
    add_decoder_tuning(parser)
    # The front and the engine are both this command. Whichever starts the other gives it its end of their link.
    parser.add_argument("--as-engine", metavar="SOCKET", help=argparse.SUPPRESS)
    parser.add_argument("--as-front", type=int, metavar="DESCRIPTOR", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    """The command's own process is the front, unless mpiexec has started it as a rank."""
    from specc.runtime.backends.launch import is_launched

    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise OutsideError(f"the server needs {missing[0]}", f"install it all: pip install {' '.join(_LIBRARIES)}")
    args.name = args.name or _name_of(args.bundle)
    if args.as_front is None and (args.as_engine or (args.backend != "local" and is_launched())):
        compile_first(args)
        return on_ranks(args, partial(_work, args))
    from specc.serve.server import open_port, serve_for_engine, serve_with_engine

    with open_port(args.host, args.port, may_be_public=bool(_settings(args).api_key or args.no_auth)) as port:
        compile_first(args)
        if args.as_front is not None:
            return serve_for_engine(_settings(args), port, socket.socket(fileno=args.as_front))
        return serve_with_engine(_settings(args), port, partial(_command, args, "--as-engine"))


def _work(args: argparse.Namespace, has_link: bool) -> None:
    from specc.api.backends import open_backend
    from specc.serve.engine.worker import Worker

    fuses, linking = not args.no_optimize, _connected if args.as_engine else _started_front
    with (
        open_backend(args.backend, args.provider, args.threads, fuses, args.emulate_float16) as backend,
        linking(args) if has_link else nullcontext() as link,
    ):
        worker = Worker(_settings(args), backend, fuses, link)
        # mpiexec passes a signal to all ranks, and the front decides when they end.
        with nullcontext() if args.as_engine or has_link else handling(heeded(ENDING), signal.SIG_IGN):
            worker.run()


@contextmanager
def _connected(args: argparse.Namespace) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(args.as_engine)
        yield link


@contextmanager
def _started_front(args: argparse.Namespace) -> Iterator[socket.socket]:
    """Starts the front, and passes signals on to it. In a session of its own, it outlives a job that is killed."""
    link, other = socket.socketpair()
    with other:
        command = _command(args, "--as-front", other.fileno())
        front = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[other.fileno()], start_new_session=True)
    with front, link, handling(heeded(ENDING), lambda *_: front.terminate()):
        yield link
    if front.returncode:
        raise ReportedError(front.returncode) if front.returncode > 0 else OutsideError("the front was killed")


def _command(args: argparse.Namespace, flag: str, value: object) -> list[str]:
    from specc.runtime.backends.launch import SPECC

    return [*SPECC, *with_flag(args.command_line, flag, value)]


def _settings(args: argparse.Namespace) -> ServeSettings:
    from specc.spec.text.units import parse_bytes

    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None:
        key = key.strip()  # as a file that holds it may end with a line break
        if not (key and key.isascii() and key.isprintable()):
            raise UsageError(f"the key, from --api-key or {_KEY_VARIABLE}, must be printable ASCII and not empty")
        if args.no_auth:
            raise UsageError(f"--no-auth contradicts the key from --api-key or {_KEY_VARIABLE}")
    limits = args.max_batch, args.max_queue, parse_bytes(args.max_body)
    return ServeSettings(args.bundle, args.name, key, *limits, args.tokenizer, args.pooling)


def _name_of(model: str) -> str:
    """Returns the name that tells a model without telling where it lies."""
    from specc.source.hub import HUB

    if model.startswith(HUB):
        return "/".join(model.removeprefix(HUB).split("/")[:2]).partition("@")[0]
    return Path(os.path.abspath(model)).name.removesuffix(".onnx")  # noqa: PTH100 - a link keeps its own name


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)
