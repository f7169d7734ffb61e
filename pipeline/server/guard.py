"""Who may call: the API key, and what keeps another site from driving the user's browser."""

import hashlib
import hmac
import ipaddress
import logging
import re
import socket
import time
from contextlib import closing
from urllib.parse import quote

from starlette.datastructures import Headers, State
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .admission import CLAIM, Claim
from .responses import ApiError, as_api_error

OUTCOME = "pipeline.outcome"  # in the scope: a status truer than the one that was sent
REMARK = "pipeline.remark"  # in the scope: what the log says of the request after its status
USER = "pipeline.user"  # in the scope: whose key it has, or "" if there is none
_HAS_PASS, _PASS_HEADER = "pipeline.has_pass", "x-pipeline-pass"

log = logging.getLogger(__name__)
_FROM_CONTAINERS = "host.docker.internal", "gateway.docker.internal", "host.containers.internal"
_POLLED = "/", "/health", "/metrics", "/v1/cluster", "/favicon.ico"

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+?)\.?)(?::[0-9]*)?")
_SAFETY = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY")]


class Guard:
    """Middleware that checks each request's host, origin and API key.

    One that passes gets a claim on memory. Each call of the API is counted and logged.
    """

    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app, self._state, settings = app, state, state.settings
        self._keys = list(map(_digest, settings.api_key))
        self._origins = settings.allow_origin
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        self._names = {
            "localhost",
            machine,
            short,
            f"{short}.local",
            *settings.allow_host,
            *_FROM_CONTAINERS,
        }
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
            await refusal(scope, as_api_error(error))(scope, receive, pass_on)
        finally:
            path, status, seconds = (
                scope["path"],
                scope.get(OUTCOME, status),
                time.monotonic() - began,
            )
            is_polled = path in _POLLED or path.startswith("/dashboard/")
            if path.startswith("/v1/") or not is_polled:
                self._state.metrics.answered(path, status, seconds)
            if not is_polled or status in (401, 403):
                route, remark = (
                    quote(f"{scope['method'][:10]} {path[:80]}", "/ :"),
                    scope.get(REMARK),
                )
                log.info(
                    "%s %d in %.2f s%s", route, status, seconds, f": {remark}" if remark else ""
                )

    def _check(self, scope: Scope) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        reads = scope["method"] in ("GET", "HEAD")
        if not scope.get(_HAS_PASS):
            if not self._keys:  # a page that has rebound its name to this address lacks the key
                self._check_host(headers.get("host", "localhost").lower())
            self._check_site(headers, reads)
        is_open = reads and (path in ("/", "/health") or path.startswith("/dashboard/"))
        scope[USER] = _user_of(headers, self._keys) if self._keys and not is_open else ""
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "a compressed body is not supported", "unsupported_media_type")

    def _check_host(self, host: str) -> None:
        match = _HOST.fullmatch(host)
        name = match[1] or match[2] if match else host
        if name not in self._names and not name.endswith(".localhost") and not _is_ip(name):
            message = f"{name!r:.80} is not a name of this server; --allow-host would add it"
            raise ApiError(403, message, "host_not_allowed")

    def _check_site(self, headers: Headers, reads: bool) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if origin:  # which a browser sends with every POST, a form's included
            allowed = origin in (f"http://{host}", f"https://{host}", *self._origins)
        else:  # a browser names no origin for an image or a script, nor for a link that is followed
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            allowed = not foreign or (reads and headers.get("sec-fetch-dest") == "document")
        if not allowed:
            message = f"a page from {origin[:80] or 'another site'} may not call this server"
            raise ApiError(403, f"{message}; --allow-origin would let it", "origin_not_allowed")


class PagePass:
    """Middleware by which a standby admits the head's page, whatever origin that was opened at.

    The page learns the secret from the head's /v1/cluster. It is no substitute for an API key.
    """

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._secret = app, _digest(secret)

        async def admit(scope: Scope, receive: Receive, send: Send) -> None:
            scope[_HAS_PASS] = True
            await app(scope, receive, send)

        anyone = ["*"]
        self._with_pass = CORSMiddleware(admit, anyone, ["GET", "POST"], anyone)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
        if is_preflight and "origin" in headers:
            has_pass = _PASS_HEADER in headers.get("access-control-request-headers", "").lower()
        else:
            has_pass = hmac.compare_digest(_digest(headers.get(_PASS_HEADER, "")), self._secret)
        await (self._with_pass if has_pass else self._app)(scope, receive, send)


def refusal(scope: Scope, error: ApiError) -> Response:
    scope[REMARK] = error.cause
    return error.response(scope["path"])


def _user_of(headers: Headers, keys: list[bytes]) -> str:
    """Anthropic's clients may send a key in each of two headers, one of them a stand-in."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")[:1]
    if not given:
        raise ApiError(401, "send the API key as `Authorization: Bearer KEY`", "invalid_api_key")
    for digest in (_digest(one.strip()) for one in given):
        if any(hmac.compare_digest(digest, key) for key in keys):
            return digest.hex()[:16]
    raise ApiError(401, "the API key is wrong", "invalid_api_key")


def _digest(key: str) -> bytes:
    """Digests have one length, so the time of a comparison does not give the key's length away."""
    return hashlib.sha256(key.encode()).digest()


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
