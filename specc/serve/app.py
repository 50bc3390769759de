"""The table of routes, and those that only tell about the server."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from specc.serve import kserve
from specc.serve.guard import Guard
from specc.serve.openai import audio, chat, completions, embeddings
from specc.serve.sentences import SentenceEncoder
from specc.serve.service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]


def make_app(service: Service) -> ASGIApp:
    encoder = SentenceEncoder(service.model, service.settings.pooling)
    card = {"id": service.settings.name, "object": "model", "created": int(time.time()), "owned_by": "specc"}
    handlers: dict[str, Handler] = {
        "GET /health": _ready,
        "GET /metrics": _metrics,
        "GET /v1/models": partial(_models, card),
        "GET /v1/models/{name:path}": partial(_models, card),
        "POST /v1/completions": completions.complete,
        "POST /v1/chat/completions": chat.complete,
        "POST /v1/embeddings": partial(embeddings.embed, encoder),
        "POST /v1/rerank": partial(embeddings.rerank, encoder),
        "POST /v1/audio/transcriptions": partial(audio.transcribe, None),
        "POST /v1/audio/translations": partial(audio.transcribe, "translate"),
        "GET /v2": kserve.server_metadata,
        "GET /v2/health/live": _live,
        "GET /v2/health/ready": _ready,
    }
    for model in ("/v2/models/{name:path}/versions/1", "/v2/models/{name:path}"):  # a name may have slashes
        handlers |= {f"POST {model}/infer": kserve.infer, f"GET {model}/ready": _ready, f"GET {model}": kserve.metadata}
    routes = [Route(key.split()[1], partial(it, service), methods=key.split()[:1]) for key, it in handlers.items()]
    router = Router(routes, redirect_slashes=False, default=_not_found)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await router({**scope, "app": router}, receive, send)  # with an `app`, a wrong method is raised to the guard

    return Guard(app, service.settings, service.metrics)


async def _live(_: Service, __: Request) -> Response:
    return JSONResponse({"live": True})


async def _ready(service: Service, request: Request) -> Response:
    service.check_name(request.path_params.get("name"))
    return JSONResponse({"ready": service.engine.is_ready}, 200 if service.engine.is_ready else 503)


async def _metrics(service: Service, _: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _models(card: dict[str, object], service: Service, request: Request) -> Response:
    service.check_name(name := request.path_params.get("name"))
    card = card | ({"max_model_len": service.model.longest} if service.model.generates else {})
    return JSONResponse(card if name else {"object": "list", "data": [card]})


async def _not_found(*_: object) -> None:
    raise HTTPException(404, "there is no such route")
