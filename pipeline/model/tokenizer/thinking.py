"""How a model sets its reasoning apart from its answer, as its template and prompt show."""

from dataclasses import dataclass
from typing import Self

from .interface import Tokenizer

THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<think:opensource>", "</think:opensource>"),  # Hy3's
    ("<|channel>thought", "<channel|>"),  # Gemma 4's, whose first is a token and a word
)
_ANSWER_TAGS = ("<response>", "</response>")  # Granite 3.3's


@dataclass(frozen=True)
class Thinking:
    """The tags round a model's reasoning, and whether the prompt has opened it."""

    opener: str
    closer: str
    opened: bool  # by the prompt, so that the reply begins inside the block
    expected: bool  # the model is known to think, and the prompt has not closed the block
    answer_tags: tuple[str, ...] = ()  # around the answer that follows the block

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: str) -> Self:
        source, added = tokenizer.template_source, tokenizer.vocabulary.added.ids
        known = [tags for tags in THINKING_TAGS if any(map(tokenizer.template_mentions, tags))]
        possible = [tags for tags in THINKING_TAGS if tags[1] in added]
        opener, closer = (known or possible or THINKING_TAGS)[0]
        end = prompt.rstrip()
        thinks = bool(known) or THINKING_TAGS[0][0] in added
        answer_tags = _ANSWER_TAGS if "".join(_ANSWER_TAGS) in source else ()
        expected = thinks and not end.endswith(closer)
        return cls(opener, closer, end.endswith(opener), expected, answer_tags)

    def begin(self, thought: str) -> str:
        """The block as far as this thought. An opener that ends in a word needs a line break."""
        if self.opener[-1].isalpha():
            thought = "\n" + thought.removeprefix("\n")
        return self.opener + thought

    def answer_at(self, reply: str) -> int | None:
        """Where the answer begins in a reply so far: at its end if it has not yet.

        None while the reply is too short to tell whether it begins with reasoning.
        """
        start = reply.lstrip()
        if not self.opened and not start.startswith(self.opener):
            return None if self.opener.startswith(start) else 0
        return len(reply) - len(reply.partition(self.closer)[2].lstrip())
