"""--chat: a conversation in the terminal, one line a turn."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

from pipeline import Conversation, InputError, PipelineError, Ring, RingError
from pipeline.engine.api.ring import engine_of
from pipeline.system.processes import interrupt_self

from .program import Stopped
from .session import SessionFile
from .text_files import show

log = logging.getLogger("pipeline")
Messages = list[dict[str, str]]


def chat(
    ring: Ring, system: Messages, sampling: dict[str, Any], session: SessionFile | None
) -> None:
    ring.tokenize([*system, {"role": "user", "content": ""}])  # fails now without a template
    with ring, ring.conversation() as conversation:
        messages = _resumed(session, conversation, system) if session else system
        for line in _lines(ring):
            if line == "/clear":
                messages = system
                continue
            try:
                asked = [*messages, {"role": "user", "content": line}]
                messages = _turn(conversation, asked, sampling)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                log.warning("%s (/clear starts a new chat)", error)
            except RingError as error:
                if not sys.stdin.isatty() or engine_of(ring).ended.done():
                    raise
                log.warning("%s (the chat is kept, so you can ask again)", error)
            else:
                if session:
                    _save(session, conversation, messages)


def _resumed(session: SessionFile, conversation: Conversation, system: Messages) -> Messages:
    """A --system takes the place of the one that was saved."""
    session.restore(conversation)
    if session.messages:
        log.info("going on with a chat of %d messages", len(session.messages))
    return system + [one for one in session.messages if not (system and one["role"] == "system")]


def _save(session: SessionFile, conversation: Conversation, messages: Messages) -> None:
    try:
        session.save_chat(conversation, messages)
    except PipelineError as error:
        if not sys.stdin.isatty():
            raise
        log.warning("%s (the chat is kept, and the next turn tries again)", error)


def _turn(conversation: Conversation, messages: Messages, sampling: dict[str, Any]) -> Messages:
    reply = conversation.stream(messages, **sampling)
    for piece in reply:
        show(piece)
    show("\n")
    done = reply.result()
    log.debug("%d of %d prompt tokens were cached", done.cached_tokens, len(done.prompt_tokens))
    if done.finish_reason == "length" and sampling.get("max_tokens") != len(done.tokens):
        log.warning("a full context or memory cut the reply short (/clear starts a new chat)")
    return [*messages, {"role": "assistant", "content": done.text}]


def _lines(ring: Ring) -> Iterator[str]:
    """What the user types. A rank that is lost meanwhile interrupts the wait for it."""
    waiting, failures = threading.Event(), []

    def interrupt_on_failure() -> None:
        try:
            ring.wait()
        except PipelineError as error:
            failures.append(error)
            waiting.wait()
            interrupt_self()  # so that readline restores the terminal

    threading.Thread(target=interrupt_on_failure, daemon=True).start()
    terminal = sys.stdin.isatty()
    if terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        log.info("/clear starts again; /exit or Ctrl-D ends")
    while True:
        try:
            waiting.set()
            line = input("> " if terminal and sys.stdout.isatty() else "").strip()
            waiting.clear()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise InputError("standard input is not UTF-8") from None
        except Stopped:
            if failures:
                raise failures[0] from None
            raise
        if line == "/exit":
            return
        if line:
            yield line
