"""From what a caller gives as a prompt to token ids that fit the model and the context."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

from pipeline.errors import InputError
from pipeline.model.tokenizer import Tokenizer
from pipeline.model.tokenizer.chat_prompt import ChatFormat, ChatPrompt
from pipeline.model.tokenizer.image_parts import ImageError, ImageMarks
from pipeline.model.tokenizer.interface import TooManyTokensError
from pipeline.model.vision import Vision

from .image_sources import with_image_bytes
from .output.grammar import SPACE, Grammar, GrammarError, Grammars, json_rule
from .output.tasks import Prepared
from .prompt_images import ImageRun, PromptImages

log = logging.getLogger(__name__)

_MOST_CHARACTERS_A_TOKEN = 64  # on average; longer text is refused before it is tokenised
_NO_THINKING = {"enable_thinking": False}


class PromptTooLongError(InputError):
    """A prompt that leaves no room in the context, or in the ranks' memory."""


Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | Prepared


class Prompts:
    """Tokenises and checks the prompts of one model, and compiles their grammars."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        context: int,
        vision: Vision | str = "the model cannot see",
    ) -> None:
        """`vision` is for a model that takes images. Any other has the reason why it does not."""
        self._vision = None if isinstance(vision, str) else vision
        marks = vision if isinstance(vision, str) else ImageMarks(vision.marker, vision.placeholder)
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._warned = False
        self.grammars = Grammars(tokenizer)
        self.chats = ChatFormat(tokenizer, self._short, marks)

    def prepare(self, prompt: Prompt, raw: bool, json_schema: Any = None) -> Prepared:
        """An image may be a path here, so this is not for a client's messages."""
        if isinstance(prompt, Prepared):
            return prompt
        if isinstance(prompt, str) and not raw and self._tokenizer.has_chat_template:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
            raise InputError("a prompt is text, a list of chat messages, or a list of token ids")
        items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
        begun = ""
        if isinstance(prompt, str):
            prepared = Prepared(self._from_text(prompt, raw), False)
        elif items and all(isinstance(item, Mapping) for item in items):
            if raw:
                raise InputError("chat messages need the chat template, so they cannot be raw")
            variables = {} if json_schema is None else _NO_THINKING
            chat = self.chats.prompt(with_image_bytes(items), variables)
            prepared, begun = self.from_chat(chat), chat.begun
        else:
            prepared = Prepared(self._fitted(self.checked_ids(items)), False)
        if json_schema is None:
            return prepared
        grammar = self.begun_value(json_schema, begun, frozenset())
        grammar = grammar or self._value(json_schema, frozenset())
        return replace(prepared, grammar=grammar, shown=frozenset(), thinking=None)

    def from_chat(self, chat: ChatPrompt, marks: Iterable[str] = ()) -> Prepared:
        """Control tokens that are in `marks` show in the reply, as those around reasoning do."""
        tokenizer = self._tokenizer
        if chat.images:
            tokens, images = self._with_images(chat, self._context)
            self._fitted(tokens)
        else:
            tokens, images = self._encoded(tokenizer.encode_chat, chat.text), None
        names = (chat.thinking.opener, chat.thinking.closer, *marks)
        found = (one for name in names for one in tokenizer.vocabulary.added.within(name))
        shown = frozenset(one for one in found if not tokenizer.token_bytes(one))
        thinking = None if chat.answering else chat.thinking
        return Prepared(tokens, not chat.begun, shown=shown, thinking=thinking, images=images)

    def count(self, chat: ChatPrompt) -> int:
        """Its tokens, even if they are too many for the context."""
        if chat.images:
            return len(self._with_images(chat, None)[0])
        return len(self._tokenizer.encode_chat(chat.text))

    def _with_images(self, chat: ChatPrompt, most: int | None) -> tuple[list[int], PromptImages]:
        """An image's own text is tokenised with its neighbours, with which it may merge."""
        vision, tokens, runs, text, at = self._vision, list[int](), [], "", 0
        assert vision
        row_tokens = re.compile(f"((?:{re.escape(vision.row_token)})+)")

        def extend(text: str) -> None:
            try:
                tokens.extend(self._tokenizer.encode_chat(text, most) if text else ())
            except TooManyTokensError:
                raise self._too_long(f"more than {most} tokens") from None
            if most and len(tokens) > most:
                raise self._too_long(f"more than {most} tokens, with its images")

        for number, (offset, data) in enumerate(chat.images, start=1):
            try:
                image, row = vision.prepare(data), 0
            except InputError as error:
                raise ImageError(f"image {number}: {error}") from None
            text, at = text + chat.text[at:offset], offset + len(vision.placeholder)
            *pieces, last = row_tokens.split(image.text)
            for before, rows in zip(pieces[::2], pieces[1::2], strict=True):
                extend(text + before)
                text, count = "", len(rows) // len(vision.row_token)
                runs.append(ImageRun(len(tokens), len(tokens) + count, image, row))
                tokens += [vision.row_id] * count
                row += count
            text = last
        extend(text + chat.text[at:])
        return tokens, PromptImages(runs, bool(vision.both_ways))

    def from_quoted(self, text: str) -> list[int]:
        """As raw text, in which AS_TEXT keeps some names from being control tokens."""
        tokens = self._encoded(self._tokenizer.encode_chat, self._short(text))
        return [*self._tokenizer.prefix, *tokens]

    def begun_value(self, schema: Any, begun: str, shown: frozenset[int]) -> Grammar | None:
        """The grammar of the rest of a value. None if `begun` is only text that leads up to one."""
        if not (begun := begun.lstrip()):
            return None
        grammar = self._value(schema, shown).after(begun)
        if not grammar and begun[0] in "{[":
            raise GrammarError("the assistant's last message begins no value that fits the schema")
        return grammar

    def _value(self, schema: Any, shown: frozenset[int]) -> Grammar:
        return self.grammars.compile(f"start: {SPACE}? value\nvalue: {json_rule(schema)}", shown)

    def _from_text(self, text: str, raw: bool) -> list[int]:
        if not raw and not self._warned:
            self._warned = True
            log.warning("the model has no chat template, so the prompt is used as raw text")
        return self._encoded(self._tokenizer.encode, self._short(text))

    def _encoded(self, encode: Callable[..., list[int]], text: str) -> list[int]:
        try:
            return self._fitted(encode(text, most=self._context))
        except TooManyTokensError:
            raise self._too_long(f"more than {self._context} tokens") from None

    def checked_ids(self, items: Sequence[Any]) -> list[int]:
        for item in items:
            if not isinstance(item, Integral) or not 0 <= int(item) < self._vocabulary:
                raise InputError(f"{item!r:.40} is not a token id from 0 to {self._vocabulary - 1}")
        return [int(item) for item in items]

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
            f"the prompt is too long: it has {size}, which leaves no room in the context of "
            f"{self._context} tokens. Shorten it, or raise -c."
        )
