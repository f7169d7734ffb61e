"""From what a caller gives as a prompt to token ids that fit the model and the context."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from ..errors import InputError
from ..model.tokenizer import Tokenizer
from ..model.tokenizer.harmony import ANSWER_HEADER, has_channels
from ..model.tokenizer.thinking import Thinking
from .grammar import SPACE, Grammar, Grammars, json_rule

log = logging.getLogger(__name__)

_MOST_CHARACTERS_A_TOKEN = 64  # on average; longer text is refused before it is tokenised


class PromptTooLongError(InputError):
    """It leaves no room in the context."""


@dataclass(frozen=True)
class Prepared:
    """A prompt's ids and the rules for its reply. Any number of requests may start from it."""

    tokens: Sequence[int]
    is_reply: bool  # the chat template made it
    grammar: Grammar | None = None
    shown: frozenset[int] = frozenset()  # control tokens that add their names to the text
    penalises_reply: bool = False  # presence and frequency count the whole reply, and only that


Prompt: TypeAlias = str | Sequence[Mapping[str, str]] | Sequence[int] | Prepared


class Prompts:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._warned = False
        self.grammars = Grammars(tokenizer)

    def prepare(self, prompt: Prompt, raw: bool, json_schema: Any = None) -> Prepared:
        if isinstance(prompt, Prepared):
            return prompt
        if json_schema is None:
            return Prepared(*self.encode(prompt, raw))
        tokens, is_reply = self.encode(prompt, raw, skip_thinking=True)
        lark = f"start: {SPACE}? value\nvalue: {json_rule(json_schema)}"
        return Prepared(tokens, is_reply, self.grammars.compile(lark))

    def encode_rendered(self, text: str) -> list[int]:
        """Of what the chat template made."""
        return self._fitted(self._tokenizer.encode(self._short(text), add_special=False))

    def encode(
        self, prompt: Prompt, raw: bool, skip_thinking: bool = False
    ) -> tuple[list[int], bool]:
        """The ids, and whether the chat template made them."""
        if isinstance(prompt, Prepared):
            return list(prompt.tokens), prompt.is_reply
        if isinstance(prompt, str):
            if not raw and self._tokenizer.has_chat_template:
                return self.encode([{"role": "user", "content": prompt}], raw, skip_thinking)
            if not raw and not self._warned:
                self._warned = True
                log.warning("the model has no chat template, so the prompt is used as raw text")
            return self._fitted(self._tokenizer.encode(self._short(prompt))), False
        if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
            raise InputError("a prompt is text, a list of chat messages, or a list of token ids")
        items: list[Any] = list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            if raw:
                raise InputError("chat messages need the chat template, so they cannot be raw")
            text = (
                self._up_to_answer(items) if skip_thinking else self._tokenizer.render_chat(items)
            )
            return self.encode_rendered(text), True
        for item in items:
            if not isinstance(item, Integral) or not 0 <= int(item) < self._vocabulary:
                raise InputError(f"{item!r:.40} is not a token id from 0 to {self._vocabulary - 1}")
        return self._fitted([int(item) for item in items]), False

    def _up_to_answer(self, messages: Sequence[Mapping[str, str]]) -> str:
        text = self._tokenizer.render_chat(messages, variables={"enable_thinking": False})
        if has_channels(self._tokenizer):
            return text + ANSWER_HEADER
        thinking = Thinking.after(self._tokenizer, text)
        return f"{text}\n{thinking.closer}\n\n" if thinking.opened else text

    def _short(self, text: str) -> str:
        if len(text) > _MOST_CHARACTERS_A_TOKEN * self._context:
            raise self._too_long(f"{len(text)} characters")
        return text

    def _fitted(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens")
        return tokens

    def _too_long(self, size: str) -> InputError:
        return PromptTooLongError(
            f"the prompt has {size}, which leaves no room in the context of {self._context} "
            "tokens. Shorten it, or raise -c."
        )
