"""What every program shares: its commands, --config, signals, logging and the exit status."""

import contextlib
import io
import logging
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import NoReturn

from pipeline import ContextParams, progress
from pipeline.errors import InputError, PipelineError

from .flags import Commands, Parser, add_version

_CONFIG_HELP = "take the flags that apply here from pipeline-run's TOML file"


class Stopped(BaseException):
    """SIGINT or SIGTERM, raised in the main thread so that everything is closed in order."""

    def __init__(self, number: int) -> None:
        self.number = number


class _BelowProgress(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes the log on standard error, where a line of progress may stand."""

    def emit(self, record: logging.LogRecord) -> None:
        progress.erase()
        super().emit(record)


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
    logging.basicConfig(format=f"{name}: %(message)s", handlers=[_BelowProgress()])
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
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # a thread may be deep in a kernel or a download, and holds nothing to store


def _report(name: str, error: Exception) -> int:
    """Print an error, and return its exit status."""
    progress.lend_line(True)
    if _verbose():
        traceback.print_exception(error)
    known = isinstance(error, PipelineError | OSError)
    text = str(error) if known else f"{error!r} (--verbose shows where)"
    print(f"{name}: error: {text}", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


def _verbose() -> bool:
    return "--verbose" in sys.argv[1:]


def command_parser(prog: str, about: str, examples: str, add: Callable[[Commands], None]) -> Parser:
    """The parser of a program of several commands, which `add` declares."""
    parser = Parser(prog=prog, description=about, epilog=examples)
    add_version(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add(commands)
    for command in commands.choices.values():
        if shared := {one.dest for one in command.actions.values()} & {*ContextParams.options()}:
            command.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
            command.set_defaults(configurable=shared)
    return parser


def run_command(flags: Namespace) -> int | None:
    """Run the command that the flags name, with what --config adds to them."""
    command: Callable[[Namespace], int | None] = flags.command
    if getattr(flags, "config", None) is None:
        return command(flags)

    from .config_file import ConfigFile

    with ConfigFile(flags.config).applied(flags):
        return command(flags)
