"""Encodes a long text piece by piece, since a tokenizer takes hundreds of bytes a character.

The ids are those of the whole text. A piece ends where a word, a number or a run of punctuation
does, and only if the text that follows is seen to leave the tokens before it as they are. The next
piece is encoded behind some of that earlier text, so that it does not count as a text's beginning.
"""

import re
from collections.abc import Callable
from itertools import islice

from pipeline.errors import InputError

MAX_UNBROKEN = 1 << 17  # characters

_PIECE = 1 << 13
_CONTEXT = 256  # characters to either side of a cut; more than any token has
_TRIES = 8
_RUN_END = re.compile(r"[^\W\d](?=[\W\d])|\d(?=\D)|[^\w\s](?=[\w\s])|\s(?=\S)")

Encode = Callable[[str], list[int]]


class TooManyTokensError(InputError):
    """Encoding stopped early, as the caller asked."""


def encode_in_pieces(encode: Encode, text: str, most: int | None = None) -> list[int]:
    """Raises TooManyTokensError if there is text left after `most` tokens."""
    tokens: list[int] = []
    start, context_tokens = 0, 0
    while True:
        cut, next_context_tokens = _next_cut(encode, text, start)
        if cut - start > MAX_UNBROKEN + _PIECE:
            raise InputError(
                f"the text goes on for more than {MAX_UNBROKEN} characters without the end of a "
                f"word, from about character {start}"
            )
        tokens += encode(text[max(start - _CONTEXT, 0) : cut])[context_tokens:]
        if cut == len(text):
            return tokens
        if most is not None and len(tokens) > most:
            raise TooManyTokensError(f"the text has more than {most} tokens")
        start, context_tokens = cut, next_context_tokens


def _next_cut(encode: Encode, text: str, start: int) -> tuple[int, int]:
    """Where the piece from `start` ends, and how many tokens the context before that has."""
    for first in range(start + _PIECE, min(len(text), start + _PIECE + MAX_UNBROKEN), _PIECE):
        for found in islice(_RUN_END.finditer(text, first, first + _PIECE), _TRIES):
            cut = found.end()
            before = encode(text[cut - _CONTEXT : cut])
            if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut, len(before)
    return len(text), 0
