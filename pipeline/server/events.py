"""A response of server-sent events, which is never silent for long."""

import asyncio
import contextlib
import time

from starlette.types import Message, Send

DONE = b"data: [DONE]\n\n"

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class EventStream:
    """Writes server-sent events to one client.

    The status goes out with the first write, so that an error before it can have its own.
    """

    def __init__(self, send: Send, request_id: str) -> None:
        self.begun = False
        self._send = send
        self._headers = [*_HEADERS, (b"x-request-id", request_id.encode())]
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
