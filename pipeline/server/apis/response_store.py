"""The responses that `previous_response_id` can go on from. They are kept in memory."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from pipeline.server.responses import ApiError

_ENTRY_BYTES = 512


class Stored(NamedTuple):
    """As JSON, whose size is known."""

    response: bytes
    messages: bytes  # the chat up to its end, without the instructions

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + _ENTRY_BYTES


class ResponseStore:
    """One user's latest responses, within `limit` bytes. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, id: str, stored: Stored) -> None:
        with self._lock:
            self._drop(id)
            if stored.size <= self._limit:
                self._entries[id] = stored
                self._size += stored.size
            while self._size > self._limit:
                self._drop(next(iter(self._entries)))

    def get(self, id: str, param: str = "id") -> Stored:
        with self._lock:
            if id not in self._entries:
                message = f"no response {id!r:.140} is stored; old ones make way for new ones"
                raise ApiError(404, message, "response_not_found", param)
            self._entries.move_to_end(id)
            return self._entries[id]

    def delete(self, id: str) -> None:
        self.get(id)
        with self._lock:
            self._drop(id)

    def _drop(self, id: str) -> None:
        if stored := self._entries.pop(id, None):
            self._size -= stored.size
