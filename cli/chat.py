"""--chat: a conversation in the terminal, one line a turn."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from pipeline import InputError, PipelineError, Ring

from .program import leave, report
from .text_files import show


def chat(ring: Ring, system: list[dict[str, str]], sampling: dict[str, Any]) -> None:
    ring.tokenize([*system, {"role": "user", "content": ""}])  # fails now without a template
    with ring, ring.conversation() as conversation:
        waiting = threading.Event()
        threading.Thread(target=_exit_on_failure, args=(ring, waiting), daemon=True).start()
        messages = list(system)
        for line in _lines(waiting):
            if line == "/clear":
                messages = list(system)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = conversation.stream(asked, **sampling)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"{error} /clear starts a new chat.", file=sys.stderr)
                continue
            for piece in reply:
                show(piece)
            show("\n")
            messages = [*asked, {"role": "assistant", "content": reply.result().text}]


def _lines(waiting: threading.Event) -> Iterator[str]:
    terminal = sys.stdin.isatty()
    if terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        print("/clear starts again; /exit or Ctrl-D ends.", file=sys.stderr)
    while True:
        waiting.set()
        try:
            line = input("> " if terminal and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise InputError("standard input is not UTF-8") from None
        finally:
            waiting.clear()
        if line == "/exit":
            return
        if line:
            yield line


def _exit_on_failure(ring: Ring, waiting: threading.Event) -> None:
    """The main thread cannot hear of a lost rank while it waits for a line."""
    try:
        ring.wait()
    except PipelineError as error:
        waiting.wait()
        ring.close()
        leave(report("pipeline-run", error))
