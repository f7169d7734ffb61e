"""From a request's messages to a prompt, and from the reply's text to OpenAI's deltas."""

from .checks import ChatError
from .preparing import Chat, prepare, prepare_text
from .reply import Delta, ReplyParser

__all__ = ["Chat", "ChatError", "Delta", "ReplyParser", "prepare", "prepare_text"]
