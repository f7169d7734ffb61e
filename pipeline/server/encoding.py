"""JSON on its way out. It is all ASCII, so no text can break a line or an event in two.

An iterator is written as an array.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping

from starlette.responses import Response, StreamingResponse

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode
_PIECE_BYTES = 1 << 16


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
