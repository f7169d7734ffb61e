"""Who may call: the API key, and what keeps another site from driving the user's browser."""

import hashlib
import hmac
import ipaddress
import re
import socket
import time
from contextlib import closing

from starlette.datastructures import Headers, State
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .admission import CLAIM, Claim
from .responses import ApiError, as_api_error

OUTCOME = "pipeline.outcome"  # in the scope: a status truer than the one that was sent

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+?)\.?)(?::[0-9]*)?")
_SAFETY = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY")]


class Guard:
    """Middleware that checks each request's host, origin, API key and content type.

    One that passes gets a claim on memory. Each call of the API is counted in the metrics.
    """

    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app, self._state, settings = app, state, state.settings
        self._key = _digest(settings.api_key) if settings.api_key else None
        self._origins = settings.allow_origin
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        self._names = {"localhost", machine, short, f"{short}.local", *settings.allow_host}
        if settings.serve:
            self._names.add(settings.serve.host.removesuffix("."))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0

        async def pass_on(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), *_SAFETY]}
            await send(message)

        try:
            self._check(scope)
            with closing(Claim(self._state.memory)) as scope[CLAIM]:
                await self._app(scope, receive, pass_on)
        except Exception as error:
            if status:
                raise
            await as_api_error(error).response()(scope, receive, pass_on)
        finally:
            if scope["path"].startswith("/v1/"):
                status = scope.get(OUTCOME, status)
                self._state.metrics.answered(scope["path"], status, time.monotonic() - began)

    def _check(self, scope: Scope) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        reads = scope["method"] in ("GET", "HEAD")
        if not self._key:  # a page that has rebound its name to this address still lacks the key
            self._check_host(headers.get("host", "localhost").lower())
        self._check_site(headers, reads)
        is_open = reads and (path in ("/", "/health") or path.startswith("/dashboard/"))
        if self._key and not is_open:
            _check_key(headers, self._key)
        if scope["method"] == "POST":
            _check_type(headers)

    def _check_host(self, host: str) -> None:
        match = _HOST.fullmatch(host)
        name = match[1] or match[2] if match else host
        if name not in self._names and not name.endswith(".localhost") and not _is_ip(name):
            message = f"{name!r:.80} is not a name of this server; --allow-host would add it"
            raise ApiError(403, message, "host_not_allowed")

    def _check_site(self, headers: Headers, reads: bool) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if origin:
            allowed = origin in (f"http://{host}", f"https://{host}", *self._origins)
        else:  # a browser names no origin for an image or a script, nor for a link that is followed
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            allowed = not foreign or (reads and headers.get("sec-fetch-dest") == "document")
        if not allowed:
            message = f"a page from {origin[:80] or 'another site'} may not call this server"
            raise ApiError(403, f"{message}; --allow-origin would let it", "origin_not_allowed")


def _check_key(headers: Headers, expected: bytes) -> None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise ApiError(401, "send the API key as `Authorization: Bearer KEY`", "invalid_api_key")
    if not hmac.compare_digest(_digest(key.strip()), expected):
        raise ApiError(401, "the API key is wrong", "invalid_api_key")


def _check_type(headers: Headers) -> None:
    """A browser asks before it sends JSON to another site, which it does not do for a form."""
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    is_empty = headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers
    if kind != "application/json" and (kind or not is_empty):
        message = "send the body with `Content-Type: application/json`"
        raise ApiError(415, message, "unsupported_media_type")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "a compressed body is not supported", "unsupported_media_type")


def _digest(key: str) -> bytes:
    """Digests have one length, so the time of a comparison does not give the key's length away."""
    return hashlib.sha256(key.encode()).digest()


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
