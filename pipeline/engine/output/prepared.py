"""A prompt that is ready to run."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.model.tokenizer.thinking import Thinking

from .grammar import Grammar


@dataclass(frozen=True)
class Prepared:
    """A prompt's ids and the rules for its reply. Any number of requests may start from it."""

    tokens: Sequence[int]
    is_reply: bool  # the chat template made it, and the reply has not begun
    grammar: Grammar | None = None
    shown: frozenset[int] = frozenset()  # control tokens that add their names to the text
    penalises_reply: bool = False  # presence and frequency count the whole reply, and only that
    thinking: Thinking | None = None  # if the reply may begin with reasoning
