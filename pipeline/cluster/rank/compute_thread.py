"""A rank's compute thread, and the queue through which other threads give it jobs."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .model_runner import ModelRunner

log = logging.getLogger(__name__)


class JobQueue(queue.SimpleQueue[Callable[[], None]]):
    """A compute thread's jobs. The thread counts as busy whenever it does not wait in `get`."""

    # The seconds of all finished waits, and when the present one began. Replaced as a whole.
    _waits: tuple[float, float | None] = (0.0, None)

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


def start_compute_thread(runner: ModelRunner) -> JobQueue:
    """Start a worker's compute thread, which does the jobs of the returned queue in order."""

    def run() -> None:
        while True:
            try:
                jobs.get()()
            except Exception as error:  # such as a lost device's, when its memory is freed
                log.warning("this rank lets its layers go, after %r", error)
                with suppress(Exception):
                    runner.unload()

    jobs = JobQueue()
    threading.Thread(target=run, name="compute", daemon=True).start()
    return jobs
