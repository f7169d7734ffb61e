"""Prompt lookup: drafts what followed the last time that the text ended as it does now."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.engine.request import DraftToken
from pipeline.params import SamplingParams

_ORDERS = 6, 3, 2, 1  # the n-grams that are indexed, each by where it last ended
_LONGEST = 24  # a longer match is no surer
_RESUME = 8  # tokens that an edit may skip
_SLICE = 2000  # tokens that are indexed in one call
_MEMORY = 0.9  # of the hit rate, from one token to the next


class _Match(NamedTuple):
    source: int = 0  # the position of the token that it predicts; 0 for no match
    length: int = 0
    anchor: int = 0  # where the last long match broke off: after an edit, copying resumes nearby
    hits: float = 0.0  # the share of the reply's recent tokens that were predicted

    @property
    def confidence(self) -> float:
        """A logistic fit to replies that copy and replies that do not."""
        odds = -3.0 + 1.9 * math.log1p(self.length) + 2.0 * self.hits
        return 1 / (1 + math.exp(-odds))


class LookupProposer:
    """An n-gram index of one request's text. A token costs bounded work and an entry an order."""

    def __init__(self) -> None:
        self._text: list[int] = []
        self._ends: dict[int, int] = {}  # by an n-gram's hash; a collision only loses a match
        self._match = _Match()
        self._reply_from = 0

    def catch_up(self, tokens: Sequence[int]) -> bool:
        self._read(tokens, min(len(tokens), len(self._text) + _SLICE))
        return len(self._text) == len(tokens)

    def propose(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        self._read(tokens, len(tokens))
        text, match = self._text, self._match
        for token in draft_tokens:  # they are not indexed, but a match may run on into them
            text.append(token)
            match = self._followed(match)._replace(hits=match.hits)
        draft = DraftToken(text[match.source], match.confidence) if match.source else None
        del text[len(tokens) :]
        return draft

    def close(self) -> None:
        self._text, self._ends, self._match = [], {}, _Match()

    def _read(self, tokens: Sequence[int], stop: int) -> None:
        text, ends = self._text, self._ends
        self._reply_from = self._reply_from or len(tokens)
        for end in range(len(text), stop):
            # An n-gram is indexed once a token follows it, so that it never matches itself.
            for order in _ORDERS:
                if order <= end:
                    ends[hash(tuple(text[-order:]))] = end
            text.append(tokens[end])
            if end + 1 >= self._reply_from:
                self._match = self._followed(self._match)

    def _followed(self, match: _Match) -> _Match:
        """The match after the text's last token, given the one before it."""
        text = self._text
        source, length, anchor, hits = match
        if source and text[source] == text[-1]:
            hits = _MEMORY * hits + 1 - _MEMORY
            return _Match(source + 1, min(length + 1, _LONGEST), anchor, hits)
        if length >= _ORDERS[0]:
            anchor = source
        nearby = range(anchor + 1, min(anchor + 1 + _RESUME, len(text))) if anchor else ()
        latest = (self._ends.get(hash(tuple(text[-order:])), 0) for order in _ORDERS)
        source = max((*nearby, *latest), key=self._length)  # the first of equals
        found = self._length(source)
        if not found:  # most likely a new word in place of an old one
            source = match.source + 1 if length >= _ORDERS[1] else 0
        return _Match(source, found, anchor, _MEMORY * hits)

    def _length(self, source: int) -> int:
        """How many tokens before `source` are those that the text ends with."""
        text, most = self._text, min(source, _LONGEST)
        return next((n for n in range(most) if text[source - 1 - n] != text[-1 - n]), most)


class LookupDrafter:
    """The drafter for --draft lookup."""

    costly = False

    def begin(self, sampling: SamplingParams) -> LookupProposer:
        return LookupProposer()

    def close(self) -> None:
        pass
