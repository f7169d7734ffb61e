"""The replies that are open: how many there may be, and which of them an id names."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from .errors import ApiError


class Open(Protocol):
    """A request that is under way, and can be ended by its id."""

    id: str

    def cancel(self) -> None: ...

    def abort(self, error: ApiError) -> None: ...


class Queue:
    """The open requests, by id. Each choice takes one place. It belongs to the event loop."""

    def __init__(self, limit: int) -> None:
        self.open = 0
        self._limit = limit
        self._replies: dict[str, Open] = {}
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
        if reply.id in self._replies:
            message = f"a request with the id {reply.id} is still open"
            raise ApiError(400, message, "invalid_value", "request_id")
        self._replies[reply.id] = reply
        self.open += choices
        try:
            yield
        finally:
            self.open -= choices
            del self._replies[reply.id]

    def cancel(self, id: str) -> None:
        if id not in self._replies:
            raise ApiError(
                404, f"no open request has the id {id!r:.140}", "request_not_found", "id"
            )
        self._replies[id].cancel()

    def close(self) -> None:
        """Fail the open replies, and refuse new ones."""
        self._closed = True
        for reply in self._replies.values():
            reply.abort(_stopping())


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping", "server_stopping")
