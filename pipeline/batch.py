"""The unit of work that goes round the ring."""

from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one sequence.

    A start below the sequence's length rewinds it to there; one above is an error.
    """

    sequence: int
    start: int
    tokens: int
    wanted: int  # how many of its last rows go back to the head, for logits


class Batch(NamedTuple):
    """Spans whose activations are packed in order, as `[tokens, hidden]`."""

    id: int  # counts from 0 in each epoch, so a rank can tell that it missed none
    spans: tuple[Span, ...]
    released: tuple[int, ...] = ()  # sequences whose state goes, before the spans run
    decoding: tuple[int, ...] = ()  # sequences whose span is a generated token, not a prompt's

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self.spans)

    @property
    def wanted(self) -> int:
        return sum(span.wanted for span in self.spans)

    def wanted_rows(self) -> list[int]:
        rows: list[int] = []
        end = 0
        for span in self.spans:
            end += span.tokens
            rows += range(end - span.wanted, end)
        return rows
