"""A request's body as a JSON object, within the limits on its size, memory and nesting."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request

from pipeline.options import shown_size

from .errors import ApiError
from .memory import CLAIM, Claim

Parsed = TypeVar("Parsed")

MAX_NESTING = 64
_SILENCE_S = 30  # in the middle of a body
_LEAST_RATE = 1 << 15  # bytes a second, on average, after that much grace
_QUICK_BYTES = 1 << 16  # a larger body is checked off the event loop
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ASTRAL = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_TEXT_COPIES = 4  # as a body is parsed, and as its chat is rendered
_VALUE_BYTES, _CONTAINER_BYTES = 64, 320  # a message is copied on its way to the template


async def read_body(request: Request, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    """Read the body, and validate it with `parse`. The memory for both is claimed first."""
    claim: Claim = request.scope[CLAIM]
    data = await _read(request, request.app.state.settings.max_body, claim)
    claim.body_bytes = len(data)
    claim.need("body", _memory_for(data))
    if len(data) <= _QUICK_BYTES:
        return parse(_decode(data))
    return await claim.compute(lambda: parse(_decode(data)))


def _memory_for(data: bytearray) -> int:
    """An upper bound on the body's size as Python objects. Punctuation in strings counts too."""
    width = 1  # of each character of a string, which is that of its widest
    if not data.isascii() or b"\\u" in data:
        width = 4 if _ASTRAL.search(data) else 2
    values, containers = sum(map(data.count, b",:")), sum(map(data.count, b"[{"))
    text = len(data) * width * _TEXT_COPIES
    return text + values * _VALUE_BYTES + containers * _CONTAINER_BYTES


async def _read(request: Request, limit: int, claim: Claim) -> bytearray:
    too_large = f"the body is larger than {shown_size(limit)} (--max-body)"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large, "request_too_large")
    data, now = bytearray(), asyncio.get_running_loop().time
    began = now()
    try:
        async with asyncio.timeout(_SILENCE_S) as deadline:
            async for piece in request.stream():
                if len(data) + len(piece) > limit:
                    raise ApiError(413, too_large, "request_too_large")
                claim.need("body", len(data) + len(piece))
                data += piece
                deadline.reschedule(min(now(), began + len(data) / _LEAST_RATE) + _SILENCE_S)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(
            408, "the rest of the body did not come in time", "request_timeout"
        ) from None
    return data


def _decode(data: bytearray) -> dict[str, Any]:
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
