"""What every command shares: signals, logging, error messages and the exit status."""

import contextlib
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from pipeline.errors import InputError, PipelineError


class Stopped(BaseException):
    """SIGINT or SIGTERM, raised in the main thread so that everything is closed in order."""

    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, _frame: object) -> NoReturn:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda *_: os._exit(128 + number))  # a second one does not wait
    raise Stopped(number)


def run_program(name: str, body: Callable[[], int | None]) -> NoReturn:
    """Run `body` and exit: 0 when done, 2 for bad input, 1 for a failure, 128 + n for signal n."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    logging.basicConfig(format=f"{name}: %(message)s")
    logging.getLogger("pipeline").setLevel(logging.DEBUG if _verbose() else logging.INFO)
    try:
        status = body() or 0
        sys.stdout.flush()
    except Stopped as stop:
        status = 128 + stop.number
    except BrokenPipeError:  # as in `pipeline-run ... | head`
        status = 128 + 13
    except Exception as error:
        status = _report(name, error)
    _leave(status)


def _report(name: str, error: Exception) -> int:
    """Print an error, and return its exit status."""
    if _verbose():
        traceback.print_exception(error)
    known = isinstance(error, PipelineError | OSError)
    text = str(error) if known else f"{error!r} (--verbose shows where)"
    print(f"{name}: error: {text}", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


def _leave(status: int) -> NoReturn:
    """Exit now. A thread may be deep in a kernel or a download, and nothing it holds is stored."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _verbose() -> bool:
    return "--verbose" in sys.argv[1:]
