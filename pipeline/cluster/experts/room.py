"""A peer's memory, shared among the ranks whose experts it holds."""

import logging
import threading
from collections.abc import Sequence

from ...errors import InputError
from ...options import shown_size
from ...params import ContextParams
from ...system.free_memory import free_memory
from ..report import rss

log = logging.getLogger(__name__)

_SCRATCH_BYTES = 64 << 20  # for jobs and their sums
_STREAMED_SHARE = 7 / 8  # of the room; the rest is for any rank that comes later


class Room:
    """Counts what it has promised, since loads overlap and streamed experts arrive over time."""

    def __init__(self, params: ContextParams) -> None:
        self._params, self._idle = params, rss()
        self._promised: dict[object, int] = {}
        self._lock = threading.Lock()

    def take(self, owner: object, sizes: Sequence[tuple[int, int]]) -> int | None:
        """None if the experts fit, or else the bytes within which to stream them.

        `sizes` has each layer's count of experts, and the bytes of one.
        """
        params, largest = self._params, max(each for _, each in sizes)
        if params.device != "cpu":
            return None
        need = sum(count * each for count, each in sizes)
        need = min(need, params.expert_cache or (params.expert_slots or 0) * largest or need)
        with self._lock:
            used, room = rss(), min(free_memory().values())
            if params.max_memory:
                room = min(room, params.max_memory - used)
            room -= _SCRATCH_BYTES + max(sum(self._promised.values()) - (used - self._idle), 0)
            if room < largest:
                lacking = shown_size(largest - room)
                raise InputError(f"it lacks {lacking} of memory even to read experts from disk")
            budget = None if need <= room else int(room * _STREAMED_SHARE)
            self._promised[owner] = budget or need
        if budget:
            shown = shown_size(need), shown_size(room)
            log.warning("the experts need %s and %s is free, so they are read from disk", *shown)
        return budget

    def give_back(self, owner: object) -> None:
        with self._lock:
            self._promised.pop(owner, None)
