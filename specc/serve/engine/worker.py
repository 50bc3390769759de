"""The loop of a rank's process. Process 0 reads the front's orders and hands them on, so all ranks do the same."""

import select
import socket
from contextlib import suppress
from functools import cache, partial
from typing import Any

from specc.errors import SpeccError
from specc.generate.config import GenerationConfig
from specc.generate.load import LoadedDecoder
from specc.generate.loop import Choice, DecodeLoop
from specc.generate.request import Request
from specc.runtime.backend import Backend, HostValue
from specc.runtime.engine import Engine
from specc.serve.engine.calls import Calls
from specc.serve.engine.doorbell import Doorbell
from specc.serve.link import HEADER, Order, Report, decode, encode, request_of
from specc.serve.model import ServedModel
from specc.serve.settings import ServeSettings

_WARM_UP_TOKENS = 8


class Worker:
    """This process's share of the engine. Only process 0 has the `link` to the front.

    A decoder is loaded for whole tensors as well only if a call asks for that, since it takes its weights twice.
    """

    def __init__(self, settings: ServeSettings, backend: Backend[Any], fuses: bool, link: socket.socket | None) -> None:
        self._job, self._link = backend.job, link
        with self._job.raise_on_all():
            model = self._model = ServedModel(settings)
        engine = cache(partial(Engine, model.programs, backend))
        self._calls = Calls(model.programs[0].signature, engine, settings.max_batch)
        self._loop: DecodeLoop | None = None
        if model.generates:
            self._loop = DecodeLoop(LoadedDecoder(model.interface, backend, fuses, model.longest), settings.max_batch)
            if not model.interface.encoder:
                _warm_up(self._loop, model.longest)
        else:
            engine()
        self._doorbell, self._running = Doorbell(self._job), 0

    def run(self) -> None:
        """Takes turns until the front closes the link."""
        self._send(Report())
        with self._job.abort_on_error():
            while (orders := self._orders()) is not None:
                for kind, number, arguments in orders:
                    self._follow(Order(kind), number, arguments)
                self._turn()
            if self._loop:
                self._loop.settle()

    def _orders(self) -> list[HostValue] | None:
        """Returns the orders that have come, or `None` at the end. If there is no work, it waits for some."""
        is_idle = not (self._calls or (self._loop and self._loop.has_work))
        if is_idle and self._loop:
            self._loop.settle()
        orders = _read(self._link, is_idle) if self._link else None
        if is_idle:
            (self._doorbell.ring if self._link else self._doorbell.wait)()
        return self._job.broadcast(orders, 0)  # type: ignore[no-any-return]

    def _follow(self, kind: Order, number: int, arguments: Any) -> None:
        if kind == Order.CALL:
            self._calls.add(number, *arguments)
        elif kind == Order.CANCEL:
            self._calls.cancel(number)
            if self._loop:
                self._loop.cancel(number)
        elif self._loop:
            fields, stream, grammar = arguments
            request = request_of(*fields)
            rules = self._model.grammars.rules(grammar, request.end_tokens) if grammar else None
            self._loop.add(number, request._replace(rules=rules), stream)

    def _turn(self) -> None:
        """Takes a step of the decoder and runs a batch of calls, as far as there are any, and reports what came."""
        loop, outcomes = self._loop, dict[int, Any]()
        events = loop.advance() if loop and loop.has_work else ()
        if batch := self._calls.next_batch():
            self._send(self._report(len(batch)))
            outcomes = self._calls.run(batch)
        outcomes |= {event.prompt: event.error for event in events if not isinstance(event, Choice)}
        report = self._report()._replace(
            choices=tuple(event for event in events if isinstance(event, Choice)),
            results=[[number, it] for number, it in outcomes.items() if not isinstance(it, SpeccError)],
            failures=tuple((number, _text(it)) for number, it in outcomes.items() if isinstance(it, SpeccError)),
        )
        if events or outcomes or report.running != self._running:
            self._send(report)

    def _report(self, calls: int = 0) -> Report:
        loop = self._loop
        return Report(running=calls + (loop.running if loop else 0), reused=loop.reused if loop else 0)

    def _send(self, report: Report) -> None:
        self._running = report.running
        if self._link:
            with suppress(ConnectionError):  # the next turn finds the link closed
                self._link.sendall(encode(list(report)))


def _warm_up(loop: DecodeLoop, longest: int) -> None:
    """Makes two tokens. The first steps bring the weights into memory, for which no client should wait."""
    count = min(_WARM_UP_TOKENS, longest // 2)
    loop.add(-1, Request([0] * count, False, GenerationConfig(), min(count, 2), (), salt="warm-up"), 0)
    while loop.has_work:
        loop.advance()


def _text(error: SpeccError) -> str:
    return ": ".join([error.message, *error.details[:1]])


def _read(link: socket.socket, waits: bool) -> list[HostValue] | None:
    """Returns the orders of the front's next messages, or `None` once it has closed the link."""
    orders: list[HostValue] = []
    try:
        while (waits and not orders) or select.select([link], [], [], 0)[0]:
            length, size = HEADER.unpack(_exactly(link, HEADER.size))
            orders += decode(length, _exactly(link, size))
    except ConnectionError:
        return None
    return orders


def _exactly(link: socket.socket, count: int) -> bytearray:
    rest = memoryview(data := bytearray(count))
    while rest:
        if not (received := link.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[received:]
    return data
