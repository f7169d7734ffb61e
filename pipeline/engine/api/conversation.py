"""Conversations: requests whose state stays pinned in the prefix cache, and can be saved."""

import logging
import os
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pipeline.engine.kv_cache.prefix_cache import StateLostError
from pipeline.engine.output.tasks import Completion
from pipeline.engine.prompts import Prompt
from pipeline.engine.request import Pin
from pipeline.engine.sessions import TRIES, Messages, OutdatedError, check_target
from pipeline.errors import InputError, RingError
from pipeline.options import path as as_path
from pipeline.params.ring import SOLO

from .generation import Generation

if TYPE_CHECKING:
    from pipeline.engine.core import Engine

    from .ring import Ring

log = logging.getLogger(__name__)


class Conversation:
    """A series of turns. It pins their state, so that each computes only what its prompt adds."""

    def __init__(self, ring: "Ring") -> None:
        self._ring = ring
        self._pin = Pin()
        self._last: Generation | None = None
        self._engine: Engine | None = None  # while the ranks may hold something of it
        self._tokens: list[int] = []  # from which its state can be computed again

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Generation:
        """As Ring.stream, with the whole conversation so far as the prompt.

        A turn that is still running is cancelled.
        """
        if self._last:
            self._last.cancel()
        self._last = last = self._ring._submit(prompt, raw, sampling, self)
        self._engine, self._tokens = last._engine, last._task.request.tokens
        return last

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        return self.stream(prompt, raw=raw, **sampling).result()

    def save(self, path: str | os.PathLike[str]) -> int:
        """Write its state to a file once a running turn has ended. Returns how many tokens."""
        return save_with(self, Path(as_path(path)), [])

    def restore(self, path: str | os.PathLike[str]) -> int:
        """Take a file's state for its own. Returns how many tokens.

        A file that is damaged or another model's raises InputError, and changes nothing.
        """
        file, engine = Path(as_path(path)), self._ring._started()
        try:
            pin, tokens = engine.sessions.restore(file, engine.expert_mode == SOLO)
        except OutdatedError as error:
            log.warning("%s, so the state of its tokens is computed again", error)
            return len(self.generate(error.tokens, max_tokens=1).prompt_tokens)
        self.close()
        self._pin, self._engine, self._tokens = pin, engine, tokens
        return len(tokens)

    def close(self) -> None:
        """Free its cache on every rank. A later turn starts afresh."""
        if self._last:
            self._last.cancel()
        if self._engine:
            self._engine.unpin(self._pin)
        self._last, self._engine, self._tokens = None, None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def save_with(conversation: Conversation, path: Path, messages: Messages) -> int:
    """Save a conversation with a chat's messages. Evicted or lost state is computed again."""
    check_target(path)
    if conversation._last:
        wait([conversation._last._outcome])
    tokens = conversation._tokens[:-1] or conversation._tokens
    for left in reversed(range(TRIES)):
        if not (engine := conversation._engine):
            raise InputError(
                "the conversation has nothing to save: it has had no turn, or is closed"
            )
        try:
            return engine.sessions.save(conversation._pin, path, messages)
        except StateLostError:
            if left and conversation._engine:
                conversation.generate(tokens, max_tokens=1)
    raise RingError(
        f"the state for {path.name} was lost {TRIES} times before it could be saved, since memory "
        "is short or the ring keeps changing"
    )


def can_rewind(conversation: Conversation, position: int) -> bool:
    """Between turns: whether the state, if it were saved, could go on from that position."""
    return conversation._ring._started().sessions.can_rewind(conversation._pin, position)


def restore_for_all(ring: "Ring", path: Path) -> int:
    """Put a session in the prefix cache, unpinned. Returns how many tokens a prompt can reuse."""
    with ring.conversation() as conversation:
        conversation.restore(path)
        return ring._started().sessions.unpin(conversation._pin)


def before_next_turn(messages: Any) -> Any:
    """Messages that a template writes as it will once the user has answered.

    Many leave out a reply's thinking from then on, and saved state cannot always go back so far.
    """
    last = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last, dict) and last.get("role") == "assistant" and not last.get("tool_calls"):
        return [*messages, {"role": "user", "content": ""}]
    return messages
