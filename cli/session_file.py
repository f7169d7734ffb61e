"""--session: the file that a run's state comes from, and goes back to."""

import logging
from pathlib import Path

from pipeline import Conversation, InputError
from pipeline.engine.api.engine import before_next_turn, can_rewind, save_with
from pipeline.engine.output.tasks import Prepared
from pipeline.engine.sessions import Messages, check_target, read_header
from pipeline.options import path

log = logging.getLogger("pipeline")


class SessionFile:
    """Making one refuses a file that the run could not safely replace."""

    def __init__(self, name: str, is_chat: bool) -> None:
        self._path = Path(path(name))
        self._exists = check_target(self._path)
        self.messages = read_header(self._path).messages if self._exists else []
        if self.messages and not is_chat:
            raise InputError(f"the session {name} holds a chat, which only --chat can go on with")

    def restore(self, conversation: Conversation) -> None:
        if self._exists:
            try:
                tokens = conversation.restore(self._path)
            except InputError as error:
                log.warning("%s. The prompt is computed afresh.", str(error).removesuffix("."))
            else:
                log.info("restored %d tokens from %s", tokens, self._path)

    def save(self, conversation: Conversation, prompt: Prepared) -> None:
        """With the reply, unless the model could not then go back to the prompt."""
        if not can_rewind(conversation, len(prompt.tokens) - 1):
            conversation.generate(prompt, max_tokens=1)
        log.info("saved %d tokens in %s", conversation.save(self._path), self._path)

    def save_chat(self, conversation: Conversation, messages: Messages) -> None:
        try:
            conversation.generate(before_next_turn(messages), max_tokens=1)
        except InputError as error:
            log.debug("no further turn fits, so the state is saved as it is: %s", error)
        save_with(conversation, self._path, messages)
