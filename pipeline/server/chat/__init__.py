"""From a request's messages to a prompt, and from the reply's text to OpenAI's deltas."""

from .preparing import Chat, prepare, prepare_text
from .reply import Delta, ReplyParser

__all__ = ["Chat", "Delta", "ReplyParser", "prepare", "prepare_text"]
