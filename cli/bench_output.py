"""Tables on standard output and progress on standard error, for pipeline-bench."""

import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType

    from pipeline.bench.output import Progress

_WIDTH_IN_A_FILE = 200
_SECONDS_BETWEEN_LOG_LINES = 5
_ERASE = "\r\x1b[K"


def print_rich(renderable: "RenderableType") -> None:
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE).print(renderable)


@contextlib.contextmanager
def progress_line() -> Iterator["Progress"]:
    """Shows each step on a line of its own, unless the steps are counted.

    Counted steps share one line on a terminal, and appear now and then in a log. The line is
    drawn only when called, since an animation would take time from what is being timed.
    """
    in_place = sys.stderr.isatty()
    last_logged = -math.inf
    since: tuple[int, float] | None = None  # from the second step, since the first one loads

    def show(step: str, done: int = 0, total: int = 0) -> None:
        nonlocal last_logged, since
        if not total:
            print(step, file=sys.stderr, flush=True)
            return
        now, line = time.monotonic(), f"{100 * done // total:3d}% {step}"
        if since:
            left = (now - since[1]) / max(done - since[0], 1) * (total - done)
            line += f" ({timedelta(seconds=round(left))} left)"
        elif done:
            since = done, now
        if in_place:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(_ERASE + line[: width - 1], end="", file=sys.stderr, flush=True)
        elif now - last_logged >= _SECONDS_BETWEEN_LOG_LINES:
            last_logged = now
            print(line, file=sys.stderr, flush=True)

    def erase(_record: object = None) -> bool:
        if in_place:
            print(_ERASE, end="", file=sys.stderr, flush=True)
        return True

    with contextlib.ExitStack() as stack:
        stack.callback(erase)
        for handler in logging.getLogger().handlers:  # so that a log line starts on a clean one
            handler.addFilter(erase)
            stack.callback(handler.removeFilter, erase)
        yield show
