"""How the server refuses a request."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from specc.errors import OutsideError, SpeccError, printable

_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000


def as_http_error(error: SpeccError | HTTPException) -> HTTPException:
    """Returns an error of specc as a refusal. The server's paths and the advice about flags are not for its clients."""
    if isinstance(error, HTTPException):
        return error
    lines = (
        line for fault in error.faults for line in (fault.message, *(it for it in fault.details if "--" not in it))
    )
    return HTTPException(500 if isinstance(error, OutsideError) else 400, "; ".join(lines))


def error_fields(error: HTTPException) -> dict[str, object]:
    """Returns the error as OpenAI writes one."""
    kind = _KINDS.get(error.status_code, "invalid_request_error" if error.status_code < 500 else "server_error")
    return {"error": {"message": _message(error), "type": kind, "param": None, "code": None}}


def error_response(path: str, error: HTTPException) -> JSONResponse:
    """Returns the error in the form of the protocol that has the path."""
    fields = {"error": _message(error)} if path.startswith("/v2") else error_fields(error)
    return JSONResponse(fields, error.status_code, error.headers)


def _message(error: HTTPException) -> str:
    return printable(error.detail[:_LONGEST_MESSAGE])
