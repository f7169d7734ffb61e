"""JSON on its way out, as one response or as server-sent events.

It is all ASCII, so no text can break a line or an event in two. An iterator is written as an array.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Send

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode
_PIECE_BYTES = 1 << 16
DONE = b"data: [DONE]\n\n"
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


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


def event(value: object) -> bytes:
    """One server-sent event."""
    return f"data: {_encode(value)}\n\n".encode()


class EventStream:
    """Writes server-sent events to one client, and is never silent for long.

    The status goes out with the first write, so that an error before it can have its own.
    """

    def __init__(self, send: Send, request_id: str) -> None:
        self.begun = False
        self._send = send
        self._headers = [*_EVENT_HEADERS, (b"x-request-id", request_id.encode())]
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

    async def keep_alive(self, every_s: float) -> None:
        """Break each silence with a comment, which clients skip, until cancelled."""
        while True:
            if (left := self._written + every_s - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self.write(b": keep-alive\n\n")

    async def _put(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # the client has gone, which `receive` reports
            await self._send(message)
