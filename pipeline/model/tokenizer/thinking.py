"""How a model sets its reasoning apart from its answer, as its template and prompt show."""

from dataclasses import dataclass
from typing import Self

from pipeline.model.tokenizer.interface import Tokenizer

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    opened: bool  # by the prompt, so that the reply begins inside the block
    expected: bool  # the model is known to think, and the prompt has not closed the block

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: str) -> Self:
        source = tokenizer.chat_template.source() if tokenizer.chat_template else ""
        known = [tags for tags in _TAGS if tags[0] in source or tags[1] in source]
        opener, closer = (known or _TAGS)[0]
        end = prompt.rstrip()
        thinks = bool(known) or tokenizer.vocabulary.added_id(opener) is not None
        return cls(opener, closer, end.endswith(opener), thinks and not end.endswith(closer))
