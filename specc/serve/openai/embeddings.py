"""`/v1/embeddings`, and vLLM's `/v1/rerank`."""

import base64
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from specc.errors import SpeccError
from specc.serve.client import Ticket
from specc.serve.openai.completions import Texts, as_list
from specc.serve.sentences import Head, SentenceEncoder
from specc.serve.service import Fields, Items, ModelFields, Service
from specc.serve.settings import MOST_TEXTS
from specc.source.constant import Array


class _Embeddings(ModelFields):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class _Document(Fields):
    text: str


class _Rerank(ModelFields):
    query: str
    documents: Annotated[Items[str | _Document], Field(min_length=1)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


async def embed(encoder: SentenceEncoder, service: Service, request: Request) -> Response:
    body, ticket = await service.read(request, _Embeddings)
    texts = {f"input {index}": text for index, text in enumerate(as_list(body.input))}
    if empty := [name for name, text in texts.items() if not text]:
        raise SpeccError(f"{empty[0]} is empty")
    vectors, count = await _vectors(service, ticket, encoder, encoder.embedding, texts)
    if body.dimensions not in (None, len(vectors[0])):
        raise SpeccError(f"this model's embeddings have {len(vectors[0])} dimensions, and cannot be shortened")

    def response() -> Response:
        is_plain = body.encoding_format == "float"
        spelt = (it.tolist() if is_plain else base64.b64encode(it.astype("<f4").tobytes()).decode() for it in vectors)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(spelt)]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return JSONResponse({"object": "list", "data": data, "model": service.settings.name, "usage": usage})

    return await run_in_threadpool(response)


async def rerank(encoder: SentenceEncoder, service: Service, request: Request) -> Response:
    """A cross-encoder scores each pair. Any other encoder's score is the cosine of the two embeddings."""
    body, ticket = await service.read(request, _Rerank)
    documents = [it if isinstance(it, str) else it.text for it in body.documents]
    if encoder.score:
        pairs = {f"the query with document {index}": (body.query, text) for index, text in enumerate(documents)}
        vectors, count = await _vectors(service, ticket, encoder, encoder.score, pairs)
        scores = np.concatenate(vectors)
    else:
        texts = {"the query": body.query} | {f"document {index}": text for index, text in enumerate(documents)}
        vectors, count = await _vectors(service, ticket, encoder, encoder.embedding, texts)
        scores = np.array([vector @ vectors[0] for vector in vectors[1:]])
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    ]
    fields = {"id": f"rerank-{secrets.token_hex(12)}", "model": service.settings.name, "results": results}
    return JSONResponse(fields | {"usage": {"prompt_tokens": count, "total_tokens": count}})


async def _vectors(
    service: Service, ticket: Ticket, encoder: SentenceEncoder, head: Head, texts: Mapping[str, Any]
) -> tuple[list[Array], int]:
    """Returns the vector of each text, and the count of all their tokens. An error calls a text by its key."""
    if len(texts) > MOST_TEXTS:
        raise SpeccError(f"a request may have {MOST_TEXTS} texts, not {len(texts)}")
    encoded = await run_in_threadpool(lambda: [encoder.encode(name, text) for name, text in texts.items()])
    results = ticket.call([head.output], [text.feeds for text in encoded])
    vectors = {index: head.vector(output, encoded[index].length) async for index, (output,) in results}
    if not all(np.isfinite(vector).all() for vector in vectors.values()):
        raise SpeccError("the model gives NaN or infinity for this text")
    service.metrics.prompt_tokens.inc(count := sum(text.length for text in encoded))
    return [vectors[index] for index in range(len(encoded))], count
