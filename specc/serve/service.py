"""What all routes share: the model, the way to the engine, and the reading of a JSON body."""

import codecs
import re
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request

from specc.serve.client import EngineClient, Ticket
from specc.serve.metrics import Metrics
from specc.serve.model import ServedModel
from specc.serve.settings import MOST_JSON_PARTS, ServeSettings

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # a plain list would collect an error for each of millions

_MOST_FAULTS = 4
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_JSON = TypeAdapter[Any](Any)  # unlike the standard parser, it limits nesting and refuses half a surrogate pair


class Fields(BaseModel):
    """An object in a request. A field that is `null` counts as absent, and one that is not known is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: it for name, it in given.items() if it is not None} if isinstance(given, dict) else given

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        if _count_parts(body) > MOST_JSON_PARTS and _count_parts(_STRING.sub(b"", body)) > MOST_JSON_PARTS:
            raise HTTPException(400, f"the body has more than {MOST_JSON_PARTS:,} objects, lists and keys")
        try:
            fields = _JSON.validate_json(body.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise HTTPException(400, f"the body is not JSON in UTF-8: {error.errors()[0]['msg']}") from None
        return cls.from_fields(fields)

    @classmethod
    def from_fields(cls, fields: Any, strict: bool = True) -> Self:
        try:
            return cls.model_validate(fields, strict=strict)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_context=False, include_input=False)[:_MOST_FAULTS]
            raise HTTPException(
                400, "; ".join(_fault_text(it["loc"], it["type"], it["msg"]) for it in faults)
            ) from None


class ModelFields(Fields):
    """The body of a request under /v1."""

    model: str | None = None
    user: str = ""


Body = TypeVar("Body", bound=ModelFields)


@dataclass(frozen=True)
class Service:
    """One model behind the server."""

    settings: ServeSettings
    model: ServedModel
    engine: EngineClient
    metrics: Metrics

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.settings.name):
            raise HTTPException(404, f'there is no model "{name:.200}"; this server has "{self.settings.name}"')

    def admit(self, request: Request) -> Ticket:
        """Returns a place in the queue, which the request holds until it ends."""
        ticket: Ticket = request.state.held.enter_context(closing(self.engine.admit()))
        return ticket

    async def read(self, request: Request, kind: type[Body]) -> tuple[Body, Ticket]:
        """Admits a request for this model, and reads its body."""
        ticket, body = self.admit(request), kind.from_json(await request.body())
        self.check_name(body.model)
        return body, ticket


def _count_parts(text: bytes) -> int:
    return sum(map(text.count, b"{[:"))


def _fault_text(path: tuple[int | str, ...], kind: str, message: str) -> str:
    place = ".".join(str(part) for part in path if "[" not in str(part)) or "the body"  # without the names of types
    return f"{place} is not supported" if kind == "extra_forbidden" else f"{place}: {message}"
