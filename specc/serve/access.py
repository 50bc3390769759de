"""Who may use the server: those who have its key, or without one, no web page from elsewhere."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

HEALTH_CHECKS = ("/health", "/v2/health/live", "/v2/health/ready")


def check_access(scope: Scope, key: str | None) -> None:
    headers = Headers(scope=scope)
    if key is None:
        _refuse_foreign_pages(headers, is_loopback(scope["server"][0]))
    elif scope["path"] not in HEALTH_CHECKS:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given, wanted = (hashlib.sha256(it).digest() for it in (token.strip().encode("latin-1"), key.encode()))
        if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
            advice = "the key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _refuse_foreign_pages(headers: Headers, came_by_loopback: bool) -> None:
    """A page may send a request to any address, and may point its own name at the loopback address."""
    host = _host_of(f"//{headers.get('host', 'localhost')}")
    if came_by_loopback and not (is_loopback(host) or host == "0.0.0.0"):
        raise HTTPException(403, "this Host is not the loopback address; a server that others reach needs a key")
    for origin in map(_host_of, headers.getlist("origin")):
        if not (is_loopback(origin) if came_by_loopback else origin == host):
            raise HTTPException(403, "a page from this Origin may not use a server that has no key")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
