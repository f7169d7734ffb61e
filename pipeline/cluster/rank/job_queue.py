"""A computing thread's queue, which also tells how busy that thread is."""

import queue
import time
from collections.abc import Callable


class JobQueue(queue.SimpleQueue[Callable[[], None]]):
    """One thread takes from it, and is busy whenever it does not wait here."""

    _waits: tuple[float, float | None] = (0.0, None)  # those that ended, and when this one began

    def get(self, block: bool = True, timeout: float | None = None) -> Callable[[], None]:
        before, began = self._waits[0], time.perf_counter()
        self._waits = before, began
        try:
            return super().get(block, timeout)
        finally:
            self._waits = before + time.perf_counter() - began, None

    def clocks(self) -> tuple[float, float]:
        """The time now, and how much of it was spent waiting. For any thread."""
        (before, began), now = self._waits, time.perf_counter()
        return now, before + (0 if began is None else now - began)
