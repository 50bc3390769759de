"""The guard, with a stand-in for the HTTP server, so that a client leaves at a known moment."""

import asyncio

from specc.serve.guard import Guard
from specc.serve.metrics import Metrics
from specc.serve.settings import ServeSettings


def test_a_stream_that_is_behind_ends_soon_after_its_client_has_left():
    sent, incoming = [], asyncio.Queue()
    incoming.put_nowait({"type": "http.request"})

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for _ in range(1000):
            await send({"type": "http.response.body", "body": b"a", "more_body": True})

    async def send(message):
        sent.append(message)
        if len(sent) == 10:
            incoming.put_nowait({"type": "http.disconnect"})

    guard = Guard(app, ServeSettings("bundle", "name", None, 1, 1, 1000, None, None), Metrics())
    scope = {"type": "http", "path": "/v1/completions", "headers": [], "server": ("127.0.0.1", 8000)}
    asyncio.run(guard(scope, incoming.get, send))
    assert 10 <= len(sent) < 20
