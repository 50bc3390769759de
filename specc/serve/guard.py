"""What every request goes through before its route: the check of access, and the limits on its body."""

import asyncio
import sys
import traceback
from contextlib import ExitStack, suppress
from time import perf_counter

import anyio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specc.errors import SpeccError
from specc.serve.access import check_access
from specc.serve.errors import as_http_error, error_response
from specc.serve.metrics import Metrics
from specc.serve.settings import MOST_BODIES, MOST_JSON_BYTES, PATIENCE_SECONDS, ServeSettings

_LINGER_SECONDS = 5  # for a client that sends all of a refused body before it reads the answer


class Guard:
    """Gives the `app` only requests whose whole body has come, and cancels it when their client goes away.

    A request's `state` has the time when it `arrived`, and the `ExitStack` of what is `held` until it ends.
    """

    def __init__(self, app: ASGIApp, settings: ServeSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._room = MOST_BODIES * max(settings.max_body, MOST_JSON_BYTES)  # the bytes left for bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_counted(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)
            if message.get("more_body"):
                await asyncio.sleep(0)  # a stream that is behind must let others run, and learn if its client has left

        with ExitStack() as held, suppress(ClientDisconnect):
            scope["state"] = {"arrived": perf_counter(), "held": held}
            try:
                check_access(scope, self._settings.api_key)
                body = await self._body(Request(scope, receive), held)
            except HTTPException as error:
                return await _refuse_unread(scope, receive, send_counted, error)
            try:
                await _until_disconnect(self._app, scope, body, receive, send_counted)
            except Exception as error:
                refusal = as_http_error(error) if isinstance(error, SpeccError | HTTPException) else _internal(error)
                held.close()
                if not has_started:
                    await error_response(scope["path"], refusal)(scope, receive, send_counted)

    async def _body(self, request: Request, held: ExitStack) -> bytes:
        path, limit, body = request.scope["path"], self._settings.max_body, bytearray()
        if path.startswith("/v1/") and not path.startswith("/v1/audio/"):
            limit = min(limit, MOST_JSON_BYTES)
        too_large = HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "the body must not be compressed")
        held.callback(self._free, sizes := list[int]())
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limit:
                        raise too_large
                    if len(chunk) > self._room:
                        raise HTTPException(429, "the open requests' bodies fill their memory", {"Retry-After": "1"})
                    self._room -= len(chunk)
                    sizes.append(len(chunk))
                    body += chunk
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {PATIENCE_SECONDS} seconds") from None
        return bytes(body)

    def _free(self, sizes: list[int]) -> None:
        self._room += sum(sizes)


async def _until_disconnect(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    """Runs the app on a body that was read. The only further message that can come is that the client has gone."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    # Unlike a task's own cancellation, this one waits for work in a thread, which so keeps its place in the queue.
    with anyio.CancelScope() as answering:
        watching = asyncio.ensure_future(receive())
        watching.add_done_callback(lambda _: answering.cancel())
        try:
            await app(scope, messages.get, send)
        finally:
            watching.cancel()


async def _refuse_unread(scope: Scope, receive: Receive, send: Send, error: HTTPException) -> None:
    """Answers at once, and then drops what comes of the body. A connection closed on unread data loses its answer."""
    response = error_response(scope["path"], error)
    headers = [*response.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    if not {"content-length", "transfer-encoding"}.isdisjoint(Headers(scope=scope)):
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
    await send({"type": "http.response.body"})


def _internal(error: Exception) -> HTTPException:
    """Logs where specc has failed. The exception's own text may quote a prompt, so it is left out."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    print(f"error: internal error: {type(error).__name__} in {frame.filename}:{frame.lineno}", file=sys.stderr)
    return HTTPException(500, "this request has met a fault in specc")
