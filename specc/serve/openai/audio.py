"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import io
from collections.abc import AsyncIterator
from typing import Literal

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response

from specc.errors import SpeccError
from specc.generate.audio import decode_audio
from specc.generate.request import Request, make_requests
from specc.generate.rows import taken_inputs
from specc.generate.speech import features_input, mel_of
from specc.serve.model import ServedModel
from specc.serve.openai.answers import Answers, Json, event_stream
from specc.serve.openai.sampling import seed_for
from specc.serve.service import ModelFields, Service
from specc.serve.settings import LONGEST_AUDIO_SECONDS

_DECODING = asyncio.Semaphore(2)  # the samples of a recording take many times the memory of its file


class _Form(ModelFields):
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: float | None = None
    seed: int | None = None
    stream: bool = False


async def transcribe(task: str | None, service: Service, http: HttpRequest) -> Response:
    ticket = service.admit(http)
    async with http.form(max_files=1, max_fields=16) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise SpeccError("the body must be a multipart form, with the recording itself as its file")
        fields = _Form.from_fields({name: it for name, it in form.items() if name != "file" and it != ""}, strict=False)
        service.check_name(fields.model)
        async with _DECODING:
            requests = await run_in_threadpool(_requests, service.model, await file.read(), fields, task)
    events = _events(Answers(service, ticket, requests, http.state.arrived))
    if fields.stream:
        return await event_stream(events)
    *_, done = [event async for event in events]
    if fields.response_format == "text":
        return PlainTextResponse(done["text"] + "\n", headers={"X-Content-Type-Options": "nosniff"})
    return JSONResponse({"text": done["text"]})


def _requests(model: ServedModel, data: bytes, fields: _Form, task: str | None) -> list[Request]:
    if not model.interface.encoder or (features := features_input(taken_inputs(model.interface))) is None:
        raise SpeccError("this model takes no audio")
    if not model.text.can_decode:
        raise SpeccError("a transcription needs the model's tokenizer, which the server lacks")
    rate = mel_of(model.text, features).sampling_rate
    samples = decode_audio(io.BufferedReader(io.BytesIO(data)), rate, LONGEST_AUDIO_SECONDS, "the file")
    return make_requests(
        model.interface,
        model.text,
        None,
        audio=(samples, rate),
        language=fields.language,
        task=task,
        temperature=fields.temperature,
        seed=seed_for(model, fields.seed),
        settings={"num_beams": 1} if fields.temperature else {},
    )


async def _events(answers: Answers) -> AsyncIterator[Json]:
    """Yields the text as it comes, without the space that Whisper starts with, and last the whole of it."""
    text = ""
    async for piece in answers:
        if delta := piece.text if text else piece.text.lstrip():
            text += delta
            yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": text}
