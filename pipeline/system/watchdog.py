"""A watchdog that tells a hung computing thread from a slow one, by the progress it reports.

Processor time says nothing, since a hung thread may spin. So the code of a step calls `begin`
before each piece of work, such as a layer, and the piece is allowed a time that grows with its
size. Outside a step, `begin` and `advance` do nothing.
"""

import threading
import time
from collections.abc import Callable
from typing import Self

from .processes import bytes_read

STUCK_TIMEOUTS = 5  # any piece of work is allowed this many --peer-timeouts
SLOWEST_BYTES_PER_S = 1e6  # of a disk
_LEAST_S = 10.0
_SLOWEST_OPERATIONS_PER_S = 5e8  # well below one core of a small board, without vectors
_LOOK_EVERY_S = 0.25

_this_thread = threading.local()


class Watchdog:
    """A timer that calls `alarm` with a message when the current step has stopped making progress.

    It watches one step at a time. `alarm` is called on the watchdog's own thread.
    """

    def __init__(self, alarm: Callable[[str], None] = lambda problem: None) -> None:
        self.problem = ""  # for as long as the step is stuck
        self._alarm = alarm
        self._base_s: float | None = None  # None between steps
        self._work_s = 0.0
        self._marks = 0
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    def step(self, peer_timeout: float) -> Self:
        """Watch this thread until the end of the `with` that this begins."""
        self._marks += 1
        self._base_s, self._work_s = max(STUCK_TIMEOUTS * peer_timeout, _LEAST_S), 0.0
        return self

    def __enter__(self) -> None:
        _this_thread.watchdog = self

    def __exit__(self, *_: object) -> None:
        _this_thread.watchdog = self._base_s = None

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        seen: object = None
        still_s = limit_s = 0.0
        slack, looked = 1, time.monotonic()
        while not self._closed.wait(_LOOK_EVERY_S):
            now, base_s = time.monotonic(), self._base_s
            passed_s = min(now - looked, 2 * _LOOK_EVERY_S)  # a paused process is not a hung one
            looked, before = now, seen
            seen = None if base_s is None else (self._marks, bytes_read())
            if base_s is None or seen != before:
                if still_s > limit_s / 2:  # the work was slow but not stuck, and may get slower
                    slack *= 2
                still_s, self.problem = 0.0, ""
                continue
            still_s, limit_s = still_s + passed_s, slack * (base_s + self._work_s)
            if still_s > limit_s and not self.problem:
                self.problem = f"its computing thread has made no progress for {still_s:.0f} s"
                self._alarm(self.problem)


def begin(operations: float) -> None:
    """Report that this thread starts a piece of work of up to so many arithmetic operations."""
    if watchdog := getattr(_this_thread, "watchdog", None):
        watchdog._marks += 1
        watchdog._work_s = operations / _SLOWEST_OPERATIONS_PER_S


def advance(wait_s: float = 0.0) -> None:
    """Report progress in this thread's piece of work, which may now wait for up to `wait_s`."""
    if watchdog := getattr(_this_thread, "watchdog", None):
        watchdog._marks += 1
        watchdog._work_s = max(watchdog._work_s, wait_s)


def allowance() -> float:
    """The seconds that this thread's present piece of work may take. Outside a step, a minute."""
    watchdog = getattr(_this_thread, "watchdog", None)
    return float(watchdog._base_s + watchdog._work_s) if watchdog else 60.0
