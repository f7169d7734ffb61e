"""What the server sends: JSON, server-sent events, and errors as each API's clients expect them.

It is all ASCII, so no text can break a line or an event in two. An iterator is written as an array.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Send

from pipeline.engine.prompts import PromptTooLongError
from pipeline.errors import InputError, PipelineError, RingError
from pipeline.model.tokenizer.image_parts import ImageError

log = logging.getLogger(__name__)

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode
_PIECE_BYTES = 1 << 16
DONE = b"data: [DONE]\n\n"
_EVENT_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def long_json_response(value: object) -> Response:
    """A response that, if long, is encoded as the client reads it and is never whole in memory."""
    parts = _parts(value)
    first = _next_piece(parts)
    if len(first) < _PIECE_BYTES:
        return Response(first, media_type="application/json")

    async def pieces() -> AsyncIterator[str]:
        piece = first
        while piece:
            yield piece
            began, piece = time.perf_counter(), _next_piece(parts)
            await asyncio.sleep(time.perf_counter() - began)  # the engine needs the GIL too

    return StreamingResponse(pieces(), media_type="application/json")


def _parts(value: object) -> Iterator[str]:
    """The items of an iterator are encoded whole, one by one."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{_encode(key)}:"
            yield from _parts(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _parts(item) if isinstance(value, list) else [_encode(item)]
        yield "]"
    else:
        yield _encode(value)


def _next_piece(parts: Iterator[str]) -> str:
    taken, size = [], 0
    for part in parts:
        taken.append(part)
        if (size := size + len(part)) >= _PIECE_BYTES:
            break
    return "".join(taken)


def event(value: object, name: str = "") -> bytes:
    """One server-sent event."""
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {_encode(value)}\n\n".encode()


def json_line(value: object) -> bytes:
    return f"{_encode(value)}\n".encode()


class EventStream:
    """Writes server-sent events to one client, and is never silent for long.

    The status goes out with the first write, so that an error before it can have its own.
    """

    def __init__(self, send: Send, request_id: str, media_type: str) -> None:
        self.begun = False
        self._send = send
        self._headers = [*_EVENT_HEADERS, (b"x-request-id", request_id.encode())]
        self._headers.append((b"content-type", media_type.encode()))
        self._written = time.monotonic()
        self._lock = asyncio.Lock()

    async def write(self, data: bytes, last: bool = False) -> None:
        """Send data, waiting for as long as the client does not read."""
        async with self._lock:
            if not self.begun:
                self.begun = True
                start = {"type": "http.response.start", "status": 200, "headers": self._headers}
                await self._put(start)
            await self._put({"type": "http.response.body", "body": data, "more_body": not last})
        self._written = time.monotonic()

    async def keep_alive(self, every_s: float, nothing: bytes) -> None:
        """Break each silence with something that clients skip, until cancelled."""
        while True:
            if (left := self._written + every_s - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self.write(nothing)

    async def _put(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # the client has gone, which `receive` reports
            await self._send(message)


class ApiError(PipelineError):
    """A refused or failed request. `code` is for programs, and `param` names the field at fault."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    def body(self, path: str = "") -> dict[str, Any]:
        """In the shape that the clients of this route expect."""
        if path.startswith("/api/"):
            return {"error": self.message}
        if path.removeprefix("/v1").startswith("/messages"):
            usual = "api_error" if self.status >= 500 else "invalid_request_error"
            kind = (_ERROR_TYPES | _ANTHROPIC_TYPES).get(self.status, usual)
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    @property
    def cause(self) -> str:
        """For the log. A message about a bad value may quote it, and so a prompt."""
        if self.param or self.code in ("invalid_value", "invalid_json"):
            return f"{self.code} of {ascii(self.param)[:100]}" if self.param else f"{self.code}"
        return ascii(self.message)[1:-1][:300]

    def response(self, path: str = "") -> Response:
        return json_response(self.body(path), self.status, _ERROR_HEADERS.get(self.status))


def invalid(name: str, problem: str) -> ApiError:
    """`problem` continues a sentence that begins with the field's name."""
    return ApiError(400, f"{name} {problem}", "invalid_value", name)


def as_api_error(error: BaseException) -> ApiError:
    """What the client is told of any failure. One that nobody foresaw goes to the log instead."""
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ApiError(400, str(error), "context_length_exceeded")
        case ImageError():
            return ApiError(400, str(error), "invalid_image")
        case InputError():
            return ApiError(400, str(error), "invalid_value", getattr(error, "param", None))
        case RingError():
            return ApiError(503, str(error), "ring_unavailable")
        case PipelineError():
            return ApiError(500, str(error), "internal_error")
    log.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause", "internal_error")
