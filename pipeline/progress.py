"""The progress of slow work: one line that a terminal redraws, or else lines in the log.

Work that ends within a moment shows nothing, so any wait may have a Progress.
"""

import logging
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Self

from .options import shown_size

log = logging.getLogger(__name__)

BYTES, LAYERS = "bytes", "layers"
SHOWN_AFTER_S = 1.5
_TICK_S = 0.2
_LINE_EVERY_S, _STILL_LINE_EVERY_S = 2.0, 10.0  # in the log; the second while nothing advances
_IDLE_TICKS = 50  # after which the display's thread ends
_MOST_SHOWN = 3
_WIDTH = 20


class Progress:
    """One piece of work, of `total` units if that is known. Any thread may advance or close it.

    `read` gives the units done, in place of calls to `advance`. One that `is_outer` contains
    others, and shows only while none of those does. One that `is_reported` is logged when it ends,
    however quick it was.
    """

    def __init__(
        self,
        label: str,
        total: int = 0,
        unit: str = BYTES,
        read: Callable[[], int] | None = None,
        *,
        is_outer: bool = False,
        is_reported: bool = False,
    ) -> None:
        self.label, self.total, self.unit, self.is_outer = label, total, unit, is_outer
        self._read, self._done, self._is_reported = read, 0, is_reported
        self._began = time.monotonic()
        self._logged_at, self._logged = self._began - _STILL_LINE_EVERY_S, 0
        _display.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def done(self) -> int:
        return min(self._read() if self._read else self._done, self.total)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def advance(self, count: int = 1) -> None:
        self._done += count

    def close(self) -> None:
        if _display.remove(self) and self._is_reported:
            ending = "in" if self.done == self.total else "when it broke off after"
            log.info("%s %s %.1f s", self._line(), ending, self.seconds)

    def __str__(self) -> str:
        return f"{self._line()}, {self.seconds:.0f} s"

    def _line(self) -> str:
        if not self.total:
            return self.label
        done, total = self.done, self.total
        bar = ("#" * (_WIDTH * done // total)).ljust(_WIDTH, ".")
        if self.unit == BYTES:
            return f"{self.label} [{bar}] {shown_size(done)} of {shown_size(total)}"
        return f"{self.label} [{bar}] {done:,} of {total:,} {self.unit}"

    def _log_if_due(self) -> None:
        now, done = time.monotonic(), self.done
        pause = _STILL_LINE_EVERY_S if done == self._logged else _LINE_EVERY_S
        if now >= self._logged_at + pause:
            self._logged_at, self._logged = now, done
            log.info("%s", self)


class _Display:
    """All that is under way in this process, and the thread that shows it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Work that its owner has dropped is not under way, whether or not it was closed.
        self._open: weakref.WeakKeyDictionary[Progress, None] = weakref.WeakKeyDictionary()
        self._is_running = self._is_drawn = self._is_lent = False
        self._shown_until = 0.0  # when the last slow work ended

    def add(self, progress: Progress) -> None:
        with self._lock:
            self._open[progress] = None
            if not self._is_running and log.isEnabledFor(logging.INFO):
                self._is_running = True
                threading.Thread(target=self._run, name="progress", daemon=True).start()

    def remove(self, progress: Progress) -> bool:
        with self._lock:
            was_open = progress in self._open
            self._open.pop(progress, None)
            if was_open and progress.seconds >= SHOWN_AFTER_S:
                self._shown_until = time.monotonic()
            if not self._open:
                self.erase()
        return was_open

    def under_way(self, after_s: float | None = None) -> list[Progress]:
        """What has lasted so long, or by default long enough to be shown."""
        after_s = SHOWN_AFTER_S if after_s is None else after_s
        with self._lock:
            slow = [one for one in self._open if one.seconds >= after_s]
        outer = slow[-1:] if time.monotonic() > self._shown_until + after_s else []
        return ([one for one in slow if not one.is_outer] or outer)[:_MOST_SHOWN]

    def erase(self) -> None:
        """Clear the terminal's line, before something else is written there."""
        with self._lock:
            if self._is_drawn:
                self._is_drawn = False
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def lend_line(self, is_lent: bool) -> None:
        """Draw nothing for as long as the terminal's line holds a reply or a prompt."""
        with self._lock:
            self._is_lent = is_lent
            self.erase()

    def _run(self) -> None:
        idle = 0
        while True:
            time.sleep(_TICK_S)
            with self._lock:
                idle = 0 if self._open else idle + 1
                if idle > _IDLE_TICKS:
                    self._is_running = False
                    return
                shown = self.under_way()
                if sys.stderr and sys.stderr.isatty():
                    self._draw("; ".join(map(str, shown)))
                    continue
            for progress in shown:
                progress._log_if_due()

    def _draw(self, line: str) -> None:
        if not line or self._is_lent:
            self.erase()
        else:
            self._is_drawn, width = True, shutil.get_terminal_size().columns - 1
            print(f"\r{line[:width]}\x1b[K", end="", file=sys.stderr, flush=True)


_display = _Display()
under_way, erase, lend_line = _display.under_way, _display.erase, _display.lend_line
