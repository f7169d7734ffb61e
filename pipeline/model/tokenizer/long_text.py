"""Encodes a long text piece by piece, since a tokenizer takes hundreds of bytes a character.

The ids are those of the whole text. A piece ends where a word, a number or a run of punctuation
does, and only if the text that follows is seen to leave the tokens before it as they are. The next
piece is encoded behind some of that earlier text, so that it does not count as a text's beginning.
"""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate, islice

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
    """The text's ids. Raises TooManyTokensError if text is left after `most` tokens."""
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
