"""The terminal of a chat: reading messages, with editing and history, and what Ctrl-C does."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from pipeline import InputError, progress

log = logging.getLogger("pipeline")

HISTORY_VARIABLE = "PIPELINE_HISTORY"
QUOTES = '"""'
_HISTORY_LINES = 1000


class Terminal:
    """Standard input. Unless someone types there, it has no prompt and keeps no history."""

    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._prompts = self.is_interactive and sys.stdout.isatty()
        self._history: Path | None = None
        if self._prompts:
            self._open_history()

    def read(self) -> str:
        """The next message. One between triple quotes may have several lines. Raises EOFError."""
        progress.lend_line(True)
        try:
            line = self._line("> ").strip()
            if not (self.is_interactive and line.startswith(QUOTES)):
                return line
            text = line.removeprefix(QUOTES)
            while not text.rstrip().endswith(QUOTES):
                text += "\n" + self._line(". ")
            return text.rstrip().removesuffix(QUOTES).strip()
        finally:
            progress.lend_line(False)
            self._save_history()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside, Ctrl-C at a terminal raises KeyboardInterrupt. It otherwise ends the program."""
        if not self.is_interactive:
            yield
            return
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _line(self, prompt: str) -> str:
        try:
            return input(prompt if self._prompts else "")
        except UnicodeDecodeError:
            raise InputError("standard input is not UTF-8") from None

    def _open_history(self) -> None:
        if sys.platform == "win32":  # whose console edits lines by itself
            return
        with contextlib.suppress(ImportError):
            import readline  # importing it gives input() editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
            readline.set_history_length(_HISTORY_LINES)
            usual = Path(platformdirs.user_state_dir("pipeline-run"), "history")
            if name := os.environ.get(HISTORY_VARIABLE, str(usual)):
                try:
                    (path := Path(name).expanduser()).parent.mkdir(parents=True, exist_ok=True)
                    path.touch(0o600)
                    if path.stat().st_size:
                        readline.read_history_file(path)
                    self._history = path
                except OSError as error:
                    log.warning("no history is kept in %s: %s", name, error.strerror)

    def _save_history(self) -> None:
        if sys.platform != "win32" and self._history:
            import readline

            with contextlib.suppress(OSError):
                readline.write_history_file(self._history)
