"""The memory that open requests hold in the server, and which of them is ended when it is short.

Each request has a claim, which it raises before it allocates. Large requests may fill half of the
memory and small ones three quarters, so the first cannot shut out the second, and the replies
under way have room to grow. When they outgrow it, the largest is ended.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.options import shown_size

from .errors import ApiError

Result = TypeVar("Result")

CLAIM = "pipeline.claim"  # in the scope

_SMALL_BYTES = 1 << 18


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
            largest.release()

    async def compute(self, work: Callable[[], Result], has_schema: bool = False) -> Result:
        """Do some of the request's work off the event loop."""
        kind = "schema" if has_schema else "long" if self.size > _SMALL_BYTES else "short"
        return await asyncio.get_running_loop().run_in_executor(self._memory.threads[kind], work)

    def release(self) -> None:
        self._memory.claims.discard(self)
        self._memory.used -= self.size
        self.size, self.abort = 0, None

    def _set(self, part: str, size: int) -> None:
        if self in self._memory.claims:
            more, self._parts[part] = size - self._parts.get(part, 0), size
            self.size += more
            self._memory.used += more


class Claims:
    """Middleware that gives each request a claim, for as long as it lasts."""

    def __init__(self, app: ASGIApp, memory: RequestMemory) -> None:
        self._app, self._memory = app, memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[CLAIM] = claim = Claim(self._memory)
        try:
            await self._app(scope, receive, send)
        finally:
            claim.release()
