"""A transfer's progress: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import sys
import threading
import time
from typing import TYPE_CHECKING, ClassVar

from pipeline.options import shown_size

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

log = logging.getLogger(__name__)

_LINE_EVERY_S = 2.0
_WIDTH = 20


class Bar:
    """The progress of one transfer."""

    # A terminal takes one live display, so transfers that run at once share it.
    _display: ClassVar["Progress | None"] = None
    _last_words: ClassVar[list[str]] = []  # held back, since a log line would tear the display
    _lock: ClassVar = threading.Lock()

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._began = self._last_line = time.monotonic()
        self._task: TaskID | None = None
        self._closed = False
        if log.isEnabledFor(logging.INFO) and sys.stderr and sys.stderr.isatty():
            with Bar._lock:
                Bar._display = Bar._display or _new_display()
                self._task = Bar._display.add_task(label, total=total)
        else:
            log.info("%s", self._line())

    def advance(self, count: int) -> None:
        self._done = min(self._done + count, self._total)
        if self._task is not None and Bar._display:
            Bar._display.update(self._task, completed=self._done)
        elif self._done < self._total and time.monotonic() - self._last_line >= _LINE_EVERY_S:
            log.info("%s", self._line())

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        ending = "in" if self._done == self._total else "when it broke off after"
        line = f"{self._line()} {ending} {time.monotonic() - self._began:.1f} s"
        with Bar._lock:
            Bar._last_words.append(line)
            if self._task is not None and Bar._display:
                Bar._display.remove_task(self._task)
                if Bar._display.tasks:
                    return
                Bar._display.stop()
                Bar._display = None
            while Bar._last_words:
                log.info("%s", Bar._last_words.pop(0))

    def _line(self) -> str:
        self._last_line = time.monotonic()
        bar = ("#" * (_WIDTH * self._done // self._total)).ljust(_WIDTH, ".")
        return f"{self._label} [{bar}] {shown_size(self._done)} of {shown_size(self._total)}"


def _new_display() -> "Progress":
    from rich import progress  # late: a worker with no terminal need not hold it in memory
    from rich.console import Console
    from rich.table import Column

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(True, Column(no_wrap=True)),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    display.start()
    return display
