"""A text's windows of tokens, made a few at a time.

A tokenizer takes about a hundred bytes of memory for each byte of text, so a long text is cut into
stretches, at places where the tokens show that a cut changes nothing.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Protocol

from pipeline.engine.api.perplexity import count_windows
from pipeline.model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STRETCH = 4096  # characters; a cut is checked against as many again on either side
_LONGEST_TOKEN = 256
_STARTS = 8


class Text(Protocol):
    """A text that may be too long to hold, and can be read many times."""

    characters: int

    def __iter__(self) -> Iterator[str]:
        """Its pieces, from the start."""


class Windows:
    """The whole windows of `tokenizer.encode(text)`. A text that has none is refused."""

    def __init__(self, text: Text, tokenizer: Tokenizer, size: int, limit: int | None) -> None:
        self.size, self.bos = size, tokenizer.bos
        self._text, self._tokenizer, self._limit = text, tokenizer, limit
        self._characters_read = self._tokens_made = 0
        count_windows(len(list(islice(self._tokens(), size))), size)

    def __iter__(self) -> Iterator[list[int]]:
        tokens = self._tokens()
        windows = iter(lambda: list(islice(tokens, self.size)), [])
        return islice((window for window in windows if len(window) == self.size), self._limit)

    def expected(self) -> tuple[int, bool]:
        """How many there are, judging by the text so far, and whether that is certain."""
        known = self._tokens_made // self.size
        if self._limit and known >= self._limit:
            return self._limit, True
        if self._characters_read >= self._text.characters:
            return known, True
        guess = self._tokens_made * self._text.characters // self._characters_read // self.size
        if self._limit and guess >= 2 * self._limit:
            return self._limit, True
        return min(guess, self._limit or guess), False

    def _tokens(self) -> Iterator[int]:
        tokenizer = self._tokenizer
        self._characters_read, self._tokens_made = 0, len(tokenizer.prefix + tokenizer.suffix)
        stretches = _stretches(self._text, lambda text: tokenizer.encode(text, add_special=False))
        yield from tokenizer.prefix
        for characters, tokens in stretches:
            self._characters_read += characters
            self._tokens_made += len(tokens)
            yield from tokens
        yield from tokenizer.suffix


Encode = Callable[[str], list[int]]


def _stretches(pieces: Iterable[str], encode: Encode) -> Iterator[tuple[int, list[int]]]:
    """Each stretch's length and tokens.

    One is encoded behind the one before, since a tokenizer may treat the start of a text specially.
    """
    encode = lru_cache(8)(encode)  # what checks a cut is encoded again to make the stretch
    before = ahead = ""
    warned = False
    for piece in pieces:
        ahead += piece
        while len(ahead) > 2 * STRETCH:
            clean = _clean_cut(before, ahead[: 2 * STRETCH], encode)
            if not clean and not warned:
                warned = True
                log.warning("the text has a run so long that its tokens may not be --perplexity's")
            start, cut = clean or (0, STRETCH)
            yield cut, encode(before + ahead[:cut])[len(encode(before)) :]
            before, ahead = ahead[start:cut], ahead[cut:]
    yield len(ahead), encode(before + ahead)[len(encode(before)) :]


def _clean_cut(before: str, ahead: str, encode: Encode) -> tuple[int, int] | None:
    """(start, cut) in `ahead`: a token ends at the cut, and those after it need no earlier start.

    The start is 0 but within a run of one character, whose tokens depend on where it begins.
    """
    whole = encode(before + ahead)
    word_ends = [match.end() for match in re.finditer(r"\S(?=\s)", ahead[:STRETCH])]
    for cut in chain(word_ends[:-9:-1], range(STRETCH, max(STRETCH - _LONGEST_TOKEN, 0), -1)):
        head = encode(before + ahead[:cut])
        if whole[: len(head)] == head:
            for start in range(min(_STARTS, cut)):
                if encode(ahead[start:]) == encode(ahead[start:cut]) + whole[len(head) :]:
                    return start, cut
    return None
