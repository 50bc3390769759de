"""The front's side of the link: it gives the engine orders, and hands what comes back to the requests that wait."""

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from specc.generate.answers import Logprobs
from specc.generate.loop import Choice
from specc.generate.request import Request
from specc.serve.link import HEADER, Order, Report, decode, encode, request_fields
from specc.serve.metrics import Metrics
from specc.source.constant import Array

_GONE = "the model's ranks have ended, and the server is shutting down"


class _Task(NamedTuple):
    """A text or a call that the engine has not finished."""

    ticket: "Ticket"
    position: int  # among those of the ticket


class EngineClient:
    """Up to `most_open` requests may hold a ticket. The engine never waits for one of them to read what it is sent."""

    def __init__(self, most_open: int, metrics: Metrics) -> None:
        self._most_open, self._metrics = most_open, metrics
        self._tickets: set[Ticket] = set()
        self._tasks: dict[int, _Task] = {}
        self._numbers, self._report = itertools.count(), Report()
        self._writer: asyncio.StreamWriter | None = None
        self.loaded = asyncio.Event()
        metrics.running.set_function(lambda: self._running)
        metrics.waiting.set_function(lambda: len(self._tasks) - self._running)

    @property
    def is_ready(self) -> bool:
        return self.loaded.is_set() and self._writer is not None

    async def listen(self, link: socket.socket) -> None:
        """Takes the engine's reports until the link closes. Every open request then fails."""
        reader, self._writer = await asyncio.open_unix_connection(sock=link)
        try:
            with closing(self._writer), suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    length, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                    self._deliver(Report(*decode(length, await reader.readexactly(size))))
                    self.loaded.set()
        finally:
            self._writer = None
            self._tasks.clear()
            for ticket in self._tickets:
                ticket.events.put_nowait(HTTPException(500, _GONE))

    def admit(self) -> "Ticket":
        """Returns a ticket, which must be closed. It is asked for first, so that a refusal costs no work."""
        if not self.is_ready:
            raise HTTPException(503, _GONE if self.loaded.is_set() else "the model is still loading")
        if len(self._tickets) >= self._most_open:
            raise HTTPException(429, f"the queue is full: {self._most_open} requests are open", {"Retry-After": "1"})
        self._tickets.add(ticket := Ticket(self))
        return ticket

    def start(self, ticket: "Ticket", kind: Order, arguments: Iterable[Any]) -> list[int]:
        orders: list[list[Any]] = [[kind.value, next(self._numbers), each] for each in arguments]
        self._send(orders)
        self._tasks |= {number: _Task(ticket, position) for position, (_, number, _) in enumerate(orders)}
        return [number for _, number, _ in orders]

    def cancel(self, numbers: Iterable[int]) -> None:
        self._send([[Order.CANCEL.value, number, None] for number in numbers if self._tasks.pop(number, None)])

    def release(self, ticket: "Ticket") -> None:
        self._tickets.discard(ticket)

    @property
    def _running(self) -> int:
        return min(self._report.running, len(self._tasks))

    def _send(self, orders: list[list[Any]]) -> None:
        if orders and self._writer:
            self._writer.write(encode(orders))

    def _deliver(self, report: Report) -> None:
        self._metrics.reused_tokens.inc(report.reused - self._report.reused)
        self._report = Report(running=report.running, reused=report.reused)
        for number, token, is_last, logprobs in report.choices:
            if task := self._tasks.get(number):
                self._hand(number, Choice(task.position, token, is_last, logprobs and Logprobs(*logprobs)), is_last)
        for number, outputs in report.results:
            if task := self._tasks.get(number):
                self._hand(number, (task.position, outputs), True)
        for number, message in report.failures:
            if number in self._tasks:
                self._hand(number, HTTPException(400, message), True)

    def _hand(self, number: int, event: object, is_last: bool) -> None:
        """Gives an event to its request. One that has all its events leaves the queue, though it has not read them."""
        ticket = self._tasks[number].ticket
        ticket.events.put_nowait(event)
        if is_last:
            del self._tasks[number]
            if self._tasks.keys().isdisjoint(reversed(ticket.numbers)):
                self.release(ticket)


class Ticket:
    """One request's place in the queue. It is good for one `generate` or one `call`."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self.numbers: list[int] = []
        self.events: asyncio.Queue[Any] = asyncio.Queue()

    def generate(self, requests: Sequence[Request], grammar: str = "") -> None:
        """Starts the requests. `receive` gives their choices, whose `prompt` is a position in this list."""
        arguments = ([request_fields(request), stream, grammar] for stream, request in enumerate(requests))
        self.numbers = self._client.start(self, Order.GENERATE, arguments)

    async def call(self, names: Sequence[str], calls: Sequence[Mapping[str, Array]]) -> AsyncIterator[tuple[int, Any]]:
        """Runs the model on each set of inputs. Yields the position and the outputs of each as it comes."""
        self.numbers = self._client.start(self, Order.CALL, ([tuple(names), dict(feeds)] for feeds in calls))
        for _ in calls:
            yield await self.receive()

    async def receive(self) -> Any:
        if isinstance(event := await self.events.get(), HTTPException):
            raise event
        return event

    def cancel(self, position: int) -> None:
        self._client.cancel([self.numbers[position]])

    def close(self) -> None:
        """Frees the slots of whatever still runs."""
        self._client.cancel(self.numbers)
        self._client.release(self)
