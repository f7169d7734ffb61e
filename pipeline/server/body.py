"""A request's body as a JSON object, within the limits on its size and its nesting."""

import asyncio
import json
import re
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from ..options import shown_size
from .errors import ApiError

MAX_NESTING = 64
_SILENCE_S = 30  # in the middle of a body
_QUICK_BYTES = 1 << 16  # a larger body is checked off the event loop
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


async def read_object(request: Request) -> dict[str, Any]:
    data = await _read(request, request.app.state.settings.max_body)
    if len(data) <= _QUICK_BYTES:
        return parse_object(data)
    return await asyncio.to_thread(parse_object, data)


async def _read(request: Request, limit: int) -> bytearray:
    too_large = f"the body is larger than {shown_size(limit)} (--max-body)"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large, "request_too_large")
    data = bytearray()
    try:
        async with asyncio.timeout(_SILENCE_S) as patience:
            async for piece in request.stream():
                if len(data) + len(piece) > limit:
                    raise ApiError(413, too_large, "request_too_large")
                data += piece
                patience.reschedule(asyncio.get_running_loop().time() + _SILENCE_S)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "the rest of the body never came", "request_timeout") from None
    return data


def parse_object(data: bytes | bytearray) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object", "invalid_json")
    _check_nesting(value)
    if _SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ApiError(400, "the body has half of a surrogate pair", "invalid_json") from None
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _check_nesting(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested more than {MAX_NESTING} levels deep", "too_deep")
