"""The life of the front: it listens, serves for as long as its engine runs, and lets open requests end."""

import asyncio
import logging
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path

import uvicorn

from specc.errors import OutsideError, ReportedError, SpeccWarning, UsageError, printable
from specc.runtime.backends.mpi import ERRORS
from specc.serve.access import is_loopback
from specc.serve.app import make_app
from specc.serve.client import EngineClient
from specc.serve.metrics import Metrics
from specc.serve.model import ServedModel
from specc.serve.service import Service
from specc.serve.settings import PATIENCE_SECONDS, ServeSettings
from specc.signals import ENDING, handling, heeded

_GRACE_SECONDS = 10  # for the engine to end by itself, and for errors to reach their clients
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, so that they close it first
_POLL_SECONDS = 0.05


def open_port(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Returns a socket that is bound to the address, but takes no connection yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not (may_be_public or is_loopback(str(address[0]))):
            fix = "give --api-key or set SPECC_API_KEY; or give --no-auth, to let in whoever can reach it"
            raise UsageError(f"others can reach the address {address[0]}, so the server needs a key", fix)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # its connections end if their client reads nothing for that long
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, PATIENCE_SECONDS * 1000)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OutsideError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
    return listener


def serve_with_engine(settings: ServeSettings, port: socket.socket, command: Callable[[Path], Sequence[str]]) -> None:
    """Starts the engine and serves. `command` gives the engine's, for the socket that it must connect to."""
    front = Front(settings)
    with tempfile.TemporaryDirectory(prefix="specc-serve-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path := Path(folder, "link")))
        listener.listen()
        listener.setblocking(False)
        # In a session of its own, the engine does not get the terminal's Ctrl-C, and so can end the open requests.
        engine = subprocess.Popen(command(path), stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            is_asked = front.run(port, partial(_accept, listener, engine))
        finally:
            _end(engine, waits=front.has_loaded or front.has_lost_engine)
    if not is_asked and not front.has_loaded and engine.returncode in ERRORS:
        raise ReportedError(engine.returncode)
    if not is_asked:
        raise OutsideError("a rank has ended, so the server stops")


def serve_for_engine(settings: ServeSettings, port: socket.socket, link: socket.socket) -> None:
    """Serves for the engine that has started this process."""
    if not Front(settings).run(port, partial(asyncio.sleep, 0, link)):
        raise ReportedError(OutsideError.exit_status)


class Front:
    """The HTTP server of one model."""

    def __init__(self, settings: ServeSettings) -> None:
        metrics, self.has_lost_engine = Metrics(), False
        self._engine = EngineClient(settings.max_batch + settings.max_queue, metrics)
        self._service = Service(settings, ServedModel(settings), self._engine, metrics)
        if (text := self._service.model.text).can_decode:
            text.tokenizer.decode([])  # so that a damaged tokenizer is told now, and no request waits for it
        self._app = make_app(self._service)

    @property
    def has_loaded(self) -> bool:
        return self._engine.loaded.is_set()

    def run(self, port: socket.socket, connect: Callable[[], Awaitable[socket.socket | None]]) -> bool:
        """Serves until a signal comes or the engine ends. Returns whether the engine has lasted to the end."""
        _keep_clients_out_of_log()
        with closing(self._service.model.text):
            asyncio.run(self._serve(port, connect))
        return not self.has_lost_engine

    async def _serve(self, port: socket.socket, connect: Callable[[], Awaitable[socket.socket | None]]) -> None:
        # No request is logged, and a proxy's headers do not change where one seems to come from.
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            access_log=False,
            proxy_headers=False,
        )
        server = _Server(config)

        async def follow_engine() -> None:
            if link := await connect():
                await self._engine.listen(link)
            self.has_lost_engine = server.should_exit = True
            await asyncio.sleep(_GRACE_SECONDS)
            server.force_exit = True

        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(follow_engine()), group.create_task(self._announce(port))
            await server.serve([port])
            for task in tasks:
                task.cancel()

    async def _announce(self, port: socket.socket) -> None:
        host, number, *_ = port.getsockname()
        await self._engine.loaded.wait()
        address = f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"
        print(f"serving {printable(self._service.settings.name)} on {address}", file=sys.stderr, flush=True)


class _Server(uvicorn.Server):
    """A signal lets the open requests end, and a second Ctrl-C does not. uvicorn's own would then die of the signal."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        def catch(number: int, _: object) -> None:
            self.force_exit |= self.should_exit and number == signal.SIGINT
            self.should_exit = True

        return handling(heeded(ENDING), catch)


def _keep_clients_out_of_log() -> None:
    """Silences what libraries say of a request or a connection. A log that is a full pipe would stop all answers."""
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore", SpeccWarning)


async def _accept(listener: socket.socket, engine: "subprocess.Popen[bytes]") -> socket.socket | None:
    """Returns the link once the engine has connected, or `None` if it ends before that."""
    while engine.poll() is None:
        with suppress(BlockingIOError):
            return listener.accept()[0]
        await asyncio.sleep(_POLL_SECONDS)
    return None


def _end(engine: "subprocess.Popen[bytes]", waits: bool) -> None:
    """Sees the engine to its end. It ends by itself when the link closes, unless it is still loading."""
    for stop in (engine.poll, engine.terminate, engine.kill)[0 if waits else 1 :]:
        stop()
        with suppress(subprocess.TimeoutExpired):
            engine.wait(_GRACE_SECONDS)
