"""The tokenizer as the engine sees it, the same whichever file described it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Protocol

from pipeline.errors import InputError

from .chat_template import ChatTemplate, Messages, Variables
from .vocabulary import AddedTokens

MAX_UNBROKEN = 1 << 17  # characters
_PIECE = 1 << 13
_CONTEXT = 256  # characters to either side of a cut; more than any token has
_TRIES = 8
_RUN_END = re.compile(r"[^\W\d](?=[\W\d])|\d(?=\D)|[^\w\s](?=[\w\s])|\s(?=\S)")
Encode = Callable[[str], list[int]]


class Vocabulary(Protocol):
    """One algorithm for cutting text into tokens."""

    added: AddedTokens

    def encode(self, text: str) -> list[int]:
        """Recognises the added tokens whose names hold no AS_TEXT, and adds none."""

    def token_bytes(self, token: int) -> bytes:
        """The output of a 32-bit id; empty for a control token or an id that names none."""

    def name(self, token: int) -> str:
        """A token's name in the vocabulary's file; empty for an id that names none."""


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary, with the model's special tokens and its chat template."""

    vocabulary: Vocabulary
    embeddings: int  # how many ids the model can read; may be more or fewer than the vocabulary's
    prefix: tuple[int, ...]  # what `add_special` puts before and after the text
    suffix: tuple[int, ...]
    end_tokens: frozenset[int]  # each of these ends a generation
    chat_template: ChatTemplate | None
    suppressed: frozenset[int]  # the model's makers say never to pick these

    @property
    def bos(self) -> int | None:
        """The id that `encode` puts first, if it adds one."""
        return self.prefix[0] if self.prefix else None

    @property
    def adds_space_prefix(self) -> bool:
        """Whether encoding puts a space before the text, so that a reply starts with one too."""
        return b"".join(map(self.token_bytes, self.vocabulary.encode("a"))).startswith(b" ")

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    @property
    def template_source(self) -> str:
        return self.chat_template.source if self.chat_template else ""

    def template_mentions(self, name: str) -> bool:
        return bool(self.chat_template and self.chat_template.mentions(name))

    def encode(self, text: str, add_special: bool = True, most: int | None = None) -> list[int]:
        """Token ids of the text. `add_special` adds the model's BOS and EOS if it lacks them.

        Text that has far more than `most` raises TooManyTokensError, before it is all encoded.
        """
        check_unicode(text)
        tokens = encode_in_pieces(self.vocabulary.encode, text, most)
        if add_special and tuple(tokens[: len(self.prefix)]) != self.prefix:
            tokens[:0] = self.prefix
        if add_special and self.suffix and tuple(tokens[1:][-len(self.suffix) :]) != self.suffix:
            tokens += self.suffix
        return self._readable(tokens)

    def encode_chat(self, text: str, most: int | None = None) -> list[int]:
        """Token ids of a `ChatPrompt`, in which only the template's control tokens are such."""
        return self._readable(encode_in_pieces(self.vocabulary.encode, text, most))

    def _readable(self, tokens: list[int]) -> list[int]:
        if tokens and max(tokens) >= self.embeddings:
            raise InputError(
                f"the text holds token {max(tokens)}, but the model has embeddings for only "
                f"{self.embeddings} tokens; its tokenizer does not fit its weights"
            )
        return tokens

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds to the output, which may be part of a UTF-8 character.

        Control tokens add none, nor do the ids with which a model pads its vocabulary.
        """
        return self.vocabulary.token_bytes(token) if 0 <= token < 2**32 else b""

    def spelling(self, token: int) -> bytes:
        """As `token_bytes`, but a control token gives its name."""
        return self.token_bytes(token) or self.vocabulary.name(token).encode()

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        variables: Variables | None = None,
    ) -> str:
        if self.chat_template is None:
            raise InputError("the model has no chat template; give it raw text instead (--raw)")
        return self.chat_template.render(messages, add_generation_prompt, variables)


def check_unicode(text: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"the text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}; check that the input is UTF-8"
        ) from None


class TooManyTokensError(InputError):
    """Encoding stopped early, as the caller asked."""


def encode_in_pieces(encode: Encode, text: str, most: int | None = None) -> list[int]:
    """The whole text's ids. Raises TooManyTokensError if text is left after `most` tokens.

    It goes piece by piece, since a tokenizer takes hundreds of bytes a character. A piece ends
    where a word, a number or a run of punctuation does, and only if the text that follows is seen
    to leave the tokens before it as they are. The next piece is encoded behind some of that
    earlier text, so that it does not count as a text's beginning.
    """
    tokens: list[int] = []
    start = context_tokens = 0
    while True:
        piece, start, next_context_tokens = _next_piece(encode, text, start, most)
        tokens += piece[context_tokens:]
        context_tokens = next_context_tokens
        if start == len(text):
            return tokens
        if most is not None and len(tokens) > most:
            raise TooManyTokensError(f"the text has more than {most} tokens")


def _next_piece(
    encode: Encode, text: str, start: int, most: int | None
) -> tuple[list[int], int, int]:
    """Its ids behind those of its context, where it ends, and the ids in the next one's context."""
    context = max(start - _CONTEXT, 0)
    for cut in _cuts(text, start):
        before = encode(text[cut - _CONTEXT : cut])
        around = encode(text[cut - _CONTEXT : cut + _CONTEXT])
        if around[: len(before)] == before:
            _check_run(encode, text, start, cut, most)
            piece, after = encode(text[context : cut + _CONTEXT]), around[len(before) :]
            if after and piece[-len(after) :] == after:
                return piece[: -len(after)], cut, len(before)
    _check_run(encode, text, start, len(text), most)
    return encode(text[context:]), len(text), 0


def _check_run(encode: Encode, text: str, start: int, end: int, most: int | None) -> None:
    """Refuse a piece that is long for want of a cut, unless it is worth its memory."""
    if most is not None and end - start > 2 * _PIECE:
        # A cut in a word adds a few tokens at most, so this sum is no more than the true one.
        slices = (text[at : min(at + _PIECE, end)] for at in range(start, end, _PIECE))
        if any(total > most for total in accumulate(len(encode(one)) - 8 for one in slices)):
            raise TooManyTokensError(f"the text has more than {most} tokens")
    if end - start > _PIECE + MAX_UNBROKEN:
        raise InputError(
            f"the text goes on for more than {MAX_UNBROKEN} characters without the end of a word, "
            f"from about character {start + _PIECE}"
        )


def _cuts(text: str, start: int) -> Iterator[int]:
    """A few in each piece's length, so that text which has no good one fails quickly."""
    for first in range(start + _PIECE, min(len(text), start + _PIECE + MAX_UNBROKEN), _PIECE):
        ends = _RUN_END.finditer(text, first, first + _PIECE)
        yield from (found.end() for found in islice(ends, _TRIES))
