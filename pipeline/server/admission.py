"""What a request needs to run: a place in the queue, memory, and a body within the limits.

Each request has a claim on memory, which it raises before it allocates. Large requests may fill
half of the memory and small ones three quarters, so the first cannot shut out the second, and the
replies under way have room to grow. When they outgrow it, the largest is ended.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, Protocol, TypeVar

from starlette.requests import ClientDisconnect, Request

from pipeline.options import shown_size

from .responses import ApiError

Result = TypeVar("Result")

CLAIM = "pipeline.claim"  # in the scope
MAX_NESTING = 64

_SMALL_BYTES = 1 << 18  # of a small request's claim
_SILENCE_S = 30  # in the middle of a body
_LEAST_RATE = 1 << 15  # bytes a second, on average, after that much grace
_QUICK_BYTES = 1 << 16  # a larger body is checked off the event loop
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ASTRAL = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_TEXT_COPIES = 4  # as a body is parsed, and as its chat is rendered
_VALUE_BYTES, _CONTAINER_BYTES = 64, 320  # a message is copied on its way to the template


class Open(Protocol):
    """A request that is under way, and can be ended by its id."""

    id: str
    user: str

    def cancel(self) -> None: ...

    def abort(self, error: ApiError) -> None: ...


class Queue:
    """The open requests, by user and id. A choice takes a place. It belongs to the event loop."""

    def __init__(self, limit: int) -> None:
        self.open = 0
        self._limit = limit
        self._replies: dict[tuple[str, str], Open] = {}
        self._closed = False

    def require_room(self, choices: int) -> None:
        if self._closed:
            raise _stopping()
        if choices > self._limit:  # a 429 would be tried again in vain
            message = f"{choices} choices can never fit a queue of {self._limit} (--max-queue)"
            raise ApiError(400, message, "invalid_value", "n")
        if self.open + choices > self._limit:
            message = f"the queue is full: {self.open} of {self._limit} replies are open"
            raise ApiError(429, f"{message} (--max-queue); try again soon", "queue_full")

    @contextlib.contextmanager
    def place(self, reply: Open, choices: int) -> Iterator[None]:
        self.require_room(choices)
        if (key := (reply.user, reply.id)) in self._replies:
            message = f"a request with the id {reply.id} is still open"
            raise ApiError(400, message, "invalid_value", "request_id")
        self._replies[key] = reply
        self.open += choices
        try:
            yield
        finally:
            self.open -= choices
            del self._replies[key]

    def cancel(self, user: str, id: str) -> None:
        if (user, id) not in self._replies:
            message = f"no open request has the id {id!r:.140}"
            raise ApiError(404, message, "request_not_found", "id")
        self._replies[user, id].cancel()

    def close(self) -> None:
        """Fail the open replies, and refuse new ones."""
        self._closed = True
        for reply in self._replies.values():
            reply.abort(_stopping())


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping", "server_stopping")


class RequestMemory:
    """The memory that all open requests have claimed, and the threads that work for them.

    It belongs to the event loop. `limit` gives bytes, which a swap of models may change.
    """

    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit = limit
        self.used = 0
        self.claims: set[Claim] = set()
        # Work takes memory too, so little runs at once. No kind waits behind another.
        self.threads = {kind: ThreadPoolExecutor(1, kind) for kind in ("short", "long", "schema")}


class Claim:
    """One request's memory, in named parts."""

    def __init__(self, memory: RequestMemory) -> None:
        self.size = 0
        self.body_bytes = 0
        self.abort: Callable[[ApiError], None] | None = None  # set once it has a reply under way
        self._memory = memory
        self._parts: dict[str, int] = {}
        memory.claims.add(self)

    def need(self, part: str, size: int) -> None:
        """Set a part's size, or raise ApiError."""
        limit, more = self._memory.limit(), size - self._parts.get(part, 0)
        total = self.size + more
        if more > 0 and total > limit // 2:
            raise ApiError(
                400,
                f"the request needs {shown_size(total)} of memory or more, for its {part}, and "
                f"one may have {shown_size(limit // 2)} (see --max-memory)",
                "request_too_large",
            )
        room = limit * 3 // 4 if total <= _SMALL_BYTES else limit // 2
        if more > 0 and self._memory.used + more > room:
            message = "other requests hold the memory that this one needs; try again soon"
            raise ApiError(429, message, "memory_full")
        self._set(part, size)

    def grow(self, part: str, size: int) -> None:
        """Set a part's size after the event. That may abort this request, or a larger one."""
        memory = self._memory
        self._set(part, size)
        while memory.used > memory.limit():
            replies = [one for one in memory.claims if one.abort]
            if not (largest := max(replies, key=lambda one: one.size, default=None)):
                return
            error = ApiError(
                400,
                f"the reply grew to {shown_size(largest.size)}, and all together may have "
                f"{shown_size(memory.limit())} (see --max-memory). Ask for fewer choices, tokens "
                "or top_logprobs",
                "reply_too_large",
            )
            assert largest.abort
            largest.abort(error)
            largest.close()

    async def compute(self, work: Callable[[], Result], has_schema: bool = False) -> Result:
        """Do some of the request's work off the event loop."""
        kind = "schema" if has_schema else "long" if self.size > _SMALL_BYTES else "short"
        return await asyncio.get_running_loop().run_in_executor(self._memory.threads[kind], work)

    def close(self) -> None:
        self._memory.claims.discard(self)
        self._memory.used -= self.size
        self.size, self.abort = 0, None

    def _set(self, part: str, size: int) -> None:
        if self in self._memory.claims:
            more, self._parts[part] = size - self._parts.get(part, 0), size
            self.size += more
            self._memory.used += more


async def read_body(request: Request, parse: Callable[[dict[str, Any]], Result]) -> Result:
    """Read the body, and validate it with `parse`. The memory for both is claimed first."""
    claim: Claim = request.scope[CLAIM]
    data = await _read(request, request.app.state.settings.max_body, claim)
    claim.body_bytes = len(data)
    claim.need("body", memory_for(data))
    if len(data) <= _QUICK_BYTES:
        return parse(_decode(data))
    return await claim.compute(lambda: parse(_decode(data)))


def memory_for(data: bytes | bytearray) -> int:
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
        message = "the rest of the body did not come in time"
        raise ApiError(408, message, "request_timeout") from None
    return data


def _decode(data: bytearray) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
        value = json.loads(text, parse_constant=_refuse_constant)
        if not isinstance(value, dict):
            raise ApiError(400, "the body must be a JSON object", "invalid_json")
        _check_nesting(value)
    except RecursionError:
        message = f"the body is nested more than {MAX_NESTING} levels deep"
        raise ApiError(400, message, "too_deep") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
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
    raise RecursionError  # as the parser does for a far deeper one
