"""From what a caller gives as a prompt to token ids that fit the model and the context."""

import logging
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from ..errors import InputError
from ..model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Prompt: TypeAlias = str | Sequence[Mapping[str, str]] | Sequence[int]

_MOST_CHARACTERS_A_TOKEN = 64  # on average; longer text is refused before it is tokenised


class Prompts:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._warned = False

    def encode(self, prompt: Prompt, raw: bool) -> tuple[list[int], bool]:
        """The ids, and whether the chat template made them."""
        if isinstance(prompt, str):
            if not raw and self._tokenizer.has_chat_template:
                return self.encode([{"role": "user", "content": prompt}], raw)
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
            text = self._short(self._tokenizer.render_chat(items))
            return self._fitted(self._tokenizer.encode(text, add_special=False)), True
        for item in items:
            if not isinstance(item, Integral) or not 0 <= int(item) < self._vocabulary:
                raise InputError(f"{item!r:.40} is not a token id from 0 to {self._vocabulary - 1}")
        return self._fitted([int(item) for item in items]), False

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
        return InputError(
            f"the prompt has {size}, which leaves no room in the context of {self._context} "
            "tokens. Shorten it, or raise -c."
        )
